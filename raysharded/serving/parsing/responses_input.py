"""From the `input` items of `/v1/responses` to messages."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby
from typing import Any, Literal

from pydantic import Field, StrictStr

from raysharded.chat import images
from raysharded.chat.messages import Json, Message, Part, ToolCall
from raysharded.config import setting_error
from raysharded.config.bodies import EchoedBody
from raysharded.errors import InputError
from raysharded.serving.parsing.hidden_reasoning import reveal_reasoning
from raysharded.serving.parsing.responses_tools import SEARCH, Toolset, function_name, wrap_input

STATELESS = "This server stores no responses. Send the whole conversation as input."

# What hosted tools did in a conversation that began with another provider.
_HOSTED_ITEMS = (
    *("web_search_call", "file_search_call", "code_interpreter_call", "image_generation_call"),
    *("mcp_list_tools", "mcp_call"),
)


class _Message(EchoedBody):
    role: Literal["system", "developer", "user", "assistant"]
    content: Any


class _ReasoningPart(EchoedBody):
    text: StrictStr


class _Reasoning(EchoedBody):
    content: list[_ReasoningPart] = Field(default_factory=list, max_length=1024)
    summary: list[_ReasoningPart] = Field(default_factory=list, max_length=1024)
    encrypted_content: StrictStr = ""

    def read(self) -> str:
        content, summary = ([part.text for part in each] for each in (self.content, self.summary))
        return "".join(content) or reveal_reasoning(self.encrypted_content) or "\n\n".join(summary)


class _Call(EchoedBody):
    call_id: StrictStr
    name: StrictStr
    namespace: StrictStr | None = None

    def message(self, arguments: str) -> Message:
        call = ToolCall(self.call_id, function_name(self.name, self.namespace), arguments)
        return Message("assistant", tool_calls=[call])


class _FunctionCall(_Call):
    arguments: StrictStr


class _CustomCall(_Call):
    input: StrictStr


class _SearchCall(_Call):
    name: StrictStr = SEARCH
    arguments: Json


class _Output(EchoedBody):
    call_id: StrictStr | None = None
    output: Any


class _Tools(EchoedBody):
    call_id: StrictStr | None = None
    tools: list[Any]

    def load(self, toolset: Toolset) -> Message | None:
        """The result of the search, if the model asked for one."""
        asked = bool(self.call_id)
        tools = [t for tool in self.tools for t in toolset.add(tool, found=True, described=asked)]
        lines = [json.dumps(tool.definition, ensure_ascii=False) for tool in tools]
        text = ["You can now call these tools.", *lines] if tools else ["No tool was found."]
        return Message("tool", text, tool_call_id=self.call_id) if asked else None


@contextmanager
def naming(field: str, index: int) -> Iterator[None]:
    """Errors then say which entry of a list they are about."""
    try:
        yield
    except InputError as error:
        raise setting_error(field, f"{field}[{index}]: {error}") from None


def read_input(items: Sequence[Any], toolset: Toolset) -> list[Message]:
    """Tools that the items define are added to `toolset`."""
    pieces, messages = list[Message | None](), list[Message]()
    for index, item in enumerate(items):
        with naming("input", index):
            pieces.append(_read_item(item, toolset))
    for role, group in groupby(filter(None, pieces), lambda piece: piece.role):
        run = list(group)
        messages += [_one_turn(run)] if role == "assistant" else run
    return messages


def _one_turn(pieces: list[Message]) -> Message:
    return Message(
        "assistant",
        [part for piece in pieces for part in piece.content if part],
        "\n\n".join(piece.reasoning for piece in pieces if piece.reasoning),
        [call for piece in pieces for call in piece.tool_calls],
    )


def _read_item(item: Any, toolset: Toolset) -> Message | None:
    if not isinstance(item, dict):
        raise InputError(f"An item must be an object (got {item!r:.60}).")
    is_reference = "id" in item and "role" not in item
    match kind := item.get("type") or ("item_reference" if is_reference else "message"):
        case "message":
            given = _Message(**item)
            role = "system" if given.role == "developer" else given.role
            return Message(role, _parts(given.content))
        case "reasoning":
            text = _Reasoning(**item).read()
            return Message("assistant", reasoning=text) if text else None
        case "function_call":
            return (call := _FunctionCall(**item)).message(call.arguments)
        case "custom_tool_call":
            return (custom := _CustomCall(**item)).message(wrap_input(custom.input))
        case "function_call_output" | "custom_tool_call_output":
            result = _Output(**item)
            return Message("tool", _parts(result.output), tool_call_id=result.call_id)
        # A search without a call's id was hosted.
        case "tool_search_call" if item.get("call_id"):
            search = _SearchCall(**item)
            return search.message(json.dumps(search.arguments, ensure_ascii=False))
        case "tool_search_output" | "additional_tools":
            return _Tools(**item).load(toolset)
        case "item_reference":
            raise InputError(f"An item cannot be given by its id. {STATELESS}")
        case _ if kind in (*_HOSTED_ITEMS, "tool_search_call"):
            return None
    raise InputError(f"Items of the type {kind!r:.60} are not supported.")


def _parts(content: Any) -> list[Part]:
    if not isinstance(content, str | list):
        raise InputError(f"Content must be a string or a list of parts (got {content!r:.60}).")
    return [content] if isinstance(content, str) else list(map(_part, content))


def _part(part: Any) -> Part:
    match part:
        case {"type": "input_text" | "output_text" | "text", "text": str(text)}:
            return text
        case {"type": "refusal", "refusal": str(text)}:
            return text
        case {"type": "input_image", "image_url": str(url)}:
            return images.from_url(url)
    raise InputError(
        f"A part must be text, or an input_image with a data URL as image_url (got {part!r:.80})."
    )
