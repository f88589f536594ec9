"""A request to chat, in no API's spelling."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, get_args

Json = dict[str, Any]
Role = Literal["system", "user", "assistant", "tool"]
Effort = Literal["minimal", "low", "medium", "high", "xhigh", "max"]
EFFORTS: tuple[Effort, ...] = get_args(Effort)

MAX_MESSAGES = 4096
MAX_TOOLS = 512


@dataclass(frozen=True)
class Image:
    data: bytes = field(repr=False)
    """A PNG, JPEG, WebP or GIF file, not yet decoded."""


Part = str | Image


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: str
    """A JSON object's text."""


@dataclass(frozen=True)
class Message:
    role: Role
    content: Sequence[Part] = ()
    """Neighbouring texts are joined by line breaks."""
    reasoning: str = ""
    tool_calls: Sequence[ToolCall] = ()
    tool_call_id: str | None = None
    name: str | None = None


def no_parameters() -> Json:
    return {"type": "object", "properties": {}}


@dataclass(frozen=True)
class Tool:
    name: str
    description: str = ""
    parameters: Json = field(default_factory=no_parameters)
    strict: bool = False
    """Whether a call's arguments are held to the schema even if no call is required."""
    deferred: bool = False
    """A message describes it, so the template does not list it."""

    @property
    def definition(self) -> Json:
        """What the model is shown."""
        return {"name": self.name, "description": self.description, "parameters": self.parameters}


@dataclass(frozen=True)
class JsonFormat:
    schema: Json
    strict: bool = False
    """Refuse a keyword that cannot be enforced, instead of ignoring it."""


@dataclass(frozen=True)
class Thinking:
    """None leaves a choice to the model's template."""

    enabled: bool | None = None
    effort: Effort | None = None
    budget: int | None = None
    """After this many tokens, the reasoning is closed."""

    @classmethod
    def of(
        cls,
        effort: Effort | Literal["none"] | None,
        enabled: bool | None = None,
        budget: int | None = None,
    ) -> Thinking:
        """The effort `none` turns thinking off."""
        return cls(False) if effort == "none" else cls(enabled, effort, budget)


@dataclass(frozen=True)
class ChatRequest:
    messages: Sequence[Message]
    tools: Sequence[Tool] = ()
    tool_choice: Literal["auto", "none", "required"] = "auto"
    allowed_tools: Collection[str] | None = None
    """The model is shown all tools, and may call only these."""
    parallel_tool_calls: bool = True
    json_format: JsonFormat | None = None
    thinking: Thinking = Thinking()
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    add_special_tokens: bool = False
    template_variables: Mapping[str, Any] = field(default_factory=dict)

    def calling(self, name: str) -> ChatRequest:
        """The answer must be one call to that tool."""
        only = {name}
        return replace(self, tool_choice="required", allowed_tools=only, parallel_tool_calls=False)
