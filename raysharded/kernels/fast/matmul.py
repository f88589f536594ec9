"""Quantized matmul for few rows: weights go from packed words straight into the tensor cores."""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from raysharded.kernels.fast.unpack import nibble_program, unscaled_tile
from raysharded.kernels.interface import GpuTraits
from raysharded.kernels.quantized import Encoding, QuantizedWeight, codebook_on


@triton.jit
def _load_group(
    table: tl.tensor, group: int, output: tl.tensor, OUTPUTS: tl.constexpr
) -> tl.tensor:
    """Read from [groups, OUTPUTS] through 32-bit words: Triton prefetches nothing narrower."""
    bits: tl.constexpr = table.dtype.element_ty.primitive_bitwidth
    per_word: tl.constexpr = 32 // bits
    words = table.to(tl.pointer_type(tl.int32)) + group * (OUTPUTS // per_word)
    field = tl.load(words + output // per_word) >> (output % per_word * bits)
    if bits == 16:
        field = field.to(tl.int16)
    elif bits == 8:
        field = field.to(tl.int8)
    return field.to(table.dtype.element_ty, bitcast=True).to(tl.float32)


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
    word = strip * (2 * BITS) + tl.arange(0, 2 * BITS)[None, None, :]
    element = row[:, None] * INPUTS + tl.arange(0, BLOCK_INPUTS)[None, :]

    total = tl.zeros((BLOCK_OUTPUTS, BLOCK_ROWS), tl.float32)
    first = split * steps_per_split
    last = tl.minimum(first + steps_per_split, INPUTS // BLOCK_INPUTS)
    for step in tl.range(first, last, num_stages=STAGES):
        words = tl.load(codes + step * (STRIPS * OUTPUTS * 2 * BITS) + word)
        inputs = tl.load(x + step * BLOCK_INPUTS + element, row[:, None] < rows, 0.0)
        group = step // (GROUP // BLOCK_INPUTS)
        if zeros is None:
            zero = tl.zeros((1, 1, 1), tl.float32)
        else:
            zero = _load_group(zeros, group, read, OUTPUTS)[None, :, None]
        scale = _load_group(scales, group, read, OUTPUTS)[:, None]
        tile = unscaled_tile(words, zero, codebook, inputs.dtype, BITS, PTX, OFFSET)
        total += tl.dot(tile, tl.trans(inputs)) * scale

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
        self._arrivals = torch.zeros(2**14, dtype=torch.int32, device=device)

    def __call__(self, x: Tensor, weight: QuantizedWeight) -> Tensor:
        rows, outputs, inputs, encoding = len(x), weight.outputs, weight.inputs, weight.encoding
        block_inputs = math.gcd(128, inputs, encoding.group_size)
        steps = inputs // block_inputs
        tiling = self._choose(rows, outputs, inputs, encoding)
        splits = tiling.splits
        out = x.new_empty(rows, outputs)
        parts = x.new_empty(splits, rows, outputs, dtype=torch.float32) if splits > 1 else None
        # Triton's interpreter, which the tests use on a CPU, cannot run PTX.
        interpreted = triton.knobs.runtime.interpret
        ptx, offset = (None, 0) if interpreted else nibble_program(encoding.codebook, x.dtype)
        _matmul[(-(-outputs // tiling.outputs), splits, -(-rows // tiling.rows))](
            *(x, weight.codes, weight.scales, weight.zeros),
            *(codebook_on(encoding.codebook, x.device), out, parts, self._arrivals),
            *(rows, -(-steps // splits), outputs, inputs),
            *(encoding.group_size, encoding.bits, ptx, offset),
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
