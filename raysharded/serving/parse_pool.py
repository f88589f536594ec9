"""Parse requests in worker processes, so that no body can hold up or crash the replica."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import TypeVar

from raysharded.isolation import Pool
from raysharded.serving.parsing import worker
from raysharded.serving.parsing.bodies import Models
from raysharded.tokenization.prompts import PromptFormat, PromptReader

log = logging.getLogger(__name__)

T = TypeVar("T")

Parse = Callable[[Models, bytes], T]

PARSE_SECONDS = 30.0
# These limits always leave one worker free for short prompts.
_WORKERS, _WORKERS_FOR_LARGE_BODIES, _WORKERS_FOR_COUNTING = 4, 2, 1
_LARGE_BODY_BYTES = 2**16
_WORKER_BYTES, _BYTES_PER_TOKEN = 768 * 2**20, 1024
_MOST_LOGGED_FIELDS = 256


class ParsePool:
    def __init__(
        self, names: tuple[str, ...], reader: PromptReader, quote: Callable[[str], str] = repr
    ) -> None:
        """`names` and `reader` are the base model's. `quote` makes a text safe to log."""
        self._quote = quote
        memory = _WORKER_BYTES + reader.context * _BYTES_PER_TOKEN
        task = "Reading the request"
        self._pool = Pool(worker.Readers, names, reader, task=task, size=_WORKERS, memory=memory)
        self._large = asyncio.Semaphore(_WORKERS_FOR_LARGE_BODIES)
        self._counting = asyncio.Semaphore(_WORKERS_FOR_COUNTING)
        self._logged_fields: set[str] = set()

    async def parse(
        self,
        parse: Parse[T],
        body: bytes,
        context: int,
        adapters: Mapping[str, PromptFormat],
        counting: bool,
    ) -> T:
        lane = (
            self._counting if counting else self._large if len(body) > _LARGE_BODY_BYTES else None
        )
        async with lane or nullcontext():
            given = (parse, body, context, dict(adapters))
            parsed, unknown = await self._pool.run(
                worker.Readers.parse, *given, seconds=PARSE_SECONDS
            )
        for name in unknown:
            if name not in self._logged_fields and len(self._logged_fields) < _MOST_LOGGED_FIELDS:
                self._logged_fields.add(name)
                log.warning(
                    "Requests have the unknown field %s, which is ignored.", self._quote(name)
                )
        return parsed

    def close(self) -> None:
        self._pool.close()
