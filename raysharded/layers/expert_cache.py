"""Experts that live in host memory, of which the device caches the recently used."""

from __future__ import annotations

import math
from dataclasses import replace
from itertools import islice, product
from typing import NamedTuple

import torch
from torch import Tensor

from raysharded.kernels.expert_cache import Access, CacheTables
from raysharded.kernels.interface import Kernels
from raysharded.kernels.moe import Tiles
from raysharded.layers.context import ForwardContext
from raysharded.layers.weights import Weight

STREAMED_PAIRS = 32
"""With this many pairs for each expert, a prompt uses nearly all of a layer's experts. They are
then fetched while the layer before it computes, without waiting for the router."""


class ExpertCache:
    """One stage's. Its `layer` counts only the mixtures that it holds."""

    def __init__(self, records: list[Tensor], kernels: Kernels) -> None:
        """For each layer, `records` has a row of bytes per expert, which the device can read. The
        cache has no slots until `resize`."""
        self.records, self._kernels, device = records, kernels, records[0].device
        experts, size = (max(each.shape[axis] for each in records) for axis in (0, 1))
        self.slots = torch.empty(0, size, dtype=torch.uint8, device=device)
        self.tables = CacheTables.empty(0, len(records), experts, device)
        self._every_expert = _wanted(list(range(experts)), device)
        self._streams = torch.get_device_module(device)
        self._copy_stream = self._streams.Stream(priority=-1)
        self._ahead: int | None = None
        """The layer whose experts are on their way."""
        self._streamed: tuple[int, int] | None = None
        """The layer that is wholly present, and the one that is expected after it."""
        self.held: dict[tuple[int, int], int] = {}
        """By layer and expert: the slots that the host knows of, until the next look-up."""

    def resize(self, slots: int) -> None:
        """Views of the old slots, and CUDA graphs, must not be used again."""
        self.synchronize()
        self.slots.untyped_storage().resize_(0)  # Both sizes may not fit, and views outlive this.
        torch.cuda.empty_cache()  # Or other tensors would split the old block for good.
        self.slots = self.slots.new_empty(slots, self.slots.shape[1])
        empty = CacheTables.empty(
            slots, len(self.records), len(self._every_expert), self.slots.device
        )
        self.tables = empty._replace(counts=self.tables.counts)
        self._fill()

    def _fill(self) -> None:
        """With an equal share of each layer, so that a prompt's fetching and computing overlap
        throughout. Each layer's experts differ in age, so evictions are spread too."""
        tables, (layers, experts) = self.tables, self.tables.slot_of.shape
        every = product(range(experts), range(layers))
        existing = (pair for pair in every if pair[0] < len(self.records[pair[1]]))
        chosen = tables.owners.new_tensor(list(islice(existing, len(self.slots))))
        slots = torch.arange(len(chosen), dtype=torch.int32, device=chosen.device)
        expert_of, layer_of = chosen.T
        tables.slot_of[layer_of, expert_of] = slots
        tables.owners[slots], tables.last_used[slots] = layer_of * experts + expert_of, -expert_of
        for layer, misses in enumerate(tables.misses):
            pairs = torch.stack((expert_of, slots), 1)[layer_of == layer]
            misses[0], misses[1 : 1 + pairs.numel()] = len(pairs), pairs.flatten()
            self._fetch(layer, beside_others=False)

    def acquire(
        self, layer: int, tiles: Tiles, ctx: ForwardContext, backward: bool = False
    ) -> Tiles:
        """The tiles with their experts' slots. It does not wait for the device."""
        is_long = tiles.topk_ids.numel() >= STREAMED_PAIRS * tiles.num_experts
        has_room = len(self.slots) >= 2 * len(self._every_expert)
        if not (ctx.has_prompts and is_long and has_room):
            return tiles._replace(matrices=self._on_demand(layer, tiles.slots, ctx))
        # A layer that a backward pass has come to runs forwards only to be recomputed.
        recomputes = self._streamed in ((layer + 1, layer), (layer, layer - 1))
        streamed = (layer, layer - 1 if layer and (backward or recomputes) else layer + 1)
        if streamed != self._streamed:
            self._stream(*streamed)
            self._streamed = streamed
        return tiles._replace(matrices=self._look_up(layer, tiles.slots, Access.AHEAD, layer))

    def _stream(self, layer: int, following: int) -> None:
        """Later work finds all of the layer's experts, and the following one's are on their way."""
        if self._ahead != layer:
            self.synchronize()
            self._fetch_ahead(layer, spared=layer)
        arrived, self._ahead = self._copy_stream.record_event(), None
        if following < len(self.records):
            self._fetch_ahead(following, spared=layer)
        self._streams.current_stream().wait_event(arrived)

    def hold(self, layer: int, experts: list[int], ctx: ForwardContext) -> None:
        """For experts that run one by one. It waits for the device."""
        slots = self._on_demand(layer, _wanted(experts, self.slots.device), ctx).tolist()
        self.held = {(layer, expert): slot for expert, slot in zip(experts, slots, strict=True)}

    def synchronize(self) -> None:
        """Later work then follows any fetch ahead, as of a step that failed half way. Call it
        before a CUDA graph replays."""
        if self._ahead is not None:
            self._streams.current_stream().wait_stream(self._copy_stream)
        self._ahead, self._streamed, self.held = None, None, {}

    def _on_demand(self, layer: int, wanted: Tensor, ctx: ForwardContext) -> Tensor:
        self.synchronize()
        access = Access.PROMPT if ctx.has_prompts else Access.DECODE
        slots = self._look_up(layer, wanted, access, spared=layer)
        self._fetch(layer, beside_others=False)
        return slots

    def _fetch_ahead(self, layer: int, spared: int) -> None:
        self._look_up(layer, self._every_expert[: len(self.records[layer])], Access.AHEAD, spared)
        self._copy_stream.wait_stream(self._streams.current_stream())
        with self._streams.stream(self._copy_stream):
            self._fetch(layer, beside_others=True)
        self._ahead = layer

    def _look_up(self, layer: int, wanted: Tensor, access: Access, spared: int) -> Tensor:
        self.held = {}
        return self._kernels.look_up_experts(self.tables, layer, wanted, access, spared)

    def _fetch(self, layer: int, beside_others: bool) -> None:
        misses = self.tables.misses[layer]
        self._kernels.fetch_experts(self.records[layer], self.slots, misses, beside_others)


class CachedLayer(NamedTuple):
    """One mixture's place in the cache."""

    cache: ExpertCache
    layer: int

    def in_slots(self, stack: Weight) -> Weight:
        """For a stack that lies in the records: the one that lies in the cache's slots."""
        return self._moved(stack, self.cache.slots)

    def if_held(self, expert: int, matrices: list[Weight]) -> list[Weight]:
        """One expert's matrices from its slot. Failing that, kernels read them from the host."""
        if (slot := self.cache.held.get((self.layer, expert))) is None:
            return matrices
        return [self._moved(matrix, self.cache.slots[slot]) for matrix in matrices]

    def _moved(self, weight: Weight, target: Tensor) -> Weight:
        records = self.cache.records[self.layer]

        def moved(table: Tensor) -> Tensor:
            start = (table.data_ptr() - records.data_ptr()) % records.shape[1]
            shape = table.shape[target.dim() - 1 :]
            own = target[..., start : start + math.prod(shape) * table.itemsize]
            return own.view(table.dtype).unflatten(-1, shape)

        if isinstance(weight, Tensor):
            return moved(weight)
        return replace(weight, tables=weight.map_tables(moved))


def _wanted(experts: list[int], device: torch.device) -> Tensor:
    return torch.tensor([(expert, 1) for expert in experts], dtype=torch.int32, device=device)
