"""Paged attention in tiles with a running softmax, so memory does not grow with the context."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from raysharded.kernels.interface import (
    AttentionMetadata,
    Cache,
    LatentCache,
    ScoreOptions,
    unpack_cache,
)

_QUERY_TILE = 128
_KEY_TILE = 1024
_MIN_KEYS_PER_SEQUENCE = 64


def scratch_bytes(heads: int, kv_heads: int, head_dim: int, tokens: int, keys: int) -> int:
    queries, keys = min(tokens, _QUERY_TILE), min(keys, _KEY_TILE)
    gathered = 2 * kv_heads * keys * head_dim * 6  # as stored, and as float32
    scores = (heads + 1) * queries * keys * 4
    angles = keys * head_dim * 4  # of an int8 cache
    return gathered + max(scores, angles) + 4 * heads * queries * head_dim * 4


def rotate_in_place(x: Tensor, cos: Tensor, sin: Tensor) -> None:
    first, second = x.chunk(2, dim=-1)
    rotated = (first * cos).addcmul_(second, sin, value=-1)
    second.copy_((second * cos).addcmul_(first, sin))
    first.copy_(rotated)


@dataclass
class _Tile:
    """Equally many consecutive tokens from each of some sequences."""

    tokens: slice
    positions: Tensor
    """[sequences, queries]"""
    last_visible: Tensor
    table_starts: Tensor
    context: int
    """Keys that the furthest query sees."""
    unmasked: int
    """Keys that the nearest query sees."""


class PagedAttention:
    def __init__(self, batch: AttentionMetadata) -> None:
        self.batch = batch
        self._tiles = list(self._cut())

    def __call__(
        self,
        queries: Tensor,
        cache: Cache | LatentCache,
        window: int | None,
        options: ScoreOptions,
        out: Tensor | None = None,
    ) -> Tensor:
        """`out` may be a view of the queries."""
        out = queries.new_empty(queries.shape) if out is None else out
        for tile in self._tiles:
            out[tile.tokens] = self._attend(queries[tile.tokens], cache, tile, window, options)
        return out

    def _cut(self) -> Iterator[_Tile]:
        batch = self.batch
        starts, lengths = batch.query_starts.tolist(), batch.context_lengths.tolist()
        together = _KEY_TILE // _MIN_KEYS_PER_SEQUENCE
        for first in range(0, batch.decodes, together):
            group = slice(first, min(first + together, batch.decodes))
            positions = batch.context_lengths[group, None] - 1
            tables = batch.table_starts[group, None]
            longest, shortest = max(lengths[group]), min(lengths[group])
            yield _Tile(group, positions, positions, tables, longest, shortest)
        for sequence in range(batch.decodes, len(lengths)):
            end = starts[sequence + 1]
            offset = lengths[sequence] - end
            for first in range(starts[sequence], end, _QUERY_TILE):
                last = min(first + _QUERY_TILE, end)
                positions = torch.arange(first + offset, last + offset, device=batch.blocks.device)
                tokens, tables = slice(first, last), batch.table_starts[sequence, None, None]
                visible, context = positions, last + offset
                if batch.last_visible is not None:
                    visible = batch.last_visible[tokens]
                    context = int(visible[-1]) + 1
                yield _Tile(
                    tokens, positions[None], visible[None], tables, context, first + offset + 1
                )

    def _attend(
        self,
        queries: Tensor,
        cache: Cache | LatentCache,
        tile: _Tile,
        window: int | None,
        options: ScoreOptions,
    ) -> Tensor:
        _, heads, size = queries.shape
        kv_heads = 1 if isinstance(cache, LatentCache) else unpack_cache(cache)[0].shape[1]
        sequences, length = tile.positions.shape
        # [KV heads, sequences, queries * heads per KV head, size]
        q = queries.reshape(sequences, length, kv_heads, -1, size).permute(2, 0, 1, 3, 4)
        q = q.flatten(2, 3).float() * (options.scale or size**-0.5)

        step = _KEY_TILE // sequences
        keys = range(max(tile.unmasked - window, 0) if window else 0, tile.context)
        out, peak, total = self._part(q, cache, tile, keys[:step], window, options.softcap, None)
        for start in range(step, len(keys), step):
            some = keys[start : start + step]
            part, new_peak, part_total = self._part(
                q, cache, tile, some, window, options.softcap, peak
            )
            decay = (peak - new_peak).exp_()
            out, total, peak = (
                part.addcmul_(out, decay),
                part_total.addcmul_(total, decay),
                new_peak,
            )
        if options.sinks is not None:
            sinks = options.sinks.view(kv_heads, 1, -1, 1).repeat(1, 1, length, 1)
            total += (sinks - peak).exp_()
        out = out.div_(total).view(kv_heads, sequences, length, heads // kv_heads, -1)
        return out.permute(1, 2, 0, 3, 4).reshape(len(queries), heads, -1)

    def _part(
        self,
        q: Tensor,
        cache: Cache | LatentCache,
        tile: _Tile,
        some: range,
        window: int | None,
        softcap: float | None,
        floor: Tensor | None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Over some keys: the weighted values, the peak score so far, and the sum of weights."""
        wanted = torch.arange(some.start, some.stop, device=q.device)
        # Past its end a sequence re-reads its own last key: other slots may hold anything.
        read = torch.minimum(wanted, tile.last_visible[:, -1:])
        if window:  # The blocks before its window are gone.
            read = torch.maximum(read, tile.positions[:, :1] + 1 - window)
        page = self.batch.page_tokens
        slots = self.batch.blocks[tile.table_starts + read // page] * page + read % page
        keys, values = _gather(cache, slots)

        scores = q @ keys.mT
        if softcap:
            scores.div_(softcap).tanh_().mul_(softcap)
        positions = tile.positions[:, :, None, None]
        by_query = scores.unflatten(2, (positions.shape[1], -1))
        if some.stop > tile.unmasked:
            by_query.masked_fill_(wanted > tile.last_visible[:, :, None, None], -torch.inf)
        if window and some.start < tile.context - window:
            by_query.masked_fill_(wanted <= positions - window, -torch.inf)
        peak = scores.amax(dim=-1, keepdim=True)
        # A window can hide all of these keys from a query, whose peak must still be finite.
        peak = peak.clamp_(min=-1e30) if floor is None else torch.maximum(peak, floor)
        weights = scores.sub_(peak).exp_()
        return weights @ values, peak, weights.sum(dim=-1, keepdim=True)


def _gather(cache: Cache | LatentCache, slots: Tensor) -> tuple[Tensor, Tensor]:
    """Keys and values in float32, each [KV heads, sequences, keys, size]."""
    if isinstance(cache, LatentCache):
        latents = cache.latents[slots].float()
        if cache.scales is not None:
            latents.mul_(cache.scales[slots, None])
        return torch.cat((latents, cache.rotary_keys[slots]), -1)[None], latents[None]
    codes, scales, pre_rope = unpack_cache(cache)
    gathered = codes.flatten(0, 1).index_select(1, slots.flatten()).float()
    if scales is not None:
        gathered.mul_(scales.flatten(0, 1).index_select(1, slots.flatten())[..., None])
    keys, values = gathered.view(2, -1, *slots.shape, codes.shape[-1])
    if pre_rope is not None:
        keys.mul_(pre_rope.gains).add_(pre_rope.offsets[:, None, None])
        rotate_in_place(keys, *pre_rope.angles[slots].chunk(2, dim=-1))
    return keys, values
