"""Requests to `/v1/completions`."""

from __future__ import annotations

from array import array
from dataclasses import dataclass
from typing import Any

from raysharded.chat.openai_format import ResponseFormat
from raysharded.config import setting_error
from raysharded.engine.grammar import JsonAnswer, json_rule
from raysharded.serving.parsing.bodies import Models, parse_fields
from raysharded.serving.parsing.choices import ChoicesRequest, ParsedChoices, take_settings
from raysharded.serving.parsing.generation import common_fields
from raysharded.tokenization.tokenizer import Tokenizer

MAX_PROMPTS = 256
MAX_ANSWERS = 1024
MAX_ECHOED = 2**20
_DEFAULT_MAX_TOKENS = 16


class CompletionRequest(ChoicesRequest):
    response_format: ResponseFormat = ResponseFormat(type="text")
    echo: bool = False
    best_of: int | None = None
    add_special_tokens: bool = True


@dataclass(frozen=True, kw_only=True)
class ParsedCompletion(ParsedChoices):
    echoes: list[str] | None
    """Each prompt's text, if the answers are to begin with it."""
    silent: bool
    """Whether no token is to be generated. With `echo`, that is how a text is scored."""


def parse(models: Models, body: bytes) -> ParsedCompletion:
    fields = parse_fields(body)
    prompts = _as_prompts(fields.pop("prompt", None))
    most = fields.get("max_completion_tokens", fields.get("max_tokens"))
    if silent := type(most) is int and most == 0:
        fields["max_completion_tokens"] = 1
    sampling = take_settings(fields, _DEFAULT_MAX_TOKENS)
    request = CompletionRequest(**fields)
    if request.best_of not in (None, request.n):
        raise setting_error("best_of", "best_of is not supported, unless it equals n.")
    if len(prompts) * request.n > MAX_ANSWERS:
        raise setting_error("n", f"The number of prompts times n is over {MAX_ANSWERS}.")

    (_, reader), room = models.find(request.model), 0 if silent else 1
    tokens = [array("i", reader.read(one, room, request.add_special_tokens)) for one in prompts]
    echoed = sum(map(len, tokens)) * request.n * (1 + (sampling.logprobs or 0))
    if request.echo and echoed > MAX_ECHOED:
        raise setting_error(
            "echo", f"With echo, prompt tokens times n times (1 + logprobs) is over {MAX_ECHOED}."
        )
    wanted = None if silent else request.response_format.read()
    return ParsedCompletion(
        **common_fields(models, request),
        prompts=tokens,
        sampling=sampling,
        n=request.n,
        stream_options=request.stream_options,
        constraint=JsonAnswer(json_rule(wanted.schema, wanted.strict)) if wanted else None,
        echoes=[_text_of(one, reader.tokenizer) for one in prompts] if request.echo else None,
        silent=silent,
    )


def _text_of(prompt: str | list[int], tokenizer: Tokenizer | None) -> str:
    if isinstance(prompt, str):
        return prompt
    return tokenizer.decode(prompt, tokenizer.special_tokens) if tokenizer else ""


def _as_prompts(prompt: Any) -> list[str | list[int]]:
    several = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
    prompts = prompt if several else [prompt]
    if len(prompts) > MAX_PROMPTS:
        raise setting_error("prompt", f"A request may have at most {MAX_PROMPTS} prompts.")
    for one in prompts:
        if not (isinstance(one, str) or (isinstance(one, list) and set(map(type, one)) <= {int})):
            raise setting_error(
                "prompt", "prompt is required: a string, a list of token ids, or a list of those."
            )
    return prompts
