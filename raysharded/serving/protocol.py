"""OpenAI's completion request and the bodies that answer it."""

from __future__ import annotations

import json
import time
import uuid
from typing import Any

from pydantic import Field, StrictInt, StrictStr

from raysharded.checkpoint.tokenizer import Tokenizer
from raysharded.config import Sampling, Schema
from raysharded.engine.prompts import Prompt
from raysharded.engine.request import Output
from raysharded.errors import InputError, summary

MAX_PROMPTS = 256
_DEFAULT_MAX_TOKENS = 16
# Accepted only with the value that changes nothing.
_UNSUPPORTED = {"n": 1, "best_of": 1, "echo": False, "suffix": "", "logit_bias": {}}


class StreamOptions(Schema):
    include_usage: bool = False
    include_obfuscation: bool = False


class CompletionRequest(Schema):
    model: str | None = None
    prompt: list[StrictStr | list[StrictInt]] = Field(min_length=1, max_length=MAX_PROMPTS)
    sampling: Sampling
    reserved_tokens: int
    """Of the context, beside each prompt: `max_tokens` if the client gave it."""
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    user: str | None = None

    @classmethod
    def parse(cls, body: bytes) -> CompletionRequest:
        try:
            content = json.loads(body)
        except (ValueError, RecursionError) as error:
            raise InputError(f"The body is not valid JSON: {summary(error)}.") from None
        if not isinstance(content, dict):
            raise InputError("The body must be a JSON object.")
        fields = {name: value for name, value in content.items() if value is not None}
        for name, neutral in _UNSUPPORTED.items():
            if fields.pop(name, neutral) != neutral:
                raise InputError(f"{name} is not supported; leave it out.")
        for name in fields.keys() & {"sampling", "reserved_tokens"}:
            raise InputError(f"{name!r} is not a known setting")

        chosen = {name: fields.pop(name) for name in Sampling.model_fields if name in fields}
        sampling = Sampling(**{"max_tokens": _DEFAULT_MAX_TOKENS} | chosen)
        reserved = sampling.max_tokens if "max_tokens" in chosen else 1
        prompts = _as_prompts(fields.pop("prompt", None))
        return cls(prompt=prompts, sampling=sampling, reserved_tokens=reserved, **fields)


def _as_prompts(prompt: Any) -> list[Prompt]:
    if not isinstance(prompt, str | list):
        raise InputError("prompt is required: a string, a list of token ids, or a list of those.")
    if isinstance(prompt, str) or not prompt or isinstance(prompt[0], int):
        return [prompt]
    return prompt


class CompletionWriter:
    """Makes the bodies for one request, whole or as a stream's chunks."""

    def __init__(self, model: str, prompts: list[list[int]], tokenizer: Tokenizer | None) -> None:
        self._tokenizer = tokenizer
        self._envelope = {
            "id": f"cmpl-{uuid.uuid4().hex}",
            "object": "text_completion",
            "created": int(time.time()),
            "model": model,
        }
        self._prompt_tokens = sum(map(len, prompts))
        self._completion_tokens = 0
        self._offsets = [0] * len(prompts)

    def body(self, outputs: list[tuple[int, Output]], with_usage: bool) -> dict[str, Any]:
        body = self._envelope | {"choices": [self._choice(*output) for output in outputs]}
        usage = {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._completion_tokens,
            "total_tokens": self._prompt_tokens + self._completion_tokens,
        }
        return body | {"usage": usage if with_usage else None}

    def _choice(self, index: int, output: Output) -> dict[str, Any]:
        self._completion_tokens += len(output.token_ids)
        return {
            "index": index,
            "text": output.text,
            "logprobs": self._logprobs(index, output),
            "finish_reason": output.finish_reason,
        }

    def _logprobs(self, index: int, output: Output) -> dict[str, Any] | None:
        if output.logprobs is None:
            return None
        tokens, offsets = [self._spell(token) for token in output.token_ids], []
        for token in tokens:
            offsets.append(self._offsets[index])
            self._offsets[index] += len(token)
        return {
            "tokens": tokens,
            "token_logprobs": [entry.logprob for entry in output.logprobs],
            # Reversed, so that of two tokens that read alike the likelier one stays.
            "top_logprobs": [
                {self._spell(token): value for token, value in reversed(entry.top.items())}
                for entry in output.logprobs
            ],
            "text_offset": offsets,
        }

    def _spell(self, token: int) -> str:
        return self._tokenizer.spell(token) if self._tokenizer else f"token_id:{token}"


def error_body(status: int, message: str, code: str | None = None) -> dict[str, Any]:
    kind = "invalid_request_error" if status < 500 else "server_error"
    return {"error": {"message": message, "type": kind, "param": None, "code": code}}
