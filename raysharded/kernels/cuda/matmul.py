"""Quantized matmul for few rows: weights go from packed words straight into the tensor cores."""

import math
from typing import NamedTuple

import torch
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
from raysharded.kernels.interface import GpuTraits
from raysharded.kernels.quantized import Encoding, QuantizedWeight, codebook_on

_ARRIVALS = 2**14


@triton.jit
def _row_sums(
    x: tl.tensor, row: tl.tensor, rows: int, start: int, stop: int, INPUTS: tl.constexpr
) -> tl.tensor:
    WIDTH: tl.constexpr = 8192 // row.shape[0]
    sums = tl.zeros((row.shape[0], WIDTH), tl.float32)
    for first in range(start, stop, WIDTH):
        column = first + tl.arange(0, WIDTH)[None, :]
        inside = (row[:, None] < rows) & (column < stop)
        sums += tl.load(x + row[:, None] * INPUTS + column, inside, 0.0).to(tl.float32)
    return tl.sum(sums, 1)


@triton.jit(do_not_specialize=["rows", "steps_per_split"])
def _matmul(
    x: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    codebook: tl.tensor,
    out: tl.tensor,
    parts: tl.tensor,
    arrivals: tl.tensor,
    rows: int,
    steps_per_split: int,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    GROUP: tl.constexpr,
    BITS: tl.constexpr,
    FLOAT_ZEROS: tl.constexpr,
    PTX: tl.constexpr,
    OFFSET: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_OUTPUTS: tl.constexpr,
    BLOCK_INPUTS: tl.constexpr,
    SPLITS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Computes the transposed product, which makes the weights the operand held in registers.

    A step stays within one group, so its scale is applied once, to the float32 result.
    """
    STRIPS: tl.constexpr = BLOCK_INPUTS // 32
    output = tl.program_id(0) * BLOCK_OUTPUTS + tl.arange(0, BLOCK_OUTPUTS)
    split = tl.program_id(1)
    row = tl.program_id(2) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    read = output if OUTPUTS % BLOCK_OUTPUTS == 0 else tl.minimum(output, OUTPUTS - 1)
    strip = tl.arange(0, STRIPS)[:, None, None] * OUTPUTS + read[None, :, None]
    lane = tl.arange(0, 16 if BITS == 8 else 8)[None, None, :]
    element = row[:, None] * INPUTS + tl.arange(0, BLOCK_INPUTS)[None, :]

    total = tl.zeros((BLOCK_OUTPUTS, BLOCK_ROWS), tl.float32)
    first = split * steps_per_split
    last = tl.minimum(first + steps_per_split, INPUTS // BLOCK_INPUTS)
    for step in tl.range(first, last, num_stages=STAGES):
        packed = codes + step * (STRIPS * OUTPUTS * 2 * BITS)
        if BITS >= 4:
            words = tl.load(packed + (strip * (2 * BITS) + lane))
        else:
            words = load_nibble_words(packed + strip * (2 * BITS), lane, None, BITS)
        inputs = tl.load(x + step * BLOCK_INPUTS + element, row[:, None] < rows, 0.0)
        group = step // (GROUP // BLOCK_INPUTS)
        if zeros is None:
            zero = tl.zeros((1, 1, 1), tl.float32)
        elif FLOAT_ZEROS:
            zero = tl.full((1, 1, 1), 2 ** (BITS - 1), tl.float32)
        else:
            zero = load_group(zeros, group, read, OUTPUTS).to(tl.float32)[None, :, None]
        scale = load_scales(scales, group, read, OUTPUTS)[:, None]
        tile = unpack_tile(words, zero, None, codebook, inputs.dtype, BITS, PTX, OFFSET)
        total += tl.dot(tile, tl.trans(inputs)) * scale
    if FLOAT_ZEROS:
        # A tile is exact only with a whole zero point. The rest of it is the same all along a row.
        rest = (tl.load(zeros + read) - 2 ** (BITS - 1)) * tl.load(scales + read).to(tl.float32)
        sums = _row_sums(x, row, rows, first * BLOCK_INPUTS, last * BLOCK_INPUTS, INPUTS)
        total -= rest[:, None] * sums[None, :]

    at = row[None, :] * OUTPUTS + output[:, None]
    inside = (row[None, :] < rows) & (output[:, None] < OUTPUTS)
    if SPLITS == 1:
        tl.store(out + at, total, inside)
    else:
        # The split that arrives last adds them all in a fixed order. Atomic adds would round
        # differently from run to run.
        tl.store(parts + split * rows * OUTPUTS + at, total, inside)
        tl.debug_barrier()
        arrived = arrivals + tl.program_id(2) * tl.num_programs(0) + tl.program_id(0)
        if tl.atomic_add(arrived, 1) == SPLITS - 1:
            total = tl.zeros((BLOCK_OUTPUTS, BLOCK_ROWS), tl.float32)
            for part in tl.static_range(SPLITS):
                total += tl.load(parts + part * rows * OUTPUTS + at, inside, cache_modifier=".cg")
            tl.store(out + at, total, inside)
            tl.store(arrived, 0)


class _Tiling(NamedTuple):
    rows: int
    outputs: int
    splits: int
    stages: int


class FusedMatmul:
    def __init__(self, device: torch.device, gpu: GpuTraits) -> None:
        self._gpu = gpu
        self._arrivals = torch.zeros(_ARRIVALS, dtype=torch.int32, device=device)

    def __call__(self, x: Tensor, weight: QuantizedWeight) -> Tensor:
        """`x` is in the weight's stored order."""
        rows, outputs, inputs, encoding = len(x), weight.outputs, weight.inputs, weight.encoding
        block_inputs = math.gcd(128, inputs, encoding.group_size)
        steps = inputs // block_inputs
        tiling = self._choose(rows, outputs, inputs, encoding)
        tiles, row_tiles = -(-outputs // tiling.outputs), -(-rows // tiling.rows)
        splits = tiling.splits if tiles * row_tiles <= _ARRIVALS else 1
        out = x.new_empty(rows, outputs)
        parts = x.new_empty(splits, rows, outputs, dtype=torch.float32) if splits > 1 else None
        ptx, offset = program_for(encoding.codebook, x.dtype)
        _matmul[(tiles, splits, row_tiles)](
            *(x, weight.codes, weight.scales, weight.zeros),
            *(codebook_on(encoding.codebook, x.device), out, parts, self._arrivals),
            *(rows, -(-steps // splits)),
            *(outputs, inputs, encoding.group_size, encoding.bits),
            *(encoding.zero_dtype == torch.float32, ptx, offset),
            *(tiling.rows, tiling.outputs, block_inputs, splits, tiling.stages),
        )
        return out

    def _choose(self, rows: int, outputs: int, inputs: int, encoding: Encoding) -> _Tiling:
        """Fitted to a sweep over Llama-3-8B's matrices on an H100."""
        block_rows = 16 if rows <= 16 else 32 if rows <= 32 else 64
        # Looking codes up is bound by arithmetic, and gains from more, narrower programs.
        block_outputs, per_processor, most_splits = (64, 7, 4) if encoding.codebook else (128, 3, 8)
        tiles = -(-outputs // block_outputs) * -(-rows // block_rows)
        # Adding up the splits costs more with more rows, so each must then do more.
        worthwhile = inputs // (512 if rows <= 16 else 1024)
        splits = max(1, min(per_processor * self._gpu.processors // tiles, worthwhile, most_splits))
        long_and_light = splits == 1 and encoding.bits == 4 and rows <= 32
        deep = encoding.codebook or (long_and_light and self._gpu.shared_memory > 200 * 1024)
        return _Tiling(block_rows, block_outputs, splits, stages=5 if deep else 3)
