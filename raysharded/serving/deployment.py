"""The deployment: one replica owns one pipeline and answers HTTP for it."""

import json
import logging
import threading
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import Any

from fastapi import FastAPI, Request
from fastapi.responses import Response, StreamingResponse
from ray import serve

from raysharded.config import ServeOptions
from raysharded.engine import streams
from raysharded.errors import InputError, RayShardedError, summary
from raysharded.launch import Blueprint, Runtime
from raysharded.serving.protocol import CompletionRequest, CompletionWriter, error_body

MAX_BODY_BYTES = 16 * 2**20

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
@serve.deployment(name="raysharded", max_ongoing_requests=4096, ray_actor_options={"num_cpus": 0})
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
        try:
            self._working_runtime()
        except RayShardedError as error:
            return _error(503, str(error))
        return _json(200, {"status": "ok"})

    @api.post("/v1/completions")
    async def completions(self, http: Request) -> Response:
        body = bytearray()
        async for part in http.stream():
            body += part
            if len(body) > MAX_BODY_BYTES:
                return _error(413, f"The body is larger than {MAX_BODY_BYTES} bytes.")
        try:
            return await self._complete(CompletionRequest.parse(bytes(body)))
        except RayShardedError as error:
            return _error(_status(error), str(error))

    async def _complete(self, request: CompletionRequest) -> Response:
        if request.model not in (None, self._name):
            message = f"The model {request.model[:200]!r} is not served here; {self._name!r} is."
            return _error(404, message, "model_not_found")
        runtime = self._working_runtime()
        prompts = [runtime.prompts.read(p, request.reserved_tokens) for p in request.prompts]
        writer = CompletionWriter(self._name, prompts, runtime.tokenizer)
        starters = [runtime.starter(prompt, request.sampling) for prompt in prompts]
        pieces = streams.astream(runtime.engine, starters)
        if request.stream:
            events = _events(pieces, writer, request.stream_options.include_usage)
            return StreamingResponse(events, media_type="text/event-stream")
        async with aclosing(pieces):
            outputs = streams.gather([piece async for piece in pieces])
        return _json(200, writer.body(outputs, with_usage=True))


async def _events(
    pieces: AsyncGenerator[Any, None], writer: CompletionWriter, with_usage: bool
) -> AsyncGenerator[str, None]:
    try:
        async with aclosing(pieces):
            async for piece in pieces:
                yield _event(writer.body([piece], with_usage=False))
        if with_usage:
            yield _event(writer.body([], with_usage=True))
    except RayShardedError as error:
        yield _event(error_body(_status(error), str(error)))
    yield "data: [DONE]\n\n"


def _event(body: dict[str, Any]) -> str:
    return f"data: {json.dumps(body)}\n\n"


def _status(error: RayShardedError) -> int:
    return 400 if isinstance(error, InputError) else 503


def _json(status: int, body: dict[str, Any]) -> Response:
    # Escaped to ASCII, because an error may quote a client's invalid Unicode.
    return Response(json.dumps(body), status, media_type="application/json")


def _error(status: int, message: str, code: str | None = None) -> Response:
    return _json(status, error_body(status, message, code))


def bind(options: ServeOptions, in_background: bool) -> serve.Application:
    return Server.bind(options, in_background)  # type: ignore[attr-defined]


def build_app(args: dict[str, Any]) -> serve.Application:
    """`args` holds the loading options, `served_name` or `config`, by their Python names."""
    return bind(ServeOptions.resolve(**args), in_background=False)
