"""Choose the groups of keys that each token attends to; the reference has the definition."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from raysharded.kernels.interface import BLOCK_TOKENS, SCORED_AT_ONCE, AttentionMetadata, Norm

_BLOCK_GROUPS, _SCANNED_AT_ONCE, _PROGRAMS = 32, 2048, 512


@triton.jit
def _store_index_keys(
    queries: tl.tensor,
    keys: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    gains: tl.tensor,
    cache: tl.tensor,
    slots: tl.tensor,
    out: tl.tensor,
    eps: float,
    QUERY_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    HALF: tl.constexpr,
    SIZE: tl.constexpr,
) -> None:
    """The program after the last query head takes the key."""
    token, head, lane = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, HALF)
    if head < HEADS:
        source = queries + token * QUERY_STRIDE + head * 2 * HALF
        target = out + (token * HEADS + head) * 2 * HALF
    else:
        slot = tl.load(slots + token).to(tl.int64)
        if slot < 0 or slot % SIZE != SIZE - 1:
            return
        source, target = keys + token * 2 * HALF, cache + slot // SIZE * 2 * HALF
    first = tl.load(source + lane).to(tl.float32)
    second = tl.load(source + HALF + lane).to(tl.float32)
    shrink = tl.rsqrt(tl.sum(first * first + second * second) / (2 * HALF) + eps)
    gain = gains + head // HEADS * 2 * HALF + lane
    first, second = first * shrink * tl.load(gain), second * shrink * tl.load(gain + HALF)
    angle = (head // HEADS * tl.num_programs(0) + token) * HALF + lane
    c, s = tl.load(cos + angle), tl.load(sin + angle)
    tl.store(target + lane, first * c - second * s)
    tl.store(target + HALF + lane, second * c + first * s)


def store_index_keys(
    queries: Tensor,
    keys: Tensor,
    angles: tuple[Tensor, Tensor],
    norm: Norm,
    cache: Tensor,
    slots: Tensor,
    size: int,
) -> Tensor:
    (tokens, heads, head_dim), out = queries.shape, queries.new_empty(queries.shape)
    _store_index_keys[(tokens, heads + 1)](
        *(queries, keys, *angles, norm.weight, cache, slots, out, norm.eps),
        *(queries.stride(0), heads, head_dim // 2, size),
        num_warps=1,
    )
    return out


@triton.jit
def _page(
    table: tl.tensor, group: tl.tensor, live: tl.tensor, PER_BLOCK: tl.constexpr
) -> tl.tensor:
    return tl.load(table + group // PER_BLOCK, live, 0) * PER_BLOCK + group % PER_BLOCK


@triton.jit(do_not_specialize=["first_token", "stop_token", "width"])
def _score_groups(
    queries: tl.tensor,
    cache: tl.tensor,
    scores: tl.tensor,
    query_starts: tl.tensor,
    context_lengths: tl.tensor,
    table_starts: tl.tensor,
    blocks: tl.tensor,
    first_token: int,
    stop_token: int,
    width: int,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    SIZE: tl.constexpr,
    COUNT: tl.constexpr,
    PER_BLOCK: tl.constexpr,
    TILE: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_GROUPS: tl.constexpr,
) -> None:
    """For a tile of one sequence's tokens, and every so many blocks of its groups."""
    sequence = tl.program_id(2)
    end = tl.load(query_starts + sequence + 1)
    first = tl.maximum(tl.load(query_starts + sequence), first_token) + tl.program_id(0) * TILE
    stop = tl.minimum(tl.minimum(end, stop_token), first + TILE)
    groups = (tl.load(context_lengths + sequence) - end + stop) // SIZE
    if first >= stop or groups <= COUNT:
        return
    row, lane = tl.arange(0, TILE * BLOCK_HEADS)[:, None], tl.arange(0, HEAD_DIM)[None, :]
    owner, head = first + row // BLOCK_HEADS, row % BLOCK_HEADS
    q = tl.load(
        queries + (owner * HEADS + head) * HEAD_DIM + lane, (owner < stop) & (head < HEADS), 0.0
    )
    table, token = blocks + tl.load(table_starts + sequence), first + tl.arange(0, TILE)[:, None]
    for start in range(tl.program_id(1) * BLOCK_GROUPS, groups, tl.num_programs(1) * BLOCK_GROUPS):
        group = start + tl.arange(0, BLOCK_GROUPS)
        page = _page(table, group, group < groups, PER_BLOCK).to(tl.int64)
        k = tl.load(cache + page[:, None] * HEAD_DIM + lane, group[:, None] < groups, 0.0)
        by_head = tl.reshape(
            tl.maximum(tl.dot(q, tl.trans(k)), 0.0), (TILE, BLOCK_HEADS, BLOCK_GROUPS)
        )
        at = (token - first_token).to(tl.int64) * width + group[None, :]
        tl.store(scores + at, tl.sum(by_head, 1), (token < stop) & (group[None, :] < groups))


@triton.jit
def _bits(scores: tl.tensor, group: tl.tensor, groups: int) -> tl.tensor:
    """Floats that are not negative are ordered like their bits. Past the end they are -1."""
    bits = tl.load(scores + group, group < groups, 0.0).to(tl.int32, bitcast=True)
    return tl.where(group < groups, bits & 0x7FFFFFFF, -1)


@triton.jit
def _count_from(scores: tl.tensor, groups: int, least: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    counts = tl.zeros((BLOCK,), tl.int32)
    for start in range(0, groups, BLOCK):
        counts += (_bits(scores, start + tl.arange(0, BLOCK), groups) >= least).to(tl.int32)
    return tl.sum(counts)


@triton.jit(do_not_specialize=["first_token", "sequences", "width"])
def _select_groups(
    scores: tl.tensor,
    tables: tl.tensor,
    lengths: tl.tensor,
    query_starts: tl.tensor,
    context_lengths: tl.tensor,
    table_starts: tl.tensor,
    blocks: tl.tensor,
    first_token: int,
    sequences: int,
    width: int,
    SIZE: tl.constexpr,
    COUNT: tl.constexpr,
    PER_BLOCK: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Finds the lowest score that is taken bit by bit, and then lists the groups in their order."""
    token, lane, sequence = first_token + tl.program_id(0), tl.arange(0, BLOCK), 0
    for start in range(0, sequences, BLOCK):
        ends = tl.load(query_starts + 1 + start + lane, start + lane < sequences, 2**30)
        sequence += tl.sum((ends <= token).to(tl.int32))
    seen = tl.load(context_lengths + sequence) - tl.load(query_starts + sequence + 1) + token + 1
    table, groups = blocks + tl.load(table_starts + sequence), seen // SIZE
    own, chosen = scores + tl.program_id(0).to(tl.int64) * width, tables + token * (COUNT + 1)
    tl.store(lengths + token, tl.minimum(groups, COUNT) * SIZE + seen % SIZE)
    if seen % SIZE > 0:
        last = tl.load(table + groups // PER_BLOCK) * PER_BLOCK + groups % PER_BLOCK
        tl.store(chosen + tl.minimum(groups, COUNT), last)
    if groups <= COUNT:
        for start in range(0, groups, BLOCK):
            live = start + lane < groups
            tl.store(chosen + start + lane, _page(table, start + lane, live, PER_BLOCK), live)
        return

    lowest = 0
    for bit in range(31):
        tried = lowest | 2**30 >> bit
        lowest = tl.where(_count_from(own, groups, tried, BLOCK) >= COUNT, tried, lowest)
    ties = COUNT - _count_from(own, groups, tl.cast(lowest, tl.int64) + 1, BLOCK)
    listed = 0
    for start in range(0, groups, BLOCK):
        bits = _bits(own, start + lane, groups)
        tied = (bits == lowest).to(tl.int32)
        taken = ((bits > lowest) | ((tied > 0) & (tl.cumsum(tied, 0) <= ties))).to(tl.int32)
        pages = _page(table, start + lane, taken > 0, PER_BLOCK)
        tl.store(chosen + listed + tl.cumsum(taken, 0) - 1, pages, taken > 0)
        listed, ties = listed + tl.sum(taken), ties - tl.sum(tied)


def select_groups(
    queries: Tensor, cache: Tensor, batch: AttentionMetadata, size: int, count: int
) -> tuple[Tensor, Tensor]:
    (tokens, heads, head_dim), sequences = queries.shape, len(batch.context_lengths)
    tables, lengths = batch.blocks.new_empty(tokens, count + 1), batch.blocks.new_empty(tokens)
    width, block_heads = max(batch.longest_context // size, 1), triton.next_power_of_2(heads)
    scores = queries.new_empty(min(tokens, SCORED_AT_ONCE), width, dtype=torch.float32)
    layout = (batch.query_starts, batch.context_lengths, batch.table_starts, batch.blocks)
    sizes = (size, count, BLOCK_TOKENS // size)
    tile = max((16 if batch.longest_query == 1 else 64) // block_heads, 1)
    for first in range(0, tokens, SCORED_AT_ONCE):
        own = min(tokens - first, SCORED_AT_ONCE)
        splits = max(_PROGRAMS // max(own // tile, min(own, sequences)), 1)
        _score_groups[(-(-min(batch.longest_query, own) // tile), splits, sequences)](
            *(queries, cache, scores, *layout, first, first + own, width),
            *(heads, head_dim, *sizes, tile, block_heads, _BLOCK_GROUPS),
        )
        _select_groups[(own,)](
            scores, tables, lengths, *layout, first, sequences, width, *sizes, _SCANNED_AT_ONCE
        )
    return tables, lengths
