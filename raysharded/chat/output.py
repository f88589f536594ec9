"""A chat's answer: as the engine gives it, and with whole tool calls only for Python and gRPC."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from raysharded.chat.events import Accumulator, ChatFinishReason, Event
from raysharded.chat.messages import Json, ToolCall
from raysharded.chat.openai_format import assistant_message
from raysharded.engine.output import Output
from raysharded.protocol import Logprob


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


@dataclass(frozen=True)
class ChatOutput:
    """A whole answer or, in a stream, what is new since the last piece."""

    text: str
    reasoning: str
    tool_calls: list[ToolCall]
    token_ids: list[int]
    finish_reason: ChatFinishReason | None
    logprobs: list[Logprob] | None

    @classmethod
    def of(cls, piece: Output, accumulator: Accumulator | None = None) -> ChatOutput:
        """A stream's pieces share one `accumulator`."""
        new = (accumulator or Accumulator()).add(events_of(piece))
        reason = new.finish.reason if new.finish else None
        return cls(new.text, new.reasoning, new.tool_calls, piece.token_ids, reason, piece.logprobs)

    @property
    def message(self) -> Json:
        """To append to the conversation."""
        return assistant_message(self.text, self.reasoning, self.tool_calls)
