"""Plain PyTorch kernels, which run on any device and in any dtype."""

from __future__ import annotations

import torch
from torch import Tensor

from raysharded.kernels.fallback.attention import PagedAttention
from raysharded.kernels.fallback.matmul import quantized_linear
from raysharded.kernels.interface import Batch
from raysharded.kernels.quantized import QuantizedWeight


class TorchKernels:
    def __init__(self) -> None:
        self._attention: PagedAttention | None = None

    def linear(self, x: Tensor, weight: QuantizedWeight) -> Tensor:
        return quantized_linear(x, weight)

    def add_norm(
        self, x: Tensor, residual: Tensor | None, weight: Tensor, eps: float
    ) -> tuple[Tensor, Tensor]:
        total = x if residual is None else x + residual
        return torch.nn.functional.rms_norm(total, weight.shape, weight, eps), total

    def gated_silu(self, gate_up: Tensor) -> Tensor:
        gate, up = gate_up.chunk(2, dim=-1)
        return torch.nn.functional.silu(gate).mul_(up)

    def rotate_and_store(
        self, qkv: Tensor, cos: Tensor, sin: Tensor, cache: Tensor, slots: Tensor
    ) -> Tensor:
        kv_heads = cache.shape[1]
        heads = qkv.shape[1] - 2 * kv_heads
        first, second = qkv[:, : heads + kv_heads].chunk(2, dim=-1)
        cos, sin = cos[:, None], sin[:, None]
        rotated = (first * cos).addcmul_(second, sin, value=-1)
        second.copy_((second * cos).addcmul_(first, sin))
        first.copy_(rotated)
        cache.flatten(0, 1).index_copy_(1, slots.long(), qkv[:, heads:].transpose(0, 1))
        return qkv[:, :heads]

    def attention(self, queries: Tensor, cache: Tensor, batch: Batch) -> Tensor:
        # Every layer of a step shares one tiling.
        if self._attention is None or self._attention.batch is not batch:
            self._attention = PagedAttention(batch)
        return self._attention(queries, cache)
