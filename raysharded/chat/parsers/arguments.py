"""Reads a call's arguments in a convention's syntax, and writes them as JSON while they come.

The readers of arguments leave out the object's last brace, so that what they wrote is not valid
JSON until the call is known to be complete.
"""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from raysharded.chat.messages import Json
from raysharded.chat.parsers.scanner import MalformedError, Reader, Scanner, Sink
from raysharded.chat.parsers.schemas import Schema, allows, reading_schema
from raysharded.chat.parsers.syntax import Parameters, Tags, pieces
from raysharded.errors import InputError

MAX_DEPTH = 100
_MAX_SCALAR = 400
_SCALAR_LETTERS = re.compile(r"[-+.0-9A-Za-z]*")
# Some templates print values as Python does.
_PYTHON = {"True": "true", "False": "false", "None": "null"}
_HEX = re.compile(r"[0-9a-fA-F]*")
_SCALAR_TEXT = re.compile(r"\s*[-+.0-9A-Za-z]*\s*")
_BRACKETS = {"object": "{", "array": "["}


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _escaped(text: str) -> str:
    return _quoted(text)[1:-1]


def load(text: str) -> Any:
    """Strictly JSON."""
    try:
        value = json.loads(text)
        json.dumps(value, ensure_ascii=False, allow_nan=False).encode()
    except (ValueError, RecursionError):
        raise MalformedError from None
    return value


class JsonReader:
    """With a `quote`, it also reads strings between two of those, and bare keys."""

    def __init__(self, scanner: Scanner, write: Sink, quote: str = "") -> None:
        self._scanner, self._write, self._quote = scanner, write, quote

    def arguments(self, depth: int = 0) -> Reader[None]:
        yield from self._scanner.expect("{")
        self._write("{")
        more = yield from self.has_first("}")
        while more:
            yield from self._key()
            yield from self._scanner.expect(":")
            self._write(": ")
            yield from self.value(depth + 1)
            more = yield from self.has_next("}")

    def value(self, depth: int = 0) -> Reader[None]:
        if depth > MAX_DEPTH:
            raise MalformedError
        yield from self._scanner.blanks()
        first = yield from self._scanner.peek("{", "[", '"', self._quote)
        if first == "{":
            yield from self.arguments(depth)
            self._write("}")
        elif first == "[":
            yield from self._array(depth)
        elif first:
            yield from self._string(first)
        else:
            word = yield from self._scanner.run(_SCALAR_LETTERS, _MAX_SCALAR)
            load(word := _PYTHON.get(word, word))
            self._write(word)

    def has_first(self, closing: str) -> Reader[bool]:
        yield from self._scanner.blanks()
        return not (yield from self._scanner.accept(closing))

    def has_next(self, closing: str) -> Reader[bool]:
        if more := (yield from self.has_first(closing)):
            yield from self._scanner.expect(",")
            self._write(", ")
        return more

    def _array(self, depth: int) -> Reader[None]:
        yield from self._scanner.expect("[")
        self._write("[")
        more = yield from self.has_first("]")
        while more:
            yield from self.value(depth + 1)
            more = yield from self.has_next("]")
        self._write("]")

    def _key(self) -> Reader[None]:
        yield from self._scanner.blanks()
        if quote := (yield from self._scanner.peek('"', self._quote)):
            yield from self._string(quote)
        elif self._quote:
            self._write(_quoted((yield from self._scanner.header(":", ",", "}", self._quote))))
        else:
            raise MalformedError

    def _string(self, quote: str) -> Reader[None]:
        scanner, stops = self._scanner, (quote, "\\") if quote == '"' else (quote,)
        yield from scanner.accept(quote)
        self._write('"')
        # Escaping mends raw line breaks, which models often leave in a JSON string.
        while (yield from scanner.until(stops, lambda text: self._write(_escaped(text)))) == "\\":
            yield from scanner.accept("\\")
            letter = yield from scanner.accept(*'"n\\/bfrtu')
            digits = (yield from scanner.run(_HEX, 4)) if letter == "u" else ""
            if not letter or (letter == "u" and len(digits) < 4):
                raise MalformedError
            self._write(f"\\{letter}{digits}")
        yield from scanner.expect(quote)
        self._write('"')


class ParameterReader:
    """`call` has the markup that begins a call, and that which follows its last parameter."""

    def __init__(
        self, scanner: Scanner, write: Sink, syntax: Parameters, call: Tags, schema: Json
    ) -> None:
        self._scanner, self._write, self._syntax, self._end = scanner, write, syntax, call.end
        self._openings = pieces(call.start)
        self._schema = Schema(schema)
        self._listed: dict[str, list[Any]] = {}
        with suppress(InputError), reading_schema():
            self._listed = self._schema.arguments()
        self._unseen = set(self._listed) - {""}

    def arguments(self) -> Reader[None]:
        scanner, syntax, separator = self._scanner, self._syntax, ""
        self._write("{")
        yield from scanner.blanks()
        while (yield from scanner.accept(syntax.start)):
            key, type_name = (yield from scanner.header(pieces(syntax.after_key)[0])), ""
            yield from scanner.expect(syntax.after_key)
            if syntax.before_type:
                key, _, type_name = key.partition(syntax.before_type)
            self._unseen.discard(key)
            self._write(f"{separator}{_quoted(key)}: ")
            yield from self._value(key, type_name)
            yield from scanner.blanks()
            separator = ", "

    def _options(self, key: str) -> list[Json]:
        with suppress(InputError), reading_schema():
            schemas = self._listed.get(key) or self._listed[""]
            if options := self._schema.options({"anyOf": schemas}):
                return options
        return self._schema.options({})

    def _value(self, key: str, type_name: str) -> Reader[None]:
        scanner, syntax, options = self._scanner, self._syntax, self._options(key)
        if syntax.own_lines:
            yield from scanner.accept("\n")
        # The model's word on the type counts where the schema leaves a choice.
        is_string = type_name == syntax.type_names.get("string")
        if type_name:
            options = [o for o in options if (o["type"] == "string") == is_string] or options
        openers = '{["' if type_name and not is_string else ""
        if all(option["type"] != "string" for option in options):
            yield from scanner.blanks()
            openers += "{["
        if (yield from scanner.peek(*openers)):
            yield from JsonReader(scanner, self._write).value()
            yield from scanner.expect(syntax.end)
        else:
            value = _RawValue(self._write, options, syntax.own_lines)
            yield from self._raw(value)
            value.close()

    def _raw(self, value: _RawValue) -> Reader[None]:
        """An end tag is part of the value unless a parameter, or the call's end, follows it."""
        scanner, syntax = self._scanner, self._syntax
        # Where values have their own lines, a forgotten end tag can be told from the next line.
        stops = (syntax.end, syntax.start, self._end) if syntax.own_lines else (syntax.end,)
        restarts: Sequence[str] = ()
        while stop := (yield from scanner.until((*stops, *restarts), value.add)):
            if stop in restarts:
                break
            if stop != syntax.end and value.at_line_start:
                unseen = (f"{syntax.start}{key}{syntax.after_key}" for key in self._unseen)
                if (yield from scanner.peek(self._end, *unseen)):
                    return
            yield from scanner.accept(stop)
            blanks = yield from scanner.blanks()
            if stop == syntax.end and (yield from scanner.peek(syntax.start, pieces(self._end)[0])):
                return
            # If a call begins after an end tag in its usual place, the model has given this one up.
            if stop == syntax.end and (value.at_line_start or not syntax.own_lines):
                restarts = self._openings
            value.add(stop + blanks)
        raise MalformedError


class _RawValue:
    """Text that is a string unless it reads as another value that the schema allows. It is held
    back only for as long as it might."""

    def __init__(self, write: Sink, options: list[Json], own_lines: bool) -> None:
        self._write, self._own_lines = write, own_lines
        self._others = [option for option in options if option["type"] != "string"]
        self._may_be_string = len(self._others) < len(options)
        self._openers = tuple(_BRACKETS[o["type"]] for o in options if o["type"] in _BRACKETS)
        self._held: list[str] = []
        self._head = ""
        self._is_string = False
        self.at_line_start = False

    def add(self, text: str) -> None:
        if self._own_lines:
            text = "\n" * self.at_line_start + text
            self.at_line_start, text = text.endswith("\n"), text.removesuffix("\n")
        if self._is_string:
            self._write(_escaped(text))
            return
        self._held.append(text)
        self._head += text[: _MAX_SCALAR - len(self._head)]
        may_be_scalar = len(self._head) < _MAX_SCALAR and _SCALAR_TEXT.fullmatch(self._head)
        if not (self._others and (may_be_scalar or self._head.startswith(self._openers))):
            self._is_string = True
            self._write('"' + _escaped("".join(self._held)))

    def close(self) -> None:
        self._write('"' if self._is_string else self._typed("".join(self._held)))

    def _typed(self, text: str) -> str:
        word = text.strip()
        with suppress(MalformedError, InputError), reading_schema():
            # "None" is more likely a word than a null where a string will do.
            word = word if self._may_be_string and word == "None" else _PYTHON.get(word, word)
            value = load(word)
            if not self._may_be_string or any(allows(o, value) for o in self._others):
                return word
        return _quoted(text)
