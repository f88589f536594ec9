"""The gRPC face of the service. Serve calls the methods that are named after the RPCs."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, Iterator
from contextlib import contextmanager
from typing import Any

from google.protobuf.message import Message
from grpc import StatusCode
from ray.serve.grpc_util import RayServegRPCContext as Context

from raysharded.config import Sampling
from raysharded.engine.grammar import grammar_of, json_rule
from raysharded.engine.request import Output, Request
from raysharded.engine.streams import Starter
from raysharded.errors import InputError, RayShardedError
from raysharded.runtime import Runtime
from raysharded.serving import access
from raysharded.serving.protocol.conversation import Conversation
from raysharded.serving.protocol.exchange import parse_object
from raysharded.serving.refusals import Refusal
from raysharded.serving.service import MAX_BODY_BYTES, Service, Visit
from raysharded.v1 import inference_pb2 as pb

SERVICER = "raysharded.v1.inference_pb2_grpc.add_InferenceServicer_to_server"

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
}


class Inference:
    service: Service

    async def Generate(
        self, request: pb.GenerateRequest, grpc_context: Context
    ) -> pb.GenerateResponse:
        with self._visit("Generate", request, grpc_context) as visit:
            started = await _start(request, visit)
            [output] = await visit.outputs()
            return _response(output, started)

    async def GenerateStream(
        self, request: pb.GenerateRequest, grpc_context: Context
    ) -> AsyncGenerator[pb.GenerateResponse]:
        with self._visit("GenerateStream", request, grpc_context) as visit:
            started = await _start(request, visit)
            async for [(_, piece)] in visit.stream():
                yield _response(piece, started)

    async def Tokenize(
        self, request: pb.TokenizeRequest, grpc_context: Context
    ) -> pb.TokenizeResponse:
        with self._visit("Tokenize", request, grpc_context):
            self.service.check_model(request.model or None)
            service, run = self.service, asyncio.get_running_loop().run_in_executor
            special = not request.omit_special_tokens
            tokens = await run(service.counting, service.tokenize, request.text, special)
            return pb.TokenizeResponse(token_ids=tokens)

    async def ListModels(
        self, request: pb.ListModelsRequest, grpc_context: Context
    ) -> pb.ListModelsResponse:
        with self._visit("ListModels", request, grpc_context):
            base, *adapters = self.service.models
            context = self.service.loaded().plan.limits.context
            models = [pb.Model(id=name, parent=base, max_context=context) for name in adapters]
            return pb.ListModelsResponse(models=[pb.Model(id=base, max_context=context), *models])

    @contextmanager
    def _visit(self, method: str, request: Message, context: Context) -> Iterator[Visit]:
        outcome, refusal = StatusCode.CANCELLED, None
        try:
            access.check_grpc_peer(self.service.options, context.peer())
            self.service.authorize(dict(context.invocation_metadata()).get("authorization", ""))
            _check_fields(request)
            with Visit(self.service) as visit:
                yield visit
            outcome = StatusCode.OK
        except Exception as error:
            refusal = Refusal.of(error)
            context.set_code(outcome := _CODES.get(refusal.status, StatusCode.INTERNAL))
            context.set_details(
                str(refusal).encode(errors="replace")[:2000].decode(errors="ignore")
            )
            # Without a raise, Serve reports a stream that has sent nothing as OK.
            raise RayShardedError(outcome.name) from None
        finally:
            self.service.record(method, outcome.name, f"gRPC {method}", context.peer(), refusal)


def _check_fields(request: Message) -> None:
    size = request.ByteSize()
    if size > MAX_BODY_BYTES:
        raise Refusal(413, f"The request is larger than {MAX_BODY_BYTES} bytes.")
    request.DiscardUnknownFields()
    if request.ByteSize() != size:
        raise InputError("The request has fields that this server does not know.")


async def _start(request: pb.GenerateRequest, visit: Visit) -> Request:
    [started] = visit.start([await visit.admit(lambda r: _starter(request, visit.service, r))])
    return started


def _starter(request: pb.GenerateRequest, service: Service, runtime: Runtime) -> Starter:
    adapter, reader = service.adapter(request.model or None), runtime.prompts
    settings: dict[str, Any] = {field.name: value for field, value in request.sampling.ListFields()}
    containers = {
        "stop": list(request.sampling.stop),
        "logit_bias": dict(request.sampling.logit_bias),
    }
    sampling, room = Sampling(**settings | containers), settings.get("max_tokens", 1)
    if sum(map(bool, (request.prompt, request.prompt_token_ids, request.messages))) != 1:
        raise InputError("Give exactly one of prompt, prompt_token_ids and messages.")
    if request.messages:
        messages = [{"role": each.role, "content": each.content} for each in request.messages]
        text = Conversation(messages=messages).render(reader.need_tokenizer(), [])
        prompt = reader.read_rendered(text, room)
    else:
        prompt = reader.read(request.prompt or request.prompt_token_ids, room)
    guide = None
    if request.json_schema:
        schema = parse_object(request.json_schema.encode(), "json_schema")
        guide = runtime.grammars.guide(grammar_of(json_rule(schema)))
    return runtime.starter(prompt, sampling, adapter, guide)


def _response(piece: Output, request: Request) -> pb.GenerateResponse:
    usage = None
    if piece.finish_reason:
        usage = pb.Usage(
            prompt_tokens=request.prompt_length,
            cached_tokens=request.cached_tokens,
            completion_tokens=len(request.tokens) - request.prompt_length,
        )
    return pb.GenerateResponse(
        text=piece.text,
        token_ids=piece.token_ids,
        logprobs=[pb.Logprob(logprob=each.logprob, top=each.top) for each in piece.logprobs or ()],
        finish_reason=_REASONS[piece.finish_reason],
        usage=usage,
    )
