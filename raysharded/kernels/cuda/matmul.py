"""Quantized matmul for few rows: weights go from packed words straight into the tensor cores."""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from raysharded.kernels.cuda.tables import operands
from raysharded.kernels.cuda.unpack import can_scale_sums, packed_product, program_for
from raysharded.kernels.encoding import Encoding
from raysharded.kernels.interface import GpuTraits
from raysharded.kernels.quantized import QuantizedWeight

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
    tables: tl.tuple,
    lookup: tl.tensor,
    W: tl.constexpr,
    out: tl.tensor,
    out_stride: int,
    parts: tl.tensor,
    arrivals: tl.tensor,
    rows: int,
    steps_per_split: int,
    PTX: tl.constexpr,
    OFFSET: tl.constexpr,
    FACTOR: tl.constexpr,
    SCALE_SUMS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_OUTPUTS: tl.constexpr,
    BLOCK_INPUTS: tl.constexpr,
    SPLITS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    OUTPUTS: tl.constexpr = W.outputs
    output = tl.program_id(0) * BLOCK_OUTPUTS + tl.arange(0, BLOCK_OUTPUTS)
    split = tl.program_id(1)
    row = tl.program_id(2) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    read = output if OUTPUTS % BLOCK_OUTPUTS == 0 else tl.minimum(output, OUTPUTS - 1)
    first = split * steps_per_split
    last = tl.minimum(first + steps_per_split, W.inputs // BLOCK_INPUTS)
    total = packed_product(
        x + row[:, None] * W.inputs, row[:, None] < rows, tables, lookup, read, first, last,
        W, PTX, OFFSET, FACTOR, SCALE_SUMS, BLOCK_INPUTS, STAGES,
    )  # fmt: skip
    scales, zeros = tables[1], tables[2]
    if W.zero_dtype == "float32":
        # A tile is exact only with a whole zero point. The rest of it is the same all along a row.
        middle: tl.constexpr = 2 ** (W.low_bits + W.high_bits - 1)
        rest = (tl.load(zeros + read) - middle) * tl.load(scales + read).to(tl.float32)
        sums = _row_sums(x, row, rows, first * BLOCK_INPUTS, last * BLOCK_INPUTS, W.inputs)
        total -= rest[:, None] * sums[None, :]

    at, target = (
        row[None, :] * OUTPUTS + output[:, None],
        out + row[None, :] * out_stride + output[:, None],
    )
    inside = (row[None, :] < rows) & (output[:, None] < OUTPUTS)
    if SPLITS == 1:
        tl.store(target, total, inside)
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
            tl.store(target, total, inside)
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

    def __call__(self, x: Tensor, weight: QuantizedWeight, out: Tensor) -> None:
        """`x` is in the weight's stored order."""
        rows, outputs, inputs, encoding = len(x), weight.outputs, weight.inputs, weight.encoding
        block_inputs = self._step(encoding, inputs)
        steps = inputs // block_inputs
        tiling = self._choose(rows, outputs, inputs, encoding)
        tiles, row_tiles = -(-outputs // tiling.outputs), -(-rows // tiling.rows)
        splits = tiling.splits if tiles * row_tiles <= _ARRIVALS else 1
        parts = x.new_empty(splits, rows, outputs, dtype=torch.float32) if splits > 1 else None
        _matmul[(tiles, splits, row_tiles)](
            *(x, *operands(weight, x.dtype), out, out.stride(0), parts, self._arrivals),
            *(rows, -(-steps // splits), *program_for(encoding, x.dtype)),
            can_scale_sums(encoding, block_inputs),
            *(tiling.rows, tiling.outputs, block_inputs, splits, tiling.stages),
        )

    def _step(self, encoding: Encoding, inputs: int) -> int:
        """Within one group, unless groups are small."""
        if encoding.group_size % 64 == 0 and encoding.bits <= 4:
            return math.gcd(128, inputs, encoding.group_size)
        return math.gcd(128 if self._gpu.is_roomy else 64, inputs)

    def _choose(self, rows: int, outputs: int, inputs: int, encoding: Encoding) -> _Tiling:
        """Fitted to a sweep over Llama-3-8B's matrices on an H100."""
        block_rows = 16 if rows <= 16 else 32 if rows <= 32 else 64
        # Looking codes up is bound by arithmetic, and gains from more, narrower programs.
        looked_up = encoding.grid or (encoding.codebook and encoding.bits == 4)
        block_outputs, per_processor, most_splits = (64, 7, 4) if looked_up else (128, 3, 8)
        if encoding.group_size < 64 and not looked_up and rows <= 32:
            block_outputs, per_processor = 64, 4
        tiles = -(-outputs // block_outputs) * -(-rows // block_rows)
        # Adding up the splits costs more with more rows, so each must then do more.
        worthwhile = inputs // (512 if rows <= 16 else 1024)
        splits = max(1, min(per_processor * self._gpu.processors // tiles, worthwhile, most_splits))
        long_and_light = splits == 1 and encoding.bits == 4 and rows <= 32 and block_outputs > 64
        deep = (looked_up and not encoding.grid) or (
            long_and_light and self._gpu.shared_memory > 200 * 1024
        )
        return _Tiling(block_rows, block_outputs, splits, stages=5 if deep else 3)
