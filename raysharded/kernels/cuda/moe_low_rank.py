"""Adapters' updates to a stack of experts, in one launch that follows the stack's matmul.

A program takes some pairs of one tile, and so of one expert. For each adapter among them, it
multiplies their inputs by A and the result by B, which needs no memory in between. With few tiles,
several programs repeat the first product and share out the columns of the second.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from raysharded.kernels.cuda.low_rank import find_update
from raysharded.kernels.cuda.moe_matmul import activate
from raysharded.kernels.cuda.overlap import OVERLAP, await_predecessor
from raysharded.kernels.interface import RANK_BLOCK, LowRank
from raysharded.kernels.moe import Activation, Tiles

_RANKS_PER_LAUNCH = 64
_NO_SLOT = tl.constexpr(2**31 - 1)


class Tiling(NamedTuple):
    rows: int
    inputs: int
    outputs: int
    """With an activation, half of them are gates. Both are for `RANK_BLOCK` ranks."""
    warps: int
    stages: int
    programs: int
    """Columns are shared out until there are this many for each processor."""


SHORT, TALL = Tiling(16, 512, 128, 4, 3, 2), Tiling(32, 128, 128, 4, 3, 2)
"""For tiles of up to 16 pairs, and for larger ones. They are from a sweep on an H100."""


@triton.jit
def _expanded(
    shrunk: tl.tensor, lora_b: tl.tensor, stored: tl.tensor, base: tl.tensor, own: tl.tensor
) -> tl.tensor:
    return tl.dot(shrunk, tl.load(lora_b, stored, 0.0)) + tl.load(base, own, 0.0).to(tl.float32)


@triton.jit(
    do_not_specialize=["table_stride", "height", "first_rank", "blocks"],
    do_not_specialize_on_alignment=["adapters"],
)
def _add_to_experts(
    x: tl.tensor,
    base: tl.tensor,
    out: tl.tensor,
    slots: tl.tensor,
    pairs: tl.tensor,
    adapters: tl.tensor,
    values: tl.tensor,
    table: tl.tensor,
    table_stride: int,
    height: int,
    first_rank: int,
    blocks: int,
    TOP_K: tl.constexpr,
    PAIRS_PER_ROW: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    RANK_WIDTH: tl.constexpr,
    KIND: tl.constexpr,
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_RANKS: tl.constexpr,
    BLOCK_INPUTS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """A program writes `blocks` blocks of columns.

    The matmul lets this kernel start only once it has waited for the tiles and for `x`. So those
    are read before the wait here, past the processor's own cache.
    """
    WIDTH: tl.constexpr = OUTPUTS if KIND is None else OUTPUTS // 2
    tile, first_row = tl.program_id(0), tl.program_id(2) * BLOCK_ROWS
    expert = tl.load(slots + 2 * tile, cache_modifier=".cg").to(tl.int64)
    count = tl.load(slots + 2 * tile + 1, cache_modifier=".cg")
    row = first_row + tl.arange(0, BLOCK_ROWS)
    pair = tl.load(pairs + tile * height + row, row < height, 0, cache_modifier=".cg")
    adapter = tl.load(adapters + pair // TOP_K, row < count, _NO_SLOT)
    source = x + (pair // PAIRS_PER_ROW).to(tl.int64)[:, None] * INPUTS
    bases, targets = (
        base + pair.to(tl.int64)[:, None] * OUTPUTS,
        out + pair.to(tl.int64)[:, None] * WIDTH,
    )
    rank = (first_rank + tl.arange(0, BLOCK_RANKS))[:, None]
    first_block = tl.program_id(1) * blocks
    last_block = tl.minimum(first_block + blocks, tl.cdiv(WIDTH, BLOCK_COLUMNS))

    slot = tl.min(adapter)
    while slot != _NO_SLOT:
        start, own_rank = find_update(table + 2 * expert, table_stride, slot, slot > 0)
        own, stored = (adapter == slot)[:, None], rank < own_rank
        lora_a = values + start + rank * RANK_WIDTH
        total = tl.zeros((BLOCK_ROWS, BLOCK_RANKS), tl.float32)
        if first_rank < own_rank:
            for step in tl.range(0, INPUTS, BLOCK_INPUTS, num_stages=STAGES):
                column = (step + tl.arange(0, BLOCK_INPUTS))[None, :]
                left = tl.load(source + column, own & (column < INPUTS), 0.0, cache_modifier=".cg")
                right = tl.load(lora_a + column, stored & (column < INPUTS), 0.0)
                total = tl.dot(left, tl.trans(right), total)
        shrunk = total.to(x.dtype.element_ty)
        await_predecessor()
        # Rows without an update still need their activation.
        if (first_rank < own_rank) | (KIND is not None):
            for block in tl.range(first_block, last_block, num_stages=STAGES):
                output = (block * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS))[None, :]
                lora_b, inside = lora_a + INPUTS + output, output < WIDTH
                result = _expanded(shrunk, lora_b, stored & inside, bases + output, own & inside)
                if KIND is not None:
                    up = _expanded(
                        shrunk,
                        lora_b + WIDTH,
                        stored & inside,
                        bases + output + WIDTH,
                        own & inside,
                    )
                    result = activate(result, up, KIND, ALPHA, LIMIT)
                tl.store(targets + output, result, own & inside)
        slot = tl.min(tl.where(adapter > slot, adapter, _NO_SLOT))
    await_predecessor()  # Even without work, since the next kernel waits only for this one.


def add_low_rank(
    base: Tensor,
    x: Tensor,
    update: LowRank,
    adapters: Tensor,
    tiles: Tiles,
    activation: Activation | None,
    processors: int,
) -> Tensor:
    """`base` and `x` are contiguous."""
    (num_tiles, height), (num_pairs, outputs) = tiles.pairs.shape, base.shape
    tiling = SHORT if height <= 16 else TALL
    ranks = min(triton.next_power_of_2(update.max_rank), _RANKS_PER_LAUNCH)
    for first_rank in range(0, update.max_rank, ranks):
        applied = activation if first_rank + ranks >= update.max_rank else None
        out = base.new_empty(num_pairs, outputs // 2) if applied else base
        columns = max(tiling.outputs * RANK_BLOCK // ranks // (2 if applied else 1), 16)
        all_blocks = -(-out.shape[1] // columns)
        blocks = -(-all_blocks // max(tiling.programs * processors // num_tiles, 1))
        _add_to_experts[(num_tiles, -(-all_blocks // blocks), -(-height // tiling.rows))](
            *(x, base, out, tiles.slots, tiles.pairs, adapters),
            *(update.values, update.table, update.table.stride(0), height, first_rank, blocks),
            *(tiles.topk_ids.shape[1], num_pairs // len(x), outputs, update.inputs, update.width),
            *(applied or (None, 0.0, 0.0)),
            *(tiling.rows, ranks, tiling.inputs * RANK_BLOCK // ranks, columns, tiling.stages),
            num_warps=tiling.warps,
            launch_pdl=OVERLAP,
        )
    return out
