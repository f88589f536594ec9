"""Grouped matmul: a program multiplies one tile of pairs by some outputs of that tile's expert."""

import math
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from raysharded.kernels.cuda.unpack import (
    load_group,
    load_nibble_words,
    load_scales,
    program_for,
    unpack_tile,
)
from raysharded.kernels.moe import Activation, Stack, Tiles
from raysharded.kernels.quantized import codebook_on


class Tiling(NamedTuple):
    outputs: int
    """Rows of the matrix. With an activation, half of them are gates."""
    inputs: int
    warps: int
    stages: int


SHORT, TALL = Tiling(64, 128, 4, 4), Tiling(128, 64, 4, 3)
"""For tiles of up to 16 pairs, which are bound by memory, and for larger ones."""


@triton.jit
def _activate(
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


@triton.jit
def _packed_product(
    rows: tl.tensor,
    exists: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    codebook: tl.tensor,
    output: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    GROUP: tl.constexpr,
    BITS: tl.constexpr,
    PTX: tl.constexpr,
    OFFSET: tl.constexpr,
    BLOCK_INPUTS: tl.constexpr,
    STAGES: tl.constexpr,
) -> tl.tensor:
    STRIPS: tl.constexpr = BLOCK_INPUTS // 32
    strip, column = tl.arange(0, STRIPS)[:, None, None], tl.arange(0, BLOCK_INPUTS)[None, :]
    at = (strip * OUTPUTS + output[None, :, None]) * (2 * BITS)
    lane = tl.arange(0, 16 if BITS == 8 else 8)[None, None, :]
    # Triton unpacks in the tensor cores' layout only if all that goes into a tile comes from loads.
    # Otherwise the tile passes through shared memory. This load is masked off, and reads nothing.
    loaded_output = tl.load(codes.to(tl.pointer_type(tl.int32)) + output, output < 0, output)
    loaded_output = loaded_output[None, :, None]
    total = tl.zeros((output.shape[0], rows.shape[0]), tl.float32)
    for step in tl.range(INPUTS // BLOCK_INPUTS, num_stages=STAGES):
        packed = codes + step * (STRIPS * OUTPUTS * 2 * BITS)
        if BITS >= 4:
            words = tl.load(packed + (at + lane))
        else:
            words = load_nibble_words(packed + at, lane, None, BITS)
        inputs = tl.load(rows + step * BLOCK_INPUTS + column, exists, 0.0)
        if GROUP % BLOCK_INPUTS == 0:
            group = step // (GROUP // BLOCK_INPUTS)
        else:
            group = (step * STRIPS + strip) // (GROUP // 32)
        if zeros is None:
            zero = tl.zeros((1, 1, 1), tl.float32)
        else:
            zero = load_group(zeros, group, loaded_output, OUTPUTS).to(tl.float32)
        if GROUP % BLOCK_INPUTS == 0 and rows.shape[0] <= 16:
            # With few rows, the product has fewer values to scale than the weights.
            scale = load_scales(scales, group, output, OUTPUTS)
            tile = unpack_tile(words, zero, None, codebook, inputs.dtype, BITS, PTX, OFFSET)
            total += tl.dot(tile, tl.trans(inputs)) * scale[:, None]
        else:
            scale = load_group(scales, group, loaded_output, OUTPUTS)
            tile = unpack_tile(words, zero, scale, codebook, inputs.dtype, BITS, PTX, OFFSET)
            total = tl.dot(tile, tl.trans(inputs), total)
            if PTX is not None:
                # Reading the sum waits for the product. Otherwise Triton lets it run into the next
                # step on Hopper, which unpacks into the registers that it is still reading.
                total = tl.inline_asm_elementwise("", "=f,0", [total], tl.float32, True, 1)
    return total


@triton.jit(do_not_specialize=["height"])
def _grouped_matmul(
    x: tl.tensor,
    weights: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    codebook: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    slots: tl.tensor,
    pairs: tl.tensor,
    height: int,
    PAIRS_PER_ROW: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    GROUP: tl.constexpr,
    BITS: tl.constexpr,
    PTX: tl.constexpr,
    OFFSET: tl.constexpr,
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
    if scales is None:
        weights += expert * (OUTPUTS * INPUTS)
    else:
        weights += expert * (INPUTS // 32 * OUTPUTS * 2 * BITS)
        groups = expert * ((INPUTS + GROUP - 1) // GROUP * OUTPUTS)
        scales += groups
        if zeros is not None:
            zeros += groups

    # An expert's last tile is seldom full. The code exists for several heights, of which the least
    # that holds the tile runs; none does for an empty slot.
    for level in tl.static_range(HALVINGS + 1):
        too_few = 0 if level == HALVINGS else BLOCK_ROWS >> (level + 1)
        if (count > too_few) & (count <= BLOCK_ROWS >> level):
            row = tl.arange(0, BLOCK_ROWS >> level)
            pair = tl.load(pairs + slot * height + row, row < count, 0)
            rows = (x + (pair // PAIRS_PER_ROW).to(tl.int64) * INPUTS)[:, None]
            exists = (row < count)[:, None]
            if scales is None:
                total = _dense_product(rows, exists, weights, output, INPUTS, BLOCK_INPUTS)
            else:
                total = _packed_product(
                    rows,
                    exists,
                    weights,
                    scales,
                    zeros,
                    codebook,
                    output,
                    OUTPUTS,
                    INPUTS,
                    GROUP,
                    BITS,
                    PTX,
                    OFFSET,
                    BLOCK_INPUTS,
                    STAGES,
                )
            if bias is not None:
                total += tl.load(bias + expert * OUTPUTS + output).to(tl.float32)[:, None]
            if KIND is not None:
                halves = tl.reshape(total, (COLUMNS // 8, 2, 8, BLOCK_ROWS >> level))
                gate, up = tl.split(tl.permute(halves, (0, 2, 3, 1)))
                total = _activate(gate, up, KIND, ALPHA, LIMIT)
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
        tensors: tuple[Tensor | None, ...] = (stack, None, None, None)
        packing: tuple[object, ...] = (0, 0, None, 0)
    else:
        outputs, inputs, encoding = stack.outputs, stack.inputs, stack.encoding
        block_inputs = math.gcd(tiling.inputs, inputs)
        tensors = (stack.codes, stack.scales, stack.zeros, codebook_on(encoding.codebook, x.device))
        packing = (encoding.group_size, encoding.bits, *program_for(encoding.codebook, x.dtype))
    out = x.new_empty(num_pairs, outputs // 2 if activation else outputs)
    _grouped_matmul[(-(-outputs // tiling.outputs), num_slots)](
        x,
        *tensors,
        bias,
        out,
        tiles.slots,
        tiles.pairs,
        height,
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
