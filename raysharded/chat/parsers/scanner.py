"""Reads markup from text that is still arriving.

A reader is a generator that yields whenever it needs more text, so it reads like a parser of whole
text. It is resumed where it was, and only an unfinished marker is ever looked at twice.
"""

from __future__ import annotations

import re
import sys
from collections.abc import Callable, Generator, Iterable
from functools import lru_cache
from typing import TypeVar

from raysharded.chat.parsers.syntax import MARKER, pieces
from raysharded.tokenization.tokenizer import Tokenizer

T = TypeVar("T")
Reader = Generator[None, None, T]
Sink = Callable[[str], object]

ANY_BLANKS = r"[ \t\r\n]*"
MAX_HEADER = 512
"""Characters in a name or key, after which the markup is taken to be broken."""

_BLANKS = re.compile(ANY_BLANKS)
_FIRST_SURROGATE = 0xD800


class MalformedError(Exception):
    """The model's output does not follow the markup."""


def marker_tokens(tokenizer: Tokenizer, markers: Iterable[str]) -> dict[str, int]:
    added = tokenizer.added_tokens
    return {marker: added[marker] for marker in markers if marker in added}


def tag_tokens(tokenizer: Tokenizer) -> frozenset[int]:
    """The added tokens that look like markup."""
    added = tokenizer.added_tokens
    return frozenset(added[text] for text in filter(MARKER.fullmatch, added))


class Markers:
    """Writes each marker token as one lone surrogate, which decoded text never holds. In such
    marked text, the same letters from ordinary tokens do not match the marker."""

    def __init__(self, tokenizer: Tokenizer, markers: Iterable[str]) -> None:
        tokens = marker_tokens(tokenizer, markers)
        self._letters = {text: chr(code) for code, text in enumerate(tokens, _FIRST_SURROGATE)}
        self._texts = {ord(letter): text for text, letter in self._letters.items()}
        self._marked: dict[str, str] = {}
        self.by_token = {token: self._letters[text] for text, token in tokens.items()}

    def mark(self, markup: str) -> str:
        if markup not in self._marked:
            self._marked[markup] = MARKER.sub(lambda m: self._letters.get(m[0], m[0]), markup)
        return self._marked[markup]

    def unmark(self, text: str) -> str:
        return text.translate(self._texts)


class Scanner:
    """Takes marked text. Readers name markup, and get text back, in its ordinary spelling."""

    def __init__(self, markers: Markers, read: Callable[[Scanner], Reader[None]]) -> None:
        self._markers = markers
        self._text, self._at = "", 0
        self._taken: list[str] = []
        self.ended = False
        self.truncated = False
        self._reader = read(self)
        next(self._reader, None)

    def add(self, text: str) -> None:
        self._text, self._at = self._text[self._at :] + text, 0
        next(self._reader, None)

    def end(self, truncated: bool, text: str = "") -> None:
        self.ended, self.truncated = True, truncated
        self.add(text)

    @property
    def undecided(self) -> bool:
        """Whether the text ends in what may be part of a marker."""
        return self._at < len(self._text)

    @property
    def position(self) -> int:
        return len(self._taken)

    def since(self, position: int) -> str:
        return self._markers.unmark("".join(self._taken[position:]))

    def peek(self, *options: str) -> Reader[str | None]:
        """The first of them that comes next."""
        for option in filter(None, options):
            marked = self._markers.mark(option)
            while (ahead := self._text[self._at : self._at + len(marked)]) != marked:
                if self.ended or not marked.startswith(ahead):
                    break
                yield
            else:
                return option
        return None

    def accept(self, *options: str) -> Reader[str | None]:
        if found := (yield from self.peek(*options)):
            self._take(self._at + len(self._markers.mark(found)))
        return found

    def expect(self, markup: str) -> Reader[None]:
        for piece in pieces(markup):
            yield from self.blanks()
            if not (yield from self.accept(piece)):
                raise MalformedError

    def at_end(self) -> Reader[bool]:
        while not (self.undecided or self.ended):
            yield
        return not self.undecided

    def at_end_of_turn(self) -> Reader[bool]:
        """Whether the model itself stopped here."""
        return (yield from self.at_end()) and not self.truncated

    def blanks(self) -> Reader[str]:
        return self.run(_BLANKS)

    def run(self, letters: re.Pattern[str], limit: int = sys.maxsize) -> Reader[str]:
        """As many as follow. The pattern is a class of characters with a star."""
        start = self.position
        while limit and not (yield from self.at_end()):
            found = letters.match(self._text, self._at, min(self._at + limit, len(self._text)))
            limit -= len(self._take(found.end() if found else self._at))
            if self.undecided:
                break
        return self.since(start)

    def until(
        self, stops: Iterable[str], sink: Sink, limit: int = sys.maxsize, marked: bool = False
    ) -> Reader[str | None]:
        """Give `sink` the text as it comes, up to the first stop, which is returned but not taken.

        None means that the text ended, or that `limit` characters came, before any.
        """
        by_mark = {self._markers.mark(stop): stop for stop in stops if stop}
        whole, begun = _patterns(tuple(by_mark))
        while True:
            found = (whole if self.ended else begun).search(self._text, self._at)
            end = found.start() if found else len(self._text)
            too_long = end - self._at > limit
            if text := self._take(self._at + limit if too_long else end):
                limit -= len(text)
                sink(text if marked else self._markers.unmark(text))
            if found and not too_long and found[0] in by_mark:
                return by_mark[found[0]]
            if too_long or self.ended:
                return None
            yield

    def header(self, *stops: str) -> Reader[str]:
        """A short text before one of the stops, without the blanks around it."""
        parts: list[str] = []
        if not (yield from self.until(stops, parts.append, MAX_HEADER)):
            raise MalformedError
        return "".join(parts).strip()

    def skip_rest(self) -> None:
        self._take(len(self._text))

    def _take(self, end: int) -> str:
        text, self._at = self._text[self._at : end], end
        if text:
            self._taken.append(text)
        return text


@lru_cache(maxsize=256)
def _patterns(stops: tuple[str, ...]) -> tuple[re.Pattern[str], re.Pattern[str]]:
    """For any stop, and for that or the beginning of one at the text's end."""
    whole = [re.escape(stop) for stop in stops] or ["(?!)"]
    begun = [rf"{re.escape(stop[:n])}\Z" for stop in stops for n in range(1, len(stop))]
    return re.compile("|".join(whole)), re.compile("|".join(whole + begun))
