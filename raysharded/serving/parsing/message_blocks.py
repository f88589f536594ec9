"""The content blocks and tools of Anthropic's Messages API, as the chat core's."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from pydantic import Field, StrictStr

from raysharded.chat import images
from raysharded.chat.messages import Json, Message, Part, Tool, ToolCall
from raysharded.config import setting_error
from raysharded.config.bodies import OpenBody
from raysharded.errors import InputError
from raysharded.serving.parsing.hidden_reasoning import reveal_reasoning
from raysharded.tokenization.prompts import PromptReader

# These run on Anthropic's servers.
_SERVER_TOOL = re.compile(r"(web_search|web_fetch|code_execution|tool_search_tool|advisor)_\w+")
_SERVER_BLOCK = re.compile(r"(server|mcp)_tool_use|\w+_tool_result")


class ToolDefinition(OpenBody):
    without_effect = frozenset(
        (
            *("cache_control", "eager_input_streaming"),
            *("max_uses", "allowed_domains", "blocked_domains", "user_location"),
        )
    )

    type: StrictStr = "custom"
    name: StrictStr = ""
    description: StrictStr = ""
    input_schema: Json | None = None
    input_examples: list[Json] = Field(default_factory=list, fail_fast=True)
    strict: bool = False
    defer_loading: bool = False
    allowed_callers: list[StrictStr] = Field(["direct"], fail_fast=True)

    def read(self) -> Tool | None:
        """None for one that only Anthropic's servers could run or call."""
        if _SERVER_TOOL.fullmatch(self.type) or "direct" not in self.allowed_callers:
            return None
        if self.type != "custom":
            raise setting_error(
                "tools",
                f"Only Claude knows tools of the type {self.type!r:.80}. Leave the type out, and "
                "give a description and an input_schema.",
            )
        if self.input_schema is None:
            raise setting_error("tools", f"The tool {self.name!r:.140} needs an input_schema.")
        examples = (f"Example input: {_dump(example)}" for example in self.input_examples)
        description = "\n".join([self.description, *examples])
        return Tool(self.name, description, self.input_schema, self.strict, self.defer_loading)


class BlockReader:
    """Reads a conversation in order, and notes which tools it loads and removes."""

    def __init__(self, definitions: Sequence[ToolDefinition], model: PromptReader) -> None:
        self._model = model
        tools = list(filter(None, (definition.read() for definition in definitions)))
        if any(definition.type.startswith("tool_search_tool") for definition in definitions):
            # That search is left out, so nothing would ever load them.
            tools = [replace(tool, deferred=False) for tool in tools]
        self._tools = {tool.name: tool for tool in tools}
        if len(self._tools) < len(tools):
            raise setting_error("tools", "Two tools have the same name.")
        self._loaded, self._removed = set[str](), set[str]()

    def tools(self, chosen: str | None) -> tuple[list[Tool], set[str]]:
        """After the messages are read: the tools, and the names of those that may be called."""
        tools = [
            tool if tool.name in self._loaded else replace(tool, deferred=False)
            for tool in self._tools.values()
            if not tool.deferred or tool.name in self._loaded or tool.name == chosen
        ]
        return tools, {tool.name for tool in tools} - self._removed

    def system(self, blocks: list[Any]) -> Iterator[Message]:
        parts: list[Part] = []
        for block in blocks:
            match block:
                case {"type": "tool_addition", "tool": {"definition": dict(definition)}}:
                    parts += self._define(ToolDefinition(**definition).read())
                case {"type": "tool_addition", "tool": {"name": str(name)}}:
                    parts.append(self._load(name))
                case {"type": "tool_removal", "tool": {"name": str(name)}}:
                    self._removed.add(name)
                    parts.append(f"The tool {name} is no longer available.")
                case _:
                    parts += self._parts(block)
        if any(parts):
            yield Message("system", parts)

    def user(self, blocks: list[Any]) -> Iterator[Message]:
        """Results come first, as templates expect them right after the calls."""
        parts: list[Part] = []
        for block in blocks:
            match block:
                case {"type": "tool_result", "tool_use_id": str(call_id)}:
                    failed = block.get("is_error") or block.get("status") == "failed"
                    result = self._nested(block.get("content"))
                    content = ["Error:", *result] if failed else result
                    yield Message("tool", content, tool_call_id=call_id)
                case _:
                    parts += self._parts(block)
        if parts or not blocks:
            yield Message("user", parts)

    def assistant(self, blocks: list[Any]) -> Iterator[Message]:
        parts, reasoning, calls = list[Part](), list[str](), list[ToolCall]()
        for block in blocks:
            match block:
                case {"type": "thinking", "thinking": str(text)}:
                    reasoning.append(text or reveal_reasoning(block.get("signature")))
                case {"type": "tool_use", "id": str(call_id), "name": str(name), "input": dict()}:
                    calls.append(ToolCall(call_id, name, _dump(block["input"])))
                case {"type": str(kind)} if kind == "redacted_thinking" or _SERVER_BLOCK.fullmatch(
                    kind
                ):
                    pass  # From a turn of Claude's. Only Anthropic's servers can read these.
                case _:
                    parts += self._parts(block)
        yield Message("assistant", parts, "\n".join(filter(None, reasoning)), calls)

    def _nested(self, content: Any) -> list[Part]:
        return [part for block in as_blocks(content) for part in self._parts(block)]

    def _parts(self, block: Any) -> list[Part]:
        match block:
            case {"type": "text", "text": str(text)}:
                return [text]
            case {"type": "image", "source": {"type": "base64", "data": str(data)}}:
                if not isinstance(self._model.images, str):
                    return [images.from_base64(data)]
                # After "Could not process", Claude Code drops the file and asks again.
                problem = f"Could not process image. {self._model.images}"
            case {"type": "tool_reference", "tool_name": str(name)}:
                return [self._load(name)]
            case {"citations": {"enabled": True}}:
                problem = "Citations are not supported."
            case {"type": "document", "source": {"type": "text", "data": str(text)}}:
                return [*_texts(block, "title", "context"), text]
            case {"type": "document", "source": {"type": "content", "content": content}}:
                return [*_texts(block, "title", "context"), *self._nested(content)]
            case {"type": "search_result", "content": content}:
                return [*_texts(block, "title", "source"), *self._nested(content)]
            case {"type": "image" | "document", "source": {"type": "url" | "file"}}:
                problem = "The server fetches no URL and keeps no files. Send the content itself."
            case {"type": "document", "source": {"type": "base64"}}:
                problem = "Could not process PDF. Send its text, or its pages as images."
            case _:
                problem = f"This block is incomplete, misplaced or unsupported: {block!r:.120}"
        raise InputError(problem)

    def _define(self, tool: Tool | None) -> list[str]:
        if tool is None:
            return []
        known = self._tools.get(tool.name)
        if known is None or known.deferred:
            self._tools[tool.name] = replace(tool, deferred=True)
            self._loaded.discard(tool.name)
        return [self._load(tool.name)]

    def _load(self, name: str) -> str:
        """A deferred tool is described where it is loaded. Among the other tools, at the start of
        the prompt, it would make the whole conversation miss the prefix cache."""
        if (tool := self._tools.get(name)) is None:
            return f"The tool {name} is not available."
        self._removed.discard(name)
        if not tool.deferred or name in self._loaded:
            return f"The tool {name} is available."
        self._loaded.add(name)
        # The form that Claude Code tells the model to expect.
        return f"<functions>\n<function>{_dump(tool.definition)}</function>\n</functions>"


def as_blocks(content: Any) -> list[Any]:
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    if not isinstance(content, list | None):
        raise InputError(f"Content must be a string or a list of blocks (got {content!r:.60}).")
    return content or []


def _texts(block: Json, *names: str) -> list[str]:
    return [text for name in names if (text := block.get(name)) and isinstance(text, str)]


def _dump(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
