"""From a `ChatRequest` to the text of its prompt."""

from __future__ import annotations

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import groupby
from typing import Any

from raysharded.chat.history import arrange, joined, mend
from raysharded.chat.messages import (
    EFFORTS,
    ChatRequest,
    Image,
    Json,
    Message,
    Part,
    Thinking,
    Tool,
    ToolCall,
)
from raysharded.chat.parsers import find_convention
from raysharded.chat.template_traits import SWITCHES, TemplateTraits, template_traits
from raysharded.config import setting_error
from raysharded.errors import InputError
from raysharded.tokenization.chat_template import Chat
from raysharded.tokenization.prompts import PromptReader, Rendered

_LEVELS = ("none", *EFFORTS)


def render(reader: PromptReader, request: ChatRequest) -> tuple[Rendered, list[Image]]:
    """Also the images, in the order of their placeholders."""
    called = any(message.tool_calls or message.role == "tool" for message in request.messages)
    uses_tools = called or _listed_tools(request)
    if uses_tools and not find_convention(reader).has_tools and reader.format.chat_templates:
        # The template would leave them out without a word.
        raise setting_error(
            "tools",
            "This model's chat template has no tool calls in a known format. Name another with "
            "--chat-template.",
        )
    return fill_template(reader, request)


def fill_template(reader: PromptReader, request: ChatRequest) -> tuple[Rendered, list[Image]]:
    """As `render`, whether or not the model's calls can be parsed."""
    traits, convention = template_traits(reader), find_convention(reader)
    messages, tools = request.messages, _listed_tools(request)
    describes_tools = bool(tools) and convention.has_tools and not traits.shows_tools
    if describes_tools:
        messages = _with_tools_described(messages, tools)
    messages = arrange(messages, traits, convention)
    images = [part for each in messages for part in each.content if isinstance(part, Image)]
    if images and isinstance(reader.images, str):
        raise InputError(reader.images)
    chat = Chat(
        [_message(message, traits) for message in messages],
        [_tool(tool, traits) for tool in tools],
        add_generation_prompt=request.add_generation_prompt and not request.continue_final_message,
        continue_final_message=request.continue_final_message,
        variables=_variables(request, traits),
    )
    text, add_special_tokens = reader.render_chat(chat)
    return Rendered(text, add_special_tokens or request.add_special_tokens), images


def _listed_tools(request: ChatRequest) -> list[Tool]:
    tools = () if request.tool_choice == "none" else request.tools
    return [tool for tool in tools if not tool.deferred]


def _with_tools_described(messages: Sequence[Message], tools: Sequence[Tool]) -> list[Message]:
    """For templates that write calls but leave the tools to the system prompt, as DeepSeek's."""
    text = "## Tools\nYou can call these tools." + "".join(
        f"\n\n### {tool.name}\nDescription: {tool.description}\n\n"
        f"Parameters: {json.dumps(tool.parameters, ensure_ascii=False)}"
        for tool in tools
    )
    if messages[0].role == "system":
        return [joined(messages[0], [text]), *messages[1:]]
    return [Message("system", [text]), *messages]


def _message(message: Message, traits: TemplateTraits) -> Json:
    content, reasoning = _content(message.content), message.reasoning
    if content and reasoning and message.tool_calls and not traits.text_beside_reasoning:
        content, reasoning = "", f"{reasoning}\n{content}"
    fields = {
        traits.reasoning_key: reasoning,
        "tool_calls": [_call(call, traits) for call in message.tool_calls],
        "tool_call_id": message.tool_call_id,
        "name": message.name,
    }
    return {"role": message.role, "content": content} | {k: v for k, v in fields.items() if v}


def _content(parts: Sequence[Part]) -> str | list[Json]:
    """A string unless there are images, since many templates take nothing else."""
    content: list[Json] = []
    for is_text, group in groupby(parts, lambda part: isinstance(part, str)):
        if is_text:
            content.append({"type": "text", "text": "\n".join(map(str, group))})
        else:
            content += [{"type": "image"} for _ in group]
    if all("text" in part for part in content):
        return "".join(part["text"] for part in content)
    return content


def _call(call: ToolCall, traits: TemplateTraits) -> Json:
    text = call.arguments or "{}"
    function = {"name": call.name, "arguments": text if traits.arguments_as_text else _object(text)}
    return {"id": call.id, "type": "function", "function": function}


def _object(arguments: str) -> Json:
    """A client may send back a call that was cut off, and could never recover from a refusal."""
    with suppress(ValueError, RecursionError):
        if isinstance(value := json.loads(arguments), dict | None):
            # An escape may stand for half a surrogate pair.
            return json.loads(mend(json.dumps(value or {}, ensure_ascii=False)))
    return {"invalid_json": arguments}


def _tool(tool: Tool, traits: TemplateTraits) -> Json:
    parameters = tool.parameters if traits.any_default else _with_text_defaults(tool.parameters)
    return {"type": "function", "function": tool.definition | {"parameters": parameters}}


def _with_text_defaults(schema: Any) -> Any:
    if not isinstance(schema, dict):
        return schema
    schema = {key: _with_text_defaults(value) for key, value in schema.items()}
    chooses = isinstance(schema.get("enum") or schema.get("oneOf"), list)
    if chooses and not isinstance(schema.get("default", ""), str):
        schema["default"] = json.dumps(schema["default"])
    return schema


def asked_thinking(request: ChatRequest) -> Thinking:
    """Clients also ask by a template's variables, which need not be this template's. Those win."""
    given, thinking = request.template_variables, request.thinking
    if (effort := given.get("reasoning_effort")) in _LEVELS:
        thinking = Thinking.of(effort, budget=thinking.budget)
    switches = (given[name] for name in SWITCHES if isinstance(given.get(name), bool))
    return replace(thinking, enabled=next(switches, thinking.enabled))


def _variables(request: ChatRequest, traits: TemplateTraits) -> Json:
    return {**request.template_variables, **_thinking_variables(asked_thinking(request), traits)}


def _thinking_variables(thinking: Thinking, traits: TemplateTraits) -> Json:
    enabled = True if thinking.enabled is None and thinking.effort else thinking.enabled
    if enabled is None:
        return {}
    variables: Json = dict.fromkeys(traits.switches, enabled)
    # Some templates have no switch, and think only if they are given an effort.
    unswitched = "high" if "none" in traits.efforts and not traits.switches else None
    effort = (thinking.effort or unswitched) if enabled else "none"
    if effort and traits.efforts:
        levels = [each for each in traits.efforts if not enabled or each != "none"]
        variables["reasoning_effort"] = _nearest(effort, levels)
    return variables


def _nearest(effort: str, levels: Sequence[str]) -> str:
    """Of two that are as near, the higher."""
    return min(reversed(levels), key=lambda each: abs(_LEVELS.index(each) - _LEVELS.index(effort)))
