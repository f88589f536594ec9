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
_PATIENCE_SECONDS = 2.0
_FIRST_RETRY_SECONDS, _LAST_RETRY_SECONDS = 0.001, 0.1


class ProxyFlow:
    """Asks the proxies how many chunks of each stream they have taken. All streams share those
    calls, one round at a time."""

    def __init__(self) -> None:
        self._proxies: list[Any] = []
        self._listed = -_LIST_SECONDS
        self._waiting: dict[str, tuple[int | None, asyncio.Future[int | None]]] = {}
        self._joined = asyncio.Event()
        self._rounds: asyncio.Task[None] | None = None

    async def flush(self, taken: int | None) -> int | None:
        """Call it after each chunk of the current request, with what it returned the last time.
        It returns once the proxy has taken one more."""
        request, flushed = ray_internals.serve_request_id(), asyncio.Future[int | None]()
        self._waiting[request] = (taken, flushed)
        self._joined.set()
        if not self._rounds or self._rounds.done():
            self._rounds = asyncio.create_task(self._run())
        try:
            return await flushed
        finally:
            self._waiting.pop(request, None)

    async def _run(self) -> None:
        retry = _FIRST_RETRY_SECONDS
        while self._waiting:
            self._joined.clear()
            counts, waited = await self._counts(), len(self._waiting)
            for request, (taken, flushed) in list(self._waiting.items()):
                if (count := counts.get(request)) is None:
                    covered = None
                elif taken is None:
                    covered = count - 1  # One chunk in hand, or each would take two rounds.
                elif count > taken:
                    covered = taken + 1
                else:
                    continue
                del self._waiting[request]
                if not flushed.done():
                    flushed.set_result(covered)
            if len(self._waiting) < waited:
                retry = _FIRST_RETRY_SECONDS
                continue
            # A client that has stopped reading must not keep this asking at full speed.
            with suppress(TimeoutError):
                await asyncio.wait_for(self._joined.wait(), retry)
            retry = min(2 * retry, _LAST_RETRY_SECONDS)

    async def _counts(self) -> dict[str, int]:
        if time.monotonic() - self._listed > _LIST_SECONDS:
            self._listed = time.monotonic()
            with suppress(RayError, TimeoutError):
                listing = ray_internals.serve_proxies()
                self._proxies = await asyncio.wait_for(listing, _PATIENCE_SECONDS)
        counts: dict[str, int] = {}
        for asked in [ray_internals.chunks_taken_by(proxy) for proxy in self._proxies]:
            with suppress(RayError, TimeoutError):
                counts |= await asyncio.wait_for(asked, _PATIENCE_SECONDS)
        return counts
