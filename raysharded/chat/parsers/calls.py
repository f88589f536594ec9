"""Reads tool calls. Whatever is not a complete call to a listed tool goes back to the text."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any

from raysharded.chat.parsers.arguments import JsonReader, ParameterReader, load
from raysharded.chat.parsers.output import Call, EventBuffer
from raysharded.chat.parsers.scanner import MAX_HEADER, MalformedError, Reader, Scanner
from raysharded.chat.parsers.syntax import (
    Calls,
    NamedCalls,
    ObjectCalls,
    Parameters,
    Tags,
    pieces,
)


class CallReader:
    def __init__(self, scanner: Scanner, output: EventBuffer, forms: Sequence[Calls]) -> None:
        self._scanner, self._output = scanner, output
        self._forms = sorted(forms, key=lambda form: -len(form.opening))
        self._start = 0
        """Where the markup began that is not yet part of a call or of the text."""

    def read(self, trigger: str) -> Reader[None]:
        """The calls that `trigger` begins, which is next. It is empty for a bare object."""
        scanner = self._scanner
        self._start = scanner.position
        yield from scanner.accept(trigger)
        yield from scanner.blanks()
        for form in self._forms:
            first, *rest = form.opening or [""]
            if first != trigger or (rest and not (yield from scanner.accept(*rest))):
                continue
            if isinstance(form, ObjectCalls):
                yield from self._objects(form)
            elif form.section:
                yield from self._section(form, form.section)
            else:
                yield from self._attempt(form)
            return
        self._settle(Call(self._output), False)

    def _settle(self, call: Call, well_formed: bool, droppable: bool = True) -> bool:
        scanner = self._scanner
        if complete := well_formed and call.tool is not None:
            call.complete()
        else:
            if scanner.ended:
                scanner.skip_rest()
            call.abandon(scanner.since(self._start), scanner.truncated and droppable)
        self._start = scanner.position
        return complete

    def _section(self, form: NamedCalls, section: Tags) -> Reader[None]:
        scanner, stops, complete = self._scanner, (form.start, section.end), True
        while True:
            noise: list[str] = []
            if complete:
                stop = yield from scanner.until(stops, noise.append, MAX_HEADER)
            else:
                stop = yield from scanner.until(stops, self._output.text.write)
                self._start = scanner.position
            yield from scanner.accept(stop or "")
            if stop != form.start:
                break
            complete = yield from self._attempt(form)
        if not complete or "".join(noise).strip():
            self._settle(Call(self._output), False)
        else:
            self._output.text.interrupt()

    def _attempt(self, form: NamedCalls) -> Reader[bool]:
        call = Call(self._output)
        try:
            yield from self._named(form, call)
        except MalformedError:
            return self._settle(call, False)
        return self._settle(call, True)

    def _named(self, form: NamedCalls, call: Call) -> Reader[None]:
        scanner, syntax = self._scanner, form.arguments
        after_name = pieces(form.after_name) or [
            syntax.start if isinstance(syntax, Parameters) else "{"
        ]
        end, *closing = pieces(form.end) or [""]
        stops = (after_name[0], form.without_arguments, end, form.opening[0])
        name = yield from scanner.header(*stops)
        if name not in self._output.tools:
            name = name.removeprefix(form.namespace)
            if form.before_id:
                name = name.rpartition(form.before_id)[0] or name
        call.set_name(name)
        if (yield from scanner.accept(form.without_arguments)):
            call.write("{")
            return
        yield from scanner.expect(form.after_name)
        if isinstance(syntax, Parameters):
            schema = call.tool.parameters if call.tool else {}
            around = Tags(form.start, form.end)
            yield from ParameterReader(scanner, call.write, syntax, around, schema).arguments()
            yield from scanner.expect(end)
        else:
            yield from JsonReader(scanner, call.write, syntax.quote).arguments()
            if end:
                yield from scanner.blanks()
                if not (yield from scanner.at_end_of_turn()):
                    yield from scanner.expect(end)
        for piece in closing:
            yield from scanner.blanks()
            yield from scanner.accept(piece)

    def _objects(self, form: ObjectCalls) -> Reader[None]:
        more = True
        while more:
            call = Call(self._output)
            try:
                yield from self._object(call)
                more = yield from self._has_next(form)
            except MalformedError:
                # Without markup, an unfinished object may just as well be the answer.
                self._settle(call, False, droppable=bool(form.start) or self._output.has_calls)
                return
            self._settle(call, True)

    def _has_next(self, form: ObjectCalls) -> Reader[bool]:
        scanner = self._scanner
        yield from scanner.blanks()
        separated = yield from scanner.accept(",", ";")
        yield from scanner.blanks()
        if (yield from scanner.peek("{")):
            return True
        if (yield from scanner.accept(form.end)) or (yield from scanner.at_end_of_turn()):
            return False
        # Models forget the end tag between two calls.
        triggers = (other.opening[0] for other in self._forms if other.opening)
        if (yield from scanner.peek(*triggers)) or (separated and scanner.ended):
            return False
        raise MalformedError

    def _object(self, call: Call) -> Reader[None]:
        scanner, has_arguments = self._scanner, False
        members = JsonReader(scanner, lambda _: None)
        yield from scanner.expect("{")
        more = yield from members.has_first("}")
        while more:
            key = yield from self._value()
            yield from scanner.expect(":")
            if key in ("arguments", "parameters") and not has_arguments:
                yield from self._arguments(call)
                has_arguments = True
            elif key in ("name", "function") and call.name is None:
                if not isinstance(name := (yield from self._value()), str):
                    raise MalformedError
                call.set_name(name)
            elif key in ("type", "id") or has_arguments:
                yield from members.value()
            else:
                raise MalformedError
            more = yield from members.has_next("}")
        if not has_arguments:
            call.write("{")

    def _arguments(self, call: Call) -> Reader[None]:
        yield from self._scanner.blanks()
        if (yield from self._scanner.peek("{")):
            yield from JsonReader(self._scanner, call.write).arguments()
            return
        # A string with JSON in it, as in OpenAI's API, or null.
        value = (yield from self._value()) or {}
        value = load(value) if isinstance(value, str) else value
        if not isinstance(value, dict):
            raise MalformedError
        call.write(json.dumps(value, ensure_ascii=False)[:-1])

    def _value(self) -> Reader[Any]:
        parts: list[str] = []
        yield from JsonReader(self._scanner, parts.append).value()
        return load("".join(parts))
