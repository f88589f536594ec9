"""A model's shape, free of any checkpoint format."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from raysharded.models.families import Family, MlpNames


@dataclass(frozen=True)
class RotarySpec:
    frequencies: tuple[float, ...]
    amplitude: float = 1.0
    threshold: int = 0
    """Sequences longer than this use `long_frequencies` or `dynamic_factor`, where set."""
    long_frequencies: tuple[float, ...] | None = None
    dynamic_factor: float | None = None

    def variant(self, prompt_length: int) -> int:
        """Prompts of one variant rotate their tokens alike, so they can share a prefix's keys."""
        if prompt_length <= self.threshold:
            return 0
        return 1 if self.long_frequencies else prompt_length if self.dynamic_factor else 0


@dataclass(frozen=True)
class MixtureSpec:
    layers: frozenset[int]
    experts: int
    chosen: int
    """Experts that each token goes through."""
    intermediate: int
    normalized: bool
    """Whether the chosen experts' weights are scaled to sum to 1."""


class Biases(NamedTuple):
    qkv: bool = False
    out: bool = False
    mlp: bool = False


@dataclass(frozen=True)
class LinearSpec:
    """Linears of the checkpoint that read the same input, with their outputs side by side."""

    names: tuple[str, ...]
    parts: tuple[int, ...]
    inputs: int
    bias: bool = False
    quantizable: bool = True
    """While loading. A checkpoint may have quantized it all the same."""
    interleaved: tuple[int, int] | None = None
    """KV heads and head size, if each KV head is stored with its queries, key and value."""

    @property
    def outputs(self) -> int:
        return sum(self.parts)

    def places(self, part: int) -> Tensor:
        """For each stored row of a part, which of that part's outputs it is."""
        rows = torch.arange(self.parts[part])
        if self.interleaved is None:
            return rows
        kv_heads, size = self.interleaved
        pieces = rows.split([len(rows) - 2 * kv_heads * size, kv_heads * size, kv_heads * size])
        return torch.cat([piece.view(kv_heads, -1) for piece in pieces], dim=1).flatten()


class MlpSpec(NamedTuple):
    up: LinearSpec
    down: LinearSpec


@dataclass(frozen=True)
class LayerSpec:
    prefix: str
    qkv: LinearSpec
    out: LinearSpec
    mlps: tuple[MlpSpec, ...]
    """One, or with a router one per expert."""
    router: LinearSpec | None

    @property
    def linears(self) -> list[LinearSpec]:
        router = [self.router] if self.router else []
        return [self.qkv, self.out, *router, *(linear for mlp in self.mlps for linear in mlp)]

    @property
    def activation_scales(self) -> str:
        """AWQ adds this tensor to a GELU, whose output is divided by it."""
        return f"{self.prefix}.mlp.act.scales"


@dataclass(frozen=True)
class ModelSpec:
    family: Family
    layers: int
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_dim: int
    vocabulary: int
    context: int
    """The default, where memory allows."""
    longest_context: int
    """The most that may be asked for; at least `context`."""
    norm_eps: float
    rotary: RotarySpec
    tied: bool
    biases: Biases
    windows: tuple[int | None, ...]
    """Per layer: how many keys a token sees, if not all."""
    mixture: MixtureSpec | None = None

    @property
    def embedding(self) -> str:
        return f"{self.family.embedding}.weight"

    @property
    def head(self) -> LinearSpec:
        return LinearSpec((self.family.head,), (self.vocabulary,), self.hidden, quantizable=False)

    @property
    def head_weight(self) -> str:
        return f"{self.family.head}.weight"

    @property
    def has_uneven_keys(self) -> bool:
        """Whether a bias or a norm's weight sets the size of each channel of a key."""
        return self.biases.qkv or bool(self.family.head_norms)

    @cached_property
    def layer_specs(self) -> list[LayerSpec]:
        return [self._layer(index) for index in range(self.layers)]

    def linears(self) -> Iterator[LinearSpec]:
        for layer in self.layer_specs:
            yield from layer.linears
        yield self.head

    def matrix_shapes(self) -> dict[str, tuple[int, int]]:
        """Outputs and inputs, by the name of each of the checkpoint's linears."""
        return {
            name: (outputs, linear.inputs)
            for linear in self.linears()
            for name, outputs in zip(linear.names, linear.parts, strict=True)
        }

    def norm_tensors(self, name: str) -> list[str]:
        return [f"{name}.weight", f"{name}.bias"] if self.family.layer_norm else [f"{name}.weight"]

    def _layer(self, index: int) -> LayerSpec:
        family, hidden, mixture = self.family, self.hidden, self.mixture
        prefix = f"{family.layer}.{index}"
        queries, keys = self.heads * self.head_dim, self.kv_heads * self.head_dim
        names = tuple(f"{prefix}.{name}" for name in family.qkv)
        if len(names) == 1:
            layout = (self.kv_heads, self.head_dim)
            qkv = LinearSpec(names, (queries + 2 * keys,), hidden, self.biases.qkv, True, layout)
        else:
            qkv = LinearSpec(names, (queries, keys, keys), hidden, self.biases.qkv)
        out = LinearSpec((f"{prefix}.{family.out}",), (hidden,), queries, self.biases.out)
        if mixture is None or index not in mixture.layers:
            mlp = self._mlp(prefix, family.mlp, self.intermediate)
            return LayerSpec(prefix, qkv, out, (mlp,), router=None)
        block = f"{prefix}.{family.mixture}"
        experts = tuple(
            self._mlp(f"{block}.experts.{expert}", family.expert, mixture.intermediate)
            for expert in range(mixture.experts)
        )
        router = LinearSpec((f"{block}.gate",), (mixture.experts,), hidden, quantizable=False)
        return LayerSpec(prefix, qkv, out, experts, router)

    def _mlp(self, prefix: str, names: MlpNames, width: int) -> MlpSpec:
        ups = tuple(f"{prefix}.{name}" for name in names.up)
        return MlpSpec(
            LinearSpec(ups, (width,) * len(ups), self.hidden, self.biases.mlp),
            LinearSpec((f"{prefix}.{names.down}",), (self.hidden,), width, self.biases.mlp),
        )
