"""Fused norms, defined through plain ones. Training differentiates these same definitions."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from raysharded.kernels.interface import Norm, Sandwich

AddNorm = Callable[[Tensor, Tensor | None, Norm], tuple[Tensor, Tensor]]


def sandwich_norm(
    add_norm: AddNorm, branches: Sequence[Tensor], residual: Tensor, sandwich: Sandwich
) -> tuple[Sequence[Tensor], Tensor]:
    def norm(x: Tensor, weight: Tensor) -> Tensor:
        return add_norm(x, None, Norm(weight, None, sandwich.eps))[0]

    x = branches[0]
    if len(branches) == 2:
        x = norm(x, sandwich.after[1]) + norm(branches[1], sandwich.after[2])
    total = residual + norm(x, sandwich.after[0])
    if sandwich.scale is not None:
        total = total * sandwich.scale
    return [] if sandwich.before is None else [norm(total, row) for row in sandwich.before], total


def norm_across_heads(add_norm: AddNorm, qkv: Tensor, q_norm: Norm, k_norm: Norm) -> Tensor:
    width = len(k_norm.weight)
    queries, keys, values = qkv.split([len(q_norm.weight), width, width], 1)
    return torch.cat(
        (add_norm(queries, None, q_norm)[0], add_norm(keys, None, k_norm)[0], values), 1
    )


def with_values(x: Tensor, heads: int, kv_heads: int) -> Tensor:
    """For `Kernels.norm_rotate_and_store`: where `x` ends after its keys, they serve as values."""
    return torch.cat((x, x[:, heads:]), 1) if x.shape[1] == heads + kv_heads else x
