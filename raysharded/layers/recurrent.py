"""Layers that keep a state of a fixed size for each request."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from raysharded.kernels.interface import Kernels
from raysharded.layers.caches import Recurrent
from raysharded.layers.weights import WeightedModule


class StateTensor(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype | None = None
    """None stands for the activations' dtype."""


class RecurrentLayer(WeightedModule):
    """A step advances the state over all of a sequence's tokens but its draft tokens. Those only
    leave what `accept_drafts` needs, since a state cannot take a token back."""

    state: Sequence[Tensor]
    """Bound by the stage: the declared tensors, each with a leading dimension of rows."""

    def __init__(self, *state_tensors: StateTensor) -> None:
        super().__init__()
        self.state_tensors = state_tensors
        sizes = (math.prod(x.shape) * (x.dtype or torch.float32).itemsize for x in state_tensors)
        self.spec = Recurrent(per_request=sum(sizes))

    @staticmethod
    def accept_drafts(state: Sequence[Tensor], accepted: Tensor, kernels: Kernels) -> None:
        """Each tensor is [rows, like layers, ...]; see `Kernels.accept_conv_drafts`."""
        raise NotImplementedError
