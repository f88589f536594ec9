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
from raysharded.kernels.interface import BLOCK_TOKENS, KernelSet
from raysharded.models.spec import ModelSpec
from raysharded.planning.budget import budget_levels, default_context, flags_for, useful_context
from raysharded.planning.caches import PoolCosts, PoolSizer
from raysharded.planning.footprint import Footprint, PerLayer
from raysharded.planning.memory import MemoryModel, PlanBudget
from raysharded.planning.partition import partition_at
from raysharded.stage.config import StageConfig
from raysharded.stage.device import DeviceInfo
from raysharded.stage.limits import Limits, Pools
from raysharded.terminal import format_bytes

_USEFUL_REQUESTS = 8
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
    pool_costs: PoolCosts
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
    def sizer(self) -> PoolSizer:
        running = self.limits.step_sequences * len(self.stages)
        return PoolSizer(self.footprint.spec, self.limits.step_tokens, running)

    @property
    def typical_requests(self) -> int:
        """How many the pools admit at once; see `TYPICAL_REQUEST`."""
        return self.sizer.requests(self.limits.context, self.limits.pools)

    @property
    def headline(self) -> str:
        limits, dtype = self.limits, str(self.dtype).removeprefix("torch.")
        room = f"context {limits.context} tokens, {describe_pools(limits.pools)}"
        if not any(limits.pools):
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
        return [[*spec.matrix_shapes(stage.config.layers)] for stage in self.stages]


def describe_pools(pools: Pools) -> str:
    parts = [
        pools.full and f"KV pool {pools.full * BLOCK_TOKENS} tokens",
        pools.window and f"sliding-window KV pool {pools.window * BLOCK_TOKENS} tokens",
        pools.states and f"{pools.states} recurrent states",
    ]
    return ", ".join(part for part in parts if part)


def check_against_model(spec: ModelSpec, options: LoadOptions, stages: int) -> None:
    if stages > spec.max_stages:
        why = "each stage needs at least one"
        if spec.max_stages < spec.num_layers:
            why = "some of them share state, and must be on one stage"
        raise InputError(
            f"{stages} stages are too many for a model of {spec.num_layers} layers: {why}. "
            f"Use --stages {spec.max_stages} or fewer."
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
    elif context > useful and (spec.window or spec.recurrent_caches):
        context = max(roomy.longest_context(_USEFUL_REQUESTS), useful)
    for planner in planners if context else ():
        if split := planner.split(context, _USEFUL_REQUESTS) or planner.split(context):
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
        running = plan_budget.step_sequences * len(devices)
        self._sizer = PoolSizer(self._spec, plan_budget.step_tokens, running)
        self.memory = []
        for device in devices:
            kernels = self._kernels(device)
            graphs = kernels == "Triton" and options.cuda_graphs and footprint.routable
            graphs &= not self._spec.model.why_no_graphs
            given = (footprint, adapters, device.kind, kernels, graphs, plan_budget)
            self.memory.append(MemoryModel(*given, kv_int8=options.kv_dtype == "int8"))

    def plan(self, split: list[range], context: int, defaults: PlanBudget) -> Plan:
        plan_budget, spec = self._plan_budget, self._spec
        limits = Limits(
            context=context,
            pools=self._pools(split, context),
            step_tokens=plan_budget.step_tokens,
            step_sequences=plan_budget.step_sequences,
            window=spec.window,
            shares_prefixes=not spec.has_growing_state,
        )
        stages = [self.stage(stage, layers, limits) for stage, layers in enumerate(split)]
        economies = flags_for(plan_budget, defaults)
        return Plan(stages, limits, self._footprint, plan_budget.spare_adapters, economies)

    def _kernels(self, device: DeviceInfo) -> KernelSet:
        if self._options.kernels == "torch" or device.obstacle:
            return "PyTorch"
        if device.kind == "cpu":
            return "AVX2"
        return "PyTorch" if self._footprint.dtype == torch.float32 else "Triton"

    def _room(self, stage: int, layers: range, context: int) -> int:
        """Bytes for the cache beside those layers; negative if they do not fit."""
        room = self._budgets[stage] - self.memory[stage].without_kv(layers, context)
        return min(room, self._kv_cap or room)

    def split(self, context: int, requests: int = 1) -> list[range] | None:
        least = self._sizer.for_requests(context, requests)

        def step_time(stage: int, layers: range) -> float | None:
            memory = self.memory[stage]
            if self._room(stage, layers, context) < memory.pool_costs(layers).of(least):
                return None
            return memory.step_cost(layers) / self._devices[stage].speed

        return partition_at(self._spec.cuts, len(self._devices), step_time)

    def longest_context(self, requests: int = 1) -> int:
        """0 if not even a short one fits."""
        own = self._spec.context
        if self.split(own, requests):
            return own
        lengths = range(_LEAST_DEFAULT_CONTEXT, own, BLOCK_TOKENS)
        fitting = bisect_left(lengths, True, key=lambda length: not self.split(length, requests))
        return lengths[fitting - 1] if fitting else 0

    def _pools(self, split: list[range], context: int) -> Pools:
        sizer, least = self._sizer, self._sizer.for_one_request(context)
        costs = [self.memory[stage].pool_costs(layers) for stage, layers in enumerate(split)]
        rooms = [self._room(stage, layers, context) for stage, layers in enumerate(split)]
        contexts = sizer.max_running
        if self._devices[0].kind == "cpu" and self._kv_cap is None:
            # The rest of the machine needs its memory too.
            contexts, rooms = _CPU_POOL_CONTEXTS, [min(room, GIB) for room in rooms]
        states = sizer.max_running + least.states - 1
        most = Pools(contexts * least.full, contexts * least.window, states)
        pairs = list(zip(costs, rooms, strict=True))
        return sizer.largest(
            context, least, most, lambda pools: all(c.of(pools) <= r for c, r in pairs)
        )

    def stage(self, stage: int, layers: range, limits: Limits) -> StagePlan:
        memory, footprint = self.memory[stage], self._footprint
        return StagePlan(
            StageConfig(
                spec=self._spec,
                storage=footprint.storage,
                dtype=footprint.dtype,
                limits=limits,
                layers=layers,
                kernels=memory.kernels,
                graphs=memory.graphs,
                slab_bytes=self._plan_budget.slab_bytes,
                kv_int8=memory.kv_int8,
            ),
            self._devices[stage],
            budget_bytes=self._budgets[stage],
            weight_bytes=footprint.weights(layers),
            pool_costs=memory.pool_costs(layers),
            kv_bytes=memory.pool_costs(layers).of(limits.pools),
            adapter_bytes=memory.adapters(layers),
            workspace_bytes=memory.workspace(layers, limits.context),
            runtime_bytes=memory.runtime(layers),
            step_read_bytes=footprint.read_per_step(layers),
            step_cost_bytes=memory.step_cost(layers),
        )

    def shortfall(self, context: int) -> InputError:
        stages, longest = len(self._devices), self.longest_context()
        shorter = f"--max-context {longest} would fit. " if longest else ""

        def kv(stage: int, layers: range) -> int:
            return self.memory[stage].pool_costs(layers).of(self._sizer.for_one_request(context))

        def need(stage: int, layers: range) -> int:
            return self.memory[stage].without_kv(layers, context) + kv(stage, layers)

        def lack(stage: int, layers: range) -> int | None:
            if self._kv_cap is not None and kv(stage, layers) > self._kv_cap:
                return None
            return max(need(stage, layers) - self._budgets[stage], 0)

        split = partition_at(self._spec.cuts, stages, lack)
        if split is None:
            even = partition_at(self._spec.cuts, stages, kv) or []
            least = max(kv(stage, layers) for stage, layers in enumerate(even))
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
