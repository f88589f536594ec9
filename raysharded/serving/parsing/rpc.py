"""gRPC's requests, from their serialized messages."""

from __future__ import annotations

from array import array
from dataclasses import replace
from typing import Any, TypeVar

from google.protobuf.message import DecodeError, Message

from raysharded.chat.messages import MAX_MESSAGES, MAX_TOOLS, ChatRequest, Image, Json, JsonFormat
from raysharded.chat.openai_format import Conversation
from raysharded.config import Sampling, setting_error
from raysharded.engine.grammar import JsonAnswer, json_rule
from raysharded.errors import InputError
from raysharded.serving.parsing import tokens
from raysharded.serving.parsing.bodies import Models, parse_object
from raysharded.serving.parsing.generation import (
    GeneratingRequest,
    Parsed,
    chat_fields,
    common_fields,
)
from raysharded.tokenization.prompts import Rendered
from raysharded.v1 import inference_pb2 as pb

M = TypeVar("M", bound=Message)

_CONTAINERS = {"stop": list, "stop_token_ids": list, "logit_bias": dict}


def generate(models: Models, body: bytes) -> Parsed:
    request = _decode(pb.GenerateRequest, body)
    common = GeneratingRequest(model=request.model or None, cache_salt=request.cache_salt)
    fields, sampling = common_fields(models, common), Sampling(**_settings(request.sampling))
    if sum(map(bool, (request.prompt, request.prompt_token_ids, request.messages))) != 1:
        raise InputError("Give exactly one of prompt, prompt_token_ids and messages.")
    if request.messages:
        fields = chat_fields(models, common, _conversation(request)) | {"answer_format": None}
    else:
        given, (_, reader) = request.prompt or request.prompt_token_ids, models.find(common.model)
        prompt = reader.read(given, add_special_tokens=not request.omit_special_tokens)
        fields["prompts"] = [array("i", prompt)]
    if wanted := _json_format(request):
        fields["constraint"] = JsonAnswer(json_rule(wanted.schema, wanted.strict))
    return Parsed(**fields, sampling=sampling)


def chat(models: Models, body: bytes) -> Parsed:
    request = _decode(pb.ChatRequest, body)
    common = GeneratingRequest(model=request.model or None, cache_salt=request.cache_salt)
    sampling = Sampling(**{"max_tokens": None} | _settings(request.sampling))
    if len(request.tools) > MAX_TOOLS:
        raise setting_error("tools", f"A request may have at most {MAX_TOOLS} tools.")
    given = {field.name: value for field, value in request.ListFields()}
    names = ("tool_choice", "parallel_tool_calls", "reasoning_effort", "thinking_token_budget")
    conversation = _conversation(
        request, tools=list(map(_tool, request.tools)), **{name: given.get(name) for name in names}
    )
    allowed = set(request.allowed_tools) or None
    conversation = replace(conversation, allowed_tools=allowed, json_format=_json_format(request))
    return Parsed(**chat_fields(models, common, conversation), sampling=sampling)


def _settings(sampling: pb.Sampling) -> Json:
    given = {field.name: value for field, value in sampling.ListFields()}
    return given | {name: kind(given[name]) for name, kind in _CONTAINERS.items() if name in given}


def _json_format(request: pb.GenerateRequest | pb.ChatRequest) -> JsonFormat | None:
    if not request.json_schema:
        return None
    schema = parse_object(request.json_schema.encode(), "json_schema")
    return JsonFormat(schema, request.strict_schema)


def _conversation(request: pb.GenerateRequest | pb.ChatRequest, **fields: Any) -> ChatRequest:
    if len(request.messages) > MAX_MESSAGES:
        raise setting_error("messages", f"A request may have at most {MAX_MESSAGES} messages.")
    messages, continues = list(map(_message, request.messages)), request.continue_final_message
    return Conversation(messages=messages, continue_final_message=continues, **fields).read()


def _message(message: pb.Message) -> Json:
    text = [{"type": "text", "text": message.content}] if message.content else []
    return {
        "role": message.role,
        "content": [*map(Image, message.images), *text],
        "reasoning": message.reasoning,
        "tool_calls": [
            {"id": call.id, "function": {"name": call.name, "arguments": call.arguments}}
            for call in message.tool_calls
        ],
        "tool_call_id": message.tool_call_id or None,
    }


def _tool(tool: pb.Tool) -> Json:
    function: Json = {"name": tool.name, "description": tool.description, "strict": tool.strict}
    if tool.parameters:
        function["parameters"] = parse_object(tool.parameters.encode(), "parameters")
    return {"type": "function", "function": function}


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
