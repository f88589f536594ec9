"""What HTTP and gRPC share: the engine, parsing, health and draining."""

from __future__ import annotations

import asyncio
import time
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from raysharded.config import ServeOptions
from raysharded.errors import RayShardedError, UnknownModelError
from raysharded.serving.admission import BodyBudget
from raysharded.serving.api_errors import ApiError
from raysharded.serving.engine_client import EngineClient
from raysharded.serving.engine_protocol import Method
from raysharded.serving.logs import log_request, quote
from raysharded.serving.metrics import Metrics
from raysharded.serving.parse_pool import Parse, ParsePool
from raysharded.serving.parsing.bodies import NotLoadedError
from raysharded.serving.peers import ANSWER_SECONDS, Peers
from raysharded.tokenization.prompts import PromptReader

T = TypeVar("T")

_PING_SECONDS = 10


class Service:
    """Used from one event loop. Whoever makes it opens the engine's channel and awaits `load`."""

    parse_pool: ParsePool
    prompts: PromptReader
    """The base model's."""

    def __init__(self, options: ServeOptions, peers: Peers | None = None) -> None:
        self.options, self.started = options, int(time.time())
        self.peers = peers or Peers()
        self.engine = EngineClient(self.ask_other_engines)
        self.unready: str | None = "The model is still loading."
        self.draining = False
        self.metrics = Metrics()
        self.admitted = self.preparing = 0
        self.bodies = BodyBudget()

    async def load(self) -> None:
        """The parsing workers start while the stages load."""
        self.prompts = await self.engine.prompts()
        self.parse_pool = ParsePool(
            self.options.names, self.prompts, partial(quote, self.options.all_keys)
        )
        await self.engine.wait_until_loaded()
        self.unready = None

    def record(
        self, route: str, status: int | str, request: str, client: str, failure: ApiError | None
    ) -> None:
        """Count and log a request that has ended. `route` must hold no text of the client's."""
        self.metrics.requests.labels(route, status).inc()
        log_request(request, client, status, failure, self.options.all_keys)

    def loaded(self) -> EngineClient:
        if self.unready:
            raise RayShardedError(self.unready)
        return self.engine

    def working(self) -> EngineClient:
        """Raises unless a new request would be served, now or after a recovery."""
        if self.draining:
            raise RayShardedError("The server is shutting down.")
        self.loaded().check()
        return self.engine

    async def ask_engine(self, method: Method, *arguments: Any) -> Any:
        return await self.loaded().call(method, *arguments)

    async def ask_other_engines(
        self, method: Method, arguments: tuple[Any, ...] = (), seconds: float = ANSWER_SECONDS
    ) -> list[Any]:
        return await self.peers.ask(Service.ask_engine, method, *arguments, seconds=seconds)

    async def check_health(self) -> None:
        try:
            await asyncio.wait_for(self.ask_engine("ping"), _PING_SECONDS)
        except TimeoutError:
            raise RayShardedError(f"The engine gave no answer in {_PING_SECONDS} s.") from None
        if trouble := self.working().state.trouble:
            raise RayShardedError(trouble)

    async def is_healthy(self) -> bool:
        with suppress(RayShardedError):
            await self.check_health()
            return True
        return False

    async def another_is_healthy(self) -> bool:
        return any(await self.peers.ask(Service.is_healthy))

    async def is_training(self) -> bool:
        with suppress(RayShardedError):
            return await self.ask_engine("is_training")
        return False

    def parent(self, model: str) -> str | None:
        """The base model's main name, if `model` is an adapter."""
        return None if model in self.options.names else self.options.name

    async def parse(self, parse: Parse[T], body: bytes, counting: bool = False) -> T:
        """`counting` is for texts that are only tokenized, which must not hold up prompts."""
        engine = self.loaded()

        async def attempt() -> T:
            state = engine.state
            return await self.parse_pool.parse(parse, body, state.context, state.adapters, counting)

        try:
            return await attempt()
        except NotLoadedError as missing:
            await engine.call("recall_adapter", str(missing))
        try:
            return await attempt()
        except NotLoadedError:
            raise UnknownModelError("The adapter has just been unloaded.") from None

    async def drain(self, seconds: float) -> int:
        """Refuse new requests, wait for the others, and tell how many are left. Jobs save, for
        which they always get the full --drain-timeout."""
        self.draining, began = True, time.monotonic()
        with suppress(RayShardedError):
            await self.ask_engine("drain")

        async def patience() -> float:
            if await self.is_training():
                return self.options.drain_timeout
            return seconds * bool(self.admitted)

        while time.monotonic() - began < await patience():
            await asyncio.sleep(0.05)
        return self.admitted
