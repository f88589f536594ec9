"""Parses an answer token by token: its reasoning first, then its text and calls."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from enum import Enum, auto
from itertools import groupby

from raysharded.chat.events import Event
from raysharded.chat.messages import Tool
from raysharded.chat.parsers.calls import CallReader
from raysharded.chat.parsers.output import EventBuffer
from raysharded.chat.parsers.scanner import Markers, Reader, Scanner, tag_tokens
from raysharded.chat.parsers.syntax import Syntax
from raysharded.engine.text import Decode, Detokenizer
from raysharded.tokenization.tokenizer import Tokenizer

_TAIL_TOKENS = 64
_ROLE = r"\s*\w*\s*"


class Phase(Enum):
    BEFORE_REASONING = auto()
    REASONING = auto()
    ANSWER = auto()


def marked_text(tokenizer: Tokenizer, markers: Markers, tokens: Iterable[int]) -> str:
    letters = markers.by_token
    return "".join(
        "".join(map(letters.__getitem__, run))
        if is_marker
        else tokenizer.decode(run, tokenizer.special_tokens)
        for is_marker, run in groupby(tokens, letters.__contains__)
    )


def phase_after(
    prompt: Sequence[int], tokenizer: Tokenizer, syntax: Syntax, continues: bool = False
) -> Phase:
    if not syntax.reasoning:
        return Phase.ANSWER
    markers = Markers(tokenizer, syntax.markers)
    start, end = markers.mark(syntax.reasoning.start), markers.mark(syntax.reasoning.end)
    tail = marked_text(tokenizer, markers, prompt[-_TAIL_TOKENS:]).rstrip()
    if tail.endswith(start):
        return Phase.REASONING
    if not continues:
        closed = tail.endswith((end, *map(markers.mark, syntax.frames)))
        return Phase.ANSWER if closed else Phase.BEFORE_REASONING
    # The message that is continued began after the last control token.
    controls = (tag_tokens(tokenizer) | tokenizer.special_tokens) - markers.by_token.keys()
    first = next((i + 1 for i in reversed(range(len(prompt))) if prompt[i] in controls), 0)
    before, found, after = marked_text(tokenizer, markers, prompt[first:]).rpartition(start)
    # As plain text, a marker that does not begin the message may be a user's.
    is_own = start != syntax.reasoning.start or re.fullmatch(_ROLE, before[:_TAIL_TOKENS])
    return Phase.REASONING if found and is_own and end not in after else Phase.ANSWER


class TokenParser(ABC):
    """Turns tokens into marked text for `_read`. It starts that at once, so a subclass sets its
    own attributes first."""

    _phase: Phase

    def __init__(
        self,
        tokenizer: Tokenizer,
        decode: Decode,
        markers: Markers,
        tools: Sequence[Tool],
        continued: Sequence[int],
    ) -> None:
        """`continued` is the prompt, if the answer continues its text."""
        self._tokenizer, self._markers = tokenizer, markers
        self._detokenizer = Detokenizer(decode, list(continued[-_TAIL_TOKENS:]))
        self._inside_character = False
        self._output = EventBuffer({tool.name: tool for tool in tools})
        self._output.text.holds_blanks = bool(tools)
        self._output.reasoning.strips_start = not continued
        self._scanner = Scanner(markers, self._read)

    @property
    def reasoning(self) -> bool:
        return self._phase is Phase.REASONING

    @property
    def may_reason(self) -> bool:
        return self._phase is not Phase.ANSWER

    def feed(self, token: int) -> list[Event]:
        letter = self._markers.by_token.get(token)
        text = self._detokenizer.flush() + letter if letter else self._detokenizer.add(token)
        self._inside_character = not text
        self._scanner.add(text)
        return self._output.drain()

    def finish(self, truncated: bool) -> list[Event]:
        self._scanner.end(truncated, self._detokenizer.flush())
        self._output.text.close()
        return self._output.drain()

    def close_reasoning(self) -> list[int]:
        if not self.reasoning or self._inside_character or self._scanner.undecided:
            return []
        # Encoding misses a normalized token of a tokenizer that puts a space first.
        if (token := self._tokenizer.added_tokens.get(closing := self._closing())) is not None:
            return [token]
        return self._tokenizer.encode_sequels([("\n", closing)])[0]

    @abstractmethod
    def _closing(self) -> str: ...

    @abstractmethod
    def _read(self, scanner: Scanner) -> Reader[None]: ...


class TaggedParser(TokenParser):
    def __init__(
        self,
        syntax: Syntax,
        tokenizer: Tokenizer,
        decode: Decode,
        prompt: Sequence[int],
        tools: Sequence[Tool],
        continues: bool,
    ) -> None:
        self._syntax, self._continues = syntax, continues
        self._phase = phase_after(prompt, tokenizer, syntax, continues)
        markers = Markers(tokenizer, syntax.markers)
        super().__init__(tokenizer, decode, markers, tools, prompt if continues else ())

    def _closing(self) -> str:
        return self._syntax.reasoning.end if self._syntax.reasoning else ""

    def _read(self, scanner: Scanner) -> Reader[None]:
        syntax, text = self._syntax, self._output.text
        if (tags := syntax.reasoning) and not self._continues:
            text.strips_start = self._phase is not Phase.BEFORE_REASONING
            blanks = yield from scanner.blanks()
            # Models repeat the prompt's tag, and open reasoning that the prompt had closed.
            if (yield from scanner.accept(tags.start)) or (yield from scanner.peek(tags.end)):
                self._phase = Phase.REASONING
            elif not self.reasoning:
                text.write(blanks)
        if tags and self.reasoning:
            yield from self._read_reasoning(scanner, tags.end)
            text.interrupt()
        self._phase = Phase.ANSWER

        calls = CallReader(scanner, self._output, syntax.calls)
        if any(not form.opening for form in syntax.calls) and not self._continues:
            text.write((yield from scanner.blanks()))
            if (yield from scanner.peek("{")):
                yield from calls.read("")
        while stop := (yield from scanner.until(syntax.triggers + syntax.frames, text.write)):
            if stop in syntax.triggers:
                yield from calls.read(stop)
            else:
                yield from scanner.accept(stop)

    def _read_reasoning(self, scanner: Scanner, end: str) -> Reader[None]:
        # A scanner of its own, so that no unfinished call can reach past the end tag.
        inner = Scanner(self._markers, self._read_thoughts)
        yield from scanner.until((end,), inner.add, marked=True)
        closed = yield from scanner.accept(end)
        inner.end(truncated=bool(closed) or scanner.truncated)

    def _read_thoughts(self, scanner: Scanner) -> Reader[None]:
        """Calls are part of the reasoning, unless the model ends its turn with them."""
        output, triggers = self._output, self._syntax.triggers
        while trigger := (yield from scanner.until(triggers, output.reasoning.write)):
            start, trial = scanner.position, EventBuffer(output.tools)
            calls = CallReader(scanner, trial, self._syntax.calls)
            while trigger and not trial.text.started:
                yield from calls.read(trigger)
                yield from scanner.blanks()
                trigger = yield from scanner.peek(*triggers)
            if trial.has_calls and not trial.text.started and (yield from scanner.at_end_of_turn()):
                output.events += trial.events
            else:
                output.reasoning.write(scanner.since(start))
