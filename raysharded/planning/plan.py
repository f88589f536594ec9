"""What each stage holds and how much memory that takes, as the planner has settled it."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

import torch

from raysharded.checkpoint.drafter import Drafter
from raysharded.checkpoint.storage import Storage
from raysharded.checkpoint.vision import Vision
from raysharded.config import LoadOptions
from raysharded.errors import InputError
from raysharded.kernels.interface import BLOCK_TOKENS
from raysharded.planning.caches import PoolCosts, PoolSizer
from raysharded.planning.footprint import Footprint
from raysharded.planning.hosts import HostBudgets, has_cpu_stage, stage_budgets
from raysharded.planning.placement import Placement
from raysharded.stage.config import StageConfig
from raysharded.stage.device import DeviceInfo
from raysharded.stage.limits import Limits, Pools
from raysharded.stage.train_commands import PassRoom
from raysharded.terminal import format_bytes

# Two readings of an idle GPU differ a little, which the workspace's margin covers.
_FREE_MEMORY_JITTER = 64 * 2**20


class DoesNotFitError(InputError):
    longest_context: int = 0
    """That would fit, or 0."""


@dataclass(frozen=True)
class StagePlan:
    config: StageConfig
    device: DeviceInfo
    budget_bytes: int
    weight_bytes: int
    pool_costs: PoolCosts
    kv_bytes: int
    adapter_bytes: int
    workspace_bytes: int
    table_bytes: int
    runtime_bytes: int
    step_read_bytes: int
    busy_step_seconds: float
    """Of the step that the split balances; see `busy_batch`."""
    host_bytes: int
    """All that it keeps in host memory outside its budget: experts, the embedding and tables."""
    placement: Placement | None = None
    """If it offloads."""
    training_bytes: int = 0
    pass_room: PassRoom = field(default_factory=PassRoom)
    host_input_bytes: int = 0
    """The part of `host_bytes` where its layers' inputs wait in training."""
    tower_weight_bytes: int = 0
    tower_workspace_bytes: int = 0
    draft_weight_bytes: int = 0
    draft_workspace_bytes: int = 0

    @property
    def vision_bytes(self) -> int:
        """What `--no-vision` saves."""
        return self.tower_weight_bytes + self.tower_workspace_bytes

    @property
    def draft_bytes(self) -> int:
        """Of an MTP layer or a draft model, without its share of the KV pool."""
        return self.draft_weight_bytes + self.draft_workspace_bytes

    @property
    def expert_slots(self) -> int:
        return self.placement.offload.slots if self.placement else 0

    @property
    def cache_bytes(self) -> int:
        """Of the cache of experts."""
        return self.placement.cache_bytes if self.placement else 0

    @property
    def resident_share(self) -> float:
        """Of its experts, those that are on the device at a time."""
        own = self.placement
        return 1 - own.absent_experts / own.all_experts if own else 1.0

    @property
    def peak_bytes(self) -> int:
        temporary = self.workspace_bytes + self.runtime_bytes + self.training_bytes
        held = self.weight_bytes + self.kv_bytes + self.adapter_bytes + self.table_bytes
        return held + self.cache_bytes + temporary + self.vision_bytes + self.draft_bytes

    @property
    def allocator_bytes(self) -> int:
        """The part of a GPU budget that PyTorch may use."""
        return self.budget_bytes - self.runtime_bytes


@dataclass(frozen=True)
class Plan:
    stages: list[StagePlan]
    limits: Limits
    footprint: Footprint
    spare_adapters: int
    """How many may be loaded later, room permitting."""
    economies: list[str]
    """The defaults that gave way to the context."""
    training_tokens: int = 0
    """The most in one micro-batch, if there is room to train."""
    given_adapters: int = 0
    mtp_gave_way: bool = False
    """Whether the model's MTP layer is left out, for lack of memory or of gain."""
    hosts: HostBudgets | None = field(default=None, compare=False)
    """For the layers' inputs in training, beside offloaded experts."""

    @property
    def dtype(self) -> torch.dtype:
        return self.footprint.dtype

    @property
    def storage(self) -> Storage:
        return self.footprint.storage

    @property
    def vision(self) -> Vision | None:
        return self.stages[0].config.vision

    @property
    def drafter(self) -> Drafter | None:
        return self.stages[-1].config.drafter

    @property
    def proposer(self) -> str | None:
        """Of draft tokens, if there are any."""
        if not self.limits.max_drafts:
            return None
        if self.drafter is None:
            return "n-grams"
        return "MTP" if self.drafter.is_mtp else "draft model"

    @property
    def sizer(self) -> PoolSizer:
        running = self.limits.step_sequences * len(self.stages)
        return PoolSizer(
            self.footprint.spec, self.limits.step_tokens, running, self.limits.shares_prefixes
        )

    @property
    def micro_batches(self) -> int:
        """How many steps run at once. Stages that share a GPU take turns on it."""
        gpus = [stage.device.identity for stage in self.stages if stage.device.kind == "cuda"]
        return len(set(gpus)) + len(self.stages) - len(gpus)

    @property
    def offloads(self) -> bool:
        return any(stage.placement for stage in self.stages)

    @property
    def absent_experts(self) -> int:
        return sum(stage.placement.absent_experts for stage in self.stages if stage.placement)

    @property
    def resident_share(self) -> float:
        """Of all experts, those that are on the devices at a time."""
        experts = sum(linear.num_experts for linear in self.footprint.linears) // 2
        return 1 - self.absent_experts / max(experts, 1)

    @property
    def host_needs(self) -> list[int]:
        """What each stage takes of the memory that `HostBudgets` counts."""
        *others, last = self.stages
        on_cpu = last.peak_bytes if self.cpu_layers else 0
        return [*(stage.host_bytes for stage in others), last.host_bytes + on_cpu]

    @property
    def fits_hosts(self) -> bool:
        """Whether the hosts have room for the layers' inputs, if any are to wait there."""
        if not any(stage.host_input_bytes for stage in self.stages):
            return True
        needs = [
            stage.host_input_bytes + (stage.placement.host_bytes if stage.placement else 0)
            for stage in self.stages
        ]
        return self.hosts is not None and self.hosts.allow(needs)

    @property
    def cpu_layers(self) -> int:
        """How many are on a CPU stage after GPUs."""
        devices = [stage.device for stage in self.stages]
        return has_cpu_stage(devices) * len(self.stages[-1].config.layers)

    @property
    def typical_requests(self) -> int:
        """How many the pools admit at once; see `TYPICAL_REQUEST`."""
        return self.sizer.requests(self.limits.context, self.limits.pools)

    @property
    def kv_bytes(self) -> int:
        return sum(stage.kv_bytes for stage in self.stages)

    @property
    def slowest_step_seconds(self) -> float:
        """Under load, the pipeline finishes one step in this time."""
        return max(stage.busy_step_seconds for stage in self.stages)

    @property
    def headline(self) -> str:
        limits, dtype = self.limits, str(self.dtype).removeprefix("torch.")
        room = f"context {limits.context} tokens, {describe_pools(limits.pools)}"
        if not any(limits.pools):
            room = f"examples of up to {limits.context} tokens, {self.training_tokens} at once"
        short = f" Memory is short, so: {' '.join(self.economies)}." if self.economies else ""
        if not self.footprint.routable and any(s.config.kernels == "Triton" for s in self.stages):
            short += " Its experts' formats or sizes make them run one by one, without CUDA graphs."
        return f"Weights {self.storage.label}, activations {dtype}, {room}.{short}"

    @property
    def offload_line(self) -> str | None:
        """What is not on the devices, if anything."""
        sentences = []
        short = f"Even after quantizing ({self.storage.label}), the model does not fit"
        if self.storage.method == "none":
            short = "With its weights not quantized, the model does not fit"
        if self.offloads:
            held = format_bytes(sum(s.placement.host_bytes for s in self.stages if s.placement))
            embedding = any(s.config.offload and s.config.offload.embedding for s in self.stages)
            sentences.append(
                f"{short}, so it offloads experts{' and the embedding' * embedding} to {held} of "
                f"host memory. {self.resident_share:.0%} of the experts are resident at a time. "
                "--cpu-memory 0 turns that off."
            )
        if waiting := sum(stage.host_input_bytes for stage in self.stages):
            sentences.append(
                f"The examples are so long that the layers' inputs wait in {format_bytes(waiting)} "
                "of host memory."
            )
        if self.cpu_layers:
            sentences.append(
                f"{short} the GPUs, so its last {self.cpu_layers} layer(s) and the LM head run on "
                "the CPU, which is far slower."
            )
        sentences += [
            f"Stage {index} reads {format_bytes(self.footprint.on_host(stage.config.layers))} of "
            "lookup tables from the checkpoint's files, for lack of memory."
            for index, stage in enumerate(self.stages)
            if stage.config.maps_tables
        ]
        return " ".join(sentences) or None

    @property
    def vision_line(self) -> str | None:
        if self.vision is None:
            return None
        first = self.stages[0]
        return (
            f"Stage 0 has the vision tower: {format_bytes(first.tower_weight_bytes)} of weights, "
            f"and {format_bytes(first.tower_workspace_bytes)} for an image of up to "
            f"{self.vision.max_tokens} tokens. --no-vision saves both."
        )

    @property
    def speculation_line(self) -> str | None:
        if self.proposer is None:
            return None
        line = f"Speculation: up to {self.limits.max_drafts} draft token(s) a step, from"
        if self.drafter is None:
            why = " There is no room for the MTP layer."
            if self.offloads:
                why = " The MTP layer would cost more than it gains; --speculate 3 asks for it."
            return f"{line} n-grams." + why * self.mtp_gave_way
        return (
            f"{line} the {'MTP layer' if self.drafter.is_mtp else 'draft model'} "
            f"({self.drafter.storage.label}). It takes {format_bytes(self.stages[-1].draft_bytes)} "
            f"on stage {len(self.stages) - 1}, which --speculate 0 saves."
        )

    def moved_to(self, devices: list[DeviceInfo], options: LoadOptions) -> Plan | None:
        """The same plan on other devices, if they can run it."""
        if [device.kind for device in devices] != [stage.device.kind for stage in self.stages]:
            return None
        if HostBudgets.of(options, devices).overdrawn(self.host_needs):
            return None
        stages = []
        for stage, device, budget in zip(
            self.stages, devices, stage_budgets(options, devices), strict=True
        ):
            able = device.has_bfloat16 or self.dtype != torch.bfloat16
            able &= not device.obstacle or stage.config.kernels == "PyTorch"
            room = min(stage.budget_bytes, budget + _FREE_MEMORY_JITTER)
            if not able or stage.peak_bytes > room:
                return None
            stages.append(replace(stage, device=device, budget_bytes=room))
        return replace(self, stages=stages, hosts=HostBudgets.for_training(options, devices))


def describe_pools(pools: Pools) -> str:
    parts = [
        pools.full and f"KV pool {pools.full * BLOCK_TOKENS} tokens",
        pools.window and f"sliding-window KV pool {pools.window * BLOCK_TOKENS} tokens",
        pools.states and f"{pools.states} recurrent states",
    ]
    return ", ".join(part for part in parts if part)
