"""What HTTP and gRPC share: the model's names, parsing and draining."""

from __future__ import annotations

import asyncio
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

from raysharded.config import ServeOptions
from raysharded.errors import RayShardedError, UnknownModelError
from raysharded.runtime import Runtime
from raysharded.serving.admission import BodyBudget
from raysharded.serving.api_errors import ApiError
from raysharded.serving.jobs import Jobs
from raysharded.serving.logs import log_request, quote
from raysharded.serving.lora_registry import LoraRegistry
from raysharded.serving.metrics import Metrics
from raysharded.serving.parse_pool import Parse, ParsePool
from raysharded.serving.parsing.bodies import NotLoadedError
from raysharded.serving.peers import Peers

T = TypeVar("T")


class Service:
    """Used from one event loop. Whoever loads the model hands it to `attach`."""

    parse_pool: ParsePool

    def __init__(self, options: ServeOptions, peers: Peers | None = None) -> None:
        self.options, self.started = options, int(time.time())
        self.peers = peers or Peers()
        self.lora_registry = LoraRegistry(self.peers, self.adapter_root)
        self.runtime: Runtime | None = None
        self.unready = "The model is still loading."
        self.draining = False
        self.metrics = Metrics(lambda: self.runtime)
        self.jobs = Jobs(self.adapter_root)
        self.admitted = self.preparing = self.streams = 0
        self.bodies = BodyBudget()

    @property
    def adapter_root(self) -> Path | None:
        root = self.options.adapter_root
        return Path(root).expanduser().resolve() if root else None

    def attach(self, runtime: Runtime) -> None:
        self.parse_pool = ParsePool(
            self.options.names, runtime.prompts, partial(quote, self.options.all_keys)
        )
        self.lora_registry.restore(runtime, self.options.names)
        self.runtime = runtime

    def record(
        self, route: str, status: int | str, request: str, client: str, failure: ApiError | None
    ) -> None:
        """Count and log a request that has ended. `route` must hold no text of the client's."""
        self.metrics.requests.labels(route, status).inc()
        log_request(request, client, status, failure, self.options.all_keys)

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
        adapters = (*self.loaded().adapters.names, *self.lora_registry.found.copy())
        return list(dict.fromkeys((*self.options.names, *adapters)))

    def parent(self, model: str) -> str | None:
        """The base model's main name, if `model` is an adapter."""
        return None if model in self.options.names else self.options.name

    def adapter(self, model: str | None) -> str | None:
        """The adapter that a request names, or None for the base model. This may load the
        adapter, so call it on a thread."""
        self.check_model(model)
        if model is None or model in self.options.names:
            return None
        self.lora_registry.recall(self.loaded(), model)
        return model

    def check_model(self, model: str | None) -> None:
        if model is not None and model not in (served := self.models):
            if refusal := self.lora_registry.refusal(model):
                raise RayShardedError(f"This replica cannot load the adapter. {refusal}")
            listed = ", ".join(map(repr, served))
            raise UnknownModelError(
                f"The model {model!r:.200} is not served here. Served: {listed}."
            )

    async def parse(self, parse: Parse[T], body: bytes, counting: bool = False) -> T:
        """`counting` is for texts that are only tokenized, which must not hold up prompts."""
        runtime = self.loaded()

        async def attempt() -> T:
            context, adapters = runtime.plan.limits.context, runtime.adapters.formats
            return await self.parse_pool.parse(parse, body, context, adapters, counting)

        try:
            return await attempt()
        except NotLoadedError as missing:
            await asyncio.to_thread(self._load_missing, str(missing))
        try:
            return await attempt()
        except NotLoadedError:
            raise UnknownModelError("The adapter has just been unloaded.") from None

    def _load_missing(self, model: str) -> None:
        """Another replica may have loaded it a moment ago, or it may wait in the root."""
        if self.lora_registry.behind:
            self.lora_registry.catch_up(self.loaded())
        self.adapter(model)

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
