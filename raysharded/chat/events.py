"""What a model's answer is parsed into. A whole answer is the folded stream."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import groupby
from typing import Literal

from raysharded.chat.messages import ToolCall


@dataclass(frozen=True)
class Reasoning:
    text: str


@dataclass(frozen=True)
class Text:
    text: str


@dataclass(frozen=True)
class ToolCallStart:
    """Only that call's arguments follow, until its `ToolCallEnd`."""

    name: str
    id: str = ""
    """Parsers leave it empty, and `ChatGeneration` fills it in."""


@dataclass(frozen=True)
class ToolCallArguments:
    """Part of a JSON object's text. The parts of an incomplete call never form valid JSON, so a
    client that has already received them cannot run it."""

    text: str


@dataclass(frozen=True)
class ToolCallEnd:
    complete: bool
    """False if the call was cut off or malformed. It is then no part of the whole answer."""


ChatFinishReason = Literal["stop", "length", "tool_calls"]


@dataclass(frozen=True)
class Finish:
    reason: ChatFinishReason
    stop: str | None = None
    """The stop string, if one ended the answer."""


Event = Reasoning | Text | ToolCallStart | ToolCallArguments | ToolCallEnd | Finish


@dataclass
class Answer:
    reasoning: str = ""
    text: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    finish: Finish | None = None


class Accumulator:
    """Folds a stream piece by piece. A call is in the piece that completes it."""

    def __init__(self) -> None:
        self._call, self._arguments = ToolCallStart(""), list[str]()

    def add(self, events: Iterable[Event]) -> Answer:
        answer, reasoning, text = Answer(), list[str](), list[str]()
        for event in events:
            match event:
                case Reasoning():
                    reasoning.append(event.text)
                case Text():
                    text.append(event.text)
                case ToolCallStart():
                    self._call, self._arguments = event, []
                case ToolCallArguments():
                    self._arguments.append(event.text)
                case ToolCallEnd(complete=True):
                    call = ToolCall(self._call.id, self._call.name, "".join(self._arguments))
                    answer.tool_calls.append(call)
                case Finish():
                    answer.finish = event
        answer.reasoning, answer.text = "".join(reasoning), "".join(text)
        return answer


def fold(events: Iterable[Event]) -> Answer:
    return Accumulator().add(events)


def coalesce(events: Iterable[Event]) -> Iterator[Event]:
    """With neighbouring texts of one kind joined, so that a stream has fewer chunks."""
    for kind, group in groupby(events, type):
        if kind in (Reasoning, Text, ToolCallArguments):
            yield kind("".join(vars(event)["text"] for event in group))
        else:
            yield from group
