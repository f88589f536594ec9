"""Collects a parser's events, and decides which blanks are part of the text."""

from __future__ import annotations

from collections.abc import Mapping

from raysharded.chat.events import (
    Event,
    Reasoning,
    Text,
    ToolCallArguments,
    ToolCallEnd,
    ToolCallStart,
    coalesce,
)
from raysharded.chat.messages import Tool


class Prose:
    """Reasoning or text. Blanks wait for what follows them, since those beside markup are part of
    the markup."""

    def __init__(self, events: list[Event], kind: type[Reasoning | Text]) -> None:
        self._events, self._kind = events, kind
        self._blanks: list[str] = []
        self._gap: str | None = None
        """What stands for the markup that came after the last word."""
        self.started = False
        self.strips_start = False
        self.holds_blanks = True

    def write(self, text: str) -> None:
        if self.strips_start and not self.started:
            text = text.lstrip()
        words = text.rstrip() if self.holds_blanks else text
        if words:
            self._events.append(self._kind("".join([self._gap or "", *self._blanks, words])))
            self._blanks, self._gap, self.started = [], None, True
        self._blanks.append(text[len(words) :])

    def interrupt(self, gap: str = "") -> None:
        """The blanks on both sides are kept only if there are words on both sides."""
        if self.started and self._gap is None:
            self._gap = "".join(self._blanks) or gap
        self._blanks, self.strips_start = [], True

    def close(self) -> None:
        if self._gap is None and (blanks := "".join(self._blanks)):
            self._events.append(self._kind(blanks))


class EventBuffer:
    def __init__(self, tools: Mapping[str, Tool]) -> None:
        self.tools = tools
        self.events: list[Event] = []
        self.reasoning = Prose(self.events, Reasoning)
        self.text = Prose(self.events, Text)
        self.has_calls = False

    def drain(self) -> list[Event]:
        """With neighbouring texts joined."""
        events = [event for event in coalesce(self.events) if getattr(event, "text", True)]
        self.events.clear()
        return events


class Call:
    """One call's events. There are none until it has named a listed tool."""

    def __init__(self, output: EventBuffer) -> None:
        self._output = output
        self._early: list[str] = []
        self.name: str | None = None
        self.tool: Tool | None = None

    def set_name(self, name: str) -> None:
        self.name, self.tool = name, self._output.tools.get(name)
        if self.tool:
            self._output.events += ToolCallStart(name), ToolCallArguments("".join(self._early))

    def write(self, text: str) -> None:
        if self.tool:
            self._output.events.append(ToolCallArguments(text))
        else:
            self._early.append(text)

    def complete(self) -> None:
        self._output.events += ToolCallArguments("}"), ToolCallEnd(True)
        self._output.text.interrupt()
        self._output.has_calls = True

    def abandon(self, text: str, truncated: bool) -> None:
        """Return what the model wrote as text. What a limit cut off is dropped if it follows a
        complete call, or has not even a name."""
        if self.tool:
            self._output.events.append(ToolCallEnd(False))
        if truncated and (self._output.has_calls or self.name is None):
            self._output.text.interrupt()
        else:
            self._output.text.write(text)
