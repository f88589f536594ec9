"""A step of AdamW in one pass over the adapter's buffers."""

import triton
import triton.language as tl

from raysharded.kernels.adamw import BETAS, EPSILON, AdamWBuffers, AdamWStep

_BLOCK = 1024


@triton.jit
def _adamw(
    weights: tl.tensor,
    gradients: tl.tensor,
    first_moment: tl.tensor,
    second_moment: tl.tensor,
    rounded: tl.tensor,
    gradient_factor: float,
    weight_factor: float,
    size: float,
    root_bias: float,
    count: tl.int64,
    FIRST_BETA: tl.constexpr,
    SECOND_BETA: tl.constexpr,
    EPSILON: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = at < count
    gradient = tl.load(gradients + at, inside, 0.0) * gradient_factor
    first, second = (
        tl.load(first_moment + at, inside, 0.0),
        tl.load(second_moment + at, inside, 0.0),
    )
    first += (gradient - first) * (1 - FIRST_BETA)
    second = second * SECOND_BETA + gradient * gradient * (1 - SECOND_BETA)
    spread = tl.sqrt_rn(second) / root_bias + EPSILON
    weight = tl.load(weights + at, inside, 0.0) * weight_factor - size * (first / spread)
    tl.store(first_moment + at, first, inside)
    tl.store(second_moment + at, second, inside)
    tl.store(weights + at, weight, inside)
    tl.store(rounded + at, weight, inside)
    tl.store(gradients + at, 0.0, inside)


def adamw(buffers: AdamWBuffers, step: AdamWStep) -> None:
    count = len(buffers.weights)
    _adamw[(-(-count // _BLOCK),)](*buffers, *step, count, *BETAS, EPSILON, _BLOCK)
