"""The deployment: one replica owns one pipeline and answers HTTP for it."""

import logging
import threading
from dataclasses import dataclass, field
from typing import Any

from fastapi import FastAPI, Request
from fastapi.responses import Response
from ray import serve

from raysharded.config import ServeOptions
from raysharded.errors import InputError, RayShardedError, summary
from raysharded.launch import Blueprint, Runtime
from raysharded.serving import routes

api = FastAPI(openapi_url=None)


@dataclass
class Startup:
    """How loading is going, for the command that started the server."""

    done: int = 0
    total: int = 0
    messages: list[tuple[int, str]] = field(default_factory=list)
    ready: bool = False
    error: RayShardedError | None = None
    failure: str | None = None
    """Why the model, once ready, stopped working."""


class _Recorder(logging.Handler):
    def __init__(self, startup: Startup) -> None:
        super().__init__()
        self._startup = startup

    def emit(self, record: logging.LogRecord) -> None:
        self._startup.messages.append((record.levelno, record.getMessage()))


# Streams hold a slot for their whole length, and the engine does its own queueing.
@serve.deployment(
    name="raysharded",
    max_ongoing_requests=4096,
    health_check_period_s=2,
    ray_actor_options={"num_cpus": 0},
)
@serve.ingress(api)
class Server:
    def __init__(self, options: ServeOptions, in_background: bool) -> None:
        """Loading `in_background` lets a caller watch it, and see an error without Serve's 20
        retries. Otherwise Serve counts the replica as running only once it can generate."""
        self._options, self._name = options, options.served_name or options.model
        self._runtime: Runtime | None = None
        self._startup = Startup()
        logging.getLogger("raysharded").setLevel(logging.INFO)
        if in_background:
            threading.Thread(target=self._load, daemon=True).start()
        else:
            self._load()
            if self._startup.error:
                raise self._startup.error

    def _load(self) -> None:
        startup, logger = self._startup, logging.getLogger("raysharded")

        def on_progress(done: int, total: int) -> None:
            startup.done, startup.total = done, total

        logger.addHandler(recorder := _Recorder(startup))
        try:
            self._runtime = Blueprint(self._options).start(on_progress=on_progress)
            startup.ready = True
        except RayShardedError as error:
            startup.error = error
        except Exception as error:
            startup.error = RayShardedError(f"Loading failed: {summary(error)}")
        finally:
            logger.removeHandler(recorder)

    def startup(self) -> Startup:
        if self._runtime and self._runtime.engine.failure:
            self._startup.failure = str(self._runtime.engine.failure)
        return self._startup

    def check_health(self) -> None:
        """Serve replaces a replica that fails this, and the new one loads the model again."""
        if self._runtime and self._runtime.engine.failure:
            raise RayShardedError(str(self._runtime.engine.failure))

    def __del__(self) -> None:
        if self._runtime:
            self._runtime.close()

    def _working_runtime(self) -> Runtime:
        if self._runtime is None:
            raise RayShardedError(str(self._startup.error or "The model is still loading."))
        self.check_health()
        return self._runtime

    @api.get("/health")
    async def health(self) -> Response:
        return routes.health(self._working_runtime)

    @api.post("/v1/completions")
    async def completions(self, http: Request) -> Response:
        return await routes.completions(http, self._name, self._working_runtime)


def bind(options: ServeOptions, in_background: bool) -> serve.Application:
    return Server.bind(options, in_background)  # type: ignore[attr-defined]


def build_app(args: dict[str, Any]) -> serve.Application:
    """`args` holds the loading options, `served_name` or `config`, by their Python names."""
    if args.keys() & {"host", "port"}:
        raise InputError(
            "Here the host and port are Ray Serve's own: set them in its http_options."
        )
    return bind(ServeOptions.resolve(**args), in_background=False)
