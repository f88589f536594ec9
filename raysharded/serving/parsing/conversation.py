"""Chat messages and tools, and the text that a model's template makes of them."""

from __future__ import annotations

import json
from contextlib import suppress
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ConfigDict, Field, StrictStr, field_validator

from raysharded.config import setting_error
from raysharded.serving.parsing.bodies import Body, Json
from raysharded.serving.parsing.tool_styles import ToolStyle, find_style
from raysharded.tokenization.chat_template import Chat
from raysharded.tokenization.prompts import PromptReader, Rendered

MAX_MESSAGES = 4096
MAX_TOOLS = 128


def _to_text(content: Any) -> Any:
    if not isinstance(content, list):
        return content
    texts = []
    for part in content:
        kind = part.get("type") if isinstance(part, dict) else None
        if kind not in ("text", "refusal") or not isinstance(part.get(kind), str):
            raise ValueError(f"only parts of the type 'text' are supported (got {part!r:.60})")
        texts.append(part[kind])
    return "\n".join(texts)


class _Echoed(Body):
    """Clients send earlier answers back with whatever their libraries added to them."""

    model_config = ConfigDict(extra="ignore")


class CalledFunction(_Echoed):
    name: StrictStr
    arguments: StrictStr | Json = "{}"


class PastCall(_Echoed):
    id: StrictStr = ""
    type: Literal["function"] = "function"
    function: CalledFunction

    def for_template(self) -> Json:
        """Templates take arguments as a mapping, and would quote a string once more."""
        arguments = self.function.arguments or {}
        if isinstance(arguments, str):
            with suppress(ValueError, RecursionError):
                arguments = json.loads(arguments)
        return self.model_dump() | {
            "function": {"name": self.function.name, "arguments": arguments}
        }


class Message(_Echoed):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[StrictStr | None, BeforeValidator(_to_text)] = None
    name: StrictStr | None = None
    reasoning_content: StrictStr | None = None
    tool_calls: list[PastCall] = Field(default_factory=list)
    tool_call_id: StrictStr | None = None
    audio: None = None
    function_call: None = None

    def for_template(self) -> Json:
        if self.content is None and self.role != "assistant":
            raise setting_error("messages", f"A {self.role} message needs content.")
        message = self.model_dump(exclude_none=True, exclude={"tool_calls"})
        message["role"] = "system" if self.role == "developer" else self.role
        message["content"] = self.content or ""
        if self.tool_calls:
            message["tool_calls"] = [call.for_template() for call in self.tool_calls]
        return message


class Function(Body):
    name: StrictStr = Field(pattern=r"^[\w.:-]{1,128}$")
    description: StrictStr = ""
    parameters: Json = Field(default_factory=lambda: {"type": "object", "properties": {}})
    strict: bool = False

    @field_validator("parameters")
    @classmethod
    def _check_object(cls, schema: Json) -> Json:
        if schema.get("type", "object") != "object":
            raise ValueError("must be the schema of an object")
        return schema


class Tool(Body):
    type: Literal["function"]
    function: Function


class Conversation(Body):
    messages: list[Message] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    tools: list[Tool] = Field(default_factory=list, max_length=MAX_TOOLS)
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

    def render(self, reader: PromptReader, tools: list[Tool]) -> Rendered:
        continues = self.continue_final_message
        if (
            continues
            and self.add_generation_prompt
            and "add_generation_prompt" in self.model_fields_set
        ):
            raise setting_error(
                "continue_final_message",
                "continue_final_message and add_generation_prompt exclude each other.",
            )
        chat = Chat(
            [message.for_template() for message in self.messages],
            [tool.model_dump(exclude={"function": {"strict"}}) for tool in tools],
            add_generation_prompt=self.add_generation_prompt and not continues,
            continue_final_message=continues,
            variables=self.chat_template_kwargs,
        )
        if chat.uses_tools:
            need_style(reader)  # Another template would leave them out without a word.
        text, add_special_tokens = reader.render_chat(chat)
        return Rendered(text, add_special_tokens or self.add_special_tokens)


def need_style(reader: PromptReader) -> ToolStyle:
    if style := find_style(reader):
        return style
    raise setting_error(
        "tools", "This model's chat template has no tool calls in the Hermes or the Llama 3 style."
    )
