"""One client's request, from its admission to its last token."""

from __future__ import annotations

import asyncio
import time
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import suppress
from functools import cache, partial
from hashlib import blake2b
from typing import Self

import numpy as np

from raysharded.engine.grammar import GrammarMatcher
from raysharded.engine.request import Output, Request, Sink
from raysharded.engine.streams import Answers, Starter, gather
from raysharded.errors import InputError
from raysharded.runtime import Runtime
from raysharded.serving.api_errors import ApiError
from raysharded.serving.parsing.generation import Parsed
from raysharded.serving.service import Service

# A chunk costs Serve about the same however long it is, and takes that time from the engine. So
# streams take turns: after a chunk, each leaves this long for every other one.
_TURN_SECONDS = 0.004
_LONGEST_REST_SECONDS = 0.5


class RequestContext:
    """One client's request. However it ends, leaving the `with` block stops its work."""

    def __init__(self, service: Service) -> None:
        self.service, self._arrived = service, time.monotonic()
        self._admitted = self._preparing = False
        self._streams = 0
        self._answers: Answers | None = None
        self.tenant = ""
        """Requests of different tenants share nothing in the prefix cache."""
        self.failure: ApiError | None = None
        """What the client was told, perhaps at the end of a stream that began as a success."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._answers and self.unfinished:
            self._answers.cancel()
        self._leave_preparing()
        self.service.admitted -= self._admitted
        self.service.streams -= self._streams

    @property
    def unfinished(self) -> bool:
        return bool(self._answers and self._answers.unfinished)

    def check_queue(self) -> None:
        """Raises if the request would be refused, so that its body need not be read."""
        service, most = self.service, self.service.options.max_queue
        if service.working().engine.waiting + service.preparing >= most:
            raise _queue_full(most)

    def admit(self) -> None:
        """Reserve a place in the request queue."""
        self.check_queue()
        self._admitted = self._preparing = True
        self.service.admitted += 1
        self.service.preparing += 1

    async def generate(self, parsed: Parsed) -> list[Request]:
        """Start `n` answers to each prompt."""
        runtime, matcher = self.service.loaded(), None
        if constraint := parsed.constraint:
            grammars = await asyncio.to_thread(lambda: runtime.grammars)
            matcher = await grammars.compile(lambda c: c.matcher(constraint.grammar(c)))
        starters = await asyncio.to_thread(_starters, runtime, parsed, matcher)
        return self.start(starters, parsed.cache_salt)

    def start(self, starters: Sequence[Starter], cache_salt: str = "") -> list[Request]:
        """Start the answers. Only now is it known how many queue places the request needs."""
        engine, most = self.service.loaded().engine, self.service.options.max_queue
        scheduler = engine.scheduler
        if len(starters) > most + scheduler.capacity:
            raise InputError(
                f"This server takes at most {most + scheduler.capacity} answers at once."
            )
        free_slots = 0 if scheduler.waiting else scheduler.capacity - len(scheduler.running)
        if engine.waiting + len(starters) > most + free_slots:
            raise _queue_full(most)
        salt = blake2b(ascii((self.tenant, cache_salt)).encode()).digest()
        self._answers = Answers(engine, [partial(_salted, each, salt) for each in starters])
        self._leave_preparing()
        return self._answers.requests

    async def stream(
        self, keep_alive: float | None = None
    ) -> AsyncGenerator[list[tuple[int, Output]]]:
        """A chunk's worth of pieces at a time, or none after `keep_alive` seconds without any.
        First and last tokens never wait for a turn."""
        service, self._streams = self.service, 1
        service.streams += 1
        async for pieces in self._read(lambda: (service.streams - 1) * _TURN_SECONDS, keep_alive):
            yield pieces

    async def outputs(self) -> list[Output]:
        batches = self._read(lambda: _LONGEST_REST_SECONDS)
        return [output for _, output in gather([piece async for b in batches for piece in b])]

    async def _read(
        self, rest: Callable[[], float], keep_alive: float | None = None
    ) -> AsyncGenerator[list[tuple[int, Output]]]:
        answers = self._answers
        assert answers
        stopwatch = self.service.metrics.stopwatch(self._arrived, answers.requests)
        while answers.unfinished:
            pieces = []
            with suppress(TimeoutError):
                async with asyncio.timeout(keep_alive):
                    pieces = await answers.take(min(rest(), _LONGEST_REST_SECONDS))
            stopwatch.note(pieces)
            yield pieces

    def _leave_preparing(self) -> None:
        self.service.preparing -= self._preparing
        self._preparing = False


def _starters(runtime: Runtime, parsed: Parsed, matcher: GrammarMatcher | None) -> list[Starter]:
    sampling, starters = parsed.sampling, []
    for tokens in parsed.prompts:
        prompt = _token_ids(runtime.prompts.vocabulary)[np.asarray(tokens)].tolist()
        for choice in range(parsed.n):
            # With one seed, all `n` answers would be the same.
            seed = None if sampling.seed is None else sampling.seed + choice
            starter = runtime.starter(
                prompt,
                sampling.model_copy(update={"seed": seed}),
                parsed.adapter,
                matcher=matcher and matcher.copy(),
                continues_text=parsed.continues_text,
                images=parsed.images,
                answer_format=parsed.answer_format,
            )
            starters.append(starter)
    return starters


def _salted(starter: Starter, salt: bytes, sink: Sink) -> Request:
    request = starter(sink)
    request.cache_salt = salt
    return request


@cache
def _token_ids(vocabulary: int) -> np.ndarray:
    """Prompts share these objects, so a waiting token takes 8 bytes and not 40."""
    return np.arange(vocabulary).astype(object)


def _queue_full(most: int) -> ApiError:
    return ApiError(429, f"The queue of {most} is full. Try again soon.", "queue_full")
