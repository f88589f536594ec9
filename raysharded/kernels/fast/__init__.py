"""Triton kernels for 16-bit activations on Ampere and newer GPUs. None waits for the host, so
a whole step can be captured as a CUDA graph."""

from __future__ import annotations

import torch
from torch import Tensor

from raysharded.kernels.fast import elementwise
from raysharded.kernels.fast.attention import paged_attention
from raysharded.kernels.fast.dequantize import dequantized_linear
from raysharded.kernels.fast.matmul import FusedMatmul
from raysharded.kernels.interface import FUSED_ROWS, Batch, GpuTraits
from raysharded.kernels.quantized import QuantizedWeight


class TritonKernels:
    add_norm = staticmethod(elementwise.add_norm)
    gated_silu = staticmethod(elementwise.gated_silu)
    rotate_and_store = staticmethod(elementwise.rotate_and_store)

    def __init__(self, device: torch.device, gpu: GpuTraits) -> None:
        self._processors = gpu.processors
        self._fused = FusedMatmul(device, gpu)

    def linear(self, x: Tensor, weight: QuantizedWeight) -> Tensor:
        if len(x) <= FUSED_ROWS and weight.encoding.tiles_evenly(weight.outputs, weight.inputs):
            return self._fused(x, weight)
        return dequantized_linear(x, weight)

    def attention(self, queries: Tensor, cache: Tensor, batch: Batch) -> Tensor:
        return paged_attention(queries, cache, batch, self._processors)
