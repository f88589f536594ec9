"""What a plan is made from."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import accumulate

import torch

from raysharded.checkpoint.drafter import Drafter
from raysharded.checkpoint.vision import Vision
from raysharded.config import LoadOptions
from raysharded.models.spec import ModelSpec
from raysharded.planning.drafts import DraftFootprint
from raysharded.planning.footprint import Footprint, PerLayer
from raysharded.planning.hosts import HostBudgets, has_cpu_stage, stage_budgets
from raysharded.planning.placement import ExpertPlacer
from raysharded.stage.device import DeviceInfo
from raysharded.terminal import format_bytes

_placer = lru_cache(maxsize=4)(ExpertPlacer)
"""A search over budgets asks for the same one again and again."""


@dataclass(frozen=True)
class PlanInputs:
    footprint: Footprint
    options: LoadOptions
    devices: list[DeviceInfo]
    """One per stage."""
    adapter_ranks: Sequence[Mapping[str, int]] = ()
    vision: Vision | None = None
    drafter: Drafter | None = None
    cpus_map_tables: bool = False
    """Whether CPU stages leave the tables in the checkpoint's files, outside their budgets."""

    @property
    def spec(self) -> ModelSpec:
        return self.footprint.spec

    @cached_property
    def budgets(self) -> list[int]:
        return stage_budgets(self.options, self.devices)

    @cached_property
    def hosts(self) -> HostBudgets:
        return HostBudgets.of(self.options, self.devices)

    @cached_property
    def footprints(self) -> list[Footprint]:
        """By stage. A CPU computes in float32, whatever the GPUs before it do."""
        own = [self.footprint] * len(self.devices)
        if has_cpu_stage(self.devices):
            own[-1] = self.footprint.in_dtype(torch.float32)
        return own

    @cached_property
    def adapters(self) -> dict[Footprint, list[PerLayer]]:
        return {own: [*map(own.adapter, self.adapter_ranks)] for own in set(self.footprints)}

    @cached_property
    def draft(self) -> DraftFootprint | None:
        if self.drafter is None:
            return None
        return DraftFootprint(self.drafter.beside(self.footprint.storage), self.footprints[-1])

    @cached_property
    def cuts(self) -> list[int]:
        """Where a stage may end. A stated split leaves no choice."""
        layers = self.options.layers
        return [*(accumulate(layers) if layers else self.spec.cuts)]

    @property
    def may_offload(self) -> bool:
        return self.footprint.has_experts and any(self.hosts.stages)

    @cached_property
    def placer(self) -> ExpertPlacer:
        has_mtp = bool(self.drafter and self.drafter.is_mtp)
        return _placer(self.footprint, self.devices[0].kind, has_mtp)

    @property
    def least_step(self) -> int:
        """Tokens. An image that attends both ways must be in one step."""
        vision = self.vision
        return vision.max_tokens if vision and vision.tower.bidirectional else 0

    def mapping_tables(self) -> PlanInputs | None:
        """With `cpus_map_tables`, if that saves anything."""
        tables = self.footprint.on_host(range(self.spec.num_layers))
        saves = tables and self.footprint.can_map_tables and self.devices[-1].kind == "cpu"
        return replace(self, cpus_map_tables=True) if saves else None

    def describe_budgets(self) -> str:
        stated = f" as {layers_flag(self.options.layers)}" if self.options.layers else ""
        return " + ".join(map(format_bytes, self.budgets)) + stated


def layers_flag(counts: Sequence[int]) -> str:
    return f"--layers {' '.join(map(str, counts))}"
