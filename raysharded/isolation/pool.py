"""Call workers from an event loop."""

from __future__ import annotations

import asyncio
import queue
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, Executor, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import TypeVar

from raysharded.isolation.worker import ForkServer, Worker

T = TypeVar("T")

# An allocator keeps much of what is freed, so a worker that has grown by more is replaced.
_KEPT_MEMORY = 32 * 2**20


class Cancellation:
    """Lets one thread kill whichever worker another is calling."""

    def __init__(self) -> None:
        self._lock, self._cancelled = threading.Lock(), False
        self._worker: Worker | None = None

    def cancel(self) -> None:
        with self._lock:
            self._cancelled = True
            if self._worker:
                self._worker.kill()

    @contextmanager
    def covering(self, worker: Worker) -> Iterator[None]:
        with self._lock:
            if self._cancelled:
                raise CancelledError
            self._worker = worker
        try:
            yield
        finally:
            with self._lock:
                self._worker = None


async def run_cancellable(threads: Executor, work: Callable[[Cancellation], T]) -> T:
    """Run `work` on one of the threads. Cancelling the caller kills the worker that it covers."""
    cancellation, pending = Cancellation(), [work]
    try:
        run = asyncio.get_running_loop().run_in_executor
        return await run(threads, lambda: pending.pop()(cancellation))
    finally:
        pending.clear()  # The executor's queue would keep the arguments of cancelled work.
        cancellation.cancel()


class Pool:
    """`size` workers, whose state is `initializer(*arguments)`. Each may allocate `memory` bytes.

    `task` is the subject of error messages, such as "Reading the request".
    """

    def __init__(
        self,
        initializer: Callable[..., object],
        *arguments: object,
        task: str,
        size: int,
        memory: int,
    ) -> None:
        self._server = ForkServer(initializer, *arguments, task=task, memory=memory, urgent=True)
        self._threads = ThreadPoolExecutor(size, "raysharded-pool")
        self._idle: queue.SimpleQueue[Worker] = queue.SimpleQueue()
        for _ in range(size):
            self._idle.put(self._server.fork())

    async def run(self, function: Callable[..., T], *arguments: object, seconds: float) -> T:
        """`function(state, *arguments)` in the next free worker. Waiting for one does not count
        towards `seconds`. Raises what the function raises, or a `BudgetError`."""
        return await run_cancellable(
            self._threads, partial(self._call, function, arguments, seconds)
        )

    def close(self) -> None:
        """Calls under way and later ones fail."""
        self._server.close()

    def _call(
        self,
        function: Callable[..., T],
        arguments: tuple[object, ...],
        seconds: float,
        cancellation: Cancellation,
    ) -> T:
        worker = self._idle.get()
        try:
            if not worker.alive:
                worker = self._server.fork()
            with cancellation.covering(worker):
                return worker.call(function, *arguments, seconds=seconds)
        finally:
            if worker.memory > _KEPT_MEMORY:
                worker.kill()
            self._idle.put(worker)
