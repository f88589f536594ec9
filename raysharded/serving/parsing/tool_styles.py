"""The two ways in which models write tool calls: how to read each, and how to enforce it."""

from __future__ import annotations

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

from raysharded.errors import InputError
from raysharded.tokenization.chat_template import Chat
from raysharded.tokenization.prompts import PromptReader

_OPEN, _CLOSE = "<tool_call>", "</tool_call>"
_JSON = json.JSONDecoder(strict=False)
_SEPARATORS = re.compile(r"[\s;]*")


class Call(NamedTuple):
    name: str
    arguments: str


class CallReader(ABC):
    """Splits a streamed answer into content and tool calls, the same however it is chunked.

    Whatever is not a whole call to one of the tools stays content.
    """

    def __init__(self, names: Collection[str]) -> None:
        self._names, self._held = names, ""

    @abstractmethod
    def add(self, text: str, last: bool) -> tuple[str, list[Call]]: ...

    def _calls(self, text: str, position: int) -> tuple[list[Call], int]:
        """Those that follow each other from there, and where they and their blanks end."""
        calls: list[Call] = []
        while True:
            position = _SEPARATORS.match(text, position).end()  # type: ignore[union-attr]
            try:
                call, end = _JSON.raw_decode(text, position)
                name, arguments = call["name"], call.get("arguments", call.get("parameters")) or {}
                arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
                if name not in self._names or not isinstance(arguments, dict):
                    return calls, position
                calls.append(Call(name, json.dumps(arguments, ensure_ascii=False, allow_nan=False)))
            except (ValueError, TypeError, KeyError, RecursionError):
                return calls, position
            position = end


class _TaggedReader(CallReader):
    """Blanks beside a call belong to it."""

    _after_call = False

    def add(self, text: str, last: bool) -> tuple[str, list[Call]]:
        may_close = last or _CLOSE in self._held[1 - len(_CLOSE) :] + text
        content, calls, text = "", [], self._held + text
        while may_close and (found := self._first_calls(text, last)):
            content += self._content(text[: found[0]].rstrip())
            calls += found[1]
            text, self._after_call = text[found[2] :], True
        sure = text
        if not last:
            partial = next(n for n in range(len(_OPEN), -1, -1) if text.endswith(_OPEN[:n]))
            sure = text[: len(text) - partial].partition(_OPEN)[0].rstrip()
        self._held = text[len(sure) :]
        return content + self._content(sure), calls

    def _content(self, text: str) -> str:
        text = text.lstrip() if self._after_call else text
        self._after_call = self._after_call and not text
        return text

    def _first_calls(self, text: str, last: bool) -> tuple[int, list[Call], int] | None:
        """With where their tags begin and end. At the very end, the closing one may be missing."""
        for tag in re.finditer(_OPEN + r"(?=\s*\{)", text):
            calls, end = self._calls(text, tag.end())
            if calls and (text.startswith(_CLOSE, end) or (last and end == len(text))):
                return tag.start(), calls, end + len(_CLOSE)
        return None


class _BareReader(CallReader):
    """An answer that begins with a brace is held back until it is known what it is."""

    _is_prose = False

    def add(self, text: str, last: bool) -> tuple[str, list[Call]]:
        text = self._held + text
        self._is_prose = self._is_prose or text.lstrip()[:1] not in ("", "{")
        if not (last or self._is_prose):
            self._held = text
            return "", []
        self._held = ""
        calls, end = ([], 0) if self._is_prose else self._calls(text, 0)
        return ("", calls) if calls and end == len(text) else (text, [])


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
        named: Mapping[str, int],
        asides: Collection[int],
    ) -> str:
        """In llguidance's Lark. `tools` has the rule for each one's arguments.

        Unless a call is `required`, the model may write what the rule `answer` allows, or any text.
        `named` has the tokens that go by their id, and `asides` those of them that a text may hold.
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
            ids = [named.get(tag) for tag in self.tags]
            opening, closing = (
                json.dumps(tag) if token is None else f"<[{token}]>"
                for tag, token in zip(self.tags, ids, strict=True)
            )
            rules["body"] = rf'"\n" call "\n" {closing}'
            rules["rest"] = rf'body ("\n" {opening} body)*' if several else "body"
            rules |= {"calls": f"{opening} rest", "TEXT": "/(?s:.*)/"}
            if not required and not answer and ids[0] is None:
                # A lazy lexeme ends at the first tag.
                rules |= {"lead[lazy]": f"TEXT {opening}", "calls": "lead rest"}
            elif not required and not answer:
                others = ",".join(str(token) for token in asides if token not in ids)
                rules["answer"] = f"TEXT? (<[{others}]> TEXT?)*" if others else "TEXT?"
                rules["calls"] = f"answer {opening} rest"
        rules["start"] = "calls" if required else "calls | answer"
        return "\n".join(f"{name}: {rule}" for name, rule in rules.items())


HERMES = ToolStyle(_TaggedReader, "arguments", (_OPEN, _CLOSE))
LLAMA = ToolStyle(_BareReader, "parameters", ())


@lru_cache(maxsize=64)
def find_style(reader: PromptReader) -> ToolStyle | None:
    """Detected by rendering a call, since other styles share the tags but not the JSON."""
    function: dict[str, Any] = {"name": "probe", "description": "A probe."}
    tool = {**function, "parameters": {"type": "object", "properties": {}}}
    call = {"id": "0" * 9, "type": "function", "function": {"name": "probe", "arguments": {"x": 1}}}
    messages: list[dict[str, Any]] = [
        {"role": "user", "content": "Go."},
        {"role": "assistant", "content": "", "tool_calls": [call]},
    ]
    with suppress(InputError):
        text, _ = reader.render_chat(
            Chat(messages, [{"type": "function", "function": tool}], False)
        )
        dense = "".join(text.split())
        if _OPEN + '{"name":"probe","arguments":{"x":1}}' + _CLOSE in dense:
            return HERMES
        if '{"name":"probe","parameters":{"x":1}}' in dense:
            return LLAMA
    return None
