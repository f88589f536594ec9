"""Start the front's requests in the engine, and collect each step's pieces for it."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from functools import cache, partial

import numpy as np

from raysharded.engine.grammar import GrammarMatcher
from raysharded.engine.output import Output
from raysharded.engine.request import Request
from raysharded.engine.streams import Starter
from raysharded.errors import InputError
from raysharded.runtime import Runtime
from raysharded.serving.api_errors import ApiError, queue_full
from raysharded.serving.engine_protocol import Delivery
from raysharded.serving.parsing.generation import Parsed


class LiveAnswers:
    """The front numbers them. `take` and the requests' sinks run on the engine's thread."""

    def __init__(self, runtime: Runtime, max_queue: int) -> None:
        self._runtime, self._max_queue = runtime, max_queue
        self._requests: dict[int, Request] = {}
        self._deliveries: list[Delivery] = []

    async def generate(self, numbers: range, parsed: Parsed, salt: bytes) -> None:
        runtime, matcher = self._runtime, None
        if constraint := parsed.constraint:
            grammars = await asyncio.to_thread(lambda: runtime.grammars)
            matcher = await grammars.compile(lambda c: c.matcher(constraint.grammar(c)))
        self._check_queue(len(numbers))
        self._submit(numbers, _starters(runtime, parsed, matcher), salt)

    def score(self, numbers: range, parsed: Parsed, salt: bytes) -> None:
        self._check_queue(len(numbers))
        scorer, alternatives = self._runtime.scorer, parsed.sampling.logprobs or 0
        starters = [scorer(p.tolist(), alternatives, parsed.adapter) for p in parsed.prompts]
        self._submit(numbers, starters, salt)

    def cancel(self, numbers: range) -> None:
        found = (self._requests.pop(number, None) for number in numbers)
        self._runtime.engine.cancel(*(request for request in found if request is not None))

    def take(self) -> list[Delivery]:
        deliveries, self._deliveries = self._deliveries, []
        return deliveries

    def _check_queue(self, count: int) -> None:
        """Only now is it known how many places a request needs."""
        engine, most = self._runtime.engine, self._max_queue
        scheduler = engine.scheduler
        if count > most + scheduler.capacity:
            raise InputError(
                f"This server takes at most {most + scheduler.capacity} answers at once."
            )
        free_slots = 0 if scheduler.waiting else scheduler.capacity - len(scheduler.running)
        if engine.waiting + count > most + free_slots:
            raise queue_full(most)

    def _submit(self, numbers: range, starters: Sequence[Starter], salt: bytes) -> None:
        requests = [
            start(partial(self._put, number))
            for number, start in zip(numbers, starters, strict=True)
        ]
        for request in requests:
            request.cache_salt = salt
        self._requests.update(zip(numbers, requests, strict=True))
        self._runtime.engine.submit(*requests)

    def _put(self, number: int, piece: Output | Exception) -> None:
        if isinstance(piece, Exception):
            self._deliveries.append((number, ApiError.of(piece), 0, 0))
        elif (request := self._requests.get(number)) is not None:
            reasoning = getattr(request, "reasoning_tokens", 0)
            self._deliveries.append((number, piece, request.cached_tokens, reasoning))
            if piece.finish_reason:
                self._requests.pop(number, None)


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


@cache
def _token_ids(vocabulary: int) -> np.ndarray:
    """Prompts share these objects, so a waiting token takes 8 bytes and not 40."""
    return np.arange(vocabulary).astype(object)
