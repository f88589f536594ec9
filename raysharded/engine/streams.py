"""Read requests' answers from a thread or an event loop. Leaving early cancels them."""

from __future__ import annotations

import asyncio
import queue
from collections.abc import AsyncGenerator, Callable, Generator, Sequence
from functools import partial

from raysharded.engine.core import Engine
from raysharded.engine.output import Output, gather
from raysharded.engine.request import Request, Sink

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


async def astream(
    engine: Engine, starters: Sequence[Starter]
) -> AsyncGenerator[tuple[int, Output]]:
    events: asyncio.Queue[_Event] = asyncio.Queue()
    loop = asyncio.get_running_loop()
    requests = _requests(starters, lambda new: loop.call_soon_threadsafe(events.put_nowait, new))
    try:
        engine.submit(*requests)
        unfinished = len(requests)
        while unfinished:
            backlog = [await events.get(), *(events.get_nowait() for _ in range(events.qsize()))]
            for index, piece in _merged(backlog):
                unfinished -= piece.finish_reason is not None
                yield index, piece
    finally:
        engine.cancel(*requests)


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
