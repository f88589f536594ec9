"""The two ways in which models write tool calls: how to read each, and how to enforce it."""

from __future__ import annotations

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

from raysharded.checkpoint.tokenizer import Tokenizer
from raysharded.errors import InputError

_OPEN, _CLOSE = "<tool_call>", "</tool_call>"
_SEPARATORS = re.compile(r"[\s;]*")


class Call(NamedTuple):
    name: str
    arguments: str


class CallReader(ABC):
    """Parts an answer into content and calls as it grows, alike however it is cut into pieces.

    Whatever is not a whole call to one of the tools stays content.
    """

    def __init__(self, names: Collection[str]) -> None:
        self._names, self._held = names, ""

    @abstractmethod
    def add(self, text: str, last: bool) -> tuple[str, list[Call]]: ...

    def _calls(self, text: str) -> list[Call]:
        """Empty unless the text is nothing but calls."""
        calls: list[Call] = []
        position, decoder = 0, json.JSONDecoder(strict=False)
        while (blanks := _SEPARATORS.match(text, position)) and blanks.end() < len(text):
            try:
                call, position = decoder.raw_decode(text, blanks.end())
                name, arguments = call["name"], call.get("arguments", call.get("parameters", {}))
                arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
                if name not in self._names or not isinstance(arguments, dict):
                    return []
                calls.append(Call(name, json.dumps(arguments, ensure_ascii=False, allow_nan=False)))
            except (ValueError, TypeError, KeyError, RecursionError):
                return []
        return calls


class _TaggedReader(CallReader):
    """Blanks beside a call belong to it."""

    _after_call = False

    def add(self, text: str, last: bool) -> tuple[str, list[Call]]:
        content, calls, text = "", [], self._held + text
        while True:
            text = text.lstrip() if self._after_call else text
            before, tag, inside = text.partition(_OPEN)
            if not tag and not last:
                partial = next(n for n in range(len(_OPEN), -1, -1) if text.endswith(_OPEN[:n]))
                before = text[: len(text) - partial]
            if before := before if last and not tag else before.rstrip():
                content, text, self._after_call = content + before, text[len(before) :], False
            found, rest = self._closed_calls(inside, last) if tag else ([], "")
            if not found:
                self._held = "" if last else text
                return (content + text if last else content), calls
            calls += found
            text, self._after_call = rest, True

    def _closed_calls(self, text: str, last: bool) -> tuple[list[Call], str]:
        # The closing tag may also be inside an argument, or be left out at the very end.
        for tag in re.finditer(_CLOSE, text):
            if calls := self._calls(text[: tag.start()]):
                return calls, text[tag.end() :]
        return self._calls(text) if last else [], ""


class _BareReader(CallReader):
    """An answer that begins with a brace is held back until it is known what it is."""

    _is_prose = False

    def add(self, text: str, last: bool) -> tuple[str, list[Call]]:
        text = self._held + text
        self._is_prose = self._is_prose or text.lstrip()[:1] not in ("", "{")
        if not (last or self._is_prose):
            self._held = text
            return "", []
        self._held, calls = "", [] if self._is_prose else self._calls(text)
        return "" if calls else text, calls


@dataclass(frozen=True)
class ToolStyle:
    reader: type[CallReader]
    arguments_key: str
    tags: tuple[str, ...]

    def grammar(
        self,
        tools: Mapping[str, str],
        required: bool,
        several: bool,
        answer: str | None,
        special_token: Callable[[str], int | None],
    ) -> str:
        """In llguidance's Lark. `tools` has the rule for each one's arguments.

        Unless a call is `required`, the model may write what the rule `answer` allows, or any text.
        """
        rules, calls = {}, []
        for number, (name, arguments) in enumerate(tools.items()):
            head = f'{{"name": {json.dumps(name)}, "{self.arguments_key}": '
            calls.append(f'{json.dumps(head)} arguments_{number} "}}"')
            rules[f"arguments_{number}"] = arguments
        rules |= {"call": " | ".join(calls), "answer": answer or "TEXT"}
        if not self.tags:
            rules |= {"calls": "call", "TEXT": r"/[^{\s](?s:.*)/"}
        else:
            ids = [special_token(tag) for tag in self.tags]
            opening, closing = (
                json.dumps(tag) if token is None else f"<[{token}]>"
                for tag, token in zip(self.tags, ids, strict=True)
            )
            rules["body"] = rf'"\n" call "\n" {closing}'
            rules["rest"] = rf'body ("\n" {opening} body)*' if several else "body"
            rules |= {"calls": f"{opening} rest", "TEXT": "/(?s:.*)/"}
            if not required and not answer:
                # A lazy lexeme ends at the first tag. A special token is never part of a text.
                rules["lead" + "[lazy]" * (ids[0] is None)] = f"TEXT {opening}"
                rules["calls"] = "lead rest"
        rules["start"] = "calls" if required else "calls | answer"
        return "\n".join(f"{name}: {rule}" for name, rule in rules.items())


HERMES = ToolStyle(_TaggedReader, "arguments", (_OPEN, _CLOSE))
LLAMA = ToolStyle(_BareReader, "parameters", ())


@lru_cache(maxsize=4)
def find_style(tokenizer: Tokenizer) -> ToolStyle | None:
    """Told from how the template writes a call, since others share the tags but not the JSON."""
    function: dict[str, Any] = {"name": "probe", "description": "A probe."}
    tool = {**function, "parameters": {"type": "object", "properties": {}}}
    call = {"id": "0" * 9, "type": "function", "function": {"name": "probe", "arguments": {"x": 1}}}
    messages: list[dict[str, Any]] = [
        {"role": "user", "content": "Go."},
        {"role": "assistant", "content": "", "tool_calls": [call]},
    ]
    with suppress(InputError):
        text = tokenizer.render_chat(messages, [{"type": "function", "function": tool}], False)
        dense = "".join(text.split())
        if _OPEN + '{"name":"probe","arguments":{"x":1}}' + _CLOSE in dense:
            return HERMES
        if '{"name":"probe","parameters":{"x":1}}' in dense:
            return LLAMA
    return None
