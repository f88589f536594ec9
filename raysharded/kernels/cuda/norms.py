"""Several RMS norms in one launch."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from raysharded.kernels.cuda.overlap import OVERLAP, await_predecessor
from raysharded.kernels.interface import Norm, Sandwich


@triton.jit
def unit_rms(x: tl.tensor, eps: float, WIDTH: tl.constexpr) -> tl.tensor:
    """In float32. Lanes past the width must hold zeros."""
    wide = x.to(tl.float32)
    return wide * tl.rsqrt(tl.sum(wide * wide) / WIDTH + eps)


@triton.jit
def _sandwich_norm(
    first: tl.tensor,
    second: tl.tensor,
    residual: tl.tensor,
    after: tl.tensor,
    scale: tl.tensor,
    before: tl.tensor,
    normed: tl.tensor,
    total: tl.tensor,
    eps: float,
    OUTPUTS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    inside, at = column < WIDTH, row * WIDTH + column
    gain = tl.load(after + column, inside, 0.0)
    await_predecessor()
    x = tl.load(first + at, inside, 0.0).to(tl.float32)
    stream = tl.load(residual + at, inside, 0.0).to(tl.float32)
    if second is not None:
        other = tl.load(second + at, inside, 0.0)
        x = unit_rms(x, eps, WIDTH) * tl.load(after + WIDTH + column, inside, 0.0)
        x += unit_rms(other, eps, WIDTH) * tl.load(after + 2 * WIDTH + column, inside, 0.0)
    stream += unit_rms(x, eps, WIDTH) * gain
    if scale is not None:
        stream *= tl.load(scale)
    # Rounded before the next norm, as it would be at a cut between stages.
    rounded = stream.to(total.dtype.element_ty)
    tl.store(total + at, rounded, inside)
    if before is not None:
        unit = unit_rms(rounded, eps, WIDTH)
        for output in tl.static_range(OUTPUTS):
            target = normed + (output * tl.num_programs(0) + row) * WIDTH + column
            tl.store(target, unit * tl.load(before + output * WIDTH + column, inside, 0.0), inside)


def sandwich_norm(
    branches: Sequence[Tensor], residual: Tensor, sandwich: Sandwich
) -> tuple[Sequence[Tensor], Tensor]:
    (rows, width), total = residual.shape, torch.empty_like(residual)
    outputs = 0 if sandwich.before is None else len(sandwich.before)
    normed = residual.new_empty(outputs, rows, width) if outputs else None
    block = triton.next_power_of_2(width)
    _sandwich_norm[(rows,)](
        *(branches[0], branches[1] if len(branches) == 2 else None, residual),
        *(
            sandwich.after,
            sandwich.scale,
            sandwich.before,
            normed,
            total,
            sandwich.eps,
            outputs,
            width,
            block,
        ),
        num_warps=min(max(block // 512, 1), 16),
        launch_pdl=OVERLAP,
    )
    return () if normed is None else normed.unbind(), total


@triton.jit
def _norm_in_place(
    x: tl.tensor, weight: tl.tensor, eps: float, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    column = tl.arange(0, BLOCK)
    inside = column < WIDTH
    unit = unit_rms(tl.load(x + column, inside, 0.0), eps, WIDTH)
    tl.store(x + column, unit * tl.load(weight + column, inside, 0.0), inside)


@triton.jit
def _norm_across_heads(
    qkv: tl.tensor,
    q_weight: tl.tensor,
    k_weight: tl.tensor,
    q_eps: float,
    k_eps: float,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    await_predecessor()
    row = qkv + tl.program_id(0).to(tl.int64) * (QUERIES + 2 * KEYS)
    if tl.program_id(1) == 0:
        _norm_in_place(row, q_weight, q_eps, QUERIES, BLOCK)
    else:
        _norm_in_place(row + QUERIES, k_weight, k_eps, KEYS, BLOCK)


def norm_across_heads(qkv: Tensor, q_norm: Norm, k_norm: Norm) -> Tensor:
    queries, keys = len(q_norm.weight), len(k_norm.weight)
    block = triton.next_power_of_2(queries)
    _norm_across_heads[(len(qkv), 2)](
        *(qkv, q_norm.weight, k_norm.weight, q_norm.eps, k_norm.eps, queries, keys, block),
        num_warps=min(max(block // 512, 1), 16),
        launch_pdl=OVERLAP,
    )
    return qkv
