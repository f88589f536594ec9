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
from itertools import accumulate, pairwise

import numpy as np
import torch
from torch import Tensor

from raysharded.kernels.interface import RANK_BLOCK, LowRank
from raysharded.layers.linear import Linear, Lora, has_slots, lora_size, lora_width
from raysharded.layers.moe import ExpertLinear
from raysharded.layers.packed_loras import PIECE_BYTES, PackedLoras, write_lora
from raysharded.layers.weights import LinearSpec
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
    """See `PackedLoras`."""
    highest: Mapping[str, int]
    """The same with a stack's single experts as one."""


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
        bounds = pairwise(accumulate((x.num_experts or 1 for x in self._specs.values()), initial=0))
        self._columns = {name: slice(*own) for name, own in zip(self._specs, bounds, strict=True)}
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
        self._extents: dict[str, dict[int, list[list[int]]]] = defaultdict(dict)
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
        names = set(ranks).union(*(held.highest for held in self._held.values()))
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
        highest = self._highest(loras.ranks).items()
        return all(rank <= self._captured_ranks.get(name, 0) for name, rank in highest)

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
        """Give a held adapter, which has no single experts, other values of the same ranks, from
        tensors on the device. Steps that were launched earlier on this stream still see the old
        ones."""
        specs = {name: linear for linear in self._specs.values() for name in linear.lora_names}
        for name, lora in loras:
            linear = specs[name]
            start, rank = self._extents[linear.lora_names[0]][self._held[adapter].slot][0]
            write_lora(self._values[start : start + rank * lora_size(linear)], linear, name, lora)

    def index(self, adapter: int) -> int:
        """Its slot, or 0 for the base model and for an adapter that changes nothing here."""
        return held.slot if (held := self._held.get(adapter)) else 0

    @cached_property
    def _table(self) -> Tensor:
        """Every linear's `LowRank.table`, side by side."""
        columns = max((own.stop for own in self._columns.values()), default=0)
        shape = (self._config.adapters.slots, columns, 2)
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
        held = _Held(free[0], self._make_room(size), size, ranks, self._highest(ranks))
        self._held[adapter] = held
        self._publish(held)

    def _remove(self, adapter: int) -> None:
        if (held := self._held.pop(adapter, None)) is None:
            return
        self._table[held.slot - 1].zero_()
        for name in held.highest:
            del self._extents[name][held.slot]
        self._attach_held(held.highest)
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
            linear, experts = self._changed(name)
            own = entries[self._columns[linear.lora_names[0]]][experts.start : experts.stop]
            own[:, 0], own[:, 1] = start + rank * lora_width(linear) * np.arange(len(own)), rank
        for name in held.highest:
            self._extents[name][held.slot] = entries[self._columns[name]].tolist()
        self._upload(entries, self._table[held.slot - 1])
        self._attach_held(held.highest)

    def _attach_held(self, names: Iterable[str]) -> None:
        """Outside a capture, a linear has an update only while an adapter changes it."""
        held = [each.highest for each in self._held.values()]
        self._attach({x: max((own.get(x, 0) for own in held), default=0) for x in names})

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
            ranks |= {name: max(rank, ranks.get(name, 0)) for name, rank in held.highest.items()}
        return {name: _padded(rank) for name, rank in ranks.items()}

    def _sizes(self, ranks: Mapping[str, int]) -> list[int]:
        changed = zip(map(self._changed, ranks), ranks.values(), strict=True)
        return [rank * len(experts) * lora_width(linear) for (linear, experts), rank in changed]

    def _highest(self, ranks: Mapping[str, int]) -> dict[str, int]:
        highest: dict[str, int] = {}
        for name, rank in ranks.items():
            whole = self._changed(name)[0].lora_names[0]
            highest[whole] = max(rank, highest.get(whole, 0))
        return highest

    def _changed(self, name: str) -> tuple[LinearSpec, range]:
        """The linear and its experts, for its own name or a `single_name`."""
        if linear := self._specs.get(name):
            return linear, range(linear.num_experts or 1)
        stack, _, expert = name.rpartition(".")
        return self._specs[stack], range(int(expert), int(expert) + 1)

    def _upload(self, array: np.ndarray, target: Tensor) -> None:
        target.copy_(staged(array, self._device), non_blocking=True)

    def _release(self, start: int, stop: int) -> None:
        """On a CPU, give the whole pages between these bytes back to the system."""
        start, stop = start + -start % mmap.PAGESIZE, stop - stop % mmap.PAGESIZE
        if self._mapping and start < stop:
            self._mapping.madvise(mmap.MADV_DONTNEED, start, stop - start)


def _padded(rank: int) -> int:
    return -(-rank // RANK_BLOCK) * RANK_BLOCK
