"""From a model, its settings and the devices at hand to one configuration per stage."""

from __future__ import annotations

from bisect import bisect_left
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch

from raysharded.checkpoint.storage import Storage
from raysharded.config import GIB, LoadOptions
from raysharded.errors import InputError
from raysharded.kernels.interface import BLOCK_TOKENS, KernelSet, blocks_for
from raysharded.models.spec import ModelSpec
from raysharded.planning.budget import budget_levels, default_context, flags_for, useful_context
from raysharded.planning.footprint import Footprint, PerLayer
from raysharded.planning.memory import MemoryModel, PlanBudget
from raysharded.planning.partition import partition
from raysharded.stage.device import DeviceInfo
from raysharded.stage.model_runner import Limits, StageConfig
from raysharded.terminal import format_bytes

_CPU_POOL_CONTEXTS = 8
_LEAST_DEFAULT_CONTEXT = 4 * BLOCK_TOKENS
# Two readings of an idle GPU differ a little, which the workspace's margin covers.
_FREE_MEMORY_JITTER = 64 * 2**20


@dataclass(frozen=True)
class StagePlan:
    config: StageConfig
    device: DeviceInfo
    budget_bytes: int
    weight_bytes: int
    kv_bytes: int
    adapter_bytes: int
    workspace_bytes: int
    runtime_bytes: int
    step_read_bytes: int
    step_cost_bytes: int
    training_bytes: int = 0

    @property
    def peak_bytes(self) -> int:
        temporary = self.workspace_bytes + self.runtime_bytes + self.training_bytes
        return self.weight_bytes + self.kv_bytes + self.adapter_bytes + temporary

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

    @property
    def dtype(self) -> torch.dtype:
        return self.footprint.dtype

    @property
    def storage(self) -> Storage:
        return self.footprint.storage

    @property
    def headline(self) -> str:
        limits, dtype = self.limits, str(self.dtype).removeprefix("torch.")
        room = f"context {limits.context} tokens, KV pool {limits.kv_blocks * BLOCK_TOKENS} tokens"
        if not limits.kv_blocks:
            room = f"examples of up to {limits.context} tokens, {self.training_tokens} at once"
        short = f" Memory is short, so: {' '.join(self.economies)}." if self.economies else ""
        return f"Weights {self.storage.label}, activations {dtype}, {room}.{short}"

    def moved_to(self, devices: list[DeviceInfo], options: LoadOptions) -> Plan | None:
        """The same plan on other devices, if they can run it."""
        if len(devices) != len(self.stages):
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
        return replace(self, stages=stages)

    def linears_by_stage(self) -> list[list[str]]:
        spec = self.footprint.spec
        layers = ([spec.layer_specs[i] for i in stage.config.layers] for stage in self.stages)
        names = [[name for each in own for x in each.linears for name in x.names] for own in layers]
        names[-1] += spec.head.names
        return names


def check_against_model(spec: ModelSpec, options: LoadOptions, stages: int) -> None:
    if stages > spec.layers:
        raise InputError(
            f"{stages} stages are too many for a model of {spec.layers} layers: each stage needs "
            f"at least one. Use --stages {spec.layers} or fewer."
        )
    if options.max_context and options.max_context > spec.longest_context:
        raise InputError(
            f"--max-context {options.max_context} is longer than the model's own, "
            f"{spec.longest_context}."
        )


def make_plan(
    spec: ModelSpec,
    storage: Storage,
    options: LoadOptions,
    devices: list[DeviceInfo],
    adapters: Sequence[Mapping[str, int]] = (),
) -> Plan:
    """`devices` has one entry per stage; `adapters` has the ranks of each that loads at once."""
    check_against_model(spec, options, len(devices))
    footprint = Footprint(spec, storage, choose_dtype(options, devices))
    budgets = stage_budgets(options, devices)
    given = [footprint.adapter(ranks) for ranks in adapters]
    levels = budget_levels(footprint, options, devices[0].kind, min(budgets))
    planners = [Planner(footprint, given, options, devices, budgets, level) for level in levels]

    roomy, frugal = planners[0], planners[-1]
    context = options.max_context or roomy.longest_context()
    if context < (useful := useful_context(spec, options)):
        context = default_context(context, frugal.longest_context(), useful)
    for planner in planners if context else ():
        if split := planner.split(context):
            return replace(planner.plan(split, context, levels[0]), given_adapters=len(adapters))
    raise frugal.shortfall(context or min(_LEAST_DEFAULT_CONTEXT, spec.context))


class Planner:
    def __init__(
        self,
        footprint: Footprint,
        adapters: list[PerLayer],
        options: LoadOptions,
        devices: list[DeviceInfo],
        budgets: list[int],
        plan_budget: PlanBudget,
    ) -> None:
        self._footprint, self._spec, self._options = footprint, footprint.spec, options
        self._devices, self._budgets, self._plan_budget = devices, budgets, plan_budget
        self._kv_cap = None if options.kv_memory is None else round(options.kv_memory * GIB)
        self.memory = []
        for device in devices:
            kernels = self._kernels(device)
            graphs = kernels == "Triton" and options.cuda_graphs and footprint.routable
            given = (footprint, adapters, device.kind, kernels, graphs, plan_budget)
            self.memory.append(MemoryModel(*given, kv_int8=options.kv_dtype == "int8"))

    def plan(self, split: list[range], context: int, defaults: PlanBudget) -> Plan:
        pool = min(self._pool(stage, layers, context) for stage, layers in enumerate(split))
        plan_budget = self._plan_budget
        limits = Limits(context, pool, plan_budget.step_tokens, plan_budget.step_sequences)
        stages = [self.stage(stage, layers, limits) for stage, layers in enumerate(split)]
        economies = flags_for(plan_budget, defaults)
        return Plan(stages, limits, self._footprint, plan_budget.spare_adapters, economies)

    def _kernels(self, device: DeviceInfo) -> KernelSet:
        if self._options.kernels == "torch" or device.obstacle:
            return "PyTorch"
        if device.kind == "cpu":
            return "AVX2"
        return "PyTorch" if self._footprint.dtype == torch.float32 else "Triton"

    def _room(self, stage: int, layers: range) -> int:
        """KV blocks that the stage can hold beside those layers; negative if they do not fit."""
        memory = self.memory[stage]
        room = self._budgets[stage] - memory.without_kv(layers)
        return min(room, self._kv_cap or room) // memory.kv_block(layers)

    def split(self, context: int) -> list[range] | None:
        def step_time(stage: int, layers: range) -> float | None:
            if self._room(stage, layers) < blocks_for(context):
                return None
            return self.memory[stage].step_cost(layers) / self._devices[stage].speed

        return partition(self._spec.layers, len(self._devices), step_time)

    def longest_context(self) -> int:
        """0 if not even a short one fits."""
        own = self._spec.context
        if self.split(own):
            return own
        lengths = range(_LEAST_DEFAULT_CONTEXT, own, BLOCK_TOKENS)
        fitting = bisect_left(lengths, True, key=lambda length: self.split(length) is None)
        return lengths[fitting - 1] if fitting else 0

    def _pool(self, stage: int, layers: range, context: int) -> int:
        memory, one_context = self.memory[stage], blocks_for(context)
        wanted = one_context * self._plan_budget.step_sequences * len(self._devices)
        if memory.device_kind == "cpu" and self._kv_cap is None:
            modest = min(_CPU_POOL_CONTEXTS * one_context, GIB // memory.kv_block(layers))
            wanted = max(modest, one_context)
        return min(self._room(stage, layers), wanted)

    def stage(self, stage: int, layers: range, limits: Limits) -> StagePlan:
        memory, footprint = self.memory[stage], self._footprint
        return StagePlan(
            StageConfig(
                *(self._spec, footprint.storage, footprint.dtype, limits, layers),
                *(memory.kernels, memory.graphs, self._plan_budget.slab_bytes, memory.kv_int8),
            ),
            self._devices[stage],
            budget_bytes=self._budgets[stage],
            weight_bytes=footprint.weights(layers),
            kv_bytes=limits.kv_blocks * memory.kv_block(layers),
            adapter_bytes=memory.adapters(layers),
            workspace_bytes=memory.workspace(layers),
            runtime_bytes=memory.runtime(layers),
            step_read_bytes=footprint.read_per_step(layers),
            step_cost_bytes=memory.step_cost(layers),
        )

    def shortfall(self, context: int) -> InputError:
        stages, longest = len(self._devices), self.longest_context()
        shorter = f"--max-context {longest} would fit. " if longest else ""

        def kv(stage: int, layers: range) -> int:
            return blocks_for(context) * self.memory[stage].kv_block(layers)

        def need(stage: int, layers: range) -> int:
            return self.memory[stage].without_kv(layers) + kv(stage, layers)

        def lack(stage: int, layers: range) -> int | None:
            if self._kv_cap is not None and kv(stage, layers) > self._kv_cap:
                return None
            return max(need(stage, layers) - self._budgets[stage], 0)

        split = partition(self._spec.layers, stages, lack)
        if split is None:
            least = kv(0, range(-(-self._spec.layers // stages)))
            return InputError(
                f"--kv-memory {format_bytes(self._kv_cap or 0)} is too small: a context of "
                f"{context} tokens needs {format_bytes(least)} per stage. {shorter}".strip()
            )
        needs = [need(stage, layers) for stage, layers in enumerate(split)]
        pairs = list(zip(needs, self._budgets, strict=True))
        short = sum(max(needed - budget, 0) for needed, budget in pairs)
        enough = " ".join(f"{-(-max(pair) // 2**20)}MiB" for pair in pairs)
        return InputError(
            f"The model ({self._footprint.storage.label}) does not fit in "
            f"{' + '.join(map(format_bytes, self._budgets))} with a context of {context} tokens: "
            f"it is {format_bytes(short)} short. {shorter}Budgets that would fit: --gpu-memory "
            f"{enough}."
        )


def stage_budgets(options: LoadOptions, devices: list[DeviceInfo]) -> list[int]:
    """What was asked for, scaled down where a device has less than its stages' sum."""
    available: dict[str, int] = {}
    for device in devices:
        known = available.get(device.identity, device.available_bytes)
        available[device.identity] = min(known, device.available_bytes)
    if options.gpu_memory:
        asked = [round(size * GIB) for size in options.gpu_memory]
    else:
        asked = [available[device.identity] for device in devices]
    totals: Counter[str] = Counter()
    for device, size in zip(devices, asked, strict=True):
        totals[device.identity] += size
    return [
        min(size, size * available[device.identity] // max(totals[device.identity], 1))
        for device, size in zip(devices, asked, strict=True)
    ]


def choose_dtype(options: LoadOptions, devices: list[DeviceInfo]) -> torch.dtype:
    lacking = next((device for device in devices if not device.has_bfloat16), None)
    if options.dtype == "bfloat16" and lacking:
        raise InputError(f"{lacking.name} has no bfloat16. Use --dtype float16.")
    if options.dtype:
        return getattr(torch, options.dtype)
    if devices[0].kind == "cpu":
        return torch.float32
    return torch.float16 if lacking else torch.bfloat16
