"""Conversations as OpenAI's chat completions spell them, which Python programs use too."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, StrictStr, field_validator, model_validator

from raysharded.chat import images
from raysharded.chat.messages import (
    MAX_MESSAGES,
    MAX_TOOLS,
    ChatRequest,
    Effort,
    Image,
    Json,
    JsonFormat,
    Message,
    Part,
    Thinking,
    Tool,
    ToolCall,
    no_parameters,
)
from raysharded.config import setting_error
from raysharded.config.bodies import EchoedBody, OpenBody

Budget = Annotated[int, Field(ge=0)]


def _to_part(part: Any) -> Part:
    match part:
        case Image():
            return part
        case {"type": "text", "text": str(text)} | {"type": "refusal", "refusal": str(text)}:
            return text
        case {"type": "image_url", "image_url": str(url) | {"url": str(url)}}:
            return images.from_url(url)
    raise ValueError(f"only parts of the types 'text' and 'image_url' are supported ({part!r:.60})")


def _to_parts(content: Any) -> list[Part]:
    if not isinstance(content, str | list):
        raise ValueError(f"must be a string or a list of parts (got {content!r:.60})")
    return [content] if isinstance(content, str) else list(map(_to_part, content))


class _CalledFunction(EchoedBody):
    name: StrictStr
    arguments: StrictStr | Json = "{}"


class _Call(EchoedBody):
    id: StrictStr = ""
    type: Literal["function"] = "function"
    function: _CalledFunction

    def read(self) -> ToolCall:
        given = self.function.arguments
        arguments = given if isinstance(given, str) else json.dumps(given, ensure_ascii=False)
        return ToolCall(self.id, self.function.name, arguments)


class _Message(EchoedBody):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[Any, BeforeValidator(_to_parts)] = None
    name: StrictStr | None = None
    reasoning_content: StrictStr = ""
    reasoning: StrictStr = ""
    tool_calls: list[_Call] = Field(default_factory=list)
    tool_call_id: StrictStr | None = None
    audio: None = None
    function_call: None = None

    def read(self) -> Message:
        if self.content is None and self.role != "assistant":
            raise setting_error("messages", f"A {self.role} message needs content.")
        return Message(
            "system" if self.role == "developer" else self.role,
            self.content or (),
            self.reasoning_content or self.reasoning,
            [call.read() for call in self.tool_calls],
            self.tool_call_id,
            self.name,
        )


class _Function(OpenBody):
    name: StrictStr
    description: StrictStr = ""
    parameters: Json = Field(default_factory=no_parameters)
    strict: bool = False


class _Tool(OpenBody):
    without_effect = frozenset({"cache_control"})

    type: Literal["function"]
    function: _Function


class _NamedSchema(OpenBody):
    without_effect = frozenset({"name", "description"})

    schema_: Json = Field(alias="schema", default_factory=lambda: {"type": "object"})
    strict: bool = False


class ResponseFormat(OpenBody):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _NamedSchema | None = None
    schema_: Json | None = Field(None, alias="schema")
    """llama.cpp's spelling, beside the type json_object."""

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError("the type json_schema and the field json_schema go together")
        return self

    def read(self) -> JsonFormat | None:
        if self.json_schema:
            return JsonFormat(self.json_schema.schema_, self.json_schema.strict)
        return None if self.type == "text" else JsonFormat(self.schema_ or {"type": "object"})


class _Reasoning(OpenBody):
    """As OpenRouter spells it."""

    without_effect = frozenset({"summary", "exclude"})

    enabled: bool | None = None
    effort: Effort | Literal["none"] | None = None
    max_tokens: Budget | None = None


class _ThinkingSwitch(OpenBody):
    """As Anthropic, DeepSeek and Z.ai spell it."""

    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: Budget | None = None


class Conversation(OpenBody):
    messages: list[_Message] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    tools: list[_Tool] = Field(default_factory=list, max_length=MAX_TOOLS)
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    response_format: ResponseFormat = ResponseFormat(type="text")
    reasoning_effort: Effort | Literal["none"] | None = None
    thinking_token_budget: Budget | None = None
    enable_thinking: bool | None = None
    reasoning: _Reasoning = _Reasoning()
    thinking: _ThinkingSwitch | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    add_special_tokens: bool = False
    chat_template_kwargs: Json = Field(default_factory=dict)

    @field_validator("messages", mode="before")
    @classmethod
    def _count_calls(cls, messages: Any) -> Any:
        """Limit the number of tool calls before validating them, which is slow."""
        listed = messages if isinstance(messages, list) else []
        calls = (message.get("tool_calls") for message in listed if isinstance(message, dict))
        if sum(len(some) for some in calls if isinstance(some, list)) > MAX_MESSAGES:
            raise ValueError(f"they hold over {MAX_MESSAGES} tool calls")
        return messages

    def read(self) -> ChatRequest:
        stated = "add_generation_prompt" in self.model_fields_set
        if self.continue_final_message and self.add_generation_prompt and stated:
            raise setting_error(
                "continue_final_message",
                "continue_final_message and add_generation_prompt exclude each other.",
            )
        request = ChatRequest(
            [message.read() for message in self.messages],
            [Tool(**dict(tool.function)) for tool in self.tools],
            parallel_tool_calls=self.parallel_tool_calls,
            json_format=self.response_format.read(),
            thinking=self._thinking(),
            add_generation_prompt=self.add_generation_prompt,
            continue_final_message=self.continue_final_message,
            add_special_tokens=self.add_special_tokens,
            template_variables=self.chat_template_kwargs,
        )
        return _with_tool_choice(request, self.tool_choice)

    def _thinking(self) -> Thinking:
        switch, nested = self.thinking, self.reasoning
        enabled = _first(self.enable_thinking, nested.enabled, switch and switch.type != "disabled")
        budgets = (self.thinking_token_budget, nested.max_tokens, switch and switch.budget_tokens)
        return Thinking.of(self.reasoning_effort or nested.effort, enabled, _first(*budgets))


def _first(*values: Any) -> Any:
    return next((value for value in values if value is not None), None)


def _with_tool_choice(request: ChatRequest, choice: Any) -> ChatRequest:
    match choice:
        case "auto" | "none" | "required":
            return replace(request, tool_choice=choice)
        case {"type": "function", "function": {"name": str(name)}}:
            return request.calling(name)
        case {"allowed_tools": {"mode": "auto" | "required" as mode, "tools": list(tools)}}:
            names = {_Tool(**tool).function.name for tool in tools if isinstance(tool, dict)}
            return replace(request, tool_choice=mode, allowed_tools=names)
    raise setting_error(
        "tool_choice",
        "tool_choice must be 'none', 'auto', 'required', a function or allowed_tools "
        f"(got {choice!r:.100}).",
    )


def reasoning_fields(text: str) -> Json:
    """Clients differ on the name."""
    return {"reasoning_content": text, "reasoning": text} if text else {}


def call_fields(call: ToolCall) -> Json:
    function = {"name": call.name, "arguments": call.arguments}
    return {"id": call.id, "type": "function", "function": function}


def assistant_message(text: str, reasoning: str, calls: Sequence[ToolCall]) -> Json:
    message = {"role": "assistant", "content": text, **reasoning_fields(reasoning)}
    if calls:
        message |= {"content": text or None, "tool_calls": list(map(call_fields, calls))}
    return message
