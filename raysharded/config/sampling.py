"""The settings of one request."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, Field

from raysharded.config.schema import Count, Schema

MAX_LOGPROBS = 20
MAX_TOKEN_IDS = 1024


def _to_seed(seed: int | None) -> int | None:
    return None if seed == -1 else seed


def _to_stops(value: Any) -> Any:
    return () if value is None else (value,) if isinstance(value, str) else value


def _to_token_ids(value: Any) -> Any:
    """From a flag's `ID,ID`."""
    return value.split(",", MAX_TOKEN_IDS) if isinstance(value, str) else value


def _to_biases(value: Any) -> Any:
    """From a flag's `ID=BIAS,ID=BIAS`."""
    if isinstance(value, str):
        return dict(item.partition("=")[::2] for item in value.split(",", MAX_TOKEN_IDS))
    return value


class SamplingRules(Schema):
    """What a request has in common with the completions that a training run draws."""

    min_tokens: int = Field(
        0, ge=0, description="minimum new tokens before an EOS token is allowed"
    )
    temperature: float = Field(1.0, ge=0, description="sampling temperature; 0 is greedy")
    top_p: float = Field(
        1.0,
        gt=0,
        le=1,
        description="nucleus sampling: keep the likeliest tokens up to this total probability",
    )
    top_k: int = Field(0, ge=-1, description="keep the k likeliest tokens; 0 or -1 keeps all")
    min_p: float = Field(
        0.0,
        ge=0,
        le=1,
        description="drop tokens whose probability is below this fraction of the top token's",
    )
    stop: Annotated[
        tuple[Annotated[str, Field(min_length=1, max_length=1024)], ...],
        BeforeValidator(_to_stops),
    ] = Field((), max_length=64, description="stop strings, which are left out of the output")
    stop_token_ids: Annotated[
        tuple[Annotated[int, Field(ge=0)], ...], BeforeValidator(_to_token_ids)
    ] = Field((), max_length=MAX_TOKEN_IDS, description="more token ids that end the output")
    ignore_eos: bool = Field(False, description="keep generating after an EOS token")
    repetition_penalty: float = Field(
        1.0,
        ge=1e-3,
        le=1e3,
        description="above 1, penalizes tokens that occur in the prompt or the output",
    )
    presence_penalty: float = Field(
        0.0,
        ge=-2,
        le=2,
        description="subtracted from the logit of each token that occurs in the output",
    )
    frequency_penalty: float = Field(
        0.0,
        ge=-2,
        le=2,
        description="subtracted from a token's logit for each time it occurs in the output",
    )
    logit_bias: Annotated[
        dict[int, Annotated[float, Field(ge=-100, le=100)]], BeforeValidator(_to_biases)
    ] = Field(
        default_factory=dict, max_length=MAX_TOKEN_IDS, description="added to these tokens' logits"
    )


class Sampling(SamplingRules):
    """How one request chooses its tokens and when it ends."""

    max_tokens: Count | None = Field(
        256, description="maximum new tokens, within the context length"
    )
    seed: Annotated[int | None, AfterValidator(_to_seed)] = Field(
        None, description="makes sampling repeatable; -1 picks a random seed"
    )
    logprobs: int | None = Field(
        None,
        ge=0,
        le=MAX_LOGPROBS,
        description="report log-probabilities, with this many top alternatives per token",
    )

    def with_defaults(self, defaults: Mapping[str, Any]) -> Self:
        """For the settings that were not given. Greedy decoding takes none."""
        if self.temperature == 0 or self.top_k == 1:
            return self
        omitted = defaults.keys() - self.model_fields_set
        return self.model_copy(update={name: defaults[name] for name in omitted})
