# ruff: noqa: RUF001
"""Describes a convention's markup, for its parser and its grammar alike.

In markup, a line break stands for any blanks, or none.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

MARKER = re.compile(r"(｜DSML｜|<(?!/?｜DSML)[^<>\s]+>|\[/?[A-Z_]+\])")
"""The parts of markup that a tokenizer may have as added tokens."""


def pieces(markup: str) -> list[str]:
    return [piece for piece in markup.split("\n") if piece]


@dataclass(frozen=True)
class Tags:
    start: str
    end: str


@dataclass(frozen=True)
class JsonArguments:
    quote: str = ""
    """If given, strings stand unescaped between two of these, and keys are bare."""


@dataclass(frozen=True)
class Parameters:
    """Each argument is `start`, its key, `after_key`, its value and `end`. A string stands as it
    is, and any other value as JSON."""

    start: str
    after_key: str
    end: str
    own_lines: bool = False
    """Whether a line break that is no part of the value stands on each side of it."""
    before_type: str = ""
    """If given, this and one of `type_names` follow the key."""
    type_names: Mapping[str, str] = field(default_factory=dict)
    """By JSON Schema's name."""


@dataclass(frozen=True)
class NamedCalls:
    """Each call is `start`, the tool's name, `after_name`, the arguments and `end`."""

    start: str
    after_name: str
    arguments: JsonArguments | Parameters
    end: str
    section: Tags | None = None
    """Around all calls."""
    namespace: str = ""
    before_id: str = ""
    """If given, this and an id may follow the name."""
    id_pattern: str = "[0-9]{1,6}"
    without_arguments: str = ""
    """May stand for all that follows the name."""

    @property
    def opening(self) -> list[str]:
        return pieces(self.section.start if self.section else self.start)


@dataclass(frozen=True)
class ObjectCalls:
    """Each call is a JSON object with the tool's `name`, between `start` and `end`."""

    start: str
    end: str
    arguments_key: str = "arguments"
    is_list: bool = False
    """Whether all calls share one `start` and `end`."""
    has_ids: bool = False

    @property
    def opening(self) -> list[str]:
        """None means that only the answer's beginning can be a call."""
        return pieces(self.start)


Calls = NamedCalls | ObjectCalls


@dataclass(frozen=True)
class Syntax:
    calls: tuple[Calls, ...] = ()
    """Grammars enforce the first form. Parsers read them all."""
    reasoning: Tags | None = None
    answer: Tags | None = None
    """Around the answer's text."""
    turn_end: str = ""
    """Markup before the token that ends the turn."""

    @property
    def triggers(self) -> tuple[str, ...]:
        """What begins a call."""
        return tuple(dict.fromkeys(form.opening[0] for form in self.calls if form.opening))

    @property
    def frames(self) -> tuple[str, ...]:
        """Markup in the answer that says nothing."""
        around = (self.answer.start, self.answer.end) if self.answer else ()
        return tuple(filter(None, (*around, self.turn_end)))

    @property
    def markers(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(MARKER.findall("\n".join(_texts(self)))))


def _texts(value: object) -> list[str]:
    if isinstance(value, str):
        return [value]
    items = value if isinstance(value, tuple) else getattr(value, "__dict__", {}).values()
    return [text for item in items for text in _texts(item)]
