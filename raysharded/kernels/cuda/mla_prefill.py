"""Latent attention for long chunks of prompts, over real keys and values.

A score and its share of the output take a half to a third of the multiplications that they take
absorbed, which repays expanding the context once a few hundred queries share it. The context is
expanded `EXPANDED_KEYS` at a time, so the memory for it is fixed.
"""

from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor

from raysharded.kernels.cuda.low_rank import add_low_rank
from raysharded.kernels.interface import (
    BLOCK_TOKENS,
    EXPANDED_KEYS,
    AttentionMetadata,
    GpuTraits,
    LatentCache,
    UpProjection,
    blocks_for,
)
from raysharded.kernels.quantized import QuantizedWeight


def padded(size: int) -> int:
    """To a size that `tl.dot` takes."""
    return max(triton.next_power_of_2(size), 16)


@triton.jit
def load_block(
    rows: tl.tensor, live: tl.tensor, first: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    """BLOCK columns from `first` on, of the rows at these pointers. Outside them it is zero."""
    column = (first + tl.arange(0, BLOCK))[None, :]
    return tl.load(rows[:, None] + column, live[:, None] & (column < SIZE), 0)


@triton.jit(do_not_specialize=["first_sequence", "first_block", "piece_keys"])
def _attend_expanded(
    queries: tl.tensor,
    expanded: tl.tensor,
    rotary_keys: tl.tensor,
    parts: tl.tensor,
    log_totals: tl.tensor,
    out: tl.tensor,
    query_starts: tl.tensor,
    context_lengths: tl.tensor,
    table_starts: tl.tensor,
    first_sequence: int,
    first_block: int,
    piece_keys: int,
    scale: float,
    HEADS: tl.constexpr,
    NOPE: tl.constexpr,
    ROPE: tl.constexpr,
    VALUE: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    BLOCK_NOPE: tl.constexpr,
    BLOCK_REST: tl.constexpr,
    BLOCK_ROPE: tl.constexpr,
    BLOCK_VALUE: tl.constexpr,
) -> None:
    """Over the keys of one piece of the block tables. Until a tile of queries has seen its last
    key, its result waits in `parts` and `log_totals`.

    Keys of 192 channels are read as two blocks, BLOCK_NOPE and BLOCK_REST, to avoid padding.
    """
    sequence, head = first_sequence + tl.program_id(2), tl.program_id(1)
    first_token = tl.load(query_starts + sequence)
    length = tl.load(query_starts + sequence + 1) - first_token
    context = tl.load(context_lengths + sequence)
    # Where the sequence's first key lies, or would lie, in this piece.
    origin = (tl.load(table_starts + sequence) - first_block) * PAGE
    # The last rows see the most keys, so they start first.
    first_row = (tl.num_programs(0) - 1 - tl.program_id(0)) * BLOCK_ROWS
    seen = tl.minimum(context, context - length + first_row + BLOCK_ROWS)
    begin, stop = tl.maximum(-origin, 0), tl.minimum(seen, piece_keys - origin)
    if (first_row >= length) | (begin >= stop):
        return

    row = first_row + tl.arange(0, BLOCK_ROWS)
    place, live = (first_token + row).to(tl.int64) * HEADS + head, row < length
    own, position = queries + place * (NOPE + ROPE), context - length + row
    q = load_block(own, live, 0, NOPE, BLOCK_NOPE)
    if NOPE > BLOCK_NOPE:
        q_rest = load_block(own, live, BLOCK_NOPE, NOPE, BLOCK_REST)
    q_rope = load_block(own + NOPE, live, 0, ROPE, BLOCK_ROPE)

    resumed = row < tl.where(begin > 0, length, 0)
    peak = tl.load(log_totals + place, resumed, -1e30)
    total = resumed.to(tl.float32)
    weighted = load_block(parts + place * VALUE, resumed, 0, VALUE, BLOCK_VALUE)
    for start in range(begin, stop, BLOCK_KEYS):
        key = start + tl.arange(0, BLOCK_KEYS)
        kv, written = expanded + ((origin + key) * HEADS + head) * (NOPE + VALUE), key < stop
        scores = tl.dot(q, tl.trans(load_block(kv, written, 0, NOPE, BLOCK_NOPE)))
        if NOPE > BLOCK_NOPE:
            k_rest = load_block(kv, written, BLOCK_NOPE, NOPE, BLOCK_REST)
            scores = tl.dot(q_rest, tl.trans(k_rest), scores)
        k_rope = load_block(rotary_keys + (origin + key) * ROPE, written, 0, ROPE, BLOCK_ROPE)
        scores = tl.dot(q_rope, tl.trans(k_rope), scores) * scale
        visible = key[None, :] <= tl.minimum(position, stop - 1)[:, None]
        scores = tl.where(visible, scores, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights = tl.exp2(scores - new_peak[:, None])
        decay = tl.exp2(peak - new_peak)
        total = total * decay + tl.sum(weights, 1)
        v = load_block(kv + NOPE, written, 0, VALUE, BLOCK_VALUE)
        weighted = tl.dot(weights.to(v.dtype), v, weighted * decay[:, None])
        peak = new_peak

    lane = tl.arange(0, BLOCK_VALUE)[None, :]
    at, inside = place[:, None] * VALUE + lane, live[:, None] & (lane < VALUE)
    weighted /= total[:, None]
    if stop == seen:
        tl.store(out + at, weighted, inside)
    else:
        tl.store(parts + at, weighted, inside)
        tl.store(log_totals + place, peak + tl.log2(total), live)


def expanding_pays(batch: AttentionMetadata, up: UpProjection, rank: int) -> bool:
    """By the count of multiplications. The new tokens are projected once in either form."""
    width, chunks = up.nope_dim + up.value_dim, batch.prefills
    scores = sum(each.tokens * (each.context - each.tokens // 2) for each in chunks)
    earlier = sum(each.context - each.tokens for each in chunks)
    return scores * (2 * rank - width) >= earlier * rank * width


def attend_expanded(
    queries: Tensor,
    cache: LatentCache,
    batch: AttentionMetadata,
    up: UpProjection,
    scale: float,
    gpu: GpuTraits,
    linear: Callable[[Tensor, QuantizedWeight], Tensor],
    out: Tensor,
) -> None:
    """Fill the prefills' rows of `out`. `scale` is for exponentials in base 2."""
    heads, chunks, nope_dim = queries.shape[1], batch.prefills, up.nope_dim
    parts = torch.empty_like(out, dtype=torch.float32)
    logs = parts.new_empty(parts.shape[:2])
    block_nope = padded(nope_dim // 2 + 1)
    block_rest, block_value = padded(max(nope_dim - block_nope, 1)), padded(up.value_dim)
    rows, keys = (128, 64) if gpu.is_roomy else (64, 32)
    warps = 8 if gpu.is_roomy or block_value > 128 else 4

    def attend(piece: range) -> None:
        latents, rotary_keys = _gather(cache, batch.blocks[piece.start : piece.stop])
        weight = up.weight
        expanded = latents @ weight.T if isinstance(weight, Tensor) else linear(latents, weight)
        if up.lora is not None and up.adapters is not None:
            add_low_rank(expanded, latents, up.lora, _key_adapters(batch, up.adapters, piece))
        _attend_expanded[(triton.cdiv(batch.longest_query, rows), heads, len(chunks))](
            *(queries, expanded, rotary_keys, parts, logs, out),
            *(batch.query_starts, batch.context_lengths, batch.table_starts),
            *(batch.decodes, piece.start, len(latents), scale),
            *(heads, nope_dim, cache.rope_dim, up.value_dim, BLOCK_TOKENS, rows, keys),
            *(block_nope, block_rest, padded(cache.rope_dim), block_value),
            num_warps=warps,
            num_stages=2,
        )

    # The prefills' block tables lie end to end.
    tables = range(chunks[0].table_start, chunks[-1].table_start + blocks_for(chunks[-1].context))
    step = EXPANDED_KEYS // BLOCK_TOKENS
    for start in range(0, len(tables), step):
        attend(tables[start : start + step])


def _gather(cache: LatentCache, blocks: Tensor) -> tuple[Tensor, Tensor]:
    """Whole blocks. A row past its sequence's end may hold anything, and is never attended to."""

    def rows(table: Tensor) -> Tensor:
        return table.unflatten(0, (-1, BLOCK_TOKENS)).index_select(0, blocks).flatten(0, 1)

    latents, rotary_keys = rows(cache.latents), rows(cache.rotary_keys)
    if cache.scales is not None:
        latents = (latents * rows(cache.scales)[:, None]).to(rotary_keys.dtype)
    return latents, rotary_keys


def _key_adapters(batch: AttentionMetadata, adapters: Tensor, piece: range) -> Tensor:
    entries = torch.arange(piece.start, piece.stop, dtype=torch.int32, device=adapters.device)
    sequences = torch.searchsorted(batch.table_starts, entries, right=True) - 1
    by_block = adapters[batch.query_starts[sequences]]
    return by_block[:, None].expand(-1, BLOCK_TOKENS).contiguous().view(-1)
