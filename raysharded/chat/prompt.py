"""From a `ChatRequest` to its tokens, and to the rules for its answer."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass

from raysharded.chat.images import place_images
from raysharded.chat.messages import MAX_MESSAGES, MAX_TOOLS, ChatRequest, Image, Tool
from raysharded.chat.parsers import AnswerRules, Convention, find_convention
from raysharded.chat.rendering import asked_thinking, render
from raysharded.config import setting_error
from raysharded.engine.grammar import Constraint, json_rule
from raysharded.tokenization.images import PromptImage
from raysharded.tokenization.prompts import PromptReader

_TOOL_NAME = re.compile(r"[\w.:-]{1,128}")


@dataclass(frozen=True)
class AnswerFormat:
    """How to read an answer."""

    convention: Convention
    tools: Sequence[Tool]
    """Those that the model may call."""
    parallel_tool_calls: bool
    thinking_budget: int | None


@dataclass(frozen=True)
class ChatPrompt:
    tokens: list[int]
    images: tuple[PromptImage, ...]
    answer_format: AnswerFormat
    constraint: Constraint | None
    continues_text: bool


def read_chat(reader: PromptReader, request: ChatRequest, room: int = 1) -> ChatPrompt:
    """`room` tokens of the context must remain for the answer."""
    check(request)
    rendered, files = render(reader, request)
    tokens, images = place_images(reader, reader.read_rendered(rendered, room), files, room)

    convention, tools, constraint = find_convention(reader), _callable_tools(request), None
    wanted, required = request.json_format, request.tool_choice == "required"
    continues = request.continue_final_message
    if wanted or required or any(tool.strict for tool in tools):
        answer = json_rule(wanted.schema, wanted.strict) if wanted else None
        rules = AnswerRules(tools, required, request.parallel_tool_calls, answer)
        constraint = convention.constraint(reader.need_tokenizer(), tokens, rules, continues)
    # A model whose template has no switch then has its reasoning closed at once.
    budget = 0 if (thinking := asked_thinking(request)).enabled is False else thinking.budget
    answer_format = AnswerFormat(convention, tools, request.parallel_tool_calls, budget)
    return ChatPrompt(tokens, images, answer_format, constraint, continues)


def check(request: ChatRequest) -> None:
    messages, tools = request.messages, request.tools
    if not 0 < len(messages) <= MAX_MESSAGES:
        raise setting_error("messages", f"A chat has 1 to {MAX_MESSAGES} messages.")
    if sum(len(message.tool_calls) for message in messages) > MAX_MESSAGES:
        raise setting_error("messages", f"The messages hold over {MAX_MESSAGES} tool calls.")
    for message in messages:
        if message.role not in ("user", "tool") and Image in map(type, message.content):
            raise setting_error("messages", f"A {message.role} message cannot hold an image.")
    if len(tools) > MAX_TOOLS:
        raise setting_error("tools", f"A request may have at most {MAX_TOOLS} tools.")
    names: set[str] = set()
    for tool in tools:
        if not _TOOL_NAME.fullmatch(tool.name):
            problem = "has not 1 to 128 letters, digits and '_.:-' as its name"
        elif tool.name in names:
            problem = "has the same name as another"
        elif tool.parameters.get("type", "object") != "object":
            problem = "must take the schema of an object as its parameters"
        else:
            names.add(tool.name)
            continue
        raise setting_error("tools", f"The tool {tool.name!r:.140} {problem}.")
    for name in request.allowed_tools or ():
        if name not in names:
            raise setting_error("tool_choice", f"tool_choice names an unknown tool, {name!r:.140}.")
    if request.tool_choice == "required" and not _callable_tools(request):
        raise setting_error("tool_choice", "tool_choice requires a call, but there is no tool.")


def _callable_tools(request: ChatRequest) -> list[Tool]:
    allowed = () if request.tool_choice == "none" else request.allowed_tools
    return [tool for tool in request.tools if allowed is None or tool.name in allowed]
