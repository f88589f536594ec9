"""Turn a growing list of tokens into text that can be sent at once and never taken back."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable

Decode = Callable[[list[int]], str]

_BROKEN = "\N{REPLACEMENT CHARACTER}"
# Every new token decodes the pending ones again.
_MOST_PENDING = 16


class Detokenizer:
    """A token's text depends on those before it (a leading space, the bytes of one character),
    so new tokens are decoded behind a little context, whose own text is then cut off."""

    def __init__(self, decode: Decode, prompt: list[int]) -> None:
        self._decode = decode
        self._pending: list[int] = []
        self._pending_length = 0
        """Of their text."""
        # A character has at most four bytes, so one of these starts on a whole one.
        for length in range(4, 8):
            self._context = prompt[-length:]
            self._context_text = decode(self._context)
            if not self._context_text.startswith(_BROKEN):
                break

    def add(self, token: int) -> str:
        self._pending.append(token)
        text = self._pending_text()
        # With byte fallback the text shrinks when a character ends, which may be U+FFFD itself.
        if text and (not text.endswith(_BROKEN) or len(text) < self._pending_length):
            self._context, self._pending, self._pending_length = self._pending, [], 0
            self._context_text = self._decode(self._context)
            return text
        self._pending_length = len(text)
        # A hidden token. Alone, a space might have no text either.
        if not self._decode([token, token]):
            self._pending.pop()
        if len(self._pending) <= _MOST_PENDING:
            return ""
        # Only the last character can still change, and it began in the last three tokens.
        self._context, self._pending, self._pending_length = [], self._pending[-3:], 0
        self._context_text = self._decode(self._pending)[:-1]
        return text[:-1]

    def flush(self) -> str:
        """What is left at the end; a character that was cut off reads as U+FFFD."""
        text = self._pending_text()
        self._pending = []
        return text

    def _pending_text(self) -> str:
        text = self._decode(self._context + self._pending)
        if text.startswith(self._context_text):
            return text[len(self._context_text) :]
        # With byte fallback, one unfinished character spoils the whole run of bytes before it.
        return self._decode(self._pending)


class StopFilter:
    """Holds back text that may turn out to begin a stop string."""

    def __init__(self, stops: tuple[str, ...]) -> None:
        self._stops = sorted(stops)
        self._held = ""
        self.stopped: str | None = None
        """The stop string, once there is one."""

    def add(self, text: str) -> str:
        text = self._held + text
        found = [(index, stop) for stop in self._stops if (index := text.find(stop)) >= 0]
        if found:
            (index, self.stopped), self._held = min(found), ""
            return text[:index]
        cut = next((i for i in range(len(text)) if self._begins_a_stop(text[i:])), len(text))
        self._held = text[cut:]
        return text[:cut]

    def flush(self) -> str:
        text, self._held = self._held, ""
        return text

    def _begins_a_stop(self, tail: str) -> bool:
        index = bisect_left(self._stops, tail)
        return index < len(self._stops) and self._stops[index].startswith(tail)
