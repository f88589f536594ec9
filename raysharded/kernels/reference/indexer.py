"""Choose the groups of keys that each token attends to, in plain PyTorch.

A group's score is the sum over the index heads of `relu(query @ key)`. A token takes the best whole
groups before it, the earlier of equal ones, and then the incomplete group in which it lies.
"""

from __future__ import annotations

from itertools import pairwise

import torch
from torch import Tensor
from torch.nn.functional import rms_norm

from raysharded.kernels.interface import BLOCK_TOKENS, AttentionMetadata, Norm
from raysharded.kernels.reference.attention import rotate_in_place

TOKENS_AT_ONCE = 32


def norm_and_rotate(
    queries: Tensor, keys: Tensor, angles: tuple[Tensor, Tensor], norm: Norm
) -> tuple[Tensor, Tensor]:
    """`angles` has the queries' rows, and then the keys'."""
    results = []
    for x, gain, cos, sin in zip(
        (queries, keys[:, None]), norm.weight, *(each.chunk(2) for each in angles), strict=True
    ):
        normed = rms_norm(x.float(), gain.shape, gain.float(), norm.eps)
        rotate_in_place(normed, cos[:, None], sin[:, None])
        results.append(normed.to(x.dtype))
    return results[0], results[1][:, 0]


def best_groups(queries: Tensor, keys: Tensor, positions: Tensor, size: int, count: int) -> Tensor:
    """[tokens, count + 1]. Entries past a token's incomplete group mean nothing."""
    whole = (positions[:, None] + 1) // size
    scores = queries.new_zeros(len(queries), max(len(keys), count), dtype=torch.float32)
    for head in queries.unbind(1):
        scores[:, : len(keys)] += (head.float() @ keys.T).relu_()
    scores.masked_fill_(torch.arange(scores.shape[1], device=scores.device) >= whole, -1)
    best = scores.argsort(dim=1, descending=True, stable=True)[:, :count].sort().values
    return torch.cat((best, whole), 1)


def store_index_keys(
    queries: Tensor,
    keys: Tensor,
    angles: tuple[Tensor, Tensor],
    norm: Norm,
    cache: Tensor,
    slots: Tensor,
    size: int,
) -> Tensor:
    queries, keys = norm_and_rotate(queries, keys, angles, norm)
    ends_group = slots % size == size - 1
    cache[slots[ends_group] // size] = keys[ends_group]
    return queries


def select_groups(
    queries: Tensor, cache: Tensor, batch: AttentionMetadata, size: int, count: int
) -> tuple[Tensor, Tensor]:
    tables = batch.blocks.new_empty(len(queries), count + 1)
    lengths, per_block = batch.blocks.new_empty(len(queries)), BLOCK_TOKENS // size
    extents = pairwise(batch.query_starts.tolist())
    for (first, stop), context, table in zip(
        extents, batch.context_lengths.tolist(), batch.table_starts.tolist(), strict=True
    ):
        groups = torch.arange(-(-context // size), device=cache.device)
        pages = batch.blocks[table + groups // per_block] * per_block + groups % per_block
        keys = cache[pages[: context // size]].float()
        for start in range(first, stop, TOKENS_AT_ONCE):
            own = slice(start, min(start + TOKENS_AT_ONCE, stop))
            positions = torch.arange(own.start, own.stop, device=cache.device) + context - stop
            best = best_groups(queries[own], keys, positions, size, count)
            tables[own] = pages[best.clamp_(max=len(pages) - 1)]
            lengths[own] = torch.minimum(positions + 1, count * size + (positions + 1) % size)
    return tables, lengths
