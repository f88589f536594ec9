"""What the HTTP routes do."""

from __future__ import annotations

import asyncio
import json
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from typing import Any

from fastapi import Request
from fastapi.responses import Response, StreamingResponse

from raysharded.engine import streams
from raysharded.errors import InputError, RayShardedError
from raysharded.launch import Runtime
from raysharded.serving.protocol import CompletionRequest, CompletionWriter, error_body

MAX_BODY_BYTES = 16 * 2**20

GetRuntime = Callable[[], Runtime]
"""Raises `RayShardedError` if the model cannot generate now."""


def health(get_runtime: GetRuntime) -> Response:
    try:
        get_runtime()
    except RayShardedError as error:
        return _error(503, str(error))
    return _json(200, {"status": "ok"})


async def completions(http: Request, name: str, get_runtime: GetRuntime) -> Response:
    body = bytearray()
    async for part in http.stream():
        body += part
        if len(body) > MAX_BODY_BYTES:
            return _error(413, f"The body is larger than {MAX_BODY_BYTES} bytes.")
    try:
        request = CompletionRequest.parse(bytes(body))
        runtime = get_runtime()
        served = [name, *runtime.adapters.names]
        if request.model is not None and request.model not in served:
            listed = ", ".join(map(repr, served))
            message = f"The model {request.model[:200]!r} is not served here. Served: {listed}."
            return _error(404, message, "model_not_found")
        return await _complete(request, name, runtime)
    except RayShardedError as error:
        return _error(_status(error), str(error))


async def _complete(request: CompletionRequest, name: str, runtime: Runtime) -> Response:
    # Tokenizing long prompts on the event loop would stall every other stream.
    prompts = await asyncio.to_thread(
        lambda: [runtime.prompts.read(p, request.reserved_tokens) for p in request.prompt]
    )
    adapter = None if request.model == name else request.model
    writer = CompletionWriter(adapter or name, prompts, runtime.tokenizer)
    starters = [runtime.starter(prompt, request.sampling, adapter) for prompt in prompts]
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
