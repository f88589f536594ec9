"""Hyper-connections: several residual streams, which each block reads and writes through gates."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor, nn

from raysharded.kernels.reference import hyper_connection as reference
from raysharded.layers.context import ForwardContext, PagedContext
from raysharded.layers.linear import Linear, linear
from raysharded.layers.weights import (
    LinearSpec,
    TensorSpec,
    WeightedModule,
    WeightLoader,
    WeightSpec,
)


class Streams(NamedTuple):
    """A block's output is kept apart until the next norm, whose kernel does the adding."""

    values: Tensor
    """[tokens, streams * hidden size]"""
    update: Tensor | None = None
    gates: Tensor | None = None

    def total(self) -> Tensor:
        if self.update is None or self.gates is None:
            return self.values
        return reference.inject(self.values, self.update, self.gates)


class StreamNorm(WeightedModule):
    """An RMS norm of each stream, which multiplies by 1 + weight."""

    def __init__(self, name: str, count: int, hidden_size: int, eps: float) -> None:
        super().__init__()
        self._spec = TensorSpec(f"{name}.weight", (count * hidden_size,), torch.float32)
        self._count, self._eps = count, eps

    def weights(self) -> list[WeightSpec]:
        return [self._spec]

    def load(self, loader: WeightLoader) -> None:
        self._gains = loader.tensor(self._spec).view(self._count, -1).add_(1)

    def forward(self, streams: Streams, ctx: ForwardContext) -> tuple[Tensor, Tensor]:
        """The norm of the streams' total, and that total."""
        own = ctx.kernels if isinstance(ctx, PagedContext) else reference
        return own.inject_and_norm(*streams, self._gains, self._eps)


class HyperConnection(nn.Module):
    def __init__(
        self, prefix: str, count: int, hidden_size: int, rank: int, eps: float, injects: bool = True
    ) -> None:
        super().__init__()
        self._count, width = count, count * hidden_size
        self.norm = StreamNorm(f"{prefix}.hc_norm", count, hidden_size, eps)
        self.down = linear(f"{prefix}.input_mix_weight_down", rank, width)
        self.up = linear(f"{prefix}.input_mix_weight_up", width, rank)
        inject = LinearSpec((f"{prefix}.block_inject_weight",), (count,), width, quantizable=False)
        self.inject = Linear(inject) if injects else None

    def forward(self, streams: Streams, ctx: ForwardContext) -> tuple[Tensor, Streams]:
        """A block's input, and the streams, which then lack only that block's `update`."""
        normed, values = self.norm(streams, ctx)
        gates = self.up(nn.functional.silu(self.down(normed, ctx) / self._count), ctx)
        own = ctx.kernels if isinstance(ctx, PagedContext) else reference
        x = own.mix_streams(normed, gates, self._count)
        return x, Streams(values, gates=self.inject(normed, ctx) if self.inject else None)
