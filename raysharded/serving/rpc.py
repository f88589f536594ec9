"""The service's gRPC methods. Serve calls the methods that are named after the RPCs."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from typing import TypeVar

from google.protobuf.message import Message
from grpc import StatusCode
from ray.serve.grpc_util import RayServegRPCContext as Context

from raysharded.chat.events import Accumulator
from raysharded.chat.messages import Json
from raysharded.chat.output import ChatOutput
from raysharded.engine.output import Output
from raysharded.errors import RayShardedError
from raysharded.serving import access, keys
from raysharded.serving.api_errors import ApiError
from raysharded.serving.engine_client import Progress
from raysharded.serving.parse_pool import Parse
from raysharded.serving.parsing import rpc as messages
from raysharded.serving.parsing.generation import Parsed
from raysharded.serving.request_context import Flush, RequestContext
from raysharded.serving.service import Service
from raysharded.v1 import inference_pb2 as pb

T = TypeVar("T")

SERVICER = "raysharded.v1.servicer.add_to_server"
GENERATED_SERVICER = "raysharded.v1.inference_pb2_grpc.add_InferenceServicer_to_server"

Received = bytes | Message
"""A request is decoded only if Serve was given the generated servicer."""

_CODES = {
    400: StatusCode.INVALID_ARGUMENT,
    401: StatusCode.UNAUTHENTICATED,
    403: StatusCode.PERMISSION_DENIED,
    404: StatusCode.NOT_FOUND,
    413: StatusCode.RESOURCE_EXHAUSTED,
    429: StatusCode.RESOURCE_EXHAUSTED,
    503: StatusCode.UNAVAILABLE,
}
_REASONS = {
    None: pb.FINISH_REASON_UNSPECIFIED,
    "stop": pb.FINISH_REASON_STOP,
    "length": pb.FINISH_REASON_LENGTH,
    "tool_calls": pb.FINISH_REASON_TOOL_CALLS,
}


class Inference:
    service: Service
    flush: Flush | None = None

    async def Generate(self, request: Received, grpc_context: Context) -> pb.GenerateResponse:
        with self._request_context("Generate", grpc_context) as request_context:
            started = await _start(messages.generate, request, request_context)
            [output] = await request_context.outputs()
            return _response(output, started)

    async def GenerateStream(
        self, request: Received, grpc_context: Context
    ) -> AsyncGenerator[pb.GenerateResponse]:
        with self._request_context("GenerateStream", grpc_context) as request_context:
            started = await _start(messages.generate, request, request_context)
            async for [(_, piece)] in request_context.stream():
                yield _response(piece, started)
                await request_context.chunk_sent()

    async def Chat(self, request: Received, grpc_context: Context) -> pb.ChatResponse:
        with self._request_context("Chat", grpc_context) as request_context:
            started = await _start(messages.chat, request, request_context)
            [output] = await request_context.outputs()
            return _chat_response(ChatOutput.of(output), started)

    async def ChatStream(
        self, request: Received, grpc_context: Context
    ) -> AsyncGenerator[pb.ChatResponse]:
        with self._request_context("ChatStream", grpc_context) as request_context:
            started, accumulator = (
                await _start(messages.chat, request, request_context),
                Accumulator(),
            )
            async for [(_, piece)] in request_context.stream():
                yield _chat_response(ChatOutput.of(piece, accumulator), started)
                await request_context.chunk_sent()

    async def Tokenize(self, request: Received, grpc_context: Context) -> pb.TokenizeResponse:
        with self._request_context("Tokenize", grpc_context):
            return await _parse(messages.tokenize, request, self.service, counting=True)

    async def ListModels(self, request: Received, grpc_context: Context) -> pb.ListModelsResponse:
        with self._request_context("ListModels", grpc_context):
            await _parse(messages.list_models, request, self.service)
            names = await self.service.ask_engine("models")
            context = self.service.engine.state.context
            models = [
                pb.Model(id=name, parent=self.service.parent(name), max_context=context)
                for name in names
            ]
            return pb.ListModelsResponse(models=models)

    @contextmanager
    def _request_context(self, method: str, context: Context) -> Iterator[RequestContext]:
        outcome, refusal = StatusCode.CANCELLED, None
        try:
            access.check_grpc_peer(self.service.options, context.peer())
            tenant = keys.authorize(self.service.options, dict(context.invocation_metadata()))
            with RequestContext(self.service, self.flush) as request_context:
                request_context.tenant = tenant
                yield request_context
            outcome = StatusCode.OK
        except Exception as error:
            refusal = ApiError.of(error)
            context.set_code(outcome := _CODES.get(refusal.status, StatusCode.INTERNAL))
            context.set_details(
                str(refusal).encode(errors="replace")[:2000].decode(errors="ignore")
            )
            # Without a raise, Serve reports a stream that has sent nothing as OK.
            raise RayShardedError(outcome.name) from None
        finally:
            self.service.record(method, outcome.name, f"gRPC {method}", context.peer(), refusal)


async def _parse(parse: Parse[T], request: Received, service: Service, counting: bool = False) -> T:
    body = request if isinstance(request, bytes) else request.SerializeToString()
    with service.bodies.admit(len(body)):
        return await service.parse(parse, body, counting)


async def _start(
    parse: Parse[Parsed], request: Received, request_context: RequestContext
) -> Progress:
    request_context.admit()
    [started] = await request_context.generate(
        await _parse(parse, request, request_context.service)
    )
    return started


def _response(piece: Output, progress: Progress) -> pb.GenerateResponse:
    return pb.GenerateResponse(text=piece.text, **_progress(piece, progress))


def _chat_response(piece: ChatOutput, progress: Progress) -> pb.ChatResponse:
    message = pb.Message(
        role="assistant",
        content=piece.text,
        reasoning=piece.reasoning,
        tool_calls=[pb.ToolCall(**vars(call)) for call in piece.tool_calls],
    )
    return pb.ChatResponse(message=message, **_progress(piece, progress))


def _progress(piece: Output | ChatOutput, progress: Progress) -> Json:
    usage = None
    if piece.finish_reason:
        usage = pb.Usage(**asdict(progress))
    logprobs = [pb.Logprob(logprob=each.logprob, top=each.top) for each in piece.logprobs or ()]
    return {
        "token_ids": piece.token_ids,
        "logprobs": logprobs,
        "finish_reason": _REASONS[piece.finish_reason],
        "usage": usage,
    }
