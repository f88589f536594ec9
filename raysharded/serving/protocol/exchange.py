"""What completions and chat have in common."""

from __future__ import annotations

import asyncio
import json
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, ClassVar, Literal, Self

from pydantic import Field, StrictStr, model_validator

from raysharded.checkpoint.tokenizer import Tokenizer
from raysharded.config import Sampling, Schema, setting_error
from raysharded.engine.grammar import json_rule
from raysharded.engine.request import Output, Request
from raysharded.engine.streams import Starter
from raysharded.errors import InputError, summary
from raysharded.runtime import Runtime
from raysharded.serving.service import Service, Visit

MAX_CHOICES = 128

Json = dict[str, Any]

WITHOUT_EFFECT = frozenset(
    (
        *("user", "metadata", "safety_identifier", "service_tier", "prediction"),
        *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"),
    )
)
"""OpenAI's parameters that never change an answer."""

UNSUPPORTED: Json = {
    "suffix": "",
    "store": False,
    "modalities": ["text"],
    "verbosity": "medium",
    "functions": [],
    "function_call": "none",
    **dict.fromkeys(("audio", "reasoning_effort", "web_search_options", "moderation")),
}
"""Accepted only with the value that changes nothing."""


class Body(Schema):
    """A JSON object, in which null means the same as absent."""

    def __init__(self, /, **values: Any) -> None:
        super().__init__(**{name: value for name, value in values.items() if value is not None})


def parse_object(text: bytes, what: str = "The body") -> Json:
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{what} is not valid JSON: {summary(error)}.") from None
    if not isinstance(content, dict):
        raise InputError(f"{what} must be a JSON object.")
    return content


def parse_fields(body: bytes) -> Json:
    return {name: value for name, value in parse_object(body).items() if value is not None}


class StreamOptions(Body):
    include_usage: bool = False
    include_obfuscation: bool = False


class NamedSchema(Body):
    name: str = ""
    description: str = ""
    schema_: Json = Field(alias="schema", default_factory=lambda: {"type": "object"})
    strict: bool = True


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError("the type json_schema and the field json_schema go together")
        return self

    @property
    def rule(self) -> str | None:
        if self.json_schema:
            return json_rule(self.json_schema.schema_, self.json_schema.strict)
        return json_rule({"type": "object"}) if self.type == "json_object" else None


class GeneratingRequest(Body):
    """Less the sampling settings."""

    model: StrictStr | None = None
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    response_format: ResponseFormat = ResponseFormat(type="text")


def take_sampling(fields: Json, default_max_tokens: int | None) -> tuple[Sampling, int]:
    """Remove from `fields` all that is not for a request's own schema.

    Also returns the room that a prompt must leave: `max_tokens`, if the client gave it.
    """
    for name in WITHOUT_EFFECT:
        fields.pop(name, None)
    for name, neutral in UNSUPPORTED.items():
        if fields.pop(name, neutral) != neutral:
            raise setting_error(name, f"{name} is not supported; leave it out.")
    if "max_completion_tokens" in fields:
        fields["max_tokens"] = fields.pop("max_completion_tokens")
    chosen = {name: fields.pop(name) for name in Sampling.model_fields if name in fields}
    # What clients send to mean nothing, or to mean greedy.
    if chosen.get("logprobs") is False:
        del chosen["logprobs"]
    if isinstance(stop := chosen.get("stop"), str | list):
        chosen["stop"] = [one for one in ([stop] if isinstance(stop, str) else stop) if one != ""]
    if chosen.get("top_p") == 0:
        chosen |= {"top_p": 1, "top_k": 1}
    sampling = Sampling(**{"max_tokens": default_max_tokens} | chosen)
    return sampling, (sampling.max_tokens if "max_tokens" in chosen else None) or 1


class Exchange(ABC):
    """A request to generate, checked and tokenized, and the bodies that answer it."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(
        self, request: GeneratingRequest, sampling: Sampling, service: Service, runtime: Runtime
    ) -> None:
        self._sampling, self._tabular = sampling, sampling.logprobs is not None
        self.streams, self._with_usage = request.stream, request.stream_options.include_usage
        self._runtime, self._n = runtime, request.n
        self._adapter = service.adapter(request.model)
        self._envelope = {
            "id": f"{self.id_prefix}-{uuid.uuid4().hex}",
            "object": self.chunk_object if request.stream else self.whole_object,
            "created": int(time.time()),
            "model": self._adapter or service.options.name,
        }
        self._prompts: list[list[int]] = []
        self._starters: list[Starter] = []
        self._first_choices: list[Request] = []
        self._unasked: list[Output] = []
        """The answers, if no token is to be generated."""
        self._completion_tokens = 0

    async def start(self, visit: Visit) -> None:
        self._first_choices = visit.start(self._starters)[:: self._n]

    async def whole(self, visit: Visit) -> str:
        outputs = await visit.outputs() or self._unasked
        self._completion_tokens = sum(len(output.token_ids) for output in outputs)
        choices = (self._whole_choice(*pair) for pair in enumerate(outputs))
        return self._body(await self._dump(choices), self._usage())

    async def chunks(self, pieces: list[tuple[int, Output]]) -> list[str]:
        self._completion_tokens += sum(len(piece.token_ids) for _, piece in pieces)
        choices = (choice for pair in pieces for choice in self._chunk_choices(*pair))
        return [self._body([choice], None) for choice in await self._dump(choices)]

    async def last_chunks(self) -> list[str]:
        chunks = await self.chunks(list(enumerate(self._unasked)))
        return [*chunks, self._body([], self._usage())] if self._with_usage else chunks

    async def _dump(self, choices: Iterator[Json]) -> list[str]:
        """Tables of log-probabilities can take seconds, which other streams must not wait for."""
        dumped = map(json.dumps, choices)
        return await asyncio.to_thread(lambda: list(dumped)) if self._tabular else list(dumped)

    @abstractmethod
    def _whole_choice(self, index: int, output: Output) -> Json: ...

    @abstractmethod
    def _chunk_choices(self, index: int, piece: Output) -> Iterator[Json]: ...

    def _ask(self, grammar: str | None, shown: frozenset[int] = frozenset()) -> None:
        """`n` answers to each prompt. With one seed they would all be the same."""
        sampling, guide = self._sampling, self._runtime.grammars.guide(grammar) if grammar else None
        for prompt in self._prompts:
            for choice in range(self._n):
                seed = None if sampling.seed is None else sampling.seed + choice
                own = sampling.model_copy(update={"seed": seed})
                starter = self._runtime.starter(
                    prompt, own, self._adapter, guide and guide.copy(), shown
                )
                self._starters.append(starter)

    def _cached_tokens(self) -> int:
        return sum(request.cached_tokens for request in self._first_choices)

    def _usage(self) -> Json:
        prompt_tokens = sum(map(len, self._prompts))
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": self._completion_tokens,
            "total_tokens": prompt_tokens + self._completion_tokens,
            "prompt_tokens_details": {"cached_tokens": self._cached_tokens()},
        }

    def _body(self, choices: list[str], usage: Json | None) -> str:
        rest = json.dumps(self._envelope | {"usage": usage}).removesuffix("}")
        return f'{rest}, "choices": [{", ".join(choices)}]}}'


def spell(tokenizer: Tokenizer | None, token: int) -> str:
    """Part of a character is written as OpenAI writes it, so that no two such read alike."""
    if tokenizer is None:
        return f"token_id:{token}"
    data = tokenizer.token_bytes(token)
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
