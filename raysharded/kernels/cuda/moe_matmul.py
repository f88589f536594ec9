"""Grouped matmul: a program multiplies one tile of pairs by some outputs of that tile's expert."""

import math
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from raysharded.kernels.cuda.tables import operands, select
from raysharded.kernels.cuda.unpack import can_scale_sums, packed_product, program_for
from raysharded.kernels.moe import Activation, Stack, Tiles


class Tiling(NamedTuple):
    outputs: int
    """Rows of the matrix. With an activation, half of them are gates."""
    inputs: int
    warps: int
    stages: int


SHORT, TALL = Tiling(64, 128, 4, 4), Tiling(128, 64, 4, 3)
"""For tiles of up to 16 pairs, which are bound by memory, and for larger ones."""


@triton.jit
def activate(
    gate: tl.tensor, up: tl.tensor, KIND: tl.constexpr, ALPHA: tl.constexpr, LIMIT: tl.constexpr
) -> tl.tensor:
    if KIND == "clamped_swiglu":
        # Written so that a NaN stays one.
        gate = tl.where(gate > LIMIT, LIMIT, gate)
        up = tl.where(up > LIMIT, LIMIT, tl.where(up < -LIMIT, -LIMIT, up)) + 1
        inner = ALPHA * gate
    elif KIND == "gelu_tanh":  # (1 + tanh(y)) / 2 is sigmoid(2y).
        inner = 1.5957691216057308 * (gate + 0.044715 * gate * gate * gate)
    else:
        inner = gate
    return gate * tl.sigmoid(inner) * up


@triton.jit
def _dense_product(
    rows: tl.tensor,
    exists: tl.tensor,
    weights: tl.tensor,
    output: tl.tensor,
    INPUTS: tl.constexpr,
    BLOCK_INPUTS: tl.constexpr,
) -> tl.tensor:
    total = tl.zeros((output.shape[0], rows.shape[0]), tl.float32)
    for start in range(0, INPUTS, BLOCK_INPUTS):
        column = start + tl.arange(0, BLOCK_INPUTS)[None, :]
        tile = tl.load(weights + output[:, None] * INPUTS + column, column < INPUTS, 0.0)
        inputs = tl.load(rows + column, exists & (column < INPUTS), 0.0)
        total = tl.dot(tile, tl.trans(inputs), total)
    return total


@triton.jit(do_not_specialize=["height"])
def _grouped_matmul(
    x: tl.tensor,
    dense: tl.tensor,
    tables: tl.tuple,
    lookup: tl.tensor,
    W: tl.constexpr,
    bias: tl.tensor,
    out: tl.tensor,
    slots: tl.tensor,
    pairs: tl.tensor,
    matrices: tl.tensor,
    height: int,
    DENSE_STRIDE: tl.constexpr,
    PAIRS_PER_ROW: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    PTX: tl.constexpr,
    OFFSET: tl.constexpr,
    FACTOR: tl.constexpr,
    SCALE_SUMS: tl.constexpr,
    KIND: tl.constexpr,
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    HALVINGS: tl.constexpr,
    BLOCK_OUTPUTS: tl.constexpr,
    BLOCK_INPUTS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Computes the transposed product, which makes the weights the operand held in registers."""
    WIDTH: tl.constexpr = OUTPUTS if KIND is None else OUTPUTS // 2
    COLUMNS: tl.constexpr = BLOCK_OUTPUTS if KIND is None else BLOCK_OUTPUTS // 2
    slot, index = tl.program_id(1), tl.arange(0, BLOCK_OUTPUTS)
    expert, count = tl.load(slots + 2 * slot).to(tl.int64), tl.load(slots + 2 * slot + 1)
    # A tensor-core thread holds outputs that are 8 apart, so it gets a gate and its partner.
    output = tl.program_id(0) * COLUMNS + (index if KIND is None else index // 16 * 8 + index % 8)
    if WIDTH % COLUMNS != 0:
        output = tl.minimum(output, WIDTH - 1)
    if KIND is not None:
        output += index // 8 % 2 * WIDTH
    matrix = expert if matrices is None else tl.load(matrices + slot).to(tl.int64)
    if dense is not None:
        dense += matrix * DENSE_STRIDE
    else:
        tables = select(tables, matrix, W)

    # An expert's last tile is seldom full. The code exists for several heights, of which the least
    # that holds the tile runs; none does for an empty slot.
    for level in tl.static_range(HALVINGS + 1):
        too_few = 0 if level == HALVINGS else BLOCK_ROWS >> (level + 1)
        if (count > too_few) & (count <= BLOCK_ROWS >> level):
            row = tl.arange(0, BLOCK_ROWS >> level)
            pair = tl.load(pairs + slot * height + row, row < count, 0)
            rows = (x + (pair // PAIRS_PER_ROW).to(tl.int64) * INPUTS)[:, None]
            exists = (row < count)[:, None]
            if dense is not None:
                total = _dense_product(rows, exists, dense, output, INPUTS, BLOCK_INPUTS)
            else:
                total = packed_product(
                    rows, exists, tables, lookup, output, 0, INPUTS // BLOCK_INPUTS,
                    W, PTX, OFFSET, FACTOR, SCALE_SUMS, BLOCK_INPUTS, STAGES,
                )  # fmt: skip
            if bias is not None:
                total += tl.load(bias + expert * OUTPUTS + output).to(tl.float32)[:, None]
            if KIND is not None:
                halves = tl.reshape(total, (COLUMNS // 8, 2, 8, BLOCK_ROWS >> level))
                gate, up = tl.split(tl.permute(halves, (0, 2, 3, 1)))
                total = activate(gate, up, KIND, ALPHA, LIMIT)
                total = tl.reshape(total, (COLUMNS, BLOCK_ROWS >> level))
            column = (tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS))[:, None]
            inside = (row < count)[None, :] & (column < WIDTH)
            tl.store(out + pair.to(tl.int64)[None, :] * WIDTH + column, total, inside)


def grouped_matmul(
    x: Tensor, stack: Stack, tiles: Tiles, bias: Tensor | None, activation: Activation | None
) -> Tensor:
    """`x` is contiguous, in the stack's stored order, with a row per token or per pair."""
    (num_slots, height), num_pairs = tiles.pairs.shape, tiles.topk_ids.numel()
    tiling = SHORT if height <= 16 else TALL
    block_rows, halvings = (16, 0) if height <= 16 else (height, 2)
    if isinstance(stack, Tensor):
        (_, outputs, inputs), block_inputs = stack.shape, tiling.inputs
        tensors: tuple[object, ...] = (stack, None, None, None)
        packing: tuple[object, ...] = (None, 0, 1.0, False)
    else:
        outputs, inputs, encoding = stack.outputs, stack.inputs, stack.encoding
        block_inputs, tensors = math.gcd(tiling.inputs, inputs), (None, *operands(stack, x.dtype))
        # With few rows, the product has fewer values to scale than the weights.
        scale_sums = tiling is SHORT and can_scale_sums(encoding, block_inputs)
        packing = (*program_for(encoding, x.dtype), scale_sums)
    out = x.new_empty(num_pairs, outputs // 2 if activation else outputs)
    _grouped_matmul[(-(-outputs // tiling.outputs), num_slots)](
        x,
        *tensors,
        bias,
        out,
        tiles.slots,
        tiles.pairs,
        tiles.matrices,
        height,
        stack.stride(0) if isinstance(stack, Tensor) else 0,
        num_pairs // len(x),
        outputs,
        inputs,
        *packing,
        *(activation or (None, 0.0, 0.0)),
        block_rows,
        halvings,
        tiling.outputs,
        block_inputs,
        tiling.stages,
        num_warps=tiling.warps,
        num_stages=tiling.stages,
    )
    return out
