"""One client's request, from its admission to its last token."""

from __future__ import annotations

import time
from collections.abc import AsyncGenerator, Awaitable, Callable
from hashlib import blake2b
from typing import Self

from raysharded.engine.output import Output, gather
from raysharded.serving.api_errors import ApiError, queue_full
from raysharded.serving.engine_client import Answers, Progress
from raysharded.serving.engine_protocol import Method
from raysharded.serving.metrics import Stopwatch
from raysharded.serving.parsing.generation import Parsed
from raysharded.serving.service import Service

Flush = Callable[[int | None], Awaitable[int | None]]
"""`ProxyFlow.flush`, for a request that came through a proxy."""


class RequestContext:
    """One client's request. However it ends, leaving the `with` block stops its work."""

    def __init__(self, service: Service, flush: Flush | None = None) -> None:
        self.service, self._flush, self._arrived = service, flush, time.monotonic()
        self._admitted = self._preparing = False
        self._answers = Answers(0, [])
        self._taken: int | None = None
        self._stopwatch: Stopwatch | None = None
        self.tenant = ""
        """Requests of different tenants share nothing in the prefix cache."""
        self.failure: ApiError | None = None
        """What the client was told, perhaps at the end of a stream that began as a success."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.service.engine.release(self._answers)
        self.leave_preparing()
        self.service.admitted -= self._admitted

    @property
    def unfinished(self) -> bool:
        return bool(self._answers.unfinished)

    def check_queue(self) -> None:
        """Raises if the request would be refused, so that its body need not be read."""
        service, most = self.service, self.service.options.max_queue
        if service.working().waiting + service.preparing >= most:
            raise queue_full(most)

    def admit(self) -> None:
        """Reserve a place in the request queue."""
        self.check_queue()
        self._admitted = self._preparing = True
        self.service.admitted += 1
        self.service.preparing += 1

    def leave_preparing(self) -> None:
        """Give that place up. Answers that have started hold their own."""
        self.service.preparing -= self._preparing
        self._preparing = False

    async def generate(self, parsed: Parsed) -> list[Progress]:
        """Start `n` answers to each prompt."""
        progress = await self._start("generate", parsed, parsed.n)
        self._stopwatch = Stopwatch(self.service.metrics, self._arrived, progress)
        return progress

    async def score(self, parsed: Parsed) -> list[Output]:
        """The log-probabilities of each prompt's own tokens."""
        await self._start("score", parsed, 1)
        return await self.outputs()

    async def stream(
        self, keep_alive: float | None = None
    ) -> AsyncGenerator[list[tuple[int, Output]]]:
        """All that has come while the last chunk was being sent, or else the next step's pieces.
        There are none after `keep_alive` seconds without any."""
        while self._answers.unfinished:
            yield await self._take(keep_alive)

    async def chunk_sent(self) -> None:
        """Returns when that chunk has gone. Without a proxy, sending has waited for that."""
        if self._flush and self._answers.unfinished:
            self._taken = await self._flush(self._taken)

    async def outputs(self) -> list[Output]:
        pieces = []
        while self._answers.unfinished:
            pieces += await self._take()
        return [output for _, output in gather(pieces)]

    async def _start(self, method: Method, parsed: Parsed, each: int) -> list[Progress]:
        engine = self.service.loaded()
        engine.release(self._answers)
        self._answers = engine.expect([len(p) for p in parsed.prompts for _ in range(each)])
        salt = blake2b(ascii((self.tenant, parsed.cache_salt)).encode()).digest()
        await engine.call(method, self._answers.numbers, parsed, salt)
        self.leave_preparing()
        return self._answers.progress

    async def _take(self, seconds: float | None = None) -> list[tuple[int, Output]]:
        pieces = await self._answers.take(seconds)
        if self._stopwatch:
            self._stopwatch.note(pieces)
        return pieces
