"""The adapters on a stage.

They lie in one buffer of the planned size, each in one piece. A table on the device says where each
slot's update to each linear starts, and its rank. So CUDA graphs depend only on which linears may
have an update and on its largest rank, not on which adapters are loaded or where they lie.
"""

from __future__ import annotations

import mmap
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from raysharded.kernels.interface import RANK_BLOCK, LowRank
from raysharded.layers.linear import Linear, Lora, has_slots, lora_size, lora_width
from raysharded.layers.moe import ExpertLinear
from raysharded.layers.packed_loras import PIECE_BYTES, PackedLoras, write_lora
from raysharded.models.interface import StageModel
from raysharded.stage.config import StageConfig
from raysharded.stage.transfer import staged


@dataclass
class _Held:
    slot: int
    start: int
    """In the buffer. Like `size`, it counts bytes."""
    size: int
    ranks: Mapping[str, int]


class LoraSlots:
    def __init__(self, model: StageModel, config: StageConfig, device: torch.device) -> None:
        """After the model has loaded its weights."""
        self._config, self._device, room = config, device, config.adapters
        self._linears: dict[str, list[Linear | ExpertLinear]] = defaultdict(list)
        for module in model.modules():
            if isinstance(module, Linear | ExpertLinear) and not module.spec.stack:
                self._linears[module.spec.lora_names[0]].append(module)
        planned = config.spec.linears(config.layers) if room.nbytes else []
        self._specs = {linear.lora_names[0]: linear for linear in planned}
        self._columns = {name: column for column, name in enumerate(self._specs)}
        self._spare_ranks = {
            linear.names[0]: room.spare_rank
            for linear in planned
            if room.spare_rank and has_slots(linear, config.spec.lm_head)
        }
        self._spare_expert_ranks = {
            linear.stacked_name: room.spare_expert_rank
            for linear in planned
            if room.spare_expert_rank and linear.num_experts
        }
        self._mapping = None
        if device.type == "cpu" and room.nbytes:  # Its pages are resident only while in use.
            self._mapping = mmap.mmap(-1, room.nbytes, flags=mmap.MAP_PRIVATE)
            self._bytes = torch.frombuffer(self._mapping, dtype=torch.uint8)
        else:
            self._bytes = torch.empty(room.nbytes, dtype=torch.uint8, device=device)
        self._values = self._bytes.view(config.dtype)
        self._held: dict[int, _Held] = {}
        self._extents: dict[str, dict[int, tuple[int, int]]] = defaultdict(dict)
        self._captured_ranks: dict[str, int] = {}
        if config.kernels == "Triton" and device.type == "cuda" and any(config.limits.pools):
            self._compile_kernels()

    @property
    def graphed(self) -> bool:
        """Whether to capture a second set of graphs, for steps with adapters."""
        room = self._config.adapters
        only_on_other_stages = room.slots and not room.nbytes
        return self._config.graphs and bool(self._graph_ranks() or only_on_other_stages)

    @contextmanager
    def capturing(self) -> Iterator[None]:
        """Graphs with adapters are captured within this. Each linear that has a slot then launches
        its update, even if no adapter changes it yet."""
        ranks = self._graph_ranks()
        names = set(ranks).union(*(held.ranks for held in self._held.values()))
        self._attach(dict.fromkeys(names, 0) | ranks)
        try:
            yield
        finally:
            self._attach_held(names)
        self._captured_ranks = ranks

    def fits(self, adapter: int, loras: PackedLoras | None) -> bool:
        """False if the graphs should be captured again after `set`, to take this adapter too."""
        if loras is None or loras.offset or not self._config.graphs:
            return True
        return all(rank <= self._captured_ranks.get(x, 0) for x, rank in loras.ranks.items())

    @torch.inference_mode()
    def set(self, adapter: int, loras: PackedLoras | None) -> None:
        """None removes it. Its pieces come in order. Steps that were launched earlier still see
        what was there before."""
        if loras is None or not loras.offset:
            self._remove(adapter)
        if loras is None:
            return
        if not loras.offset:
            self._add(adapter, loras.ranks)
        start = self._held[adapter].start + loras.offset
        self._upload(loras.data, self._bytes[start : start + len(loras.data)])

    @torch.inference_mode()
    def clear(self, adapter: int) -> None:
        """Make a held adapter change nothing."""
        held = self._held[adapter]
        self._bytes[held.start : held.start + held.size].zero_()

    @torch.inference_mode()
    def overwrite(self, adapter: int, loras: Iterable[tuple[str, Lora]]) -> None:
        """Give a held adapter other values of the same ranks, from tensors on the device. Steps
        that were launched earlier on this stream still see the old ones."""
        specs = {name: linear for linear in self._specs.values() for name in linear.lora_names}
        for name, lora in loras:
            linear = specs[name]
            start, rank = self._extents[linear.lora_names[0]][self._held[adapter].slot]
            write_lora(self._values[start : start + rank * lora_size(linear)], linear, name, lora)

    def index(self, adapter: int) -> int:
        """Its slot, or 0 for the base model and for an adapter that changes nothing here."""
        return held.slot if (held := self._held.get(adapter)) else 0

    @cached_property
    def _table(self) -> Tensor:
        """[slots, linears, 2]; see `LowRank.table`."""
        shape = (self._config.adapters.slots, len(self._specs), 2)
        return torch.zeros(shape, dtype=torch.int64, device=self._device)

    def _compile_kernels(self) -> None:
        """Or else the first prompts for an adapter would hold up every stream."""
        from raysharded.kernels.cuda.low_rank import TILINGS, add_low_rank

        shapes = {(self._specs[x].inputs, self._specs[x].parts): x for x in self._spare_ranks}
        most = self._config.limits.step_tokens
        for (inputs, parts), name in shapes.items():
            for rows in {min(rows, most) for rows in (*TILINGS, max(TILINGS) + 1)}:
                x, out = (self._values.new_empty(rows, width) for width in (inputs, sum(parts)))
                add_low_rank(out, x, self._update(name, 1), x.new_zeros(rows, dtype=torch.int32))

    def _add(self, adapter: int, ranks: Mapping[str, int]) -> None:
        size = sum(self._sizes(ranks)) * self._config.dtype.itemsize
        taken = {held.slot for held in self._held.values()}
        free = [slot for slot in range(1, len(self._table) + 1) if slot not in taken]
        if not free or size + sum(held.size for held in self._held.values()) > len(self._bytes):
            raise ValueError("The plan has no room for this adapter.")
        held = _Held(free[0], self._make_room(size), size, ranks)
        self._held[adapter] = held
        self._publish(held)

    def _remove(self, adapter: int) -> None:
        if (held := self._held.pop(adapter, None)) is None:
            return
        self._table[held.slot - 1].zero_()
        for name in held.ranks:
            del self._extents[name][held.slot]
        self._attach_held(held.ranks)
        self._release(held.start, held.start + held.size)

    def _make_room(self, size: int) -> int:
        """The start of the first gap that is large enough. Failing that, all gaps are closed."""
        in_order, end = sorted(self._held.values(), key=lambda held: held.start), 0
        for held in in_order:
            if held.start - end >= size:
                return end
            end = held.start + held.size
        if end + size <= len(self._bytes):
            return end
        end = 0
        for held in in_order:
            if held.start > end:
                self._move(held, end)
            end += held.size
        self._release(end, len(self._bytes))
        return end

    def _move(self, held: _Held, start: int) -> None:
        """Downwards. The two places may overlap, so each piece goes through a copy."""
        source, target = (self._bytes[at : at + held.size] for at in (held.start, start))
        for old, new in zip(source.split(PIECE_BYTES), target.split(PIECE_BYTES), strict=True):
            new.copy_(old.clone())
        held.start = start
        self._publish(held)

    def _publish(self, held: _Held) -> None:
        """Tell the kernels where its updates are."""
        entries = np.zeros(self._table.shape[1:], np.int64)
        first = held.start // self._config.dtype.itemsize
        starts = accumulate(self._sizes(held.ranks), initial=first)
        for (name, rank), start in zip(held.ranks.items(), starts, strict=False):
            entries[self._columns[name]] = self._extents[name][held.slot] = start, rank
        self._upload(entries, self._table[held.slot - 1])
        self._attach_held(held.ranks)

    def _attach_held(self, names: Iterable[str]) -> None:
        """Outside a capture, a linear has an update only while an adapter changes it."""
        self._attach({x: max((r for _, r in self._extents[x].values()), default=0) for x in names})

    def _attach(self, max_ranks: Mapping[str, int]) -> None:
        for name, rank in max_ranks.items():
            for linear in self._linears[name]:
                linear.lora = self._update(name, rank) if rank else None

    def _update(self, name: str, max_rank: int) -> LowRank:
        spec = self._specs[name]
        return LowRank(
            values=self._values,
            table=self._table[:, self._columns[name]],
            extents=self._extents[name],
            max_rank=_padded(max_rank),
            inputs=spec.inputs,
            parts=spec.lora_parts,
            width=lora_width(spec),
        )

    def _graph_ranks(self) -> dict[str, int]:
        ranks = self._spare_ranks | self._spare_expert_ranks
        for held in self._held.values():
            ranks |= {name: max(rank, ranks.get(name, 0)) for name, rank in held.ranks.items()}
        return {name: _padded(rank) for name, rank in ranks.items()}

    def _sizes(self, ranks: Mapping[str, int]) -> list[int]:
        return [rank * lora_size(self._specs[name]) for name, rank in ranks.items()]

    def _upload(self, array: np.ndarray, target: Tensor) -> None:
        target.copy_(staged(array, self._device), non_blocking=True)

    def _release(self, start: int, stop: int) -> None:
        """On a CPU, give the whole pages between these bytes back to the system."""
        start, stop = start + -start % mmap.PAGESIZE, stop - stop % mmap.PAGESIZE
        if self._mapping and start < stop:
            self._mapping.madvise(mmap.MADV_DONTNEED, start, stop - start)


def _padded(rank: int) -> int:
    return -(-rank // RANK_BLOCK) * RANK_BLOCK
