"""Norms, each fused with the residual addition before it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from raysharded.kernels.interface import Norm
from raysharded.layers.context import ForwardContext
from raysharded.layers.weights import TensorSpec, WeightedModule, WeightLoader, WeightSpec


class RMSNorm(WeightedModule):
    _tensors: tuple[str, ...] = ("weight",)

    def __init__(self, name: str, size: int, eps: float) -> None:
        super().__init__()
        if not 0 <= eps < 1:
            raise ValueError(f"a norm epsilon of {eps} is out of range")
        self._specs = [TensorSpec(f"{name}.{tensor}", (size,)) for tensor in self._tensors]
        self.eps = eps

    def weights(self) -> list[WeightSpec]:
        return [*self._specs]

    def load(self, loader: WeightLoader) -> None:
        weight, *bias = map(loader.tensor, self._specs)
        self.norm = Norm(weight, bias[0] if bias else None, self.eps)

    def forward(
        self, x: Tensor, residual: Tensor | None, ctx: ForwardContext
    ) -> tuple[Tensor, Tensor]:
        """The norm of `x + residual`, and that sum."""
        return ctx.add_norm(x, residual, self.norm)


class ZeroCenteredRMSNorm(RMSNorm):
    """It multiplies by 1 + weight. That sum is kept in float32, where it loses no digits."""

    def __init__(self, name: str, size: int, eps: float) -> None:
        super().__init__(name, size, eps)
        self._specs = [replace(spec, dtype=torch.float32) for spec in self._specs]

    def load(self, loader: WeightLoader) -> None:
        super().load(loader)
        self.norm.weight.add_(1)


class LayerNorm(RMSNorm):
    _tensors = ("weight", "bias")


class Gains(WeightedModule):
    """The weights of norms that one fused kernel applies, a row for each."""

    def __init__(self, names: Sequence[str], size: int, factors: Sequence[float] = ()) -> None:
        """`factors` are constants that are folded into the rows."""
        super().__init__()
        self._specs, self._factors = [TensorSpec(name, (size,)) for name in names], factors

    def weights(self) -> list[WeightSpec]:
        return [*self._specs]

    def load(self, loader: WeightLoader) -> None:
        self.weight = torch.stack([*map(loader.tensor, self._specs)])
        for row, factor in enumerate(self._factors):
            self.weight[row] *= factor
