"""Split a model whose weights are all resident, and give its KV cache what is left."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace
from functools import cache

import torch

from raysharded.config import GIB, LoadOptions
from raysharded.kernels.interface import BLOCK_TOKENS, KernelSet
from raysharded.planning.budget import ample_levels, default_context, flags_for, useful_context
from raysharded.planning.caches import PoolCosts, PoolSizer
from raysharded.planning.drafts import draft_cost, max_drafts
from raysharded.planning.fetching import fetch_seconds
from raysharded.planning.footprint import Footprint
from raysharded.planning.hosts import has_cpu_stage
from raysharded.planning.inputs import PlanInputs
from raysharded.planning.memory import MemoryModel, PlanBudget
from raysharded.planning.partition import can_partition_at, partition_at
from raysharded.planning.plan import Plan, StagePlan
from raysharded.planning.timing import (
    ONE_DRAFT,
    ONE_STREAM,
    DecodeBatch,
    TimeModel,
    bandwidths,
    busy_batch,
)
from raysharded.stage.config import StageConfig
from raysharded.stage.device import DeviceInfo
from raysharded.stage.limits import CHEAP_ROWS, Limits, Pools

USEFUL_REQUESTS = 8
_AMPLE_REQUESTS = 64
"""A split gives up no speed for a KV cache that admits more typical requests than this."""
_SPEED_WEIGHT = 1.25
"""At 1, filling a slow card would gain as much KV cache as it loses speed, however slow it is."""
_POOL_GROWTH = 1.02
_CPU_POOL_CONTEXTS = 8
_KEPT_KV_SHARE = 0.9
"""Of the KV cache, where a larger batch and graphs for prompts take from it."""
SHORT_REQUEST = 512
_GPU_CHECKED_TOKENS = 64
LEAST_DEFAULT_CONTEXT = 4 * BLOCK_TOKENS


def may_capture(options: LoadOptions, footprint: Footprint, kernels: KernelSet) -> bool:
    is_able = footprint.routable and not footprint.spec.model.why_no_graphs
    return kernels == "Triton" and options.cuda_graphs and is_able


def plan_resident(inputs: PlanInputs, levels: list[PlanBudget]) -> Plan | None:
    spec, options = inputs.spec, inputs.options
    planners = [Planner(inputs, level) for level in levels]
    roomy, frugal = planners[0], planners[-1]
    context = options.max_context or roomy.longest_context()
    if context < (useful := useful_context(spec, options)):
        context = default_context(context, frugal.longest_context(), useful)
    elif context > useful and (spec.window or spec.recurrent_caches):
        context = max(roomy.longest_context(USEFUL_REQUESTS), useful)
    for planner in planners if context else ():
        if split := planner.split(context, USEFUL_REQUESTS) or planner.split(context):
            plan = planner.plan(split, context, levels[0])
            is_ample = planner is roomy and inputs.devices[0].kind == "cuda"
            return planner.with_spare_memory(plan) if is_ample else plan
    return None


def longest_that_fits(most: int, fits: Callable[[int], bool]) -> int:
    """A context of up to that length, or 0 if not even a short one fits."""
    if fits(most):
        return most
    lengths = range(LEAST_DEFAULT_CONTEXT, most, BLOCK_TOKENS)
    if not lengths or not fits(lengths[0]):
        return 0
    return lengths[bisect_left(lengths, True, key=lambda length: not fits(length)) - 1]


class Planner:
    """For one level of the defaults."""

    def __init__(
        self, inputs: PlanInputs, plan_budget: PlanBudget, cpu_start: int | None = None
    ) -> None:
        """With `cpu_start`, the last stage begins at that layer or later."""
        self.inputs, self.plan_budget, self._cpu_start = inputs, plan_budget, cpu_start
        self._spec, self._options, self._devices = inputs.spec, inputs.options, inputs.devices
        options, stages = inputs.options, len(inputs.devices)
        self.kv_cap = None if options.kv_memory is None else round(options.kv_memory * GIB)
        running = plan_budget.step_sequences * stages
        shares_prefixes = options.prefix_cache and not self._spec.has_growing_state
        self.sizer = PoolSizer(self._spec, plan_budget.step_tokens, running, shares_prefixes)
        self.bandwidths = bandwidths(inputs.devices)
        self._time_model = cache(TimeModel)
        self.memory = []
        for device, footprint in zip(inputs.devices, inputs.footprints, strict=True):
            kernels = self._kernels(device)
            self.memory.append(
                MemoryModel(
                    footprint,
                    inputs.adapters[footprint],
                    device.kind,
                    kernels,
                    may_capture(options, footprint, kernels),
                    plan_budget,
                    kv_int8=options.kv_dtype == "int8",
                    vision=inputs.vision,
                    stages=stages,
                    draft=inputs.draft,
                    cores=device.cores,
                    maps_tables=inputs.cpus_map_tables and device.kind == "cpu",
                )
            )

    def plan(
        self, split: list[range], context: int, defaults: PlanBudget, pools: Pools | None = None
    ) -> Plan:
        """Without `pools`, they take what the budgets leave."""
        plan_budget, spec, vision = self.plan_budget, self._spec, self.inputs.vision
        limits = Limits(
            context=context,
            pools=pools or self._pools(split, context),
            step_tokens=plan_budget.step_tokens,
            step_sequences=plan_budget.step_sequences,
            window=spec.window,
            lookbehind=spec.lookbehind,
            shares_prefixes=self.sizer.shares_prefixes,
            max_drafts=max_drafts(spec, self._options, self.inputs.drafter),
            whole_images=bool(vision and vision.tower.bidirectional),
            stages=len(split),
            checked_tokens=_GPU_CHECKED_TOKENS
            if all(m.graphs for m in self.memory)
            else CHEAP_ROWS,
            graph_tokens=plan_budget.graph_tokens,
        )
        stages = [self.stage(stage, layers, limits) for stage, layers in enumerate(split)]
        economies = flags_for(plan_budget, defaults)
        return Plan(stages, limits, self.inputs.footprint, plan_budget.spare_adapters, economies)

    def with_spare_memory(self, plan: Plan) -> Plan:
        """With the largest batch that the KV cache could fill, if that takes little from it."""
        split, context = [stage.config.layers for stage in plan.stages], plan.limits.context
        for level in ample_levels(self.plan_budget, self._spec, self._options):
            planner = Planner(self.inputs, level)
            ample = planner.plan(split, context, defaults=level)
            short = ample.sizer.while_decoding(min(context, SHORT_REQUEST))
            fills_it = all(
                need * level.step_sequences <= size
                for need, size in zip(short, ample.limits.pools, strict=True)
            )
            if (
                (fills_it or level.step_sequences == plan.limits.step_sequences)
                and ample.typical_requests >= min(plan.typical_requests, USEFUL_REQUESTS)
                and ample.kv_bytes >= _KEPT_KV_SHARE * plan.kv_bytes
                and all(stage.peak_bytes <= stage.budget_bytes for stage in ample.stages)
            ):
                return ample
        return plan

    def _kernels(self, device: DeviceInfo) -> KernelSet:
        if self._options.kernels == "torch" or device.obstacle:
            return "PyTorch"
        if device.kind == "cpu":
            return "AVX2"
        return "PyTorch" if self.inputs.footprint.dtype == torch.float32 else "Triton"

    def _room(self, stage: int, layers: range, context: int) -> int:
        """Bytes for the cache beside those layers; negative if they do not fit."""
        if stage == len(self._devices) - 1 and layers.start < (self._cpu_start or 0):
            return -1
        room = self.inputs.budgets[stage] - self.memory[stage].without_kv(layers, context)
        return min(room, self.kv_cap or room)

    def seconds(self, stage: int, layers: range, batch: DecodeBatch) -> float:
        """Of a decode step."""
        memory = self.memory[stage]
        how = (memory.device_kind, memory.kernels, memory.graphs)
        model = self._time_model(memory.footprint, batch, *how)
        return model.seconds(layers, self.bandwidths[stage])

    def with_draft_cost(self, plan: Plan) -> Plan:
        """Where a draft costs more than it would on resident stages like the last: its token
        fetches experts, or passes through a CPU."""

        def step_seconds(batch: DecodeBatch) -> float:
            return sum(
                self.seconds(index, stage.config.layers, batch) + fetch_seconds(stage, batch.rows)
                for index, stage in enumerate(plan.stages)
            )

        (*others, last), memory, drafted = plan.stages, self.memory[-1], step_seconds(ONE_DRAFT)
        if memory.draft:
            how = (memory.device_kind, memory.kernels, memory.graphs)
            drafted += memory.draft.seconds(*how, self.bandwidths[-1])
        cost = draft_cost(memory.device_kind, drafted, step_seconds(ONE_STREAM))
        last = replace(last, config=replace(last.config, draft_cost=cost))
        return replace(plan, stages=[*others, last])

    def busy_batch(self, stage: int, context: int) -> DecodeBatch:
        return busy_batch(self._devices[stage].kind, self.plan_budget.step_sequences, context)

    def _seconds(self, stage: int, layers: range, context: int) -> float:
        return self.seconds(stage, layers, self.busy_batch(stage, context))

    def split(self, context: int, requests: int = 1) -> list[range] | None:
        """Of the splits that hold the context, the one with the best KV cache and throughput.

        The slowest stage sets the throughput and the fullest sets the cache. So this starts at the
        fastest split, and goes on to the fastest with a larger cache, until no other can win.
        """
        if not self.fits(context, requests):
            return None
        sizer, least = self.sizer, self.sizer.for_requests(context, requests)
        size = self.memory[0].pool_costs(range(self._spec.num_layers)).of
        ample = self._ample_pools(context, least)

        @cache
        def assess(stage: int, layers: range) -> tuple[PoolCosts, int, float]:
            costs, room = self.memory[stage].pool_costs(layers), self._room(stage, layers, context)
            return costs, room, self._seconds(stage, layers, context)

        def fastest_with(kv_bytes: float) -> list[range] | None:
            pools = sizer.largest(context, least, ample, lambda own: size(own) <= kv_bytes)

            def seconds(stage: int, layers: range) -> float | None:
                costs, room, time = assess(stage, layers)
                return time if costs.of(pools) <= room else None

            return partition_at(self.inputs.cuts, len(self._devices), seconds)

        best, best_score, wanted = None, -1.0, 0.0
        while split := fastest_with(wanted):
            slowest = max(self._seconds(*own, context) for own in enumerate(split))
            kv_bytes = min(size(self._pools(split, context)), size(ample))
            if kv_bytes / slowest**_SPEED_WEIGHT > best_score:
                best, best_score = split, kv_bytes / slowest**_SPEED_WEIGHT
            # Later splits are no faster, so only one with a larger cache can win.
            beaten = max(wanted, best_score * slowest**_SPEED_WEIGHT)
            if max(beaten, kv_bytes) >= size(ample):
                break
            wanted = beaten * _POOL_GROWTH
        return best

    def _ample_pools(self, context: int, least: Pools) -> Pools:
        """The largest for which a split gives up speed."""
        if self._devices[0].kind == "cpu":  # Its pool is kept small whatever the split.
            return least
        return self.sizer.largest(
            context,
            least,
            self.most_pools(context, self.sizer.max_running),
            lambda pools: self.sizer.requests(context, pools) <= _AMPLE_REQUESTS,
        )

    def fits(self, context: int, requests: int = 1) -> bool:
        least = self.sizer.for_requests(context, requests)

        def fits(stage: int, layers: range) -> bool:
            kv_bytes = self.memory[stage].pool_costs(layers).of(least)
            return kv_bytes <= self._room(stage, layers, context)

        return can_partition_at(self.inputs.cuts, len(self._devices), fits)

    def longest_context(self, requests: int = 1) -> int:
        """0 if not even a short one fits."""
        return longest_that_fits(self._spec.context, lambda length: self.fits(length, requests))

    def _pools(self, split: list[range], context: int) -> Pools:
        sizer, least = self.sizer, self.sizer.for_one_request(context)
        costs = [self.memory[stage].pool_costs(layers) for stage, layers in enumerate(split)]
        rooms = [self._room(stage, layers, context) for stage, layers in enumerate(split)]
        contexts = sizer.max_running
        if self._devices[0].kind == "cpu" and self.kv_cap is None:
            # The rest of the machine needs its memory too.
            contexts, rooms = _CPU_POOL_CONTEXTS, [min(room, GIB) for room in rooms]
        most, pairs = self.most_pools(context, contexts), list(zip(costs, rooms, strict=True))
        return sizer.largest(
            context, least, most, lambda pools: all(c.of(pools) <= r for c, r in pairs)
        )

    def most_pools(self, context: int, contexts: int) -> Pools:
        one = self.sizer.for_one_request(context)
        states = self.sizer.max_running + one.states - 1
        return Pools(contexts * one.full, contexts * one.window, states)

    def stage(self, stage: int, layers: range, limits: Limits) -> StagePlan:
        memory = self.memory[stage]
        footprint, maps_tables = memory.footprint, memory.maps_tables and memory.on_host(layers) > 0
        draft = memory.draft if layers.stop == self._spec.num_layers else None
        how = (memory.device_kind, memory.kernels, memory.graphs, self.bandwidths[stage])
        return StagePlan(
            StageConfig(
                spec=self._spec,
                storage=footprint.storage,
                dtype=footprint.dtype,
                limits=limits,
                layers=layers,
                kernels=memory.kernels,
                graphs=memory.graphs,
                slab_bytes=self.plan_budget.slab_bytes,
                adapters=memory.adapter_room(layers),
                kv_int8=memory.kv_int8,
                vision=None if layers.start else self.inputs.vision,
                drafter=draft.drafter if draft else None,
                maps_tables=maps_tables,
                wire_dtype=self.inputs.footprint.dtype if has_cpu_stage(self._devices) else None,
                draft_cost=draft.cost(*how) if draft else 0.0,
            ),
            self._devices[stage],
            budget_bytes=self.inputs.budgets[stage],
            weight_bytes=memory.weights(layers),
            host_bytes=memory.on_host(layers) * (not maps_tables),
            pool_costs=memory.pool_costs(layers),
            kv_bytes=memory.pool_costs(layers).of(limits.pools),
            adapter_bytes=memory.adapters(layers),
            workspace_bytes=memory.workspace(layers, limits.context),
            table_bytes=memory.tables(layers, limits.context, limits),
            runtime_bytes=memory.runtime(layers),
            tower_weight_bytes=memory.tower_weights(layers),
            tower_workspace_bytes=memory.tower_workspace(layers),
            draft_weight_bytes=memory.draft_weights(layers),
            draft_workspace_bytes=memory.draft_workspace(layers, limits.context),
            step_read_bytes=footprint.read_per_step(layers),
            busy_step_seconds=self._seconds(stage, layers, limits.context),
        )
