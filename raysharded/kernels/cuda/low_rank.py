"""Adapters' updates in two launches, however many adapters share the batch: `_shrink` multiplies by
A, and `_expand` by B. Neither reads an adapter that none of a tile's rows uses.

Shapes are arguments, not constants, so that all linears share a few compiled variants.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from raysharded.kernels.cuda.overlap import OVERLAP, await_predecessor
from raysharded.kernels.interface import RANK_BLOCK, LowRank

_RANKS = tl.constexpr(RANK_BLOCK)
_MOST_SLOTS_AT_ONCE = 8


class Tiling(NamedTuple):
    rows: int
    inputs: int
    splits: int
    """The most programs that share the inputs of `_shrink`."""
    stages: int
    outputs: int
    slots: int
    """That `_expand` takes in one product."""


TILINGS = {
    32: Tiling(rows=16, inputs=1024, splits=8, stages=1, outputs=128, slots=4),
    512: Tiling(rows=32, inputs=256, splits=4, stages=3, outputs=128, slots=4),
}
"""By the most rows. They are the winners of a sweep on an H100."""
_PREFILL = Tiling(rows=32, inputs=128, splits=4, stages=3, outputs=256, slots=1)


@triton.jit
def find_update(
    table: tl.tensor, table_stride: int, slot: tl.tensor, wanted: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Its start and its rank; see `LowRank.table`."""
    entry = table + (slot - 1) * table_stride
    # The division tells the compiler of the alignment.
    return tl.load(entry, wanted, 0) // 16 * 16, tl.load(entry + 1, wanted, 0).to(tl.int32)


@triton.jit(
    do_not_specialize=["table_stride", "slots", "rows", "parts"],
    do_not_specialize_on_alignment=["adapters"],
)
def _shrink(
    x: tl.tensor,
    shrunk: tl.tensor,
    adapters: tl.tensor,
    values: tl.tensor,
    table: tl.tensor,
    table_stride: int,
    slots: int,
    rows: int,
    parts: int,
    width: int,
    inputs: int,
    span: int,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_INPUTS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """`shrunk` is [splits, rows, parts, ranks], and a split has `span` inputs."""
    splits, ranks = tl.cdiv(inputs, span), tl.num_programs(1) // parts * _RANKS
    split, part = tl.program_id(0) % splits, tl.program_id(1) % parts
    first_rank = tl.program_id(1) // parts * _RANKS
    rank = (first_rank + tl.arange(0, _RANKS))[None, :]
    row = (tl.program_id(0) // splits * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS))[:, None]
    adapter = tl.load(adapters + row, row < rows, 0)
    column = split * span + tl.arange(0, BLOCK_INPUTS)
    across, down = column[None, :], column[:, None]
    source = x + row.to(tl.int64) * inputs + across
    for slot in tl.range(1 + tl.program_id(2), slots + 1, tl.num_programs(2), num_stages=1):
        own = adapter == slot
        start, own_rank = find_update(table, table_stride, slot, slot > 0)
        if first_rank < own_rank * tl.max(own.to(tl.int32)):
            lora_a, stored = values + start + rank * width + part * inputs + down, rank < own_rank
            right = tl.load(lora_a, stored & (down < inputs), 0.0)
            await_predecessor()
            total = tl.dot(tl.load(source, own & (across < inputs), 0.0), right)
            for step in tl.range(BLOCK_INPUTS, span, BLOCK_INPUTS, num_stages=STAGES):
                left = tl.load(source + step, own & (across + step < inputs), 0.0)
                right = tl.load(lora_a + step, stored & (down + step < inputs), 0.0)
                total = tl.dot(left, right, total)
            tl.store(shrunk + ((split * rows + row) * parts + part) * ranks + rank, total, own)
    await_predecessor()  # Even without work, since the next kernel waits only for this one.


@triton.jit
def _gather_shrunk(
    source: tl.tensor,
    stride: int,
    splits: int,
    written: tl.tensor,
    place: tl.tensor,
    MOST_SPLITS: tl.constexpr,
    BLOCK_SLOTS: tl.constexpr,
) -> tl.tensor:
    """[rows, slots * ranks]: the sum of each row's splits at its slot's `place`, and else 0."""
    split = tl.arange(0, MOST_SPLITS)[:, None, None]
    total = tl.sum(tl.load(source[None] + split * stride, written[None] & (split < splits), 0.0), 0)
    if BLOCK_SLOTS > 1:
        own = place[:, :, None] == tl.arange(0, BLOCK_SLOTS)[None, :, None]
        total = tl.where(own, total[:, None, :], 0.0).reshape(place.shape[0], BLOCK_SLOTS * _RANKS)
    return total


@triton.jit(
    do_not_specialize=["table_stride", "slots", "rows", "parts", "splits"],
    do_not_specialize_on_alignment=["adapters"],
)
def _expand(
    shrunk: tl.tensor,
    out: tl.tensor,
    adapters: tl.tensor,
    values: tl.tensor,
    table: tl.tensor,
    table_stride: int,
    slots: int,
    rows: int,
    parts: int,
    width: int,
    inputs: int,
    first: int,
    later: int,
    splits: int,
    ranks: int,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_OUTPUTS: tl.constexpr,
    BLOCK_SLOTS: tl.constexpr,
    MOST_SPLITS: tl.constexpr,
) -> None:
    """The first part has `first` outputs, and each of the others `later`."""
    tile, part = tl.program_id(0), 0
    if tile >= tl.cdiv(first, BLOCK_OUTPUTS):
        tile -= tl.cdiv(first, BLOCK_OUTPUTS)
        part, tile = 1 + tile // tl.cdiv(later, BLOCK_OUTPUTS), tile % tl.cdiv(later, BLOCK_OUTPUTS)
    stop = first + part * later
    output = tl.where(part == 0, 0, stop - later) + tile * BLOCK_OUTPUTS
    output = (output + tl.arange(0, BLOCK_OUTPUTS))[None, :]
    row = (tl.program_id(1) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS))[:, None]
    adapter = tl.load(adapters + row, row < rows, 0)
    _, row_rank = find_update(table, table_stride, adapter, adapter > 0)
    rank, lane = tl.arange(0, _RANKS)[None, :], tl.arange(0, BLOCK_SLOTS * _RANKS)[:, None]
    source, stride = shrunk + (row * parts + part) * ranks + rank, rows * parts * ranks
    target = out + row.to(tl.int64) * (first + (parts - 1) * later) + output

    for first_slot in tl.range(1, slots + 1, BLOCK_SLOTS, num_stages=1):
        place, slot = adapter - first_slot, first_slot + lane // _RANKS
        own_rank = tl.where((place >= 0) & (place < BLOCK_SLOTS), row_rank, 0)
        start, lane_rank = find_update(table, table_stride, slot, slot <= slots)
        most_rank = tl.max(own_rank)
        if most_rank > 0:
            if BLOCK_SLOTS > 1:
                lane_rank *= tl.max((slot == adapter.T).to(tl.int32), 1, keep_dims=True)
            lora_b = values + start + lane % _RANKS * width + parts * inputs + output
            right = tl.load(lora_b, (lane % _RANKS < lane_rank) & (output < stop), 0.0)
            await_predecessor()
            changed = (own_rank > 0) & (output < stop)
            base = tl.load(target, changed, 0.0)
            left = _gather_shrunk(
                source, stride, splits, own_rank > 0, place, MOST_SPLITS, BLOCK_SLOTS
            )
            total = tl.dot(left.to(right.dtype), right)
            for step in tl.range(_RANKS, most_rank, _RANKS, num_stages=1):
                stored = step + lane % _RANKS < lane_rank
                right = tl.load(lora_b + step * width, stored & (output < stop), 0.0)
                left = _gather_shrunk(
                    source + step, stride, splits, own_rank > step, place, MOST_SPLITS, BLOCK_SLOTS
                )
                total = tl.dot(left.to(right.dtype), right, total)
            tl.store(target, total + base.to(tl.float32), changed)
    await_predecessor()


def choose(rows: int) -> Tiling:
    return next((tiling for most, tiling in TILINGS.items() if rows <= most), _PREFILL)


def add_low_rank(out: Tensor, x: Tensor, update: LowRank, adapters: Tensor) -> None:
    (rows, inputs), parts, table = x.shape, update.parts, update.table
    assert len(set(parts[1:])) <= 1
    tiling, blocks, slots = choose(rows), update.max_rank // RANK_BLOCK, table.shape[0]
    # A high rank has programs enough, and its partial sums would take much memory.
    most_splits = max(tiling.splits // -(-update.max_rank // 64), 1)
    span = -(-inputs // (tiling.inputs * most_splits)) * tiling.inputs
    splits, row_tiles = -(-inputs // span), -(-rows // tiling.rows)
    shrunk = x.new_empty(splits, rows, len(parts), update.max_rank, dtype=torch.float32)
    updates = (adapters, update.values, table, table.stride(0), slots)
    shared = (*updates, rows, len(parts), update.width, inputs)
    _shrink[(row_tiles * splits, len(parts) * blocks, min(slots, _MOST_SLOTS_AT_ONCE))](
        *(x.contiguous(), shrunk, *shared, span, tiling.rows, tiling.inputs, tiling.stages),
        launch_pdl=OVERLAP,
    )
    _expand[(sum(-(-part // tiling.outputs) for part in parts), row_tiles)](
        *(shrunk, out, *shared, parts[0], parts[-1], splits, update.max_rank),
        *(tiling.rows, tiling.outputs, tiling.slots, tiling.splits),
        launch_pdl=OVERLAP,
    )
