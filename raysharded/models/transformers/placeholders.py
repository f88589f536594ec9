"""Weights and operations that let a model of any size run on a CPU in little time and memory.

They are no model, but they are deterministic and depend on their inputs, so two ways of running the
layers can be compared.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from raysharded.kernels.interface import ScoreOptions
from raysharded.kernels.reference import TorchKernels
from raysharded.layers.attention import Attention
from raysharded.layers.context import ForwardContext, RequestState, SequenceSlice
from raysharded.layers.linear import Linear
from raysharded.layers.weights import LinearSpec, Lookup, TensorSpec

_MOST_VALUES = 2**22


def _generator() -> torch.Generator:
    return torch.Generator().manual_seed(0)


@lru_cache(maxsize=16)
def _values(count: int) -> Tensor:
    return torch.randn(count, generator=_generator())


@lru_cache(maxsize=32)  # Every layer has the same shapes.
def placeholder(shape: tuple[int, ...], is_table: bool = False) -> Tensor:
    if len(shape) < 2:
        return (_values(math.prod(shape)).sigmoid() + 0.5).view(shape)
    if math.prod(shape) <= _MOST_VALUES:
        return _values(math.prod(shape)).view(shape) * (1 if is_table else shape[-1] ** -0.5)
    if is_table and len(shape) == 2 and sum(shape) <= _MOST_VALUES:
        return _values(sum(shape)).as_strided(shape, (1, 1))  # Rows differ, and share memory.
    return torch.tensor(1 / shape[-1]).expand(shape)


@lru_cache(maxsize=64)
def _wiring(inputs: int, outputs: int) -> tuple[Tensor, Tensor]:
    return torch.randperm(max(inputs, outputs), generator=_generator())[:outputs] % inputs, _values(
        outputs
    ).tanh()


def sparse_linear(x: Tensor, outputs: int) -> Tensor:
    """Each output is a multiple of one input."""
    sources, factors = _wiring(x.shape[-1], outputs)
    return x.index_select(-1, sources).mul_(factors)


def own_token_attention(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """It mixes no tokens, so any mixing that is seen comes from somewhere else."""
    repeats = queries.shape[1] // keys.shape[1]
    return (keys.tanh() + values).repeat_interleave(repeats, dim=1).add_(queries.tanh())


def weighted_experts(x: Tensor, topk_ids: Tensor, topk_weights: Tensor, *_: Any) -> Tensor:
    total = topk_weights.reshape(*x.shape[:-1], -1).sum(-1, keepdim=True)
    return sparse_linear(x, x.shape[-1]) * total


def same(actual: Tensor, expected: Tensor) -> bool:
    """Up to rounding. False if either has NaN."""
    if actual.shape != expected.shape:
        return False
    return bool((actual - expected).abs().max() <= 1e-3 * expected.abs().max())


class PlaceholderLoader:
    device, dtype = torch.device("cpu"), torch.float32
    maps_tables = False

    def has(self, name: str) -> bool:
        return False

    def tensor(self, spec: TensorSpec) -> Tensor:
        if spec.dtype and not spec.dtype.is_floating_point:
            return torch.ones((), dtype=spec.dtype).expand(spec.shape)
        return placeholder(spec.shape, spec.is_table)

    table = tensor

    def mapped_table(self, spec: TensorSpec) -> Lookup:
        return self.table(spec).__getitem__

    def matrices(self, linear: LinearSpec) -> list[Any]:
        return []

    def stacks(self, linear: LinearSpec) -> None:
        return None


@dataclass
class PlaceholderContext(ForwardContext):
    @classmethod
    def of(
        cls, token_ids: Tensor, positions: Tensor, state: RequestState | None = None
    ) -> PlaceholderContext:
        whole = SequenceSlice(slice(0, len(token_ids)), state, state.num_tokens if state else 0)
        return cls(TorchKernels(), token_ids, positions, positions + 1, [whole])

    def linear(self, linear: Linear, x: Tensor, ends_layer: bool) -> Tensor:
        return sparse_linear(x, linear.spec.outputs)

    def attention(
        self, layer: Attention, queries: Tensor, keys: Tensor, values: Tensor, options: ScoreOptions
    ) -> Tensor:
        return own_token_attention(queries, keys, values)
