"""`/tokenize` and `/detokenize`, as vLLM spells them."""

from __future__ import annotations

from pydantic import StrictInt, StrictStr

from raysharded.serving.protocol.conversation import Conversation
from raysharded.serving.protocol.exchange import Body, Json, parse_fields
from raysharded.serving.service import Service


class _TokenizeRequest(Body):
    model: StrictStr | None = None
    return_token_strs: bool = False


class _TokenizeText(_TokenizeRequest):
    prompt: StrictStr
    add_special_tokens: bool = True


class _TokenizeChat(_TokenizeRequest, Conversation):
    add_special_tokens: bool = False


class _DetokenizeRequest(Body):
    model: StrictStr | None = None
    tokens: list[StrictInt]


def tokenize(body: bytes, service: Service) -> Json:
    fields, reader = parse_fields(body), service.loaded().prompts
    request = _TokenizeChat(**fields) if "messages" in fields else _TokenizeText(**fields)
    service.adapter(request.model)
    tokenizer = reader.need_tokenizer()
    if isinstance(request, _TokenizeText):
        text = request.prompt
    else:
        text = request.render(tokenizer, request.tools)
    tokens = service.tokenize(text, request.add_special_tokens)
    return {
        "count": len(tokens),
        "max_model_len": reader.context,
        "tokens": tokens,
        "token_strs": list(map(tokenizer.piece, tokens)) if request.return_token_strs else None,
    }


def detokenize(body: bytes, service: Service) -> Json:
    request, reader = _DetokenizeRequest(**parse_fields(body)), service.loaded().prompts
    service.adapter(request.model)
    reader.check_ids(request.tokens)
    tokenizer = reader.need_tokenizer()
    return {"prompt": tokenizer.decode(request.tokens, tokenizer.special_tokens)}
