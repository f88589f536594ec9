"""Sparse attention's indexer: it chooses, for each token, the groups of keys to attend to."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from raysharded.kernels.interface import (
    BLOCK_TOKENS,
    SCORED_AT_ONCE,
    AttentionMetadata,
    ChosenGroups,
)
from raysharded.kernels.reference import indexer as reference
from raysharded.layers.attention import QKNorm
from raysharded.layers.caches import PooledKeys
from raysharded.layers.causal_conv import CausalConv
from raysharded.layers.context import Angles, ForwardContext, PagedContext
from raysharded.layers.linear import Linear
from raysharded.layers.row_orders import PartialRotary
from raysharded.layers.training_context import TrainingContext
from raysharded.layers.weights import LinearSpec


class PagedMean(nn.Module):
    """The mean key of each token's group, from keys that it keeps in the blocks. It is right for
    the token that ends the group. Unlike a recurrent state, this can take any token back."""

    cache: Tensor
    """Bound by the stage: [slots of the full pool, head size]."""

    def __init__(self, head_dim: int, group_size: int) -> None:
        super().__init__()
        self.spec, self._group_size = PooledKeys(head_dim, 1), group_size

    def forward(self, keys: Tensor, ctx: PagedContext) -> Tensor:
        slots = ctx.full.slot_mapping.long()
        self.cache[slots] = keys
        return self.cache.unflatten(0, (-1, self._group_size))[slots // self._group_size].mean(1)


class Indexer(nn.Module):
    """A group's key is the mean of its tokens' keys, rotated like its first token."""

    cache: Tensor
    """Bound by the stage: [groups of the full pool, head size]."""

    def __init__(
        self,
        prefix: str,
        hidden_size: int,
        *,
        num_heads: int,
        order: PartialRotary,
        group_size: int,
        budget: int,
        eps: float,
        is_mtp: bool = False,
    ) -> None:
        """`budget` counts the keys in the whole groups that a token takes."""
        super().__init__()
        head_dim, self._count = order.head_dim, budget // group_size
        self.spec = PooledKeys(head_dim, group_size)
        outputs = (num_heads + 1) * head_dim
        self.qk_proj = Linear(
            LinearSpec((f"{prefix}.index_qk_proj",), (outputs,), hidden_size, row_orders=(order,))
        )
        names = (f"{prefix}.q_layernorm", f"{prefix}.k_layernorm")
        self.qk_norm = QKNorm(*names, head_dim, eps, order, zero_centered=True)
        self.pool = (
            PagedMean(head_dim, group_size) if is_mtp else CausalConv(None, head_dim, group_size)
        )

    def forward(self, x: Tensor, angles: Angles, ctx: ForwardContext) -> ForwardContext:
        """A context whose attention sees only the chosen keys. `angles` are for each token, and
        then for the first token of the group that would end with it."""
        with torch.no_grad():
            heads = self.qk_proj(x, ctx).view(len(x), -1, self.spec.head_dim)
            queries, keys = heads[:, :-1], self.pool(heads[:, -1], ctx)
        if isinstance(ctx, PagedContext):
            return replace(ctx, full=self._select(queries, keys, angles, ctx))
        assert isinstance(ctx, TrainingContext)
        if self._sees_all(max(ctx.packing.lengths)):
            return ctx
        chosen = self._choose(queries, keys, angles, ctx)
        return replace(ctx, packing=ctx.packing._replace(chosen=chosen))

    def trained_bytes(self) -> int:
        """Per token, apart from its row of `ChosenGroups`: lists of groups, and a block of keys."""
        return (
            20 * (self._count + 1) + 4 * self.spec.head_dim * BLOCK_TOKENS // self.spec.group_size
        )

    def scratch_bytes(self) -> tuple[int, int, int]:
        """Per token, per key and per stage."""
        size, fetched = self.spec.group_size, 4 * self.qk_proj.spec.outputs
        # PyTorch sorts the scores of a few tokens. Triton keeps those of many, also in a graph.
        sorting = reference.TOKENS_AT_ONCE * 32
        per_group = max(sorting + 8 * self.spec.head_dim, 8 * SCORED_AT_ONCE)
        return 4 * self._count + 4 * fetched, per_group // size, sorting * self._count

    def _sees_all(self, context: int) -> bool:
        return context // self.spec.group_size <= self._count

    def _choose(
        self, queries: Tensor, keys: Tensor, angles: Angles, ctx: TrainingContext
    ) -> ChosenGroups:
        """With serving's kernels, on a temporary pool where each example's blocks are in order."""
        starts, longest, size = ctx.packing.starts, max(ctx.packing.lengths), self.spec.group_size
        count_to = partial(torch.arange, dtype=torch.int32, device=starts.device)
        tokens, examples, per_block = len(queries), len(starts) - 1, BLOCK_TOKENS // size
        table_starts = starts[:-1] // BLOCK_TOKENS + count_to(examples)
        first_blocks = table_starts[torch.bucketize(count_to(tokens), starts[1:], right=True)]
        batch = AttentionMetadata(
            slot_mapping=first_blocks * BLOCK_TOKENS + ctx.positions,
            query_starts=starts,
            context_lengths=starts.diff(),
            table_starts=table_starts,
            blocks=count_to(tokens // BLOCK_TOKENS + examples),
            decodes=0,
            longest_query=longest,
            longest_context=longest,
        )
        cache = keys.new_empty(len(batch.blocks) * per_block, self.spec.head_dim)
        queries = ctx.kernels.store_index_keys(
            queries, keys, angles, self.qk_norm.norm, cache, batch.slot_mapping, size
        )
        pages, lengths = ctx.kernels.select_groups(queries, cache, batch, size, self._count)
        is_listed = count_to(pages.shape[1]) * size < lengths[:, None]
        groups = pages.where(is_listed, pages[:, :1]).sub_(first_blocks[:, None] * per_block)
        table = groups.new_zeros(tokens, longest // size + 1, dtype=torch.bool)
        return ChosenGroups(table.scatter_(1, groups.long(), True), size)

    def _select(
        self, queries: Tensor, keys: Tensor, angles: Angles, ctx: PagedContext
    ) -> AttentionMetadata:
        """Each token becomes a sequence of its own, whose pages are the groups that it takes."""
        kernels, batch, size, tokens = ctx.kernels, ctx.full, self.spec.group_size, len(queries)
        queries = kernels.store_index_keys(
            queries, keys, angles, self.qk_norm.norm, self.cache, batch.slot_mapping, size
        )
        if self._sees_all(batch.longest_context):
            return batch
        tables, lengths = kernels.select_groups(queries, self.cache, batch, size, self._count)
        starts = torch.arange(tokens + 1, dtype=torch.int32, device=queries.device)
        return AttentionMetadata(
            slot_mapping=batch.slot_mapping,
            query_starts=starts,
            context_lengths=lengths,
            table_starts=starts[:-1] * tables.shape[1],
            blocks=tables.flatten(),
            decodes=tokens,
            longest_query=1,
            longest_context=tables.shape[1] * size,
            page_tokens=size,
        )
