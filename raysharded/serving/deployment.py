"""The deployment. A replica is the front of one engine: it answers HTTP and gRPC for it."""

import asyncio
import gc
import logging
import uuid
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import ray
from ray import serve
from ray.exceptions import RayActorError
from starlette.applications import Starlette

from raysharded.cluster import ray_internals
from raysharded.config import KEY_VARIABLES, ServeOptions, existing_path, keys_in_environment
from raysharded.errors import InputError, RayShardedError, summary
from raysharded.serving import access, ingress, local_sockets, routes, scaling
from raysharded.serving.engine_actor import kill_engine, start_engine
from raysharded.serving.engine_client import ENGINE_DIED
from raysharded.serving.notes import Notes
from raysharded.serving.peers import Question, ServePeers
from raysharded.serving.proxy_flow import ProxyFlow
from raysharded.serving.rpc import Inference
from raysharded.serving.service import Service

APP = "raysharded"
SERVED_NOTE, DRAINING_NOTE, FAILURE_NOTE = "served", "draining", "failure"

_CLOSE_SECONDS = 10


@dataclass
class Startup:
    """How loading is going and what has been logged, for the command that started the server."""

    replica: str
    done: int = 0
    total: int = 0
    messages: deque[tuple[int, str]] = field(default_factory=lambda: deque(maxlen=10_000))
    ready: bool = False
    error: RayShardedError | None = None
    failure: str | None = None
    """Why the model, once ready, stopped working."""


class _Recorder(logging.Handler):
    def __init__(self, startup: Startup) -> None:
        super().__init__()
        self._startup = startup

    def emit(self, record: logging.LogRecord) -> None:
        self._startup.messages.append((record.levelno, self.format(record)))


class _ToServeLog(logging.Handler):
    """Without a command to show them, lines go where Serve puts the replica's own."""

    def emit(self, record: logging.LogRecord) -> None:
        logging.getLogger("ray.serve").handle(record)


# Serve's own queue would hold up cheap routes too, so the service does the admitting.
@serve.deployment(
    name=APP,
    max_ongoing_requests=2**20,
    health_check_period_s=2,
    ray_actor_options={"num_cpus": 0},
)
@serve.ingress()
class Server(Inference):
    async def __init__(  # type: ignore[misc]
        self, options: ServeOptions, application: str, watched: bool, lender: bytes | None
    ) -> None:
        """If `watched`, it loads in the background, so that a caller can follow that and see an
        error without Serve's 20 retries. Otherwise Serve sends it requests only once it can
        generate, as it must if other replicas are serving already.

        With a `lender`, it accepts HTTP connections itself, on the socket that it borrows there.
        """
        # The application may have been built on a node without the variables.
        keys = {name: getattr(options, name) or keys_in_environment(name) for name in KEY_VARIABLES}
        # The host decides who may use gRPC, and under `build_app` only Serve knows it.
        host = options.host if lender else ray_internals.serve_http_host() or options.host
        options = options.model_copy(update={"host": host, **keys})
        self._application, self._watched = application, watched
        self._notes, self._peers = Notes(application), ServePeers(application, options.copies)
        self.service, self._startup = Service(options, self._peers), Startup(self._peers.name)
        self.flush = ProxyFlow().flush
        self._engine_actor: Any = None
        self._ingress = None
        logger = logging.getLogger("raysharded")
        logger.setLevel(options.log_level.upper())
        logger.addHandler(_Recorder(self._startup) if watched else _ToServeLog())
        if not watched:
            access.warn_if_open(options)
            access.warn_if_no_admin(options)
        if lender:
            self._ingress = ingress.Ingress(routes.build(self.service), APP, ingress.borrow(lender))
        self._loading = asyncio.create_task(self._load())
        if not watched or await self._another_has_loaded():
            await self._loading
            if self._startup.error:
                raise self._startup.error

    def __serve_build_asgi_app__(self) -> Starlette:
        return routes.build(self.service, self.flush)

    async def _another_has_loaded(self) -> bool:
        served = self._notes.read(SERVED_NOTE)  # Until then, nobody would answer.
        return bool(served and any(await self._peers.ask(_has_loaded)))

    async def _load(self) -> None:
        service, startup = self.service, self._startup
        try:
            check_adapter_root(service.options)
            # A replica that is leaving has its share until it has drained.
            patience = service.options.drain_timeout + 30
            share = await asyncio.to_thread(self._peers.claim_share, patience)
            service.engine.channel.open(local_sockets.connect(await self._take_engine(share)))
            await service.load()
            service.draining |= bool(self._notes.read(DRAINING_NOTE))
            gc.freeze()  # A full collection would walk all imported modules, and stop every stream.
            startup.ready = True
        except Exception as error:
            unexpected = RayShardedError(f"Loading failed: {summary(error)}")
            startup.error = error if isinstance(error, RayShardedError) else unexpected
            service.unready = str(startup.error)
            self._notes.write(FAILURE_NOTE, service.unready.encode(errors="replace"))

    async def _take_engine(self, share: int) -> bytes:
        """The address of the engine that the command started for this share, or of a new one."""
        # An earlier replica's engine is not asked anything, since it may hang.
        if self._watched and not self._notes.write_once(f"engine/{share}", b"taken"):
            await asyncio.to_thread(kill_engine, self._application, share)
        self._engine_actor = actor = await asyncio.to_thread(
            start_engine, self.service.options, self._application, share, self._watched
        )
        try:
            address = await actor.listen.remote()
        except RayActorError:
            raise RayShardedError(ENGINE_DIED) from None
        actor.load.remote()
        return address

    async def answer(self, asker: str, question: Question[Any], *arguments: Any) -> Any:
        if asker != self._peers.name:
            with suppress(RayShardedError):  # This replica is loading, or has lost its engine.
                return await question(self.service, *arguments)
        return None

    async def startup(self) -> Startup:
        """Each message is handed over once."""
        startup, engine = self._startup, self.service.engine
        failure = engine.state.trouble if startup.ready and engine.state.failed else None
        done, total = engine.loading
        news = replace(startup, done=done, total=total, failure=failure, messages=deque())
        news.messages.extend(startup.messages.popleft() for _ in range(len(startup.messages)))
        return news

    async def drain(self, seconds: float) -> int:
        if left := await self.service.drain(seconds):
            with suppress(RayShardedError):
                reason = "The server shut down before the answer was whole."
                await self.service.ask_engine("abort", reason)
        return left

    async def record_autoscaling_stats(self) -> dict[str, int]:
        return {scaling.TRAINING: int(await self.service.is_training())}

    async def check_health(self) -> None:
        """Serve replaces a replica that fails this, and the new one loads the model again."""
        service = self.service
        # Before the server has ever served, the command shows the error and ends.
        if self._startup.error and self._notes.read(SERVED_NOTE):
            raise self._startup.error
        if self._startup.ready and not service.draining:
            await service.ask_engine("ping")
            state = service.engine.state
            # A lone replica stays, to tell clients why. Beside others it would take their requests.
            if state.failed or (state.refuses and await service.another_is_healthy()):
                service.engine.check()

    async def __del__(self) -> None:
        service = self.service
        service.draining = True
        if self._ingress:
            await self._ingress.close()
        with suppress(RayShardedError, TimeoutError):
            patience = service.options.drain_timeout + _CLOSE_SECONDS
            await asyncio.wait_for(service.ask_engine("close"), patience)
        if self._engine_actor:
            ray.kill(self._engine_actor)


async def _has_loaded(service: Service) -> bool:
    return not service.unready


def check_adapter_root(options: ServeOptions) -> None:
    root = options.adapter_root
    if root and not ((path := existing_path(root)) and path.is_dir()):
        raise InputError(f"--adapter-root {root} is not a folder.")


def bind(
    options: ServeOptions, application: str, watcher: str | None = None, lender: bytes | None = None
) -> serve.Application:
    """`application` is unique to this call. Replicas run on the `watcher`'s node, if there is one:
    the paths in the options are that machine's."""
    settings: dict[str, Any] = {"graceful_shutdown_timeout_s": options.drain_timeout}
    if options.copies > options.replicas:
        bounds = (options.replicas, options.copies, options.target_requests)
        settings["autoscaling_config"] = scaling.autoscaling(*bounds)
    elif options.replicas > 1:
        settings["num_replicas"] = options.replicas
    if watcher:
        here = {"ray.io/node-id": watcher}
        settings["ray_actor_options"] = {"num_cpus": 0, "label_selector": here}
    deployment: Any = Server
    return deployment.options(**settings).bind(options, application, watcher is not None, lender)


def build_app(args: dict[str, Any]) -> serve.Application:
    """`args` holds `serve`'s settings, or `config`, by their Python names."""
    if args.keys() & {"host", "port", "grpc_port"}:
        raise InputError(
            "Here the host and the ports are Ray Serve's own: set them in its http_options and "
            "grpc_options."
        )
    return bind(ServeOptions.resolve(**args), uuid.uuid4().hex)
