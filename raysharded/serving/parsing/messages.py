"""Requests to Anthropic's `/v1/messages` and `/v1/messages/count_tokens`."""

from __future__ import annotations

import json
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import Any, Literal, Self

from pydantic import Field, StrictStr, field_validator, model_validator

from raysharded.chat.messages import (
    MAX_MESSAGES,
    MAX_TOOLS,
    ChatRequest,
    Effort,
    Json,
    JsonFormat,
    Message,
    Thinking,
)
from raysharded.config import Sampling, setting_error
from raysharded.config.bodies import EchoedBody, OpenBody
from raysharded.errors import TooLongError
from raysharded.serving.parsing.bodies import Models, parse_fields
from raysharded.serving.parsing.generation import (
    GeneratingRequest,
    Parsed,
    chat_fields,
    refuse_unsupported,
    take_sampling,
)
from raysharded.serving.parsing.message_blocks import BlockReader, ToolDefinition, as_blocks
from raysharded.serving.parsing.tokens import encode_chat

_UNSUPPORTED: Json = dict.fromkeys(("container", "mcp_servers", "compaction", "thread"))


class _Thinking(OpenBody):
    without_effect = frozenset({"block_binding"})

    type: Literal["enabled", "adaptive", "disabled", "between_tools"]
    budget_tokens: int | None = Field(None, ge=0)
    display: Literal["summarized", "omitted", "updates", "titles"] = "summarized"


class _ToolChoice(OpenBody):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: StrictStr | None = None
    disable_parallel_tool_use: bool = False

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if (self.type == "tool") != (self.name is not None):
            raise ValueError("the type tool and the field name go together")
        return self


class _Format(OpenBody):
    type: Literal["json_schema"]
    schema_: Json = Field(alias="schema")


class _OutputConfig(OpenBody):
    effort: Effort | None = None
    format: _Format | None = None
    task_budget: None = None


class _Message(EchoedBody):
    role: Literal["system", "user", "assistant"]
    content: Any = None
    clear_at: Literal["never", "next_user_message"] = "never"
    output_config: _OutputConfig = _OutputConfig()

    @model_validator(mode="after")
    def _check_content(self) -> Self:
        if self.content is None and not self.output_config.effort:
            raise ValueError("content is required")
        return self


class _MessagesRequest(GeneratingRequest):
    without_effect = frozenset(
        (
            *("metadata", "cache_control", "service_tier", "speed", "inference_geo", "diagnostics"),
            *("fallbacks", "fallback_credit_token", "billing_policy", "server_timeout_minutes"),
        )
    )

    messages: list[_Message] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    system: Any = None
    tools: list[ToolDefinition] = Field(default_factory=list, max_length=MAX_TOOLS)
    tool_choice: _ToolChoice = _ToolChoice()
    thinking: _Thinking | None = None
    output_config: _OutputConfig = _OutputConfig()
    output_format: _Format | None = None
    """Where the format was in the beta, and where some clients still put it."""
    context_management: Json = Field(default_factory=dict)
    chat_template_kwargs: Json = Field(default_factory=dict)

    @field_validator("context_management")
    @classmethod
    def _check_edits(cls, management: Json) -> Json:
        """Claude Code always asks for the edit that clears nothing."""
        edits = management.get("edits") or []
        for edit in edits if isinstance(edits, list) else [edits]:
            match edit:
                case {"type": "clear_thinking_20251015", "keep": "all" | {"type": "all"}}:
                    continue
            raise ValueError(f"the server does not edit conversations ({edit!r:.80})")
        return management

    def read(self, models: Models) -> ChatRequest:
        reader, choice = BlockReader(self.tools, models.find(self.model)[1]), self.tool_choice
        messages = [*reader.system(as_blocks(self.system)), *self._turns(reader)]
        prefilled = _take_prefill(messages)
        tools, callable_names = reader.tools(choice.name)
        wanted = self.output_config.format or self.output_format
        request = ChatRequest(
            messages,
            tools,
            "required" if choice.type == "any" else "none" if choice.type == "none" else "auto",
            callable_names,
            parallel_tool_calls=not choice.disable_parallel_tool_use,
            json_format=JsonFormat(wanted.schema_, strict=True) if wanted else None,
            thinking=self._thinking(),
            continue_final_message=prefilled,
            template_variables=self.chat_template_kwargs,
        )
        return request if choice.name is None else request.calling(choice.name)

    def _turns(self, reader: BlockReader) -> Iterator[Message]:
        """Neighbouring messages of one role are one turn."""
        last_user = max((i for i, m in enumerate(self.messages) if m.role == "user"), default=0)
        shown = (m for i, m in enumerate(self.messages) if m.clear_at == "never" or i >= last_user)
        read = {"system": reader.system, "user": reader.user, "assistant": reader.assistant}
        for role, group in groupby(shown, lambda message: message.role):
            yield from read[role]([block for each in group for block in as_blocks(each.content)])

    def _thinking(self) -> Thinking:
        """A system message may change the effort."""
        configs = (*(each.output_config for each in reversed(self.messages)), self.output_config)
        effort = next((config.effort for config in configs if config.effort), None)
        if self.thinking is None:
            return Thinking(effort=effort)
        enabled = self.thinking.type in ("enabled", "adaptive")
        return Thinking(enabled, effort, self.thinking.budget_tokens)


def _take_prefill(messages: list[Message]) -> bool:
    """Whether the answer continues the last message. An empty one is removed."""
    if not messages or (last := messages[-1]).role != "assistant":
        return False
    if last.tool_calls or (last.reasoning and not any(last.content)):
        raise setting_error(
            "messages", "A final assistant message is continued, so it must end in text."
        )
    if not any(last.content):
        messages.pop()
    return any(last.content)


@dataclass(frozen=True, kw_only=True)
class ParsedMessage(Parsed):
    shows_thinking: bool
    only_caches: bool
    """Whether the client wants the prompt cached, and no answer."""


def parse(models: Models, body: bytes) -> ParsedMessage:
    request, sampling, only_caches = _read(parse_fields(body))
    try:
        chat = chat_fields(models, request, request.read(models))
    except TooLongError as error:
        # Claude Code shortens its conversation after exactly these words.
        problem = f"prompt is too long: {error.tokens} tokens > {error.context} maximum"
        raise TooLongError(problem) from None
    shows_thinking = request.thinking is None or request.thinking.display == "summarized"
    return ParsedMessage(
        **chat, sampling=sampling, shows_thinking=shows_thinking, only_caches=only_caches
    )


def count_tokens(models: Models, body: bytes) -> str:
    """The answer's JSON."""
    request, *_ = _read(parse_fields(body))
    tokens = encode_chat(models.find(request.model)[1], request.read(models))
    return json.dumps({"input_tokens": len(tokens)})


def _read(fields: Json) -> tuple[_MessagesRequest, Sampling, bool]:
    """Also whether no token is wanted."""
    if only_caches := type(most := fields.get("max_tokens")) is int and most == 0:
        fields["max_tokens"] = 1
    refuse_unsupported(fields, _UNSUPPORTED | {"resumption": {"type": "disabled"}})
    if "stop_sequences" in fields:
        fields["stop"] = fields.pop("stop_sequences")
    sampling = take_sampling(fields, None)
    return _MessagesRequest(**fields), sampling, only_caches
