"""What HTTP and gRPC share: the key, the model's names, admission, pacing and draining."""

from __future__ import annotations

import asyncio
import hmac
import time
from collections.abc import AsyncGenerator, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Self, TypeVar

from raysharded.config import ServeOptions
from raysharded.engine.request import Output, Request
from raysharded.engine.streams import Answers, Starter, gather
from raysharded.errors import InputError, RayShardedError, UnknownModelError
from raysharded.runtime import Runtime
from raysharded.serving.jobs import Jobs
from raysharded.serving.logs import log_request
from raysharded.serving.metrics import Metrics
from raysharded.serving.peers import Peers
from raysharded.serving.refusals import Refusal
from raysharded.serving.roster import Roster

MAX_BODY_BYTES = 16 * 2**20
# Tokenizing takes up to 300 bytes of memory per character.
MAX_TOKENIZED_CHARACTERS = 2**20

# A chunk costs Serve about the same however long it is, and takes that time from the engine. So
# streams take turns: after a chunk, each leaves this long for every other one.
_TURN_SECONDS = 0.004
_LONGEST_REST_SECONDS = 0.5

T = TypeVar("T")


class Service:
    """Used from one event loop. Whoever loads the model hands it to `attach`."""

    def __init__(self, options: ServeOptions, peers: Peers | None = None) -> None:
        self.options, self.started = options, int(time.time())
        self.peers = peers or Peers()
        self.roster = Roster(self.peers, self.adapter_root)
        self.runtime: Runtime | None = None
        self.unready = "The model is still loading."
        self.draining = False
        self.metrics = Metrics(lambda: self.runtime)
        self.jobs = Jobs(self.adapter_root)
        self.admitted = self.preparing = self.streams = 0
        self.counting = ThreadPoolExecutor(2)
        """For texts that are only tokenized, so that they cannot hold up prompts."""

    @property
    def adapter_root(self) -> Path | None:
        root = self.options.adapter_root
        return Path(root).expanduser().resolve() if root else None

    def attach(self, runtime: Runtime) -> None:
        self.roster.restore(runtime, self.options.name)
        self.runtime = runtime

    def record(
        self, route: str, status: int | str, request: str, client: str, failure: Refusal | None
    ) -> None:
        """Count and log a request that has ended. `route` must hold no text of the client's."""
        self.metrics.requests.labels(route, status).inc()
        log_request(request, client, status, failure, self.options.api_key)

    def authorize(self, header: str) -> None:
        scheme, _, token = header.strip().partition(" ")
        key, given = self.options.api_key, token.strip().encode(errors="replace")
        if key and not (scheme.lower() == "bearer" and hmac.compare_digest(given, key.encode())):
            message = "The API key is missing or wrong. Send it as 'Authorization: Bearer KEY'."
            raise Refusal(401, message, "invalid_api_key")

    def loaded(self) -> Runtime:
        if self.runtime is None:
            raise RayShardedError(self.unready)
        return self.runtime

    def working(self) -> Runtime:
        """Raises unless a new request would be served, now or after a recovery."""
        if self.draining:
            raise RayShardedError("The server is shutting down.")
        runtime = self.loaded()
        runtime.engine.check()
        return runtime

    def check_health(self) -> None:
        if trouble := self.working().engine.trouble:
            raise RayShardedError(trouble)

    def is_healthy(self) -> bool:
        with suppress(RayShardedError):
            self.check_health()
            return True
        return False

    async def another_is_healthy(self) -> bool:
        return any(await self.peers.aask(Service.is_healthy))

    @property
    def models(self) -> list[str]:
        names = (self.options.name, *self.loaded().adapters.names, *self.roster.found.copy())
        return list(dict.fromkeys(names))

    def adapter(self, model: str | None) -> str | None:
        """None stands for the base model, in and out. It may load the adapter, so call it on a
        thread."""
        self.check_model(model)
        if model is None or model == self.options.name:
            return None
        self.roster.recall(self.loaded(), model)
        return model

    def check_model(self, model: str | None) -> None:
        if model is not None and model not in (served := self.models):
            if refusal := self.roster.refusal(model):
                raise RayShardedError(f"This replica cannot load the adapter. {refusal}")
            listed = ", ".join(map(repr, served))
            raise UnknownModelError(
                f"The model {model!r:.200} is not served here. Served: {listed}."
            )

    def tokenize(self, text: str, special_tokens: bool) -> list[int]:
        """A text may be longer than the context: finding that out is what this is for."""
        if len(text) > MAX_TOKENIZED_CHARACTERS:
            raise Refusal(413, f"The text has over {MAX_TOKENIZED_CHARACTERS} characters.")
        return self.loaded().prompts.need_tokenizer().encode(text, special_tokens)

    async def drain(self, seconds: float) -> int:
        """Refuse new requests, wait for the others, and tell how many are left. Jobs save, for
        which they always get the full --drain-timeout."""
        self.draining, began = True, time.monotonic()
        self.jobs.cancel_all()

        def patience() -> float:
            return (
                self.options.drain_timeout
                if self.jobs.unfinished
                else seconds * bool(self.admitted)
            )

        while time.monotonic() - began < patience():
            await asyncio.sleep(0.05)
        return self.admitted


class Visit:
    """One client's request. However it ends, leaving the `with` block stops its work."""

    def __init__(self, service: Service) -> None:
        self.service, self._arrived = service, time.monotonic()
        self._admitted = self._preparing = False
        self._streams = 0
        self._answers: Answers | None = None
        self.failure: Refusal | None = None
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

    async def admit(self, prepare: Callable[[Runtime], T]) -> T:
        """Take a place in the queue. `prepare` may be slow, since it runs on a thread."""
        service = self.service
        runtime, most = service.working(), service.options.max_queue
        if runtime.engine.waiting + service.preparing >= most:
            raise _queue_full(most)
        self._admitted = self._preparing = True
        service.admitted += 1
        service.preparing += 1

        def prepare_knowing_all() -> T:
            try:
                return prepare(runtime)
            except UnknownModelError:
                if not service.roster.behind:
                    raise
            service.roster.catch_up(runtime)
            return prepare(runtime)

        return await asyncio.to_thread(prepare_knowing_all)

    def start(self, starters: Sequence[Starter]) -> list[Request]:
        """Only now is it known how many places the request needs."""
        engine, most = self.service.loaded().engine, self.service.options.max_queue
        scheduler = engine.scheduler
        if len(starters) > most + scheduler.capacity:
            raise InputError(
                f"This server takes at most {most + scheduler.capacity} answers at once."
            )
        seats = 0 if scheduler.waiting else scheduler.capacity - len(scheduler.running)
        if engine.waiting + len(starters) > most + seats:
            raise _queue_full(most)
        self._answers = Answers(engine, starters)
        self._leave_preparing()
        return self._answers.requests

    async def stream(self) -> AsyncGenerator[list[tuple[int, Output]]]:
        """A chunk's worth of pieces at a time. First and last tokens never wait for a turn."""
        service, self._streams = self.service, 1
        service.streams += 1
        async for pieces in self._read(lambda: (service.streams - 1) * _TURN_SECONDS):
            yield pieces

    async def outputs(self) -> list[Output]:
        batches = self._read(lambda: _LONGEST_REST_SECONDS)
        return [output for _, output in gather([piece async for b in batches for piece in b])]

    async def _read(self, rest: Callable[[], float]) -> AsyncGenerator[list[tuple[int, Output]]]:
        answers = self._answers
        assert answers
        stopwatch = self.service.metrics.stopwatch(self._arrived, answers.requests)
        while answers.unfinished:
            pieces = await answers.take(min(rest(), _LONGEST_REST_SECONDS))
            stopwatch.note(pieces)
            yield pieces

    def _leave_preparing(self) -> None:
        self.service.preparing -= self._preparing
        self._preparing = False


def _queue_full(most: int) -> Refusal:
    return Refusal(429, f"The queue of {most} is full. Try again soon.", "queue_full")
