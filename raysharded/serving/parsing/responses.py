"""Requests to `/v1/responses`."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal

from pydantic import Field, StrictStr, field_validator

from raysharded.chat.messages import (
    MAX_MESSAGES,
    ChatRequest,
    Effort,
    Json,
    JsonFormat,
    Message,
    Thinking,
)
from raysharded.chat.openai_format import Budget
from raysharded.config import Sampling, setting_error
from raysharded.config.bodies import Body, OpenBody
from raysharded.serving.parsing.bodies import Models, parse_fields
from raysharded.serving.parsing.choices import ChoicesRequest
from raysharded.serving.parsing.generation import (
    GeneratingRequest,
    Parsed,
    chat_fields,
    refuse_unsupported,
    take_sampling,
)
from raysharded.serving.parsing.responses_input import STATELESS, naming, read_input
from raysharded.serving.parsing.responses_tools import Callee, Toolset, is_hosted, with_tool_choice

MAX_ITEMS = 4 * MAX_MESSAGES

_STATEFUL = ("previous_response_id", "conversation", "background")
_UNSUPPORTED: Json = dict.fromkeys(("prompt", "context_management", "moderation"))
# Responses repeat these fields of the request, and a stream does so several times. That happens
# beside the engine, so a field that is larger than this is given its default instead.
_ECHO_DEFAULTS: Json = {
    "instructions": None,
    "metadata": {},
    "text": {"format": {"type": "text"}},
    "tool_choice": "auto",
    "tools": [],
}
_MOST_ECHOED_BYTES = 2**20

Summary = Literal["auto", "concise", "detailed"]


class _Limit(Body):
    max_output_tokens: Annotated[int, Field(ge=1)] | None = None


class _Format(OpenBody):
    without_effect = frozenset({"name", "description"})

    type: Literal["text", "json_object", "json_schema"]
    schema_: Json | None = Field(None, alias="schema")
    strict: bool = False

    def read(self) -> JsonFormat | None:
        if self.type != "json_schema":
            return None if self.type == "text" else JsonFormat({"type": "object"})
        if self.schema_ is None:
            raise setting_error("text", "text.format of the type json_schema needs a schema.")
        return JsonFormat(self.schema_, self.strict)


class _Text(OpenBody):
    without_effect = frozenset({"verbosity"})

    format: _Format = _Format(type="text")


class _Reasoning(OpenBody):
    effort: Effort | Literal["none"] | None = None
    summary: Summary | Literal["none"] = "none"
    generate_summary: Summary | None = None
    context: Literal["auto", "current_turn", "all_turns"] = "auto"
    mode: Literal["standard"] = "standard"

    @property
    def wanted_summary(self) -> Summary | None:
        return self.generate_summary if self.summary == "none" else self.summary


class ResponsesRequest(GeneratingRequest):
    without_effect = ChoicesRequest.without_effect | {
        *("stream_options", "client_metadata", "storage_routing", "access_programs"),
        "max_tool_calls",  # It counts only the calls to hosted tools.
    }

    input: list[Any] = Field(max_length=MAX_ITEMS)
    instructions: StrictStr = ""
    tools: list[Any] = Field(default_factory=list)
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    text: _Text = _Text()
    reasoning: _Reasoning = _Reasoning()
    include: list[StrictStr] = Field(default_factory=list, max_length=64)
    truncation: Literal["auto", "disabled"] = "disabled"
    """With either, a prompt that is too long is refused."""
    thinking_token_budget: Budget | None = None
    chat_template_kwargs: Json = Field(default_factory=dict)

    @field_validator("input", mode="before")
    @classmethod
    def _text_is_a_message(cls, given: Any) -> Any:
        return [{"role": "user", "content": given}] if isinstance(given, str) else given

    def read(self, toolset: Toolset) -> ChatRequest:
        for index, tool in enumerate(self.tools):
            with naming("tools", index):
                toolset.add(tool)
        messages = read_input(self.input, toolset)
        if self.reasoning.context == "current_turn":
            messages = _without_earlier_reasoning(messages)
        if self.instructions:
            messages.insert(0, Message("system", [self.instructions]))
        if not messages:
            raise setting_error("input", "input holds no message.")
        request = ChatRequest(
            messages,
            toolset.shown(),
            parallel_tool_calls=self.parallel_tool_calls,
            json_format=self.text.format.read(),
            thinking=Thinking.of(self.reasoning.effort, budget=self.thinking_token_budget),
            template_variables=self.chat_template_kwargs,
        )
        return with_tool_choice(request, self.tool_choice, toolset)


@dataclass(frozen=True, kw_only=True)
class ParsedResponses(Parsed):
    callees: Mapping[str, Callee]
    reasoning_as_summary: bool
    encoded_reasoning: bool
    echo: Json
    """The fields that a response repeats."""


def parse(models: Models, body: bytes) -> ParsedResponses:
    fields = parse_fields(body)
    for name in _STATEFUL:
        if fields.pop(name, None):
            raise setting_error(name, f"{name} is not supported. {STATELESS}")
    refuse_unsupported(fields, _UNSUPPORTED)
    wants_logprobs = [name for name in ("top_logprobs", "logprobs") if fields.pop(name, None)]
    limit = _Limit(max_output_tokens=fields.pop("max_output_tokens", None))
    sampling = take_sampling(fields, limit.max_output_tokens)
    request, toolset = ResponsesRequest(**fields), Toolset()
    if wants_logprobs or "message.output_text.logprobs" in request.include:
        raise setting_error(
            next(iter(wants_logprobs), "include"),
            "Log-probabilities are not supported here. /v1/chat/completions gives them.",
        )
    return ParsedResponses(
        **chat_fields(models, request, request.read(toolset)),
        sampling=sampling,
        callees={tool.name: toolset.callees[tool.name] for tool in toolset.shown()},
        reasoning_as_summary=request.reasoning.wanted_summary is not None,
        encoded_reasoning="reasoning.encrypted_content" in request.include,
        echo=_echo(fields, request, sampling),
    )


def _without_earlier_reasoning(messages: list[Message]) -> list[Message]:
    turn = max((at for at, message in enumerate(messages) if message.role == "user"), default=0)
    return [replace(message, reasoning="") for message in messages[:turn]] + messages[turn:]


def _echo(fields: Json, request: ResponsesRequest, sampling: Sampling) -> Json:
    given = fields | {"tools": [tool for tool in request.tools if not is_hosted(tool)]}
    repeated = {
        name: given[name]
        for name in _ECHO_DEFAULTS.keys() & given.keys()
        if len(json.dumps(given[name])) <= _MOST_ECHOED_BYTES
    }
    reasoning = request.reasoning
    return {
        **_ECHO_DEFAULTS,
        **repeated,
        "max_output_tokens": sampling.max_tokens,
        "parallel_tool_calls": request.parallel_tool_calls,
        "reasoning": {"effort": reasoning.effort, "summary": reasoning.wanted_summary},
        "temperature": sampling.temperature,
        "top_p": sampling.top_p,
        "truncation": "disabled",
        "previous_response_id": None,
        "store": False,
    }
