"""A row's conversation as the request that a client would send to serving."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, cast

from raysharded.chat.messages import ChatRequest, Json, Message, Tool, ToolCall, no_parameters
from raysharded.chat.parsers import find_convention
from raysharded.chat.rendering import fill_template
from raysharded.errors import InputError
from raysharded.tokenization.prompts import PromptReader, Rendered
from raysharded.training.reasoning import find_markup, with_reasoning_apart

_SCHEMA_FIELDS = ("parameters", "input_schema", "inputSchema", "arguments")


def chat_request(
    reader: PromptReader,
    messages: Sequence[Mapping[str, Any]],
    tools: Sequence[Any] | None = None,
    variables: Mapping[str, Any] | None = None,
) -> ChatRequest:
    """`messages` are as `read_messages` gives them. Each keeps its place."""
    read = _with_call_ids([_message(reader, message) for message in messages])
    return ChatRequest(read, read_tools(tools), template_variables=variables or {})


def render_request(reader: PromptReader, request: ChatRequest) -> Rendered:
    """Unlike serving, training takes calls in a format that no parser knows."""
    rendered, _ = fill_template(reader, request)
    called = any(message.tool_calls for message in request.messages)
    unknown = called and not find_convention(reader).has_tools
    if unknown and fill_template(reader, _with_other_calls(request))[0] == rendered:
        raise InputError(
            "The model's chat template leaves this row's tool calls out. Name another with "
            "--chat-template."
        )
    return rendered


def _with_other_calls(request: ChatRequest) -> ChatRequest:
    messages = [
        replace(each, tool_calls=[replace(call, name=f"{call.name}_") for call in each.tool_calls])
        for each in request.messages
    ]
    return replace(request, messages=messages)


def without_end(reader: PromptReader, answer: str) -> str:
    """Datasets often spell out the end token, which would otherwise be learned as text."""
    tokenizer, stripped = reader.need_tokenizer(), answer.rstrip()
    for token in reader.end_tokens & tokenizer.special_tokens:
        if stripped.endswith(end := tokenizer.piece(token)):
            return stripped.removesuffix(end)
    return answer


def _message(reader: PromptReader, given: Mapping[str, Any]) -> Message:
    is_answer = given["role"] == "assistant"
    message = Message(
        given["role"],
        [without_end(reader, given["content"]) if is_answer else given["content"]],
        given.get("reasoning_content", ""),
        list(map(_call, given.get("tool_calls", ()))),
        given.get("tool_call_id"),
        given.get("name"),
    )
    return with_reasoning_apart(message, *find_markup(reader).in_content) if is_answer else message


def _call(call: Mapping[str, Any]) -> ToolCall:
    name, arguments = call["function"].get("name"), call["function"]["arguments"]
    if not (name and isinstance(name, str)):
        raise InputError(f"The tool call {call!r:.60} has no name.")
    with suppress(TypeError, ValueError, RecursionError):
        if isinstance(arguments, dict | None):
            text = json.dumps(arguments or {}, ensure_ascii=False)
            return ToolCall(str(call.get("id") or ""), name, text)
    raise InputError(f"The arguments of {name} are not a JSON object: {arguments!r:.60}.")


def _with_call_ids(messages: list[Message]) -> list[Message]:
    """Serving gives each call an id, by which templates find the tool that a result is from.

    A result without one answers the first open call of its name, or else the first open call.
    """
    named, waiting = [], list[ToolCall]()
    for place, message in enumerate(messages):
        if message.tool_calls:
            waiting = [
                replace(call, id=call.id or f"call_{place}_{number}")
                for number, call in enumerate(message.tool_calls)
            ]
            message = replace(message, tool_calls=tuple(waiting))
        elif message.role == "tool" and waiting:
            id_, name = message.tool_call_id, message.name
            call = min(waiting, key=lambda call: (call.id != id_, call.name != name))
            waiting.remove(call)
            message = replace(message, tool_call_id=call.id)
        named.append(message)
    return named


def read_tools(given: Sequence[Any] | None) -> list[Tool]:
    """As in serving, the model is not shown a hosted tool, such as a code interpreter."""
    return [_tool(tool) for tool in map(_decoded, given or ()) if not _is_hosted(tool)]


def _is_hosted(tool: Any) -> bool:
    is_typed = isinstance(tool, Mapping) and tool.get("type") not in (None, "function")
    return is_typed and not (tool.get("name") or tool.get("function"))


def _tool(tool: Any) -> Tool:
    """From OpenAI's definition, or from its function alone. Some datasets list the parameters."""
    function = tool.get("function", tool) if isinstance(tool, Mapping) else None
    if not (isinstance(function, Mapping) and isinstance(name := function.get("name"), str)):
        raise InputError(f"The tool {tool!r:.60} is not a function with a name.")
    schemas = (function[key] for key in _SCHEMA_FIELDS if function.get(key) not in (None, "", []))
    schema = _decoded(next(schemas, no_parameters()))
    if not isinstance(schema, dict | list):
        raise InputError(f"The parameters of the tool {name} are not a JSON schema.")
    return Tool(name, str(function.get("description") or ""), cast(Json, schema))


def _decoded(value: Any) -> Any:
    """Tables often hold an object as JSON text."""
    with suppress(ValueError, RecursionError):
        return json.loads(value) if isinstance(value, str) else value
    return value
