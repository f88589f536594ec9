"""Where one stage's experts go if they do not all fit its device."""

from __future__ import annotations

from bisect import bisect_right
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from raysharded.checkpoint.records import mixtures, table_bytes
from raysharded.kernels.expert_cache import MAX_SLOTS, CacheTables
from raysharded.planning.footprint import Footprint
from raysharded.stage.config import Offload

PAGE_TABLE_RATIO = 512
"""A GPU maps pinned memory with 8 bytes of its own for each page of 4 KiB, and so does the host."""


class _Sizes(NamedTuple):
    moved: int
    host: int
    page_tables: int


_NO_EMBEDDING = _Sizes(0, 0, 0)


@dataclass(frozen=True)
class Placement:
    offload: Offload
    moved_bytes: int
    """What its weights would take on the device."""
    embedding_bytes: int
    """The embedding's part of that."""
    host_bytes: int
    page_table_bytes: int
    slot_bytes: int
    index_bytes: int
    """Of the cache's tables, without what each slot adds."""
    layer_experts: int
    """The most in one layer."""
    offloaded_experts: int
    all_experts: int

    @property
    def cache_bytes(self) -> int:
        return self.offload.slots * self.slot_bytes + self.index_bytes

    @property
    def absent_experts(self) -> int:
        return self.offloaded_experts - self.offload.slots

    @property
    def absent_bytes(self) -> int:
        return self.absent_experts * self.slot_bytes

    @property
    def streams_ahead(self) -> bool:
        return self.offload.slots >= min(2 * self.layer_experts, self.offloaded_experts)


class ExpertPlacer:
    """`spare` is what a stage would have left if all its weights were resident, so it is negative
    for one that must offload."""

    def __init__(self, footprint: Footprint, device_kind: str, has_mtp: bool = False) -> None:
        spec, storage, dtype = footprint.spec, footprint.storage, footprint.dtype
        self._footprint, self._has_mtp, self._on_gpu = footprint, has_mtp, device_kind == "cuda"
        by_layer = [mixtures(spec, range(layer, layer + 1)) for layer in range(spec.num_layers)]
        sizes = [[(x.num_experts, x.record_bytes(storage, dtype)) for x in own] for own in by_layer]
        self._layer_experts = max((count for own in sizes for count, _ in own), default=0)
        self._records = [max((record for _, record in own), default=0) for own in sizes]
        self._fixed_index_bytes = CacheTables.nbytes(0, 0, self._layer_experts)
        per_mixture = CacheTables.nbytes(0, 1, self._layer_experts) - self._fixed_index_bytes
        self._index_per_slot = CacheTables.nbytes(1, 0, 0) - CacheTables.nbytes(0, 0, 0)

        pinned = [sum(count * record for count, record in own) for own in sizes]
        moved = [sum(footprint.matrix_bytes(x) for pair in own for x in pair) for own in by_layer]
        index = [per_mixture * len(own) for own in by_layer]
        experts = [sum(count for count, _ in own) for own in sizes]
        page_tables = [*map(self._page_tables, pinned)]
        host = [*map(sum, zip(pinned, page_tables, strict=True))]
        freed = [a - b - c for a, b, c in zip(moved, index, page_tables, strict=True)]
        # Sums over the layers before each.
        self._host, self._moved, self._index, self._experts, self._mapping, self._freed = (
            [0, *accumulate(own)] for own in (host, moved, index, experts, page_tables, freed)
        )
        tables = (x for x in spec.tensors() if x.name == spec.embedding and x.may_be_packed)
        self._embedding_sizes = _NO_EMBEDDING
        for table in tables:
            size = table_bytes(table, storage, dtype)
            mapping = self._page_tables(size)
            self._embedding_sizes = _Sizes(footprint.matrix_bytes(table), size + mapping, mapping)

    def least_host_bytes(self, layers: range, spare: int, cached_layers: int) -> int | None:
        """With a cache for that many layers' experts. None if the stage cannot fit."""
        if spare >= 0:
            return 0
        slot_bytes = max(self._records[layers.start : layers.stop]) + self._index_per_slot
        to_free = cached_layers * self._layer_experts * slot_bytes + self._fixed_index_bytes - spare
        sizes = []
        for moved, held, mapping in {_NO_EMBEDDING, self._embedding(layers)}:
            rest = max(to_free - moved + mapping, 1)
            first = bisect_right(self._freed, self._freed[layers.stop] - rest, hi=layers.stop) - 1
            if first >= layers.start:
                sizes.append(held + self._host[layers.stop] - self._host[first])
        return min(sizes, default=None)

    def absent_share(self, layers: range, spare: int) -> float:
        """Of the stage's experts, near enough to choose a split by."""
        absent = -spare - self._embedding(layers).moved
        return max(absent, 0) / max(self._freed[layers.stop] - self._freed[layers.start], 1)

    def place(self, layers: range, spare: int, host_bytes: int) -> Placement:
        """The best within that much host memory, which is no less than `least_host_bytes`.

        The more layers share the cache, the better it follows the routing. But a cache that would
        hold them all, or outgrow its tables, is no better than resident layers.
        """

        def merit(own: Placement) -> tuple[bool, bool, bool, int]:
            is_used = own.offload.slots < min(own.offloaded_experts, MAX_SLOTS)
            size = own.host_bytes if is_used else -own.host_bytes
            return own.streams_ahead, own.offload.embedding, is_used, size

        choices = (
            self._placement(layers, first, spare, embedding)
            for first in layers
            for embedding in {False, any(self._embedding(layers))}
            if self._records[first]
        )
        return max((own for own in choices if own and own.host_bytes <= host_bytes), key=merit)

    def _placement(
        self, layers: range, first: int, spare: int, embedding: bool
    ) -> Placement | None:
        def offloaded(sums: list[int]) -> int:
            return sums[layers.stop] - sums[first]

        moved, held, mapping = self._embedding(layers) if embedding else _NO_EMBEDDING
        slot_bytes = max(self._records[first : layers.stop]) + self._index_per_slot
        room = spare + offloaded(self._freed) + moved - mapping
        experts = offloaded(self._experts)
        slots = min((room - self._fixed_index_bytes) // slot_bytes, experts, MAX_SLOTS)
        if slots < min(self._layer_experts, experts):
            return None
        return Placement(
            Offload(range(first, layers.stop), slots, embedding),
            moved_bytes=offloaded(self._moved) + moved,
            embedding_bytes=moved,
            host_bytes=offloaded(self._host) + held,
            page_table_bytes=offloaded(self._mapping) + mapping,
            slot_bytes=slot_bytes,
            index_bytes=offloaded(self._index) + self._fixed_index_bytes,
            layer_experts=self._layer_experts,
            offloaded_experts=experts,
            all_experts=self._experts[layers.stop] - self._experts[layers.start],
        )

    def _embedding(self, layers: range) -> _Sizes:
        """If the stage has one besides its head."""
        if layers.stop < len(self._records):
            has_own = layers.start == 0
        else:
            has_own = bool(self._footprint.embedding_copy) and (self._has_mtp or layers.start == 0)
        return self._embedding_sizes if has_own else _NO_EMBEDDING

    def _page_tables(self, pinned_bytes: int) -> int:
        return self._on_gpu * -(-pinned_bytes // PAGE_TABLE_RATIO)
