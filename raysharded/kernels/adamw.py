"""What a step of AdamW asks of a set of kernels."""

from __future__ import annotations

import math
from typing import NamedTuple

from torch import Tensor

BETAS, EPSILON = (0.9, 0.999), 1e-8


class AdamWBuffers(NamedTuple):
    """Flat, and float32 but for the last."""

    weights: Tensor
    gradients: Tensor
    first_moment: Tensor
    second_moment: Tensor
    rounded: Tensor
    """The weights in the model's dtype."""


class AdamWStep(NamedTuple):
    gradient_factor: float
    weight_factor: float
    size: float
    """The learning rate over the first moment's bias."""
    root_bias: float
    """The square root of the second moment's."""

    @classmethod
    def of(cls, count: int, lr: float, weight_decay: float, factor: float) -> AdamWStep:
        """Step number `count`, on the gradient times `factor`."""
        first_bias, second_bias = (1 - beta**count for beta in BETAS)
        return cls(float(factor), 1.0 - lr * weight_decay, lr / first_bias, math.sqrt(second_bias))
