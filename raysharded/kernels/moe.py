"""What a mixture of experts asks of a set of kernels."""

from __future__ import annotations

from typing import NamedTuple, Protocol

from torch import Tensor

from raysharded.kernels.quantized import QuantizedWeight


class Routing(NamedTuple):
    """Rows sorted by expert."""

    experts: Tensor
    """Per row."""
    starts: Tensor
    """Per expert, and one more: its first row."""
    most: int
    """A bound on the rows of any one expert."""


class MoeKernels(Protocol):
    """Kernels that run all routed experts in one launch, without asking the device which."""

    def routed_linear(self, x: Tensor, stack: QuantizedWeight, routing: Routing) -> Tensor: ...
