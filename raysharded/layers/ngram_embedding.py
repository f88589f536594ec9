"""Embeddings of the n-grams that end in each token, from a hashed table on the host."""

from __future__ import annotations

import math
from itertools import count, islice

import torch
from torch import Tensor

from raysharded.errors import InputError
from raysharded.kernels.quantized import QuantizedWeight
from raysharded.kernels.reference.matmul import quantized_embedding
from raysharded.layers.context import ForwardContext, PagedContext
from raysharded.layers.weights import (
    Lookup,
    TensorSpec,
    Weight,
    WeightedModule,
    WeightLoader,
    WeightSpec,
)


def primes_from(least: int, skip: int, wanted: int) -> list[int]:
    primes = (n for n in count(max(least, 2)) if all(n % d for d in range(2, math.isqrt(n) + 1)))
    return list(islice(primes, skip, skip + wanted))


class NgramEmbedding(WeightedModule):
    """The stage calls `prefetch` before each step, so that the step itself can be a CUDA graph."""

    def __init__(
        self, prefix: str, *, rows: int, width: int, longest: int, heads: int, end_token: int
    ) -> None:
        """Each n-gram of 2 to `longest` tokens has that many `heads`, which share the `width`."""
        super().__init__()
        self.lookbehind, self._heads, self._end_token = longest - 1, heads, end_token
        self.width, hashes = width, self.lookbehind * heads
        integers = {
            "layer_multipliers": longest,
            "ngram_heads_vocab_sizes": hashes,
            "ngram_heads_offsets": hashes,
        }
        table = (f"{prefix}.ngram_embedding.weight", (rows, width // hashes))
        self._specs = [
            TensorSpec(*table, is_table=True, on_host=True, may_be_packed=True),
            *(
                TensorSpec(f"{prefix}.{x}", (n,), torch.int64, on_host=True)
                for x, n in integers.items()
            ),
        ]

    def weights(self) -> list[WeightSpec]:
        return [*self._specs]

    def load(self, loader: WeightLoader) -> None:
        table, *integers = self._specs
        take = loader.mapped_table if loader.maps_tables else loader.table
        self._table: Weight | Lookup = take(table)
        self._device, self._dtype = loader.device, loader.dtype
        self._multipliers, self._sizes, self._offsets = map(loader.tensor, integers)
        ends = self._offsets + self._sizes
        if self._sizes.min() < 1 or self._offsets.min() < 0 or ends.max() > table.shape[0]:
            raise InputError(f"{self._specs[2].name} does not describe the table beside it.")

    def reserve(self, tokens: int) -> None:
        """For the largest step."""
        self._fetched = torch.zeros(tokens, self.width, dtype=self._dtype, device=self._device)

    def prefetch(self, token_ids: Tensor, lengths: list[int], preceding: Tensor) -> None:
        """`preceding` is [sequences, lookbehind], with -1 before a sequence's start."""
        embedded = self._look_up(token_ids, lengths, preceding)
        if self._fetched.is_cuda:
            # The pinned allocator reuses this buffer only once its copy has run, and the stream
            # runs that copy only once the step before has read its own rows.
            embedded = embedded.pin_memory()
        self._fetched[: len(token_ids)].copy_(embedded, non_blocking=True)

    def forward(self, ctx: ForwardContext) -> Tensor:
        if isinstance(ctx, PagedContext):
            return self._fetched[: len(ctx.token_ids)]
        nothing = torch.full((len(ctx.lengths), self.lookbehind), -1)
        return self._look_up(ctx.token_ids.cpu(), ctx.lengths, nothing).to(self._device)

    def _look_up(self, token_ids: Tensor, lengths: list[int], preceding: Tensor) -> Tensor:
        pairs = zip(preceding, token_ids.split(lengths), strict=True)
        windows = torch.cat([torch.cat(pair).unfold(0, self.lookbehind + 1, 1) for pair in pairs])
        latest_first = windows.flip(1).long()
        # An n-gram does not reach back past an end token or the start.
        earlier = latest_first[:, 1:]
        is_cut = ((earlier == self._end_token) | (earlier < 0)).cumsum(1) > 0
        earlier.masked_fill_(is_cut, self._end_token)
        terms = latest_first * self._multipliers
        for older in range(1, terms.shape[1]):
            terms[:, older] ^= terms[:, older - 1]
        rows = terms[:, 1:].repeat_interleave(self._heads, 1) % self._sizes + self._offsets
        return self._take(rows.flatten()).view(len(rows), -1)

    def _take(self, rows: Tensor) -> Tensor:
        if isinstance(self._table, Tensor):
            return self._table.index_select(0, rows)
        if isinstance(self._table, QuantizedWeight):
            return quantized_embedding(self._table, rows, self._dtype)
        return self._table(rows)
