"""What all requests to generate have in common."""

from __future__ import annotations

from array import array
from dataclasses import dataclass
from typing import Literal, Protocol, Self

from pydantic import Field, StrictStr, model_validator

from raysharded.config import Sampling, setting_error
from raysharded.engine.grammar import Compiler, grammar_of, json_rule
from raysharded.serving.parsing.bodies import Body, Json

MAX_CHOICES = 128
MAX_PROMPT_TOKENS = 2**24
"""Summed over a request's answers, since each holds its prompt."""

WITHOUT_EFFECT = frozenset(
    (
        *("user", "metadata", "safety_identifier", "service_tier", "prediction", "store"),
        *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "verbosity"),
    )
)
"""OpenAI's parameters that mean nothing to a model served here."""

UNSUPPORTED: Json = {
    "suffix": "",
    "modalities": ["text"],
    "functions": [],
    "function_call": "none",
    **dict.fromkeys(("audio", "reasoning_effort", "web_search_options", "moderation")),
}
"""Accepted only with the value that changes nothing."""


class StreamOptions(Body):
    include_usage: bool = False
    continuous_usage_stats: bool = False
    include_obfuscation: bool = False


class NamedSchema(Body):
    name: str = ""
    description: str = ""
    schema_: Json = Field(alias="schema", default_factory=lambda: {"type": "object"})
    strict: bool = False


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
    """The request's fields, except the sampling settings."""

    model: StrictStr | None = None
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    response_format: ResponseFormat = ResponseFormat(type="text")


class Constraint(Protocol):
    def grammar(self, compiler: Compiler) -> str:
        """In llguidance's Lark."""


@dataclass(frozen=True)
class JsonAnswer:
    rule: str

    def grammar(self, compiler: Compiler) -> str:
        return grammar_of(self.rule)


@dataclass(frozen=True, kw_only=True)
class Parsed:
    """A request to generate, checked and tokenized."""

    adapter: str | None
    prompts: list[array[int]]
    sampling: Sampling
    n: int = 1
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()  # noqa: RUF009
    constraint: Constraint | None = None
    shown: frozenset[int] = frozenset()
    """Special tokens that the answer's text spells out."""
    continues_text: bool = True

    def __post_init__(self) -> None:
        if sum(map(len, self.prompts)) * self.n > MAX_PROMPT_TOKENS:
            raise setting_error("n", f"Prompt tokens times n is over {MAX_PROMPT_TOKENS}.")


def take_sampling(fields: Json, default_max_tokens: int | None) -> Sampling:
    """Remove from `fields` all that is not for a request's own schema."""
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
    return Sampling(**{"max_tokens": default_max_tokens} | chosen)
