"""The deployment: one replica owns one pipeline and answers HTTP and gRPC for it."""

import asyncio
import gc
import logging
import threading
import time
import uuid
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from ray import serve
from ray.exceptions import RayError
from starlette.applications import Starlette

from raysharded.checkpoint.locate import Locator
from raysharded.cluster import ray_internals
from raysharded.config import KEY_VARIABLES, ServeOptions, existing_path, keys_in_environment
from raysharded.errors import InputError, RayShardedError, summary
from raysharded.launch import Launcher
from raysharded.serving import access, routes, scaling
from raysharded.serving.agreement import agree_on_weights
from raysharded.serving.logs import LoadLog
from raysharded.serving.peers import ServePeers
from raysharded.serving.rpc import Inference
from raysharded.serving.service import Service

APP = "raysharded"
SERVED_NOTE, DRAINING_NOTE, FAILURE_NOTE = "served", "draining", "failure"

_CATCH_UP_SECONDS = 2.5
_ASK_SECONDS = 5.0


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
    def __init__(self, options: ServeOptions, application: str, watched: bool) -> None:
        """If `watched`, it loads in the background, so that a caller can follow that and see an
        error without Serve's 20 retries. Otherwise Serve sends it requests only once it can
        generate, as it must if other replicas are serving already."""
        # The application may have been built on a node without the variables.
        keys = {name: getattr(options, name) or keys_in_environment(name) for name in KEY_VARIABLES}
        # The host decides who may use gRPC, and under `build_app` only Serve knows it.
        host = ray_internals.serve_http_host() or options.host
        options = options.model_copy(update={"host": host, **keys})
        self._peers = ServePeers(application, options.copies)
        self.service, self._startup = Service(options, self._peers), Startup(self._peers.name)
        self._answering = ThreadPoolExecutor(64)
        logger = logging.getLogger("raysharded")
        logger.setLevel(options.log_level.upper())
        logger.addHandler(_Recorder(self._startup) if watched else _ToServeLog())
        if not watched:
            access.warn_if_open(options)
            access.warn_if_no_admin(options)
        if watched and not self._answering.submit(self._another_has_loaded).result():
            threading.Thread(target=self._load, daemon=True).start()
        else:
            self._load()
            if self._startup.error:
                raise self._startup.error
        threading.Thread(target=self._keep_up, daemon=True).start()

    def __serve_build_asgi_app__(self) -> Starlette:
        return routes.build(self.service)

    def _another_has_loaded(self) -> bool:
        served = self._peers.read(SERVED_NOTE)  # Until then, nobody would answer.
        return bool(served and any(self._peers.ask(_has_loaded, seconds=_ASK_SECONDS)))

    def _load(self) -> None:
        startup = self._startup

        def on_progress(done: int, total: int) -> None:
            startup.done, startup.total = done, total

        try:
            check_adapter_root(options := self.service.options)
            launcher = Launcher(options, locate=Locator(self._peers.agree))
            # A replica that is leaving has its share until it has drained.
            launcher.replica = self._peers.claim_share(options.drain_timeout + 30)
            launcher.agree_on_weights = partial(
                agree_on_weights, self._peers, options, launcher.replica
            )
            runtime = launcher.start(on_progress=on_progress)
            self.service.draining |= bool(self._peers.read(DRAINING_NOTE))
            self.service.attach(runtime)
            gc.freeze()  # A full collection would walk all imported modules, and stop every stream.
            startup.ready = True
        except Exception as error:
            unexpected = RayShardedError(f"Loading failed: {summary(error)}")
            startup.error = error if isinstance(error, RayShardedError) else unexpected
            self.service.unready = str(startup.error)
            self._peers.write(FAILURE_NOTE, self.service.unready.encode(errors="replace"))

    def _keep_up(self) -> None:
        service, load_log = self.service, None
        while not service.draining:
            if runtime := service.runtime:
                load_log = load_log or LoadLog(runtime)
                load_log.tick()
                with suppress(RayError):
                    if service.lora_registry.behind:
                        service.lora_registry.catch_up(runtime)
            time.sleep(_CATCH_UP_SECONDS)

    async def answer(self, asker: str, question: Callable[..., Any], *arguments: Any) -> Any:
        if asker == self._peers.name:
            return None
        run = asyncio.get_running_loop().run_in_executor
        return await run(self._answering, question, self.service, *arguments)

    async def startup(self) -> Startup:
        """Each message is handed over once."""
        startup, runtime = self._startup, self.service.runtime
        failure = str(runtime.engine.failure) if runtime and runtime.engine.failure else None
        news = replace(startup, failure=failure, messages=deque())
        news.messages.extend(startup.messages.popleft() for _ in range(len(startup.messages)))
        return news

    async def drain(self, seconds: float) -> int:
        left = await self.service.drain(seconds)
        if left and self.service.runtime:
            self.service.runtime.engine.close("The server shut down before the answer was whole.")
        return left

    async def record_autoscaling_stats(self) -> dict[str, int]:
        return {scaling.TRAINING: int(self.service.jobs.unfinished)}

    async def check_health(self) -> None:
        """Serve replaces a replica that fails this, and the new one loads the model again."""
        service = self.service
        # Before the server has ever served, the command shows the error and ends.
        if self._startup.error and self._peers.read(SERVED_NOTE):
            raise self._startup.error
        if service.runtime and not service.draining:
            engine = service.runtime.engine
            # A lone replica stays, to tell clients why. Beside others it would take their requests.
            if engine.failure or (engine.outage and await service.another_is_healthy()):
                engine.check()

    def __del__(self) -> None:
        self.service.draining = True
        if self.service.runtime:
            self.service.runtime.close()


def _has_loaded(service: Service) -> bool:
    return service.runtime is not None


def check_adapter_root(options: ServeOptions) -> None:
    root = options.adapter_root
    if root and not ((path := existing_path(root)) and path.is_dir()):
        raise InputError(f"--adapter-root {root} is not a folder.")


def bind(options: ServeOptions, application: str, watcher: str | None = None) -> serve.Application:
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
    return deployment.options(**settings).bind(options, application, watcher is not None)


def build_app(args: dict[str, Any]) -> serve.Application:
    """`args` holds `serve`'s settings, or `config`, by their Python names."""
    if args.keys() & {"host", "port", "grpc_port"}:
        raise InputError(
            "Here the host and the ports are Ray Serve's own: set them in its http_options and "
            "grpc_options."
        )
    return bind(ServeOptions.resolve(**args), uuid.uuid4().hex)
