"""Latent attention. Decodes and short chunks run absorbed, as `reference/mla.py` explains. Long
chunks are left to `mla_prefill.py`."""

import math
from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor

from raysharded.kernels.cuda.attention import Tiling, merge_splits
from raysharded.kernels.cuda.mla_low_rank import add_head_updates
from raysharded.kernels.cuda.mla_prefill import attend_expanded, expanding_pays, load_block, padded
from raysharded.kernels.cuda.norms import unit_rms
from raysharded.kernels.cuda.overlap import OVERLAP, await_predecessor
from raysharded.kernels.cuda.tables import dequantize_tile, operands
from raysharded.kernels.interface import (
    BLOCK_TOKENS,
    AttentionMetadata,
    GpuTraits,
    LatentCache,
    Norm,
    UpProjection,
)
from raysharded.kernels.quantized import QuantizedWeight

_MAX_SPLITS = 64
_BLOCK_HEADS = 16


@triton.jit
def _rotate_and_store_latent(
    queries: tl.tensor,
    compressed: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    latents: tl.tensor,
    rotary_keys: tl.tensor,
    scales: tl.tensor,
    slots: tl.tensor,
    weight: tl.tensor,
    eps: float,
    TOKEN_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    RANK: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_RANK: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
) -> None:
    """A token's first program writes the cache, and the others rotate its queries."""
    await_predecessor()
    token, lane = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_HALF)
    c = tl.load(cos + token * HALF + lane, lane < HALF, 0.0)
    s = tl.load(sin + token * HALF + lane, lane < HALF, 0.0)
    slot = tl.load(slots + token).to(tl.int64)
    if tl.program_id(1) > 0:
        head = ((tl.program_id(1) - 1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS))[:, None]
        at = queries + (token * HEADS + head) * SIZE + (SIZE - 2 * HALF) + lane[None, :]
        inside = (head < HEADS) & (lane < HALF)[None, :]
        q1, q2 = tl.load(at, inside, 0.0), tl.load(at + HALF, inside, 0.0)
        tl.store(at, q1 * c[None, :] - q2 * s[None, :], inside)
        tl.store(at + HALF, q2 * c[None, :] + q1 * s[None, :], inside)
    elif slot >= 0:
        source, column = compressed + token * TOKEN_STRIDE, tl.arange(0, BLOCK_RANK)
        k1 = tl.load(source + RANK + lane, lane < HALF, 0.0)
        k2 = tl.load(source + RANK + HALF + lane, lane < HALF, 0.0)
        latent = unit_rms(tl.load(source + column, column < RANK, 0.0), eps, RANK)
        latent *= tl.load(weight + column, column < RANK, 0.0)
        if scales is not None:
            scale = tl.max(tl.abs(latent)) / 127 + 1e-30
            tl.store(scales + slot, scale)
            latent = tl.floor(latent / scale + 0.5)
        tl.store(latents + slot * RANK + column, latent, column < RANK)
        tl.store(rotary_keys + slot * 2 * HALF + lane, k1 * c - k2 * s, lane < HALF)
        tl.store(rotary_keys + slot * 2 * HALF + HALF + lane, k2 * c + k1 * s, lane < HALF)


def rotate_and_store_latent(
    queries: Tensor,
    compressed: Tensor,
    angles: tuple[Tensor, Tensor],
    cache: LatentCache,
    slots: Tensor,
    norm: Norm,
) -> None:
    (tokens, heads, size), half = queries.shape, cache.rope_dim // 2
    _rotate_and_store_latent[(tokens, 1 + triton.cdiv(heads, _BLOCK_HEADS))](
        *(queries, compressed, *angles, *cache, slots, norm.weight, norm.eps),
        *(compressed.stride(0), heads, size, cache.rank, half),
        *(_BLOCK_HEADS, padded(cache.rank), padded(half)),
        launch_pdl=OVERLAP,
    )


@triton.jit
def _weight_tile(
    dense: tl.tensor,
    tables: tl.tuple,
    lookup: tl.tensor,
    first_row: tl.tensor,
    stop_row: tl.tensor,
    first_input: tl.tensor,
    W: tl.constexpr,
    INPUTS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_INPUTS: tl.constexpr,
) -> tl.tensor:
    """Of a dense matrix or a packed one. Rows from `stop_row` on are zero."""
    rows = first_row + tl.arange(0, BLOCK_ROWS)
    if dense is None:
        tile = dequantize_tile(tables, lookup, rows, rows < stop_row, first_input, W, BLOCK_INPUTS)
    else:
        tile = load_block(dense + rows * INPUTS, rows < stop_row, first_input, INPUTS, BLOCK_INPUTS)
    return tile


@triton.jit(do_not_specialize=["tokens"])
def _project_heads(
    x: tl.tensor,
    out: tl.tensor,
    dense: tl.tensor,
    tables: tl.tuple,
    lookup: tl.tensor,
    W: tl.constexpr,
    order: tl.tensor,
    tokens: int,
    ABSORB: tl.constexpr,
    X_SIZE: tl.constexpr,
    HEADS: tl.constexpr,
    NOPE: tl.constexpr,
    VALUE: tl.constexpr,
    RANK: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_RANK: tl.constexpr,
) -> None:
    """Each head times its own rows of `kv_b_proj`, which are unpacked in registers: `x @ W_k` with
    ABSORB, and otherwise `x @ W_v.T`."""
    head, token = tl.program_id(1), tl.program_id(2) * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS)
    place, live = token.to(tl.int64) * HEADS + head, token < tokens
    first_row = head * (NOPE + VALUE)
    await_predecessor()
    if ABSORB:
        first, stop = tl.program_id(0) * BLOCK_RANK, first_row + NOPE
        total = tl.zeros((BLOCK_TOKENS, BLOCK_RANK), tl.float32)
        for start in tl.static_range(0, NOPE, BLOCK_ROWS):
            tile = _weight_tile(
                dense, tables, lookup, first_row + start, stop, first,
                W, RANK, BLOCK_ROWS, BLOCK_RANK,
            )  # fmt: skip
            part = load_block(x + place * X_SIZE, live, start, NOPE, BLOCK_ROWS)
            total = tl.dot(part, tile.to(part.dtype), total)
        column = first + tl.arange(0, BLOCK_RANK)
        target = column if order is None else tl.load(order + column, column < RANK, 0)
        inside = live[:, None] & (column < RANK)[None, :]
        tl.store(out + place[:, None] * RANK + target[None, :], total, inside)
    else:
        first, stop = tl.program_id(0) * BLOCK_ROWS, first_row + NOPE + VALUE
        total = tl.zeros((BLOCK_TOKENS, BLOCK_ROWS), tl.float32)
        for start in tl.static_range(0, RANK, BLOCK_RANK):
            tile = _weight_tile(
                dense, tables, lookup, first_row + NOPE + first, stop, start,
                W, RANK, BLOCK_ROWS, BLOCK_RANK,
            )  # fmt: skip
            column = start + tl.arange(0, BLOCK_RANK)
            source = column if order is None else tl.load(order + column, column < RANK, 0)
            inside = live[:, None] & (column < RANK)[None, :]
            part = tl.load(x + place[:, None] * RANK + source[None, :], inside, 0.0)
            total = tl.dot(part, tl.trans(tile.to(part.dtype)), total)
        row = (first + tl.arange(0, BLOCK_ROWS))[None, :]
        tl.store(out + place[:, None] * VALUE + row, total, live[:, None] & (row < VALUE))


def _project(x: Tensor, out: Tensor, up: UpProjection, absorb: bool) -> None:
    (tokens, heads, size), weight = x.shape, up.weight
    if isinstance(weight, Tensor):
        matrix: tuple[object, ...] = (weight, None, None, None, None)
        rank = weight.shape[1]
    else:
        matrix, rank = (None, *operands(weight, x.dtype), weight.order), weight.inputs
    block_tokens, (block_rows, block_rank) = 16, (64, 64) if absorb else (32, 128)
    tiles = triton.cdiv(out.shape[2], block_rank if absorb else block_rows)
    _project_heads[(tiles, heads, triton.cdiv(tokens, block_tokens))](
        *(x, out, *matrix, tokens, absorb, size, heads, up.nope_dim, up.value_dim, rank),
        *(block_tokens, block_rows, block_rank),
        launch_pdl=OVERLAP,
    )


@triton.jit(do_not_specialize=["first_sequence"])
def _attend_absorbed(
    absorbed: tl.tensor,
    queries: tl.tensor,
    latents: tl.tensor,
    rotary_keys: tl.tensor,
    scales: tl.tensor,
    parts: tl.tensor,
    log_totals: tl.tensor,
    query_starts: tl.tensor,
    context_lengths: tl.tensor,
    table_starts: tl.tensor,
    blocks: tl.tensor,
    first_sequence: int,
    scale: float,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    RANK: tl.constexpr,
    ROPE: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    BLOCK_RANK: tl.constexpr,
    BLOCK_ROPE: tl.constexpr,
) -> None:
    """A row is a (token, head) pair. One read of a latent serves all rows, as key and as value.

    Without `parts`, the result replaces the absorbed queries.
    """
    await_predecessor()
    sequence, split, splits = (
        first_sequence + tl.program_id(2),
        tl.program_id(1),
        tl.num_programs(1),
    )
    first_token = tl.load(query_starts + sequence)
    length = tl.load(query_starts + sequence + 1) - first_token
    context = tl.load(context_lengths + sequence)
    table = blocks + tl.load(table_starts + sequence)
    first_row = tl.program_id(0) * BLOCK_ROWS
    if first_row >= length * HEADS:
        return

    row = first_row + tl.arange(0, BLOCK_ROWS)
    place, live = first_token.to(tl.int64) * HEADS + row, row < length * HEADS
    q = load_block(absorbed + place * RANK, live, 0, RANK, BLOCK_RANK)
    q_rope = load_block(queries + place * SIZE + (SIZE - ROPE), live, 0, ROPE, BLOCK_ROPE)
    position = context - length + row // HEADS
    seen = tl.minimum(context, context - length + (first_row + BLOCK_ROWS - 1) // HEADS + 1)
    share = tl.cdiv(tl.cdiv(seen, splits), BLOCK_KEYS) * BLOCK_KEYS
    stop = tl.minimum(seen, (split + 1) * share)

    peak = tl.full((BLOCK_ROWS,), -1e30, tl.float32)
    total = tl.zeros((BLOCK_ROWS,), tl.float32)
    weighted = tl.zeros((BLOCK_ROWS, BLOCK_RANK), tl.float32)
    for start in range(split * share, stop, BLOCK_KEYS):
        key = start + tl.arange(0, BLOCK_KEYS)
        slot = tl.load(table + key // PAGE, key < stop, 0).to(tl.int64) * PAGE + key % PAGE
        latent = load_block(latents + slot * RANK, key < stop, 0, RANK, BLOCK_RANK)
        if scales is not None:
            latent = (latent * tl.load(scales + slot, key < stop, 0.0)[:, None]).to(q.dtype)
        k_rope = load_block(rotary_keys + slot * ROPE, key < stop, 0, ROPE, BLOCK_ROPE)
        scores = tl.dot(q_rope, tl.trans(k_rope), tl.dot(q, tl.trans(latent))) * scale
        scores = tl.where(key[None, :] <= position[:, None], scores, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights = tl.exp2(scores - new_peak[:, None])
        decay = tl.exp2(peak - new_peak)
        total = total * decay + tl.sum(weights, 1)
        weighted = tl.dot(weights.to(q.dtype), latent, weighted * decay[:, None])
        peak = new_peak

    total = tl.where(total == 0, 1.0, total)
    lane = tl.arange(0, BLOCK_RANK)[None, :]
    inside = live[:, None] & (lane < RANK)
    if parts is None:
        tl.store(absorbed + place[:, None] * RANK + lane, weighted / total[:, None], inside)
    else:
        part = (place - tl.load(query_starts + first_sequence) * HEADS) * splits + split
        tl.store(parts + part[:, None] * RANK + lane, weighted / total[:, None], inside)
        tl.store(log_totals + part, peak + tl.log2(total), live)


def _tiling(heads: int, int8: bool, gpu: GpuTraits) -> Tiling:
    """Each keeps two tiles of latents in shared memory. With fewer than 64 rows that takes five
    stages, since a latent's address is itself loaded. Converting int8 needs more registers than
    the larger tiles leave."""
    if int8 or not gpu.is_roomy:
        return Tiling(16, 32, stages=5)
    return Tiling(64, 32, warps=8) if heads >= 64 else Tiling(32, 32, warps=8, stages=5)


def latent_attention(
    queries: Tensor,
    cache: LatentCache,
    batch: AttentionMetadata,
    up: UpProjection,
    scale: float,
    gpu: GpuTraits,
    linear: Callable[[Tensor, QuantizedWeight], Tensor],
) -> Tensor:
    (tokens, heads, size), scale = queries.shape, scale * math.log2(math.e)
    out = queries.new_empty(tokens, heads, up.value_dim)
    decodes, prefills = batch.decodes, len(batch.context_lengths) - batch.decodes
    if prefills and expanding_pays(batch, up, cache.rank):
        attend_expanded(queries, cache, batch, up, scale, gpu, linear, out)
        tokens, prefills = decodes, 0
    if not tokens:
        return out

    tiling = _tiling(heads, cache.scales is not None, gpu)
    absorbed = queries.new_empty(tokens, heads, cache.rank)
    _project(queries[:tokens], absorbed, up, absorb=True)
    add_head_updates(queries[:tokens], absorbed, up, absorb=True)

    def attend(first: int, sequences: int, longest: int, own: Tensor) -> None:
        # All heads share their keys, so only a split context gives every processor some work.
        tiles = triton.cdiv(longest * heads, tiling.rows)
        busy = min(sequences * tiles, sequences + len(own) * heads // tiling.rows)
        splits, parts, logs = max(min(_MAX_SPLITS, gpu.processors // busy), 1), None, None
        if splits > 1:
            logs = queries.new_empty(len(own) * heads, splits, dtype=torch.float32)
            parts = logs.new_empty(*logs.shape, cache.rank)
        _attend_absorbed[(tiles, splits, sequences)](
            *(absorbed, queries, *cache, parts, logs),
            *(batch.query_starts, batch.context_lengths, batch.table_starts, batch.blocks),
            *(first, scale, heads, size, cache.rank, cache.rope_dim, BLOCK_TOKENS),
            *(tiling.rows, tiling.keys, padded(cache.rank), padded(cache.rope_dim)),
            num_warps=tiling.warps,
            num_stages=tiling.stages,
            launch_pdl=OVERLAP,
        )
        if parts is not None and logs is not None:
            merge_splits(parts, logs, own, _MAX_SPLITS)

    if decodes:
        attend(0, decodes, 1, absorbed[:decodes])
    if prefills:
        attend(decodes, prefills, batch.longest_query, absorbed[decodes:])
    _project(absorbed, out[:tokens], up, absorb=False)
    add_head_updates(absorbed, out[:tokens], up, absorb=False)
    return out
