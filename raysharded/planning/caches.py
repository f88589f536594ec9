"""What each pool of the cache costs a stage, and how memory is divided among the pools."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch

from raysharded.kernels.interface import BLOCK_TOKENS, PreRope, blocks_for
from raysharded.layers.caches import CacheSpec, Paged, PooledKeys, window_blocks
from raysharded.models.spec import ModelSpec
from raysharded.planning.footprint import PerLayer
from raysharded.stage.limits import Pools

TYPICAL_REQUEST = 4096
"""Tokens. The pools are sized to admit equally many requests of this length."""
SNAPSHOTS = 2


class PoolCosts(NamedTuple):
    """Bytes on one stage: of a block in each paged pool, and of one request's recurrent state."""

    full: int
    window: int
    state: int

    def of(self, pools: Pools) -> int:
        return self.full * pools.full + self.window * pools.window + self.state * pools.states

    def traffic(self, context: float, window: int | None) -> float:
        """Of one request's decode step. A state is read, and written back."""
        paged = self.full * context + self.window * min(context, window or 0)
        return paged / BLOCK_TOKENS + 2 * self.state


class CacheMemory:
    def __init__(
        self, spec: ModelSpec, dtype: torch.dtype, kv_int8: bool, draft_block: int = 0
    ) -> None:
        """`draft_block` is what a drafter adds to each block of the last stage's full pool."""
        self._num_layers, self._draft_block = spec.num_layers, draft_block

        def costs(cache: CacheSpec) -> PoolCosts:
            if isinstance(cache, PooledKeys):
                groups = BLOCK_TOKENS // cache.group_size
                return PoolCosts(groups * cache.head_dim * dtype.itemsize, 0, 0)
            if not isinstance(cache, Paged):
                per_token = cache.per_token + cache.kv_per_token * dtype.itemsize
                return PoolCosts(BLOCK_TOKENS * per_token, 0, cache.per_request)
            block = BLOCK_TOKENS * cache.token_bytes(dtype.itemsize, kv_int8)
            return PoolCosts(0, block, 0) if cache.window else PoolCosts(block, 0, 0)

        by_layer = {i: [*map(costs, caches)] for i, caches in spec.caches_by_layer.items()}
        self._sums = [
            PerLayer(spec.num_layers, {i: sum(c[pool] for c in own) for i, own in by_layer.items()})
            for pool in range(len(PoolCosts._fields))
        ]
        # In each pool, a stage's layers share one table of angles; see `PreRope`.
        uneven = [cache for cache in spec.paged_caches if kv_int8 and cache.uneven_keys]
        per_channel = BLOCK_TOKENS * PreRope.angle_dtype(dtype).itemsize
        self._full_angles, self._window_angles = (
            per_channel * max((c.head_dim for c in uneven if bool(c.window) == windowed), default=0)
            for windowed in (False, True)
        )

    def __call__(self, layers: range) -> PoolCosts:
        full, window, state = (total(layers) for total in self._sums)
        full = full and full + self._full_angles
        full += (layers.stop == self._num_layers) * self._draft_block
        return PoolCosts(full, window and window + self._window_angles, state)


@dataclass(frozen=True)
class PoolSizer:
    spec: ModelSpec
    step_tokens: int
    max_running: int
    shares_prefixes: bool

    def for_one_request(self, tokens: int) -> Pools:
        """With room for two snapshots, where a prefix can resume from one."""
        spec, blocks = self.spec, blocks_for(tokens)
        has_full = spec.has_growing_state or any(not cache.window for cache in spec.paged_caches)
        window = min(blocks, window_blocks(spec.window, self.step_tokens)) if spec.window else 0
        snapshots = SNAPSHOTS * self.shares_prefixes
        return Pools(has_full * blocks, window, bool(spec.recurrent_caches) * (1 + snapshots))

    def for_requests(self, context: int, count: int) -> Pools:
        """For one of the full context. Shorter ones share its full blocks, but each needs its own
        window and state."""
        one, typical = self.for_one_request(context), self._typical(context)
        others = min(count, self.max_running) - 1 if one.full else 0
        return Pools(
            one.full, one.window + others * typical.window, one.states + others * typical.states
        )

    def largest(
        self, context: int, least: Pools, most: Pools, fits: Callable[[Pools], bool]
    ) -> Pools:
        """Between two sizes, the largest that fits. If none does, `least`."""
        typical, unit = self._typical(context), blocks_for(min(context, TYPICAL_REQUEST))

        def scaled(blocks: int) -> Pools:
            """For as many typical requests as have that many blocks of tokens."""
            sizes = (each * blocks // unit for each in typical)
            return Pools(*(max(a, min(b, c)) for a, b, c in zip(least, sizes, most, strict=True)))

        sizes = range(max(most) * unit + 1)
        return scaled(bisect_left(sizes, True, key=lambda blocks: not fits(scaled(blocks))) - 1)

    def requests(self, context: int, pools: Pools) -> int:
        """How many typical requests the pools admit at once."""
        pairs = zip(pools, self._typical(context), strict=True)
        return max(min(self.max_running, *(size // need for size, need in pairs if need)), 1)

    def while_decoding(self, tokens: int) -> Pools:
        """What one request holds."""
        return PoolSizer(self.spec, 1, 1, shares_prefixes=False).for_one_request(tokens)

    def _typical(self, context: int) -> Pools:
        return self.while_decoding(min(context, TYPICAL_REQUEST))
