"""The deployment: one replica owns one pipeline and answers HTTP and gRPC for it."""

import logging
import threading
from collections import deque
from dataclasses import dataclass, field, replace
from typing import Any

from ray import serve
from starlette.applications import Starlette

from raysharded.config import ServeOptions, existing_path
from raysharded.errors import InputError, RayShardedError, summary
from raysharded.launch import Blueprint
from raysharded.serving import routes
from raysharded.serving.rpc import Inference
from raysharded.serving.service import Service

log = logging.getLogger(__name__)

APP = "raysharded"
OPEN_GRPC = "On this cluster Serve's gRPC port listens on every interface"


@dataclass
class Startup:
    """How loading is going and what has been logged, for the command that started the server."""

    done: int = 0
    total: int = 0
    messages: deque[tuple[int, str]] = field(default_factory=lambda: deque(maxlen=1000))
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


# Serve's own queue would hold up cheap routes too, so the service does the admitting.
@serve.deployment(
    name=APP,
    max_ongoing_requests=2**20,
    health_check_period_s=2,
    ray_actor_options={"num_cpus": 0},
)
@serve.ingress()
class Server(Inference):
    def __init__(self, options: ServeOptions, in_background: bool) -> None:
        """Loading `in_background` lets a caller watch it, and see an error without Serve's 20
        retries. Otherwise Serve counts the replica as running only once it can generate."""
        self.service, self._startup = Service(options), Startup()
        logging.getLogger("raysharded").setLevel(logging.INFO)
        if in_background:
            threading.Thread(target=self._load, daemon=True).start()
        else:
            self._load()
            if self._startup.error:
                raise self._startup.error

    def __serve_build_asgi_app__(self) -> Starlette:
        return routes.build(self.service)

    def _load(self) -> None:
        startup, logger = self._startup, logging.getLogger("raysharded")

        def on_progress(done: int, total: int) -> None:
            startup.done, startup.total = done, total

        logger.addHandler(_Recorder(startup))
        try:
            check_adapter_root(self.service.options)
            self.service.runtime = Blueprint(self.service.options).start(on_progress=on_progress)
            startup.ready = True
        except Exception as error:
            unexpected = RayShardedError(f"Loading failed: {summary(error)}")
            startup.error = error if isinstance(error, RayShardedError) else unexpected
            self.service.unready = str(startup.error)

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

    async def check_health(self) -> None:
        """Serve replaces a replica that fails this, and the new one loads the model again."""
        runtime = self.service.runtime
        if runtime and runtime.engine.failure and not self.service.draining:
            raise RayShardedError(str(runtime.engine.failure))

    def __del__(self) -> None:
        if self.service.runtime:
            self.service.runtime.close()


def check_adapter_root(options: ServeOptions) -> None:
    root = options.adapter_root
    if root and not ((path := existing_path(root)) and path.is_dir()):
        raise InputError(f"--adapter-root {root} is not a folder.")


def bind(options: ServeOptions, in_background: bool) -> serve.Application:
    deployment: Any = Server
    patient = deployment.options(graceful_shutdown_timeout_s=options.drain_timeout)
    return patient.bind(options, in_background)


def build_app(args: dict[str, Any]) -> serve.Application:
    """`args` holds `serve`'s settings, or `config`, by their Python names."""
    if args.keys() & {"host", "port", "grpc_port"}:
        raise InputError(
            "Here the host and the ports are Ray Serve's own: set them in its http_options and "
            "grpc_options."
        )
    options = ServeOptions.resolve(**args)
    if not options.api_key:
        log.warning("%s, if it is on, and this application takes no api_key.", OPEN_GRPC)
    return bind(options, in_background=False)
