"""Grouped matmuls of training: back through a stack of experts, and by their low-rank matrices."""

import math
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from raysharded.kernels.cuda.tables import operands, select
from raysharded.kernels.cuda.unpack import packed_tile, program_for
from raysharded.kernels.moe import Stack, Tiles


class Tiling(NamedTuple):
    columns: int
    depth: int
    """Of the summed dimension."""
    warps: int
    stages: int


PACKED, DENSE, OUTER = Tiling(128, 64, 8, 3), Tiling(128, 64, 4, 3), Tiling(128, 64, 4, 3)
_SCANNED_SLOTS = 1024


@triton.jit(do_not_specialize=["height"])
def _product(
    x: tl.tensor,
    dense: tl.tensor,
    tables: tl.tuple,
    lookup: tl.tensor,
    W: tl.constexpr,
    PTX: tl.constexpr,
    OFFSET: tl.constexpr,
    FACTOR: tl.constexpr,
    order: tl.tensor,
    out: tl.tensor,
    slots: tl.tensor,
    pairs: tl.tensor,
    matrices: tl.tensor,
    height: int,
    scale: float,
    ROW_STRIDE: tl.constexpr,
    MATRIX_STRIDE: tl.constexpr,
    DEPTH_STRIDE: tl.constexpr,
    COLUMN_STRIDE: tl.constexpr,
    PAIRS_PER_ROW: tl.constexpr,
    DEPTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    ADD: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    BLOCK_DEPTH: tl.constexpr,
) -> None:
    """A program multiplies one tile of pairs by some columns of a [DEPTH, COLUMNS] matrix."""
    slot, first = tl.program_id(1), tl.program_id(0) * BLOCK_COLUMNS
    expert, count = tl.load(slots + 2 * slot).to(tl.int64), tl.load(slots + 2 * slot + 1)
    if count > 0:
        matrix = expert if matrices is None else tl.load(matrices + slot).to(tl.int64)
        row, column = tl.arange(0, BLOCK_ROWS), first + tl.arange(0, BLOCK_COLUMNS)[None, :]
        pair = tl.load(pairs + slot * height + row, row < count, 0).to(tl.int64)[:, None]
        exists = (row < count)[:, None]
        rows = x + pair // PAIRS_PER_ROW * ROW_STRIDE
        total = tl.zeros((BLOCK_ROWS, BLOCK_COLUMNS), tl.float32)
        for start in range(0, DEPTH, BLOCK_DEPTH):
            at = start + tl.arange(0, BLOCK_DEPTH)
            inside = tl.full(at.shape, True, tl.int1) if DEPTH % BLOCK_DEPTH == 0 else at < DEPTH
            left = tl.load(rows + at[None, :], exists & inside[None, :], 0.0)
            if dense is not None:
                offsets = at[:, None] * DEPTH_STRIDE + column * COLUMN_STRIDE
                own = dense + matrix * MATRIX_STRIDE + offsets
                right = tl.load(own, inside[:, None] & (column < COLUMNS), 0.0)
            else:
                output = at if DEPTH % BLOCK_DEPTH == 0 else tl.minimum(at, DEPTH - 1)
                right = packed_tile(
                    select(tables, matrix, W), lookup, output, output[None, :, None],
                    tl.arange(0, 8)[None, None, :], tl.program_id(0),
                    x.dtype.element_ty, W, PTX, OFFSET, FACTOR, False, BLOCK_COLUMNS,
                )  # fmt: skip
            total = tl.dot(left, right, total)
        stored = exists & (column < COLUMNS)
        if order is not None:
            column = tl.load(order + expert * COLUMNS + column, column < COLUMNS, 0)
        total *= scale
        if ADD:
            total += tl.load(out + pair * COLUMNS + column, stored, 0.0).to(tl.float32)
        tl.store(out + pair * COLUMNS + column, total, stored)


@triton.jit(do_not_specialize=["num_slots", "height"])
def _add_outer(
    totals: tl.tensor,
    wide: tl.tensor,
    narrow: tl.tensor,
    slots: tl.tensor,
    pairs: tl.tensor,
    num_slots: int,
    height: int,
    scale: float,
    COLUMN_STRIDE: tl.constexpr,
    RANK_STRIDE: tl.constexpr,
    PAIRS_PER_ROW: tl.constexpr,
    COLUMNS: tl.constexpr,
    RANK: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    BLOCK_RANK: tl.constexpr,
    BLOCK_PAIRS: tl.constexpr,
    BLOCK_SLOTS: tl.constexpr,
) -> None:
    """One program sums all of an expert's pairs, which lie in a row from its first slot."""
    expert, first, count = tl.program_id(2), 0, 0
    for start in range(0, num_slots, BLOCK_SLOTS):
        slot = start + tl.arange(0, BLOCK_SLOTS)
        owner = tl.load(slots + 2 * slot, slot < num_slots, tl.num_programs(2))
        first += tl.sum((owner < expert).to(tl.int32))
        count += tl.sum(tl.load(slots + 2 * slot + 1, owner == expert, 0))
    if count > 0:
        column = tl.program_id(0) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)
        rank = tl.program_id(1) * BLOCK_RANK + tl.arange(0, BLOCK_RANK)[None, :]
        total = tl.zeros((BLOCK_COLUMNS, BLOCK_RANK), tl.float32)
        for start in range(0, count, BLOCK_PAIRS):
            row = start + tl.arange(0, BLOCK_PAIRS)
            pair = tl.load(pairs + first * height + row, row < count, 0).to(tl.int64)[:, None]
            exists = (row < count)[:, None]
            rows = wide + pair // PAIRS_PER_ROW * COLUMNS
            left = tl.load(rows + column[None, :], exists & (column < COLUMNS)[None, :], 0.0)
            right = tl.load(narrow + pair * RANK + rank, exists & (rank < RANK), 0.0)
            total = tl.dot(tl.trans(left), right, total)
        own = totals + expert.to(tl.int64) * (COLUMNS * RANK)
        own += column[:, None] * COLUMN_STRIDE + rank * RANK_STRIDE
        inside = (column < COLUMNS)[:, None] & (rank < RANK)
        tl.store(own, tl.load(own, inside, 0.0) + scale * total, inside)


def linear_backward(
    gradient: Tensor, stack: Stack, tiles: Tiles, out: Tensor | None = None
) -> Tensor:
    return _multiply(gradient, stack, tiles, 1.0, out)


def product(
    rows: Tensor, matrices: Tensor, tiles: Tiles, scale: float, out: Tensor | None = None
) -> Tensor:
    return _multiply(rows, matrices, tiles._replace(matrices=None), scale, out)


def _multiply(x: Tensor, stack: Stack, tiles: Tiles, scale: float, out: Tensor | None) -> Tensor:
    (num_slots, height), num_pairs = tiles.pairs.shape, tiles.topk_ids.numel()
    if isinstance(stack, Tensor):
        tiling, (_, depth, columns), strides = DENSE, stack.shape, stack.stride()
        tensors: tuple[object, ...] = (stack, None, None, None, None, 0, 1.0, None)
        block_columns = _block(columns, tiling.columns)
    else:
        tiling, depth, columns, strides = PACKED, stack.outputs, stack.inputs, (0, 0, 0)
        if stack.encoding.grid:  # Or Triton would prefetch each look-up through shared memory.
            tiling = tiling._replace(stages=1)
        program = program_for(stack.encoding, x.dtype)
        tensors = (None, *operands(stack, x.dtype), *program, stack.order)
        block_columns = math.gcd(columns, tiling.columns)
    result = x.new_empty(num_pairs, columns) if out is None else out
    _product[(-(-columns // block_columns), num_slots)](
        *(x, *tensors, result, tiles.slots, tiles.pairs, tiles.matrices, height, float(scale)),
        *(x.stride(0), *strides, num_pairs // len(x), depth, columns, out is not None),
        *(max(height, 16), block_columns, _block(depth, tiling.depth)),
        num_warps=tiling.warps,
        num_stages=tiling.stages,
    )
    return result


def add_outer(totals: Tensor, wide: Tensor, narrow: Tensor, tiles: Tiles, scale: float) -> None:
    experts, columns, rank = totals.shape
    block_columns, block_rank = _block(columns, OUTER.columns), _block(rank, 64)
    _add_outer[(-(-columns // block_columns), -(-rank // block_rank), experts)](
        *(totals, wide, narrow, tiles.slots, tiles.pairs, *tiles.pairs.shape, float(scale)),
        *(*totals.stride()[1:], len(narrow) // len(wide), columns, rank),
        *(block_columns, block_rank, OUTER.depth, _SCANNED_SLOTS),
        num_warps=OUTER.warps,
        num_stages=OUTER.stages,
    )


def _block(size: int, most: int) -> int:
    """Tensor cores take no less than 16."""
    return min(max(triton.next_power_of_2(size), 16), most)
