"""`/tokenize` and `/detokenize`, as vLLM spells them. Each returns its answer's JSON."""

from __future__ import annotations

import json
import sys
from dataclasses import replace

from pydantic import Field, StrictInt, StrictStr

from raysharded.chat.images import place_images
from raysharded.chat.messages import ChatRequest
from raysharded.chat.openai_format import Conversation
from raysharded.chat.prompt import check
from raysharded.chat.rendering import render
from raysharded.config.bodies import OpenBody
from raysharded.errors import TooLargeError
from raysharded.serving.parsing.bodies import Models, parse_fields
from raysharded.tokenization.prompts import PromptReader, Rendered

# Tokenizing takes up to 300 bytes of memory per character.
MAX_TOKENIZED_CHARACTERS = 2**20


class _TokenizeRequest(OpenBody):
    model: StrictStr | None = None
    return_token_strs: bool = False


class _TokenizeText(_TokenizeRequest):
    prompt: StrictStr
    add_special_tokens: bool = True


class _TokenizeChat(_TokenizeRequest, Conversation):
    pass


class _DetokenizeRequest(OpenBody):
    model: StrictStr | None = None
    tokens: list[StrictInt] = Field(fail_fast=True)


def tokenize(models: Models, body: bytes) -> str:
    fields = parse_fields(body)
    request = _TokenizeChat(**fields) if "messages" in fields else _TokenizeText(**fields)
    _, reader = models.find(request.model)
    if isinstance(request, _TokenizeText):
        tokens = encode(reader, Rendered(request.prompt, request.add_special_tokens))
    else:
        tokens = encode_chat(reader, request.read())
    piece = reader.need_tokenizer().piece
    pieces = list(map(piece, tokens)) if request.return_token_strs else None
    sizes = {"count": len(tokens), "max_model_len": reader.context}
    return json.dumps(sizes | {"tokens": tokens, "token_strs": pieces})


def encode(reader: PromptReader, rendered: Rendered) -> list[int]:
    """A text may be longer than the context: finding that out is what this is for."""
    tokenizer = reader.need_tokenizer()
    if len(tokenizer.unescape(rendered.text)) > MAX_TOKENIZED_CHARACTERS:
        raise TooLargeError(f"The text has over {MAX_TOKENIZED_CHARACTERS} characters.")
    return tokenizer.encode(*rendered)


def encode_chat(reader: PromptReader, request: ChatRequest) -> list[int]:
    check(request)
    rendered, images = render(reader, request)
    tokens, unbounded = encode(reader, rendered), replace(reader, context=sys.maxsize)
    return place_images(unbounded, tokens, images)[0]


def detokenize(models: Models, body: bytes) -> str:
    request = _DetokenizeRequest(**parse_fields(body))
    _, reader = models.find(request.model)
    reader.check_ids(request.tokens)
    tokenizer = reader.need_tokenizer()
    return json.dumps({"prompt": tokenizer.decode(request.tokens, tokenizer.special_tokens)})
