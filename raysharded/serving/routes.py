"""The service's HTTP routes."""

from __future__ import annotations

import asyncio
import json
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import asynccontextmanager
from functools import partial
from itertools import chain
from typing import Any, TypeVar

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import FileResponse, Response, StreamingResponse
from starlette.routing import Route
from starlette.types import Message, Receive, Scope, Send

from raysharded.chat.messages import Json
from raysharded.isolation import run_cancellable
from raysharded.serving import access, keys, metrics, page
from raysharded.serving.admission import MAX_BODY_BYTES
from raysharded.serving.api_errors import ApiError
from raysharded.serving.apis import adapters, fine_tuning, messages
from raysharded.serving.apis.chat import Chat
from raysharded.serving.apis.completions import Completion
from raysharded.serving.apis.exchange import Exchange
from raysharded.serving.apis.responses import Responses
from raysharded.serving.parse_pool import Parse
from raysharded.serving.parsing import adapters as adapter_requests
from raysharded.serving.parsing import tokens
from raysharded.serving.parsing.messages import count_tokens
from raysharded.serving.request_context import RequestContext
from raysharded.serving.service import Service
from raysharded.serving.status import describe_model, figures, status
from raysharded.training.files import MAX_JOB_BYTES
from raysharded.training.snapshots import ADAPTER_FILES

_RETRY = {"Retry-After": "1"}
_REFUSAL_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    408: {"Connection": "close"},
    429: _RETRY,
    503: _RETRY,
}
# The second header keeps nginx from buffering a stream.
_STREAM_HEADERS = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
_GONE = 499
_UNKNOWN_ROUTE = "unknown"
_ADMIN_PATHS = ("/v1/load_lora_adapter", "/v1/unload_lora_adapter", "/v1/fine_tuning/")

T = TypeVar("T")
Handler = Callable[[Request, RequestContext], Awaitable[Response]]


def build(service: Service) -> Starlette:
    # Threads of their own, since an unload waits for requests.
    change = partial(_change_adapters, ThreadPoolExecutor(32))
    table: dict[str, Handler] = {
        "POST /v1/completions": partial(_generate, Completion),
        "POST /v1/chat/completions": partial(_generate, Chat),
        "POST /v1/responses": partial(_generate, Responses),
        "POST /v1/messages": partial(_generate, messages.Messages),
        "POST /v1/messages/count_tokens": partial(_count, count_tokens),
        "GET /v1/models": _models,
        "GET /v1/models/{name:path}": _model,
        "POST /v1/load_lora_adapter": partial(change, adapter_requests.load, adapters.load),
        "POST /v1/unload_lora_adapter": partial(change, adapter_requests.unload, adapters.unload),
        "POST /v1/fine_tuning/jobs": partial(_create_job, ThreadPoolExecutor(1)),
        "GET /v1/fine_tuning/jobs": _jobs,
        "GET /v1/fine_tuning/jobs/{job}": _job,
        "POST /v1/fine_tuning/jobs/{job}/cancel": _cancel_job,
        "GET /v1/fine_tuning/jobs/{job}/files/{name}": _job_file,
        "POST /tokenize": partial(_count, tokens.tokenize),
        "POST /detokenize": partial(_count, tokens.detokenize),
        "GET /health": _health,
        "GET /status": _status,
        "GET /metrics": _metrics,
        "GET /": _page,
    }
    routes = [
        Route(path, _Endpoint(service, path, table[f"{method} {path}"]), methods=[method])
        for method, path in map(str.split, table)
    ]
    app = Starlette(
        routes=routes,
        middleware=access.cors(service.options),
        exception_handlers={HTTPException: partial(_no_route, service)},
    )
    app.router.redirect_slashes = False
    return app


class _Endpoint:
    """Keeps the `RequestContext` open until the whole response is sent, streamed or not."""

    def __init__(self, service: Service, path: str, handler: Handler) -> None:
        self._service, self._path, self._handler = service, path, handler

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        receive = partial(_receive, receive)
        http, outcome, request_context = (
            Request(scope, receive),
            _GONE,
            RequestContext(self._service),
        )
        try:
            with request_context:
                response = await self._respond(http, request_context)
                await response(scope, receive, send)
                if request_context.failure or not request_context.unfinished:
                    outcome = (
                        request_context.failure.status
                        if request_context.failure
                        else response.status_code
                    )
        except ClientDisconnect:
            pass
        finally:
            _record(self._service, self._path, http, outcome, request_context.failure)

    async def _respond(self, http: Request, request_context: RequestContext) -> Response:
        try:
            if self._path != "/health":
                admin = self._path.startswith(_ADMIN_PATHS)
                request_context.tenant = keys.authorize(self._service.options, http.headers, admin)
            access.check_browser(self._service.options, http)
            return await self._handler(http, request_context)
        except ClientDisconnect:
            raise
        except Exception as error:
            refusal = request_context.failure = ApiError.of(error)
        is_page = self._path == "/" and "text/html" in http.headers.get("accept", "")
        if is_page and refusal.status == 401:
            # A browser cannot send the key unasked. The page holds no data, and asks for it.
            return page.response(refusal.status, _REFUSAL_HEADERS.get(refusal.status, {}))
        return _refuse(http, refusal)


async def _generate(
    kind: type[Exchange[Any]], http: Request, request_context: RequestContext
) -> Response:
    request_context.check_queue()
    async with _body(http, request_context) as body:
        request_context.admit()
        parsed = await request_context.service.parse(kind.parse, body)
    del body  # It no longer counts in the budget.
    exchange = kind(parsed, request_context)
    await exchange.start()
    if not parsed.stream:
        return Response(await exchange.whole(), media_type="application/json")
    events = _events(exchange, request_context)
    return StreamingResponse(events, headers=_STREAM_HEADERS, media_type="text/event-stream")


async def _events(exchange: Exchange[Any], request_context: RequestContext) -> AsyncGenerator[str]:
    try:
        async for pieces in request_context.stream(exchange.keep_alive_seconds):
            if text := await exchange.chunks(pieces):
                yield text
        last = await exchange.last_chunks()
    except Exception as error:
        request_context.failure = ApiError.of(error)
        last = exchange.failure(request_context.failure)
    yield last


async def _parse(
    parse: Parse[T], http: Request, request_context: RequestContext, counting: bool = False
) -> T:
    async with _body(http, request_context) as body:
        return await request_context.service.parse(parse, body, counting)


async def _count(answer: Parse[str], http: Request, request_context: RequestContext) -> Response:
    return Response(
        await _parse(answer, http, request_context, counting=True), media_type="application/json"
    )


async def _change_adapters(
    threads: Executor,
    parse: Parse[T],
    change: Callable[[T, Service], Json],
    http: Request,
    request_context: RequestContext,
) -> Response:
    adapters.need_root(request_context.service)
    request, run = (
        await _parse(parse, http, request_context),
        asyncio.get_running_loop().run_in_executor,
    )
    return _json(await run(threads, change, request, request_context.service))


async def _create_job(
    threads: Executor, http: Request, request_context: RequestContext
) -> Response:
    adapters.need_root(service := request_context.service)
    service.working()
    async with _body(http, request_context, MAX_JOB_BYTES) as body:
        return _json(await run_cancellable(threads, partial(fine_tuning.create, body, service)))


async def _jobs(_: Request, request_context: RequestContext) -> Response:
    adapters.need_root(service := request_context.service)
    lists = [fine_tuning.list_jobs(service), *await service.peers.aask(fine_tuning.list_jobs)]
    live = {job["id"] for job in chain(*lists)}
    lists.append(await asyncio.to_thread(service.jobs.describe_recorded, but=live))
    jobs = sorted(chain(*lists), key=lambda job: -job["created_at"])
    return _json({"object": "list", "data": jobs, "has_more": False})


async def _job(http: Request, request_context: RequestContext) -> Response:
    after = http.query_params.get("after", "0")
    if not (after.isdecimal() and len(after) < 12):
        raise ApiError(400, f"after must be a step's number, not {after!r:.40}.", param="after")
    return _json(await _of_job(http, request_context, fine_tuning.describe, int(after)))


async def _cancel_job(http: Request, request_context: RequestContext) -> Response:
    return _json(await _of_job(http, request_context, fine_tuning.cancel))


async def _job_file(http: Request, request_context: RequestContext) -> Response:
    state, folder = await _of_job(http, request_context, fine_tuning.outcome)
    name = http.path_params["name"]
    if state != "succeeded" or name not in ADAPTER_FILES or not (folder / name).is_file():
        raise ApiError(404, f"The job has no file {name!r:.100}.")
    return FileResponse(folder / name, media_type="application/octet-stream")


async def _of_job(
    http: Request, request_context: RequestContext, question: Callable[..., T], *more: int
) -> T:
    """The answer of the replica that has the job or, if none has, that of the job's record."""
    service, identity = request_context.service, http.path_params["job"]
    ask, patience = fine_tuning.of_live_job, fine_tuning.CANCEL_SECONDS + 5
    if answer := await asyncio.to_thread(ask, service, identity, question, *more):
        return answer
    for answer in await service.peers.aask(ask, identity, question, *more, seconds=patience):
        return answer
    if job := await asyncio.to_thread(service.jobs.recorded, identity):
        return question(job, *more)
    raise ApiError(404, f"There is no job {identity!r:.100}.", "job_not_found")


async def _models(_: Request, request_context: RequestContext) -> Response:
    models = [
        describe_model(request_context.service, name) for name in request_context.service.models
    ]
    # Codex needs `models`. It stays empty, since an entry would replace Codex's own instructions.
    return _json({"object": "list", "data": models, "models": []})


async def _model(http: Request, request_context: RequestContext) -> Response:
    request_context.service.check_model(name := http.path_params["name"])
    return _json(describe_model(request_context.service, name))


async def _health(_: Request, request_context: RequestContext) -> Response:
    service = request_context.service
    if not (service.is_healthy() or await service.another_is_healthy()):
        service.check_health()
    return _json({"status": "ok"})


async def _status(_: Request, request_context: RequestContext) -> Response:
    own, peers = status(request_context.service), request_context.service.peers
    return _json(own | ({"replicas": [own, *await peers.aask(status)]} if peers.several else {}))


async def _metrics(_: Request, request_context: RequestContext) -> Response:
    replicas = [
        figures(request_context.service),
        *await request_context.service.peers.aask(figures),
    ]
    return Response(metrics.as_text(replicas), media_type=CONTENT_TYPE_PLAIN_0_0_4)


async def _page(*_: object) -> Response:
    return page.response(200, {})


async def _no_route(service: Service, http: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    refusal = ApiError(error.status_code, f"There is no {http.method} {http.scope['path']!r:.200}.")
    response = _refuse(http, refusal, dict(error.headers or {}))
    try:
        keys.authorize(service.options, http.headers)
        access.check_browser(service.options, http)
    except ApiError as locked:
        refusal, response = locked, _refuse(http, locked)
    _record(service, _UNKNOWN_ROUTE, http, refusal.status, refusal)
    return response


def _record(
    service: Service, route: str, http: Request, status: int, failure: ApiError | None
) -> None:
    client = http.client.host if http.client else ""
    service.record(route, status, f"{http.method} {http.scope['path']}", client, failure)


async def _receive(receive: Receive) -> Message:
    try:
        return await receive()
    except Exception:  # Serve's way to the proxy is cancelled when the client leaves.
        return {"type": "http.disconnect"}


@asynccontextmanager
async def _body(
    http: Request, request_context: RequestContext, most: int = MAX_BODY_BYTES
) -> AsyncIterator[bytes]:
    with request_context.service.bodies.admit(
        int(http.headers.get("content-length", 0)), most
    ) as upload:
        yield await upload.read(http.stream())


def _refuse(http: Request, refusal: ApiError, headers: dict[str, str] | None = None) -> Response:
    is_anthropic = http.scope["path"].startswith("/v1/messages")
    body = messages.error_body(refusal) if is_anthropic else refusal.body
    return _json(body, refusal.status, headers or _REFUSAL_HEADERS.get(refusal.status))


def _json(body: Json, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    # Escaped to ASCII, because an error may quote a client's invalid Unicode.
    return Response(json.dumps(body), status, headers, media_type="application/json")
