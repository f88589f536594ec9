"""gRPC's requests, from their serialized messages."""

from __future__ import annotations

from array import array
from typing import Any, TypeVar

from google.protobuf.message import DecodeError, Message

from raysharded.config import Sampling, setting_error
from raysharded.engine.grammar import json_rule
from raysharded.errors import InputError
from raysharded.serving.parsing import tokens
from raysharded.serving.parsing.bodies import Models, parse_object
from raysharded.serving.parsing.conversation import MAX_MESSAGES, Conversation
from raysharded.serving.parsing.generation import JsonAnswer, Parsed
from raysharded.tokenization.prompts import Rendered
from raysharded.v1 import inference_pb2 as pb

M = TypeVar("M", bound=Message)

_CONTAINERS = {"stop": list, "stop_token_ids": list, "logit_bias": dict}


def generate(models: Models, body: bytes) -> Parsed:
    request = _decode(pb.GenerateRequest, body)
    adapter, reader = models.find(request.model or None)
    settings: dict[str, Any] = {field.name: value for field, value in request.sampling.ListFields()}
    settings |= {
        name: kind(settings[name]) for name, kind in _CONTAINERS.items() if name in settings
    }
    sampling = Sampling(**settings)
    if sum(map(bool, (request.prompt, request.prompt_token_ids, request.messages))) != 1:
        raise InputError("Give exactly one of prompt, prompt_token_ids and messages.")
    if len(request.messages) > MAX_MESSAGES:
        raise setting_error("messages", f"A request may have at most {MAX_MESSAGES} messages.")
    if request.messages:
        conversation = Conversation(
            messages=[{"role": each.role, "content": each.content} for each in request.messages],
            continue_final_message=request.continue_final_message,
        )
        prompt = reader.read_rendered(conversation.render(reader, []))
    else:
        given = request.prompt or request.prompt_token_ids
        prompt = reader.read(given, add_special_tokens=not request.omit_special_tokens)
    constraint = None
    if request.json_schema:
        schema = parse_object(request.json_schema.encode(), "json_schema")
        constraint = JsonAnswer(json_rule(schema, request.strict_schema))
    return Parsed(
        adapter=adapter,
        prompts=[array("i", prompt)],
        sampling=sampling,
        constraint=constraint,
        continues_text=not request.messages or request.continue_final_message,
    )


def tokenize(models: Models, body: bytes) -> pb.TokenizeResponse:
    request = _decode(pb.TokenizeRequest, body)
    _, reader = models.find(request.model or None)
    text = Rendered(request.text, add_special_tokens=not request.omit_special_tokens)
    return pb.TokenizeResponse(token_ids=tokens.encode(reader, text))


def list_models(_: Models, body: bytes) -> None:
    _decode(pb.ListModelsRequest, body)


def _decode(kind: type[M], body: bytes) -> M:
    try:
        request = kind.FromString(body)
    except DecodeError:
        raise InputError(f"The request is not a {kind.__name__}.") from None
    size = request.ByteSize()
    request.DiscardUnknownFields()
    if request.ByteSize() != size:
        raise InputError("The request has fields that this server does not know.")
    return request
