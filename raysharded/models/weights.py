"""What the model asks of whoever supplies its weights."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from raysharded.kernels.quantized import QuantizedWeight
from raysharded.models.spec import LinearSpec

Weight = Tensor | QuantizedWeight


class Weights(Protocol):
    """Everything that it returns is on `device`, and what is dense is in `dtype`."""

    device: torch.device
    dtype: torch.dtype

    def has(self, name: str) -> bool:
        """For tensors that only some checkpoints add."""

    def tensor(self, name: str, *shape: int) -> Tensor: ...

    def matrices(self, linear: LinearSpec) -> list[Weight]:
        """One matrix or, where its parts are stored differently, one per run of like parts."""

    def stacks(self, linears: Sequence[LinearSpec]) -> list[QuantizedWeight] | None:
        """The same for several linears at once, if they can be stacked for routing."""
