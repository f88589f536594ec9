"""Read requests' answers from a thread or an event loop. Leaving early cancels them."""

from __future__ import annotations

import asyncio
import queue
from collections import deque
from collections.abc import AsyncGenerator, Callable, Generator, Sequence
from functools import partial

from raysharded.engine.core import Engine
from raysharded.engine.request import Output, Request, Sink

Starter = Callable[[Sink], Request]
"""Makes a request that reports to the given sink."""

_Event = tuple[int, Output | Exception]


def stream(engine: Engine, starters: Sequence[Starter]) -> Generator[tuple[int, Output]]:
    """Pieces of the answers, each with the index of its request."""
    events: queue.SimpleQueue[_Event] = queue.SimpleQueue()
    requests = _requests(starters, events.put)
    try:
        engine.submit(*requests)
        unfinished = len(requests)
        while unfinished:
            backlog = [events.get(), *(events.get() for _ in range(events.qsize()))]
            for index, piece in _merged(backlog):
                unfinished -= piece.finish_reason is not None
                yield index, piece
    finally:
        engine.cancel(*requests)


class Answers:
    """Requests that are under way at once, for an event loop to read. Cancel them in the end."""

    def __init__(self, engine: Engine, starters: Sequence[Starter]) -> None:
        self._engine, self._loop = engine, asyncio.get_running_loop()
        self._events: deque[_Event] = deque()
        self._bell, self._listening = asyncio.Event(), False
        self._unheard = set(range(len(starters)))
        self.unfinished = len(starters)
        self.requests = _requests(starters, self._put)
        engine.submit(*self.requests)

    async def take(self, rest: float = 0.0) -> list[tuple[int, Output]]:
        """What has come since the last call, or else what comes next.

        For `rest` seconds only an answer's first or last piece is worth waking up for.
        """
        if rest:
            timer = self._loop.call_later(rest, self._bell.set)
            try:
                await self._bell.wait()
            finally:
                timer.cancel()
        while True:
            self._bell.clear()
            self._listening = True
            if self._events:
                break
            await self._bell.wait()
        self._listening = False
        pieces = []
        # An error stays for the next call if there is text before it.
        while self._events and isinstance(piece := self._events[0][1], Output):
            pieces.append((self._events.popleft()[0], piece))
            self.unfinished -= piece.finish_reason is not None
        if self._events and isinstance(error := self._events[0][1], Exception):
            if not pieces:
                raise error
            self._bell.set()
        return gather(pieces)

    def cancel(self) -> None:
        self._engine.cancel(*self.requests)

    def _put(self, event: _Event) -> None:
        index, piece = event
        self._events.append(event)
        last = isinstance(piece, Exception) or piece.finish_reason
        if self._listening or last or index in self._unheard:
            self._listening = False
            self._unheard.discard(index)
            self._loop.call_soon_threadsafe(self._bell.set)


async def astream(
    engine: Engine, starters: Sequence[Starter]
) -> AsyncGenerator[tuple[int, Output]]:
    answers = Answers(engine, starters)
    try:
        while answers.unfinished:
            for piece in await answers.take():
                yield piece
    finally:
        answers.cancel()


def gather(pieces: Sequence[tuple[int, Output]]) -> list[tuple[int, Output]]:
    """One output per request, in the requests' order."""
    by_request: dict[int, list[Output]] = {}
    for index, piece in pieces:
        by_request.setdefault(index, []).append(piece)
    return [(index, own[0].join(own)) for index, own in sorted(by_request.items())]


def _requests(starters: Sequence[Starter], put: Callable[[_Event], object]) -> list[Request]:
    def report(index: int, event: Output | Exception) -> None:
        put((index, event))

    return [start(partial(report, index)) for index, start in enumerate(starters)]


def _merged(backlog: list[_Event]) -> Generator[tuple[int, Output]]:
    """A reader that falls behind gets fewer, longer pieces; text before an error is not lost."""
    yield from gather([(index, event) for index, event in backlog if isinstance(event, Output)])
    for _, event in backlog:
        if isinstance(event, Exception):
            raise event
