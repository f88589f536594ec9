"""A request whose tokens are parsed into events as they come.

That happens on the engine's thread, since stop strings and the thinking budget depend on it.
"""

from __future__ import annotations

import uuid
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from raysharded.chat.events import Event, Finish, Text, ToolCallEnd, ToolCallStart
from raysharded.chat.parsers import OutputParser
from raysharded.chat.prompt import AnswerFormat
from raysharded.engine.request import Generation, Output
from raysharded.tokenization.tokenizer import Tokenizer


@dataclass(frozen=True)
class ChatPiece(Output):
    """Its text is in its events."""

    events: Sequence[Event] = ()

    @classmethod
    def join(cls, pieces: Iterable[Output]) -> ChatPiece:
        pieces = list(pieces)
        events = [event for piece in pieces for event in events_of(piece)]
        return cls(**vars(Output.join(pieces)), events=events)


def events_of(piece: Output) -> Sequence[Event]:
    assert isinstance(piece, ChatPiece)
    return piece.events


class ChatGeneration(Generation):
    def __init__(
        self, answer_format: AnswerFormat, tokenizer: Tokenizer, *given: Any, **named: Any
    ) -> None:
        """The other arguments are `Generation`'s."""
        super().__init__(*given, **named)
        self._format = answer_format
        self._parser: OutputParser = answer_format.convention.parser(
            tokenizer, self._decode, self.tokens, answer_format.tools, self._continues_text
        )
        self.reasoning_tokens = 0
        self._called = self._surplus_call = False
        self._forced: dict[int, int] = {}
        """By position: the tokens that close the reasoning."""
        self._enforce_budget()

    @property
    def tokens_ahead(self) -> int:
        """No token past the thinking budget may be sampled before it is known what to force."""
        budget = self._format.thinking_budget
        if budget is None or not (self._forced or self._parser.may_reason):
            return self.tokens_left
        return min(self.tokens_left, max(budget - self.reasoning_tokens, len(self._forced), 1))

    def forced_tokens(self, positions: range) -> dict[int, int]:
        return super().forced_tokens(positions) | self._forced

    def _read(self, token: int | None, piece: Output) -> Output:
        parser, reason = self._parser, piece.finish_reason
        self._forced.pop(len(self.tokens) - 1, None)
        self.reasoning_tokens += parser.reasoning
        parsed = [] if token is None else parser.feed(token)
        if reason:
            parsed = [*parsed, *parser.finish(truncated=reason == "length")]
        events = list(self._filter(parsed))
        if self._stops.stopped or self._surplus_call:
            reason = "stop"
        if reason:
            called = self._called and reason == "stop"
            events += self._held_text()
            events.append(Finish("tool_calls" if called else reason, self._stops.stopped))
        else:
            self._enforce_budget()
        return ChatPiece("", piece.token_ids, reason, piece.logprobs, events)

    def _filter(self, events: list[Event]) -> Iterator[Event]:
        """Up to a stop string in the answer's text, or a call too many."""
        for event in events:
            if isinstance(event, Text):
                if text := self._stops.add(event.text):
                    yield Text(text)
                if self._stops.stopped:
                    return
                continue
            yield from self._held_text()
            if isinstance(event, ToolCallStart):
                if self._called and not self._format.parallel_tool_calls:
                    self._surplus_call = True
                    return
                event = replace(event, id=f"call_{uuid.uuid4().hex[:24]}")
            elif isinstance(event, ToolCallEnd):
                self._called |= event.complete
            yield event

    def _held_text(self) -> list[Event]:
        return [Text(text)] if (text := self._stops.flush()) else []

    def _enforce_budget(self) -> None:
        budget = self._format.thinking_budget
        spent = budget is not None and self.reasoning_tokens >= budget
        if spent and self._parser.reasoning and not self._forced:
            self._forced = dict(enumerate(self._parser.close_reasoning(), len(self.tokens)))
