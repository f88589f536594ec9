"""Requests to `/v1/chat/completions`."""

from __future__ import annotations

from pydantic import Field

from raysharded.chat.openai_format import Conversation
from raysharded.config import MAX_LOGPROBS, setting_error
from raysharded.serving.parsing.bodies import Models, parse_fields
from raysharded.serving.parsing.choices import ChoicesRequest, ParsedChoices, take_settings
from raysharded.serving.parsing.generation import chat_fields, refuse_unsupported


class ChatCompletionRequest(ChoicesRequest, Conversation):
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_LOGPROBS)


def parse(models: Models, body: bytes) -> ParsedChoices:
    fields = parse_fields(body)
    refuse_unsupported(fields, {"best_of": fields.get("n", 1)})
    wants_logprobs = fields.pop("logprobs", None)  # Here a switch, and not a count.
    sampling = take_settings(fields, None)
    request = ChatCompletionRequest(**fields, logprobs=wants_logprobs)
    if request.top_logprobs and not request.logprobs:
        raise setting_error("top_logprobs", "top_logprobs needs logprobs to be true.")
    if request.logprobs:
        sampling = sampling.model_copy(update={"logprobs": request.top_logprobs})
    return ParsedChoices(
        **chat_fields(models, request, request.read()),
        sampling=sampling,
        n=request.n,
        stream_options=request.stream_options,
    )
