"""Adapters' updates in two launches, however many adapters share the batch."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from raysharded.kernels.interface import LowRank

_BLOCK_ROWS, _BLOCK_OUTPUTS, _BLOCK_RANKS = 32, 128, 16


@triton.jit(do_not_specialize=["rows", "ranks"])
def _expand(
    shrunk: tl.tensor,
    up: tl.tensor,
    owners: tl.tensor,
    adapters: tl.tensor,
    out: tl.tensor,
    rows: int,
    ranks: int,
    PARTS: tl.constexpr,
    FIRST: tl.constexpr,
    LATER: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_OUTPUTS: tl.constexpr,
    BLOCK_RANKS: tl.constexpr,
) -> None:
    """The first part has FIRST outputs, and each of the others LATER."""
    OUTPUTS: tl.constexpr = FIRST + (PARTS - 1) * LATER
    part = tl.program_id(2)
    stop = FIRST + part * LATER
    start = tl.where(part == 0, 0, stop - LATER) + tl.program_id(0) * BLOCK_OUTPUTS
    if start >= stop:
        return
    output = (start + tl.arange(0, BLOCK_OUTPUTS))[None, :]
    row = (tl.program_id(1) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS))[:, None]
    adapter = tl.load(adapters + row, row < rows, -1)

    inside = (row < rows) & (output < stop)
    at = out + row.to(tl.int64) * OUTPUTS + output
    total = tl.load(at, inside, 0.0).to(tl.float32)
    for first in range(0, ranks, BLOCK_RANKS):
        rank = first + tl.arange(0, BLOCK_RANKS)
        own = tl.load(owners + rank, rank < ranks, -2)[None, :] == adapter
        left = tl.load(shrunk + (row * ranks + rank[None, :]) * PARTS + part, own, 0.0)
        stored = (rank[:, None] < ranks) & (output < stop)
        total = tl.dot(left, tl.load(up + rank[:, None] * OUTPUTS + output, stored, 0.0), total)
    tl.store(at, total, inside)


def add_low_rank(out: Tensor, x: Tensor, update: LowRank, adapters: Tensor) -> None:
    parts = update.parts
    assert len(set(parts[1:])) <= 1
    shrunk = torch.nn.functional.linear(x, update.lora_a.flatten(0, 1))
    _expand[(-(-max(parts) // _BLOCK_OUTPUTS), -(-len(x) // _BLOCK_ROWS), len(parts))](
        *(shrunk, update.lora_b, update.owners, adapters, out, len(x), len(update.owners)),
        *(len(parts), parts[0], parts[-1], _BLOCK_ROWS, _BLOCK_OUTPUTS, _BLOCK_RANKS),
    )
