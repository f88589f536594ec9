"""The mixture of experts in Triton."""

from __future__ import annotations

import torch
from torch import Tensor

from raysharded.kernels.cuda import elementwise
from raysharded.kernels.cuda.matmul import FusedMatmul
from raysharded.kernels.interface import GpuTraits
from raysharded.kernels.moe import Routing
from raysharded.kernels.quantized import QuantizedWeight


class TritonMoe:
    def __init__(self, device: torch.device, gpu: GpuTraits) -> None:
        self._fused = FusedMatmul(device, gpu)

    def routed_linear(self, x: Tensor, stack: QuantizedWeight, routing: Routing) -> Tensor:
        """For stacks that tile evenly."""
        return self._fused(elementwise.reorder(x, stack.order, routing.experts), stack, routing)
