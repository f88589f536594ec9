"""The service's HTTP routes."""

from __future__ import annotations

import json
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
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
from raysharded.errors import RayShardedError
from raysharded.serving import access, keys, metrics, page
from raysharded.serving.admission import MAX_BODY_BYTES
from raysharded.serving.api_errors import ApiError
from raysharded.serving.apis import messages
from raysharded.serving.apis.chat import Chat
from raysharded.serving.apis.completions import Completion
from raysharded.serving.apis.exchange import Exchange
from raysharded.serving.apis.responses import Responses
from raysharded.serving.engine_protocol import CANCEL_JOB_SECONDS, Method
from raysharded.serving.parse_pool import Parse
from raysharded.serving.parsing import adapters, tokens
from raysharded.serving.parsing.messages import count_tokens
from raysharded.serving.request_context import Flush, RequestContext
from raysharded.serving.service import Service
from raysharded.serving.status import describe_model, figures, status
from raysharded.training.files import MAX_JOB_BYTES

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
_MOST_EVENTS = 1000

T = TypeVar("T")
Handler = Callable[[Request, RequestContext], Awaitable[Response]]


def build(service: Service, flush: Flush | None = None) -> Starlette:
    table: dict[str, Handler] = {
        "POST /v1/completions": partial(_generate, Completion),
        "POST /v1/chat/completions": partial(_generate, Chat),
        "POST /v1/responses": partial(_generate, Responses),
        "POST /v1/messages": partial(_generate, messages.Messages),
        "POST /v1/messages/count_tokens": partial(_count, count_tokens),
        "GET /v1/models": _models,
        "GET /v1/models/{name:path}": _model,
        "POST /v1/load_lora_adapter": _load_adapter,
        "POST /v1/unload_lora_adapter": _unload_adapter,
        "POST /v1/fine_tuning/jobs": _create_job,
        "GET /v1/fine_tuning/jobs": _jobs,
        "GET /v1/fine_tuning/jobs/{job}": _job,
        "GET /v1/fine_tuning/jobs/{job}/events": _job_events,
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
        Route(path, _Endpoint(service, flush, path, table[f"{method} {path}"]), methods=[method])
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

    def __init__(self, service: Service, flush: Flush | None, path: str, handler: Handler) -> None:
        self._service, self._flush, self._path, self._handler = service, flush, path, handler

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        receive = partial(_receive, receive)
        http, outcome, request_context = (
            Request(scope, receive),
            _GONE,
            RequestContext(self._service, self._flush),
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
                await request_context.chunk_sent()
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


async def _load_adapter(http: Request, request_context: RequestContext) -> Response:
    _need_root(service := request_context.service)
    request = await _parse(adapters.load, http, request_context)
    await service.working().call("load_adapter", request)
    return _json(describe_model(service, request.lora_name))


async def _unload_adapter(http: Request, request_context: RequestContext) -> Response:
    _need_root(service := request_context.service)
    request = await _parse(adapters.unload, http, request_context)
    await service.working().call("unload_adapter", request.lora_name)
    return _json({"id": request.lora_name, "object": "model", "deleted": True})


async def _create_job(http: Request, request_context: RequestContext) -> Response:
    _need_root(service := request_context.service)
    service.working()
    async with _body(http, request_context, MAX_JOB_BYTES) as body:
        return _json(await service.working().call("create_job", body))


async def _jobs(_: Request, request_context: RequestContext) -> Response:
    _need_root(service := request_context.service)
    lists = [await service.ask_engine("list_jobs"), *await service.ask_other_engines("list_jobs")]
    lists.append(await service.ask_engine("list_jobs", {job["id"] for job in chain(*lists)}))
    jobs = sorted(chain(*lists), key=lambda job: -job["created_at"])
    return _json({"object": "list", "data": jobs, "has_more": False})


async def _job(http: Request, request_context: RequestContext) -> Response:
    after = http.query_params.get("after", "0")
    if not (after.isdecimal() and len(after) < 12):
        raise ApiError(400, f"after must be a step's number, not {after!r:.40}.", param="after")
    return _json(await _of_job(http, request_context, "describe_job", int(after)))


async def _job_events(http: Request, request_context: RequestContext) -> Response:
    after, limit = http.query_params.get("after"), http.query_params.get("limit", "20")
    if not (limit.isdecimal() and len(limit) < 12 and 0 < int(limit) <= _MOST_EVENTS):
        message = f"limit must be from 1 to {_MOST_EVENTS}, not {limit!r:.40}."
        raise ApiError(400, message, param="limit")
    return _json(await _of_job(http, request_context, "job_events", after, int(limit)))


async def _cancel_job(http: Request, request_context: RequestContext) -> Response:
    return _json(await _of_job(http, request_context, "cancel_job"))


async def _job_file(http: Request, request_context: RequestContext) -> Response:
    name = http.path_params["name"]
    path = (await _of_job(http, request_context, "job_files")).get(name)
    if not (path and path.is_file()):
        raise ApiError(404, f"The job has no file {name!r:.100}.")
    return FileResponse(path, media_type="application/octet-stream")


async def _of_job(
    http: Request, request_context: RequestContext, method: Method, *more: int | str | None
) -> Any:
    """The answer of the replica that has the job or, if none has, that of the job's record."""
    service, identity = request_context.service, http.path_params["job"]
    live, recorded = (identity, False, *more), (identity, True, *more)
    if (answer := await service.ask_engine(method, *live)) is not None:
        return answer
    for answer in await service.ask_other_engines(method, live, CANCEL_JOB_SECONDS + 5):
        return answer
    if (answer := await service.ask_engine(method, *recorded)) is not None:
        return answer
    raise ApiError(404, f"There is no job {identity!r:.100}.", "job_not_found")


def _need_root(service: Service) -> None:
    if not service.options.adapter_root:
        raise ApiError(403, "Adapters cannot be changed: the server has no --adapter-root.")


async def _models(_: Request, request_context: RequestContext) -> Response:
    service = request_context.service
    models = [describe_model(service, name) for name in await service.ask_engine("models")]
    # Codex needs `models`. It stays empty, since an entry would replace Codex's own instructions.
    return _json({"object": "list", "data": models, "models": []})


async def _model(http: Request, request_context: RequestContext) -> Response:
    await request_context.service.ask_engine("check_model", name := http.path_params["name"])
    return _json(describe_model(request_context.service, name))


async def _health(_: Request, request_context: RequestContext) -> Response:
    try:
        await request_context.service.check_health()
    except RayShardedError:
        if not await request_context.service.another_is_healthy():
            raise
    return _json({"status": "ok"})


async def _status(_: Request, request_context: RequestContext) -> Response:
    own, peers = await status(request_context.service), request_context.service.peers
    return _json(own | ({"replicas": [own, *await peers.ask(status)]} if peers.several else {}))


async def _metrics(_: Request, request_context: RequestContext) -> Response:
    service = request_context.service
    replicas = [await figures(service), *await service.peers.ask(figures)]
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
