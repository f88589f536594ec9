"""Backpressure for streams that go through Serve's proxies, which have none of their own."""

from __future__ import annotations

import asyncio
import time
from contextlib import suppress
from typing import Any

from ray.exceptions import RayError

from raysharded.cluster import ray_internals

_LIST_SECONDS = 10.0
# A proxy that hangs is replaced by Serve. Until then it must not stop the others' streams.
_PATIENCE_SECONDS = 1.0


class ProxyFlow:
    """A call to a proxy queues behind the chunks that were sent before it. So a stream that waits
    for such a call after each chunk sends no faster than the proxies forward. All streams share
    the calls, one round at a time."""

    def __init__(self) -> None:
        self._proxies: list[Any] = []
        self._listed = -_LIST_SECONDS
        self._waiting: list[asyncio.Future[None]] = []
        self._rounds: asyncio.Task[None] | None = None

    async def flush(self) -> None:
        self._waiting.append(flushed := asyncio.get_running_loop().create_future())
        if not self._rounds or self._rounds.done():
            self._rounds = asyncio.create_task(self._run())
        await flushed

    async def _run(self) -> None:
        while self._waiting:
            waiting, self._waiting = self._waiting, []
            try:
                with suppress(RayError, TimeoutError):
                    await asyncio.wait_for(self._round(), _PATIENCE_SECONDS)
            finally:
                for flushed in waiting:
                    if not flushed.done():
                        flushed.set_result(None)

    async def _round(self) -> None:
        if time.monotonic() - self._listed > _LIST_SECONDS:
            self._listed = time.monotonic()
            self._proxies = await ray_internals.serve_proxies()
        await ray_internals.ping_serve_proxies(self._proxies)
