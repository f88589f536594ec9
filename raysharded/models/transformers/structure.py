"""What tracing and probing find out about a model. It is plain data, and travels to the stages."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from raysharded.layers.caches import Paged, Recurrent
from raysharded.layers.weights import LinearSpec, TensorSpec
from raysharded.models.interface import ModelInfo, Place, Scratch
from raysharded.models.transformers.layer_runner import OutputLayout


class UnsupportedError(Exception):
    """Its message completes the sentence "The model cannot run, because ..."."""


class ExpertsSpec(NamedTuple):
    module: str
    up_proj: LinearSpec
    down_proj: LinearSpec


class StoredNames(NamedTuple):
    """How transformers maps a checkpoint's names to the model's."""

    conversions: list[Any]
    base_prefix: str
    tensors: frozenset[str]
    """All that the model has, a vision tower's included."""
    ignored: str
    """A pattern for others that a checkpoint may hold."""


@dataclass
class Structure:
    config: dict[str, Any]
    info: ModelInfo
    layers: list[str]
    """The modules' names, in the order in which they run."""
    outputs: list[OutputLayout]
    tensors: list[tuple[Place, TensorSpec]]
    linears: list[tuple[Place, LinearSpec]]
    experts: list[tuple[Place, ExpertsSpec]]
    aliases: dict[str, str]
    unused_tensors: frozenset[str]
    stored_names: StoredNames
    buffer_bytes: int
    attention: list[list[Paged]]
    """Each layer's calls of attention, if the model runs on the paged cache."""
    holds_scores: bool
    """Whether training cannot use a fused attention kernel."""
    why_not_paged: str | None = None
    why_no_graphs: str | None = None
    resumes_token_by_token: bool = False
    """Whether its layers start from an empty state whenever they get several tokens."""
    cuts: list[int] = field(default_factory=list)
    states: dict[int, Recurrent] = field(default_factory=dict)
    """By layer, if it runs on transformers' own cache."""
    scratch: Scratch = field(default_factory=Scratch)

    @property
    def is_paged(self) -> bool:
        return self.why_not_paged is None
