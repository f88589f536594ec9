"""Paged attention with a running softmax: scores live in registers, one tile at a time."""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from raysharded.kernels.cuda.overlap import OVERLAP, await_predecessor
from raysharded.kernels.interface import (
    AttentionMetadata,
    Cache,
    GpuTraits,
    ScoreOptions,
    unpack_cache,
)

_MAX_SPLITS = 32
# Scores are in base 2, for exp2.
_LOG2_E = tl.constexpr(math.log2(math.e))


class Tiling(NamedTuple):
    rows: int
    keys: int
    warps: int = 4
    stages: int = 3


def _tilings(head_dim: int, int8: bool, gpu: GpuTraits) -> tuple[Tiling, Tiling]:
    """For decodes and for prefills. Queries, keys and values must fit in shared memory, and an
    int8 cache needs room to convert them too."""
    if head_dim <= 128:
        return Tiling(16, 64), Tiling(64, 64)
    if head_dim <= 256:
        is_wide = gpu.is_roomy and not int8
        return Tiling(16, 32), Tiling(128, 64, warps=8, stages=2) if is_wide else Tiling(64, 32)
    if int8 or head_dim > 512:
        return Tiling(16, 16), Tiling(16, 16)
    return Tiling(16, 32), Tiling(64 if gpu.is_roomy else 32, 32, warps=8, stages=2)


@triton.jit
def _halves(rows: tl.tensor, live: tl.tensor, HALF: tl.constexpr, BLOCK: tl.constexpr) -> tuple:
    """The first and the second half of the head at each of a column of pointers."""
    lane = tl.arange(0, BLOCK)[None, :]
    inside = live & (lane < HALF)
    return tl.load(rows + lane, inside, 0), tl.load(rows + HALF + lane, inside, 0)


@triton.jit(do_not_specialize=["first_sequence", "pool_slots", "splits"])
def _attend(
    queries: tl.tensor,
    cache: tl.tensor,
    scales: tl.tensor,
    key_offsets: tl.tensor,
    key_gains: tl.tensor,
    key_angles: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    log_totals: tl.tensor,
    query_starts: tl.tensor,
    context_lengths: tl.tensor,
    table_starts: tl.tensor,
    blocks: tl.tensor,
    last_visible: tl.tensor,
    first_sequence: int,
    pool_slots: int,
    splits: int,
    scale: float,
    QUERY_STRIDE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    PAGE: tl.constexpr,
    WINDOW: tl.constexpr,
    SOFTCAP: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
) -> None:
    """A row is a (token, query head) pair; the heads that share a KV head share its reads."""
    await_predecessor()
    sequence = first_sequence + tl.program_id(2)
    kv_head, split = tl.program_id(1) // splits, tl.program_id(1) % splits
    first_token = tl.load(query_starts + sequence)
    length = tl.load(query_starts + sequence + 1) - first_token
    context = tl.load(context_lengths + sequence)
    table = blocks + tl.load(table_starts + sequence)
    # The last rows see the most keys, so they start first.
    first_row = (tl.num_programs(0) - 1 - tl.program_id(0)) * BLOCK_ROWS
    if first_row >= length * GROUP:
        return

    row = first_row + tl.arange(0, BLOCK_ROWS)
    token, head = row // GROUP, kv_head * GROUP + row % GROUP
    lane = tl.arange(0, BLOCK_SIZE)[None, :]
    live = (token < length)[:, None] & (lane < SIZE)
    q_at = (first_token + token) * QUERY_STRIDE + head * SIZE
    dtype: tl.constexpr = queries.dtype.element_ty
    if key_angles is None:
        q = tl.load(queries + q_at[:, None] + lane, live, 0.0)
    else:
        q1, q2 = _halves(queries + q_at[:, None], (token < length)[:, None], SIZE // 2, BLOCK_HALF)
        offset1, offset2 = _halves(key_offsets + kv_head * SIZE, True, SIZE // 2, BLOCK_HALF)
        gain1, gain2 = _halves(key_gains, True, SIZE // 2, BLOCK_HALF)
    position = context - length + token

    if last_visible is None:
        newest = position
        seen = tl.minimum(context, context - length + (first_row + BLOCK_ROWS - 1) // GROUP + 1)
    else:
        newest = tl.load(last_visible + first_token + token, token < length, 0)
        seen = tl.max(newest) + 1
    oldest = 0
    if WINDOW is not None:
        oldest = tl.maximum(context - length + first_row // GROUP + 1 - WINDOW, 0) // PAGE * PAGE
    share = tl.cdiv(tl.cdiv(seen - oldest, splits), BLOCK_KEYS) * BLOCK_KEYS
    stop = tl.minimum(seen, oldest + (split + 1) * share)
    first_key, first_value = (
        kv_head.to(tl.int64) * pool_slots,
        (KV_HEADS + kv_head).to(tl.int64) * pool_slots,
    )
    keys, values = cache + first_key * SIZE, cache + first_value * SIZE

    peak = tl.full((BLOCK_ROWS,), -1e30, tl.float32)
    total = tl.zeros((BLOCK_ROWS,), tl.float32)
    if sinks is not None:  # The first split counts them, as a key with a value of zero.
        peak = tl.where(split == 0, tl.load(sinks + head).to(tl.float32) * _LOG2_E, peak)
        total = tl.where(split == 0, total + 1, total)
    weighted = tl.zeros((BLOCK_ROWS, BLOCK_SIZE), tl.float32)
    for start in range(oldest + split * share, stop, BLOCK_KEYS):
        key = start + tl.arange(0, BLOCK_KEYS)
        slot = tl.load(table + key // PAGE, key < stop, 0).to(tl.int64) * PAGE + key % PAGE
        at = slot[:, None] * SIZE + lane
        written = (key < stop)[:, None] & (lane < SIZE)
        if key_angles is None:
            scores = tl.dot(q, tl.trans(tl.load(keys + at, written, 0).to(dtype))) * scale
            if scales is not None:
                scores *= tl.load(scales + first_key + slot, key < stop, 0.0)[None, :]
        else:
            first, stored = slot[:, None] * SIZE, (key < stop)[:, None]
            step = tl.load(scales + first_key + slot, key < stop, 0.0)[:, None]
            k1, k2 = _halves(keys + first, stored, SIZE // 2, BLOCK_HALF)
            cos, sin = _halves(key_angles + first, stored, SIZE // 2, BLOCK_HALF)
            k1, k2 = k1 * step * gain1 + offset1, k2 * step * gain2 + offset2
            scores = tl.dot(q1, tl.trans((k1 * cos - k2 * sin).to(dtype)))
            scores = tl.dot(q2, tl.trans((k2 * cos + k1 * sin).to(dtype)), scores) * scale
        if SOFTCAP is not None:
            scores = (2 * tl.sigmoid(scores * (2 / (SOFTCAP * _LOG2_E))) - 1) * (SOFTCAP * _LOG2_E)
        visible = key[None, :] <= newest[:, None]
        if WINDOW is not None:
            visible &= key[None, :] > position[:, None] - WINDOW
        scores = tl.where(visible, scores, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights = tl.exp2(scores - new_peak[:, None])
        decay = tl.exp2(peak - new_peak)
        total = total * decay + tl.sum(weights, 1)
        v = tl.load(values + at, written, 0)
        if scales is not None:
            v = (v * tl.load(scales + first_value + slot, key < stop, 0.0)[:, None]).to(dtype)
        weighted = tl.dot(weights.to(v.dtype), v, weighted * decay[:, None])
        peak = new_peak

    total = tl.where(total == 0, 1.0, total)
    out_row = ((first_token + token) * KV_HEADS * GROUP + head) * splits + split
    tl.store(out + out_row[:, None] * SIZE + lane, weighted / total[:, None], live)
    if log_totals is not None:
        tl.store(log_totals + out_row, peak + tl.log2(total), token < length)


@triton.jit(do_not_specialize=["splits"])
def _merge(
    parts: tl.tensor,
    log_totals: tl.tensor,
    out: tl.tensor,
    splits: int,
    SIZE: tl.constexpr,
    BLOCK_SPLITS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    await_predecessor()
    split = tl.arange(0, BLOCK_SPLITS)
    lane = tl.program_id(1) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    part = tl.program_id(0) * splits + split
    logs = tl.load(log_totals + part, split < splits, -float("inf"))
    inside = (split < splits)[:, None] & (lane < SIZE)[None, :]
    values = tl.load(parts + part[:, None] * SIZE + lane[None, :], inside, 0.0)
    weights = tl.exp2(logs - tl.max(logs))
    merged = tl.sum(values * weights[:, None], 0) / tl.sum(weights)
    tl.store(out + tl.program_id(0) * SIZE + lane, merged, lane < SIZE)


def merge_splits(parts: Tensor, log_totals: Tensor, out: Tensor, most_splits: int) -> None:
    """`parts` is [rows, splits, size]: each row's attention over a part of its context."""
    rows, splits, size = parts.shape
    block_splits, block = (4, 128) if splits <= 4 else (most_splits, 32)
    _merge[(rows, triton.cdiv(size, block))](
        parts, log_totals, out, splits, size, block_splits, block, num_warps=1, launch_pdl=OVERLAP
    )


def paged_attention(
    queries: Tensor,
    cache: Cache,
    batch: AttentionMetadata,
    window: int | None,
    options: ScoreOptions,
    gpu: GpuTraits,
) -> Tensor:
    _, heads, size = queries.shape
    codes, scales, pre_rope = unpack_cache(cache)
    _, kv_heads, pool_slots, _ = codes.shape
    group, block_size = heads // kv_heads, max(16, triton.next_power_of_2(size))
    decode, prefill = _tilings(size, scales is not None, gpu)
    scale = (options.scale or size**-0.5) * math.log2(math.e)
    out = queries.new_empty(queries.shape)

    def launch(
        grid: tuple[int, int, int],
        first: int,
        tiling: Tiling,
        into: Tensor,
        logs: Tensor | None,
        last_visible: Tensor | None = None,
    ) -> None:
        _attend[grid](
            *(queries, codes, scales, *(pre_rope or (None, None, None)), options.sinks),
            *(into, logs),
            *(batch.query_starts, batch.context_lengths, batch.table_starts, batch.blocks),
            *(last_visible, first, pool_slots, grid[1] // kv_heads, scale),
            *(queries.stride(0), kv_heads, group, size, batch.page_tokens, window, options.softcap),
            *(tiling.rows, tiling.keys, block_size, max(16, block_size // 2)),
            num_warps=tiling.warps,
            num_stages=tiling.stages,
            launch_pdl=OVERLAP,
        )

    if batch.decodes:
        # Few sequences would leave most of the GPU idle, so their contexts are split.
        tiles = -(-group // decode.rows)
        splits = min(_MAX_SPLITS, 2 * gpu.processors // (batch.decodes * kv_heads * tiles))
        if splits <= 1:
            launch((tiles, kv_heads, batch.decodes), 0, decode, out, None)
        else:
            logs = queries.new_empty(batch.decodes * heads, splits, dtype=torch.float32)
            parts = logs.new_empty(*logs.shape, size)
            launch((tiles, kv_heads * splits, batch.decodes), 0, decode, parts, logs)
            merge_splits(parts, logs, out, _MAX_SPLITS)
    if prefills := len(batch.context_lengths) - batch.decodes:
        tiles = -(-batch.longest_query * group // prefill.rows)
        launch((tiles, kv_heads, prefills), batch.decodes, prefill, out, None, batch.last_visible)
    return out
