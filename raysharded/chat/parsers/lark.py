"""Writes markup in llguidance's Lark.

Its lexer takes the longest match and never goes back. So neighbouring texts become one terminal,
and blanks belong to the text that follows them.
"""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby
from typing import NamedTuple

from raysharded.chat.parsers.syntax import MARKER
from raysharded.engine.grammar import check_size

Part = str | int
"""A terminal's expression, or a token."""

ANY = "/(?s:.*)/"
# Bounded, since a model that is kept from what it wants to say may write blanks for ever.
BLANKS = r"/[ \t\n]{0,8}/"


def literal(text: str) -> str:
    return json.dumps(text)


def either(options: Iterable[str]) -> str:
    return f"({' | '.join(options)})"


def containing(*expressions: str) -> str:
    return f"({ANY} {either(expressions)} {ANY})"


def without(text: str, *excluded: str) -> str:
    return f"({' & ~'.join((text, *excluded))})"


class Tokens(NamedTuple):
    markers: Mapping[str, int]
    """Those that the tokenizer has as tokens."""
    in_text: frozenset[int]
    """Added tokens that free text may hold, although no terminal matches them."""


class Lark:
    """Definitions whose names begin with `prefix`."""

    def __init__(self, tokens: Tokens, prefix: str) -> None:
        self._tokens, self._prefix = tokens, prefix
        self._names: dict[tuple[str, str], str] = {}
        self._lines: list[str] = []
        self._count = self._size = 0

    def new_name(self) -> str:
        self._count += 1
        return f"{self._prefix}_{self._count}"

    def define(self, head: str, body: str) -> None:
        self._lines.append(f"{head}: {body}")
        self._size += len(body)
        check_size(self._size)

    def rule(self, body: str, options: str = "") -> str:
        if (body, options) not in self._names:
            name = self._names[body, options] = self.new_name()
            self.define(name + options, body)
        return self._names[body, options]

    def terminal(self, body: str) -> str:
        if (body, "terminal") not in self._names:
            name = self._names[body, "terminal"] = self.new_name().upper()
            self.define(name, body)
        return self._names[body, "terminal"]

    def with_definitions(self, expression: str) -> str:
        """What can follow a rule's name and colon."""
        return "\n".join([expression, *self._lines])

    def parts(self, markup: str) -> list[Part]:
        parts: list[Part] = []
        for line in markup.split("\n"):
            texts = filter(None, MARKER.split(line))
            parts += [BLANKS, *(self._tokens.markers.get(text, literal(text)) for text in texts)]
        return parts[1:]

    def sequence(self, *parts: Part) -> str:
        items: list[str] = []
        for is_token, run in groupby(parts, lambda part: isinstance(part, int)):
            if is_token:
                items += (f"<[{token}]>" for token in run)
            else:
                items.append(self.terminal(" ".join(map(str, run))))
        return " ".join(items)

    def markup(self, markup: str) -> str:
        return self.sequence(*self.parts(markup))

    def closed(self, text: str, end: Sequence[Part]) -> str:
        """`text` up to the first `end`."""
        sequence = self.sequence(text, *end)
        return sequence if has_token(end) else self.rule(sequence, "[lazy]")

    def free_text(
        self,
        text: str = ANY,
        end: Sequence[Part] = (),
        banned: Iterable[str] = (),
        markup: Iterable[str] = (),
    ) -> str:
        """Runs of `text` up to the first `end`, if one is given. Between them may stand that
        `markup`, and added tokens that are in neither `end` nor the `banned` markup."""
        others = [self.markup(each) for each in markup if has_token(self.parts(each))]
        if tokens := self._tokens.in_text.difference(end, *map(self.parts, banned)):
            others.append(self.rule(_token_ranges(tokens)))
        last = self.closed(text, end) if end else self.terminal(text)
        return self.rule(f"({self.terminal(text)} {either(others)})* {last}") if others else last


def _token_ranges(tokens: Iterable[int]) -> str:
    """Some vocabularies have thousands of added tokens, in a few runs."""
    runs = groupby(enumerate(sorted(tokens)), lambda pair: pair[1] - pair[0])
    ids = ([token for _, token in run] for _, run in runs)
    return f"<[{','.join(f'{run[0]}-{run[-1]}' for run in ids)}]>"


def has_token(parts: Iterable[Part]) -> bool:
    return any(isinstance(part, int) for part in parts)
