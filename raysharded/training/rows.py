"""Tell each record's shape, and check it."""

from __future__ import annotations

import json
import logging
import re
from collections.abc import Mapping
from itertools import compress
from typing import Any, NamedTuple

from raysharded.errors import InputError, summary
from raysharded.training.files import ANSWER_FIELDS, LEADING_FIELDS, Record

log = logging.getLogger(__name__)

MAX_FIELD_CHARACTERS = 2**20
MAX_MESSAGES = 4096

_EXPECTED = (
    "A row needs instruction and output (and perhaps input), or messages, or conversations, or "
    "prompt and completion, or text"
)
_CONTENT_FIELDS = {"system", "history", "input", "context", "tools", *ANSWER_FIELDS}
_MESSAGE_EXTRAS = {"name", "tool_call_id", "reasoning_content"}
_ROLES = {
    **{role: role for role in ("system", "user", "assistant", "tool")},
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "bot", "model"), "assistant"),
    "human": "user",
    "developer": "system",
    "observation": "tool",
}


class Instruction(NamedTuple):
    instruction: str
    input: str
    output: str
    system: str = ""


class Pair(NamedTuple):
    prompt: str
    completion: str


class Chat(NamedTuple):
    messages: list[dict[str, Any]]
    answers: list[int]
    """The messages to learn."""
    tools: list[Any] | None
    variables: dict[str, Any] | None = None
    """For the chat template."""


class Text(NamedTuple):
    text: str


class Tokens(NamedTuple):
    ids: list[int]
    counted: list[bool]


Sample = Instruction | Pair | Chat | Text | Tokens


class Row(NamedTuple):
    where: str
    sample: Sample


def check_rows(records: list[Record]) -> list[Row]:
    if not records:
        raise InputError("The dataset has no rows.")
    rows, passed_over = [], set[str]()
    for where, given in records:
        try:
            rows.append(Row(where, _sample(fields := _Fields(given, "the row"))))
        except ValueError as error:
            raise InputError(f"{where}: {error}.") from None
        unread = (_CONTENT_FIELDS & fields.values.keys()) - fields.read
        passed_over.update(name for name in unread if fields.values[name] not in ("", []))
    if passed_over:
        log.warning("Rows of this shape have no place for: %s.", ", ".join(sorted(passed_over)))
    return rows


class _Fields:
    """Names in any case; null counts as absent."""

    def __init__(self, given: Any, what: str) -> None:
        if not isinstance(given, Mapping):
            raise ValueError(f"{what} is {given!r:.60}, not an object with fields")
        self._what, self.read = what, set[str]()
        self.values = {str(k).strip().lower(): v for k, v in given.items() if v is not None}

    def first(self, *names: str) -> str:
        """The first that is there."""
        if name := next((name for name in names if name in self.values), None):
            self.read.add(name)
            return name
        raise self.lacking(names[0])

    def lacking(self, name: str) -> ValueError:
        found = ", ".join(map(repr, self.values))[:200] or "nothing"
        advice = (
            _EXPECTED if self._what == "the row" else "It needs role and content, or from and value"
        )
        return ValueError(f"{self._what} has no {name}; it has {found}. {advice}")

    def text(
        self, *names: str, default: str | None = None, most: int | None = MAX_FIELD_CHARACTERS
    ) -> str:
        if default is not None and not self.values.keys() & names:
            return default
        value = self.values[name := self.first(*names)]
        if type(value) in (int, float):  # A spreadsheet's cell, saved as JSON.
            return "" if value != value else str(value)
        if isinstance(value, list) and value and all(_is_text_part(part) for part in value):
            value = "\n".join(part["text"] for part in value)
        if not isinstance(value, str):
            raise ValueError(f"{name} in {self._what} must be text, not {value!r:.60}")
        if most and len(value) > most:
            raise ValueError(f"{name} in {self._what} has over {most} characters")
        try:
            value.encode()
        except UnicodeEncodeError:
            raise ValueError(f"{name} in {self._what} is not valid Unicode") from None
        return value

    def listed(self, name: str) -> list[Any]:
        value = self.values[self.first(name)]
        if isinstance(value, str):  # As in a table's cell.
            try:
                value = json.loads(value)
            except (ValueError, RecursionError) as error:
                raise ValueError(f"{name} must be a list, in JSON: {summary(error)}") from None
        if not isinstance(value, list | tuple):
            raise ValueError(f"{name} must be a list, not {value!r:.60}")
        return list(value)


def _is_text_part(part: Any) -> bool:
    return isinstance(part, Mapping) and isinstance(part.get("text"), str)


def _is_turns(value: Any) -> bool:
    return isinstance(value, list) or bool(re.match(r'\[\s*\{\s*"(role|content)"', str(value)))


def _sample(row: _Fields) -> Sample:
    there = [name for name in LEADING_FIELDS if name in row.values]
    if not there:
        raise row.lacking("known fields")
    # A table of mixed shapes leaves the other shapes' cells empty.
    match leading := next((name for name in there if row.values[name] != ""), there[0]):
        case "input_ids":
            return _tokens(row)
        case "instruction":
            context = row.text("input", "context", default="")
            return Instruction(row.text(leading), context, row.text("output", "response"))
        case "prompt" if _is_turns(row.values[leading]):
            prompt = row.listed(leading)
            return _chat(row, prompt + row.listed("completion"), learn_from=len(prompt))
        case "prompt":
            return Pair(row.text(leading), row.text("completion", "response"))
        case "text" if any(row.values.get(name) for name in ANSWER_FIELDS):
            raise row.lacking("prompt for its answer")
        case "text":
            return Text(row.text(leading, most=None))
    return _chat(row, row.listed(leading), learn_from=0)


def _tokens(row: _Fields) -> Tokens:
    ids = row.listed("input_ids")
    labels = row.listed("labels") if "labels" in row.values else ids
    if not all(type(token) is int for token in ids):
        raise ValueError("input_ids must be whole numbers")
    if len(labels) != len(ids) or any(b not in (a, -100) for a, b in zip(ids, labels, strict=True)):
        raise ValueError("labels must repeat input_ids, with -100 for a token that does not count")
    mask = row.listed("attention_mask") if "attention_mask" in row.values else [1] * len(ids)
    if len(mask) != len(ids):
        raise ValueError("attention_mask must be as long as input_ids")
    counted = (label != -100 for label in compress(labels, mask))
    return Tokens(list(compress(ids, mask)), list(counted))


def _chat(row: _Fields, given: list[Any], learn_from: int) -> Chat:
    if len(given) > MAX_MESSAGES:
        raise ValueError(f"the conversation has over {MAX_MESSAGES} messages")
    system = row.text("system", default="")
    messages: list[dict[str, Any]] = [{"role": "system", "content": system}] if system else []
    answers = []
    for index, each in enumerate(given):
        fields = _Fields(each, f"message {index + 1}")
        role = _ROLES.get(stated := fields.text("role", "from").strip().lower())
        if role is None:
            raise ValueError(
                f"message {index + 1} has the role {stated!r:.40}, not system, user, "
                "assistant or tool"
            )
        calls = fields.listed("tool_calls") if "tool_calls" in fields.values else []
        content = fields.text("content", "value", default="" if calls else None)
        message = {name: fields.text(name) for name in _MESSAGE_EXTRAS & fields.values.keys()}
        wanted = index >= learn_from and fields.values.get("weight") != 0
        if role == "assistant" and messages and wanted and (content.strip() or calls):
            answers.append(len(messages))
        extra = {"tool_calls": [_call(call) for call in calls]} if calls else {}
        messages.append({**message, "role": role, "content": content, **extra})
    tools = row.listed("tools") if row.values.get("tools") else None
    return Chat(messages, answers, tools or None)


def _call(call: Any) -> dict[str, Any]:
    """Templates take arguments as a mapping, and would quote a string once more."""
    function = call.get("function") if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping):
        raise ValueError(f"the tool call {call!r:.60} has no function")
    arguments = function.get("arguments") or {}
    try:
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError):
        raise ValueError(f"a tool call's arguments are not JSON: {arguments!r:.60}") from None
    return {**call, "function": {**function, "arguments": arguments}}
