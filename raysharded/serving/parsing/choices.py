"""What requests for completions and for chat completions have in common."""

from __future__ import annotations

from dataclasses import dataclass

from pydantic import Field

from raysharded.chat.messages import Json
from raysharded.config import Sampling
from raysharded.config.bodies import OpenBody
from raysharded.serving.parsing.generation import (
    GeneratingRequest,
    Parsed,
    refuse_unsupported,
    take_sampling,
)

MAX_CHOICES = 128

_UNSUPPORTED: Json = {
    "modalities": ["text"],
    "function_call": "none",
    **dict.fromkeys(("suffix", "functions", "audio", "moderation")),
}


class StreamOptions(OpenBody):
    without_effect = frozenset({"include_obfuscation"})

    include_usage: bool = False
    continuous_usage_stats: bool = False


class ChoicesRequest(GeneratingRequest):
    without_effect = frozenset(
        (
            *("user", "metadata", "safety_identifier", "service_tier", "prediction", "store"),
            *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "verbosity"),
        )
    )

    n: int = Field(1, ge=1, le=MAX_CHOICES)
    stream_options: StreamOptions = StreamOptions()
    web_search_options: None = None


@dataclass(frozen=True, kw_only=True)
class ParsedChoices(Parsed):
    stream_options: StreamOptions


def take_settings(fields: Json, default_max_tokens: int | None) -> Sampling:
    """Remove from `fields` all that is not for a request's own schema."""
    refuse_unsupported(fields, _UNSUPPORTED)
    if "max_completion_tokens" in fields:
        fields["max_tokens"] = fields.pop("max_completion_tokens")
    return take_sampling(fields, default_max_tokens)
