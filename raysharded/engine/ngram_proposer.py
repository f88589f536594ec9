"""Propose draft tokens: those that followed a request's last n-gram earlier in its context."""

from __future__ import annotations

_MATCH_LENGTHS = (8, 4, 2)
_FIRST_LENGTH = 2
_LONGEST_REST = 48


class NgramProposer:
    """Drafts grow longer while they are accepted, and rarer while they are rejected."""

    def __init__(self, most: int) -> None:
        self._most, self._length = most, _FIRST_LENGTH
        self._text = ""
        """A character for each token, since `rfind` beats any index that Python could keep."""
        self._proposed = ""
        self._rest = self._resting_until = 0

    def propose(self, tokens: list[int], room: int) -> list[int]:
        """`tokens` only ever grow."""
        if news := "".join(map(chr, tokens[len(self._text) :])):
            self._text += news
            self._judge(news)
        text, count = self._text, min(room, self._most, self._length)
        if count < 1 or len(text) < self._resting_until:
            return []
        for length in _MATCH_LENGTHS:
            if (found := text.rfind(text[-length:], 0, -1)) >= 0:
                # What reaches the end is a cycle, and may go round again.
                sequel = text[found + length : found + length + count]
                self._proposed = (sequel * count)[:count]
                return list(map(ord, self._proposed))
        return []

    def _judge(self, news: str) -> None:
        draft_tokens, self._proposed = self._proposed, ""
        if not draft_tokens:
            return
        if news[0] != draft_tokens[0]:
            self._length, self._rest = _FIRST_LENGTH, min(2 * self._rest + 1, _LONGEST_REST)
            self._resting_until = len(self._text) + self._rest - 1
        elif news.startswith(draft_tokens):
            self._length, self._rest = min(2 * self._length, self._most), self._rest // 4
        else:
            self._length = max(len(news), _FIRST_LENGTH)
