"""From a model, its settings and the devices at hand to one configuration per stage."""

from __future__ import annotations

from bisect import bisect_left
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from itertools import accumulate

import torch

from raysharded.checkpoint.drafter import Drafter
from raysharded.checkpoint.storage import Storage
from raysharded.checkpoint.vision import Vision
from raysharded.config import GIB, LoadOptions
from raysharded.errors import InputError
from raysharded.kernels.interface import BLOCK_TOKENS, KernelSet
from raysharded.models.spec import ModelSpec
from raysharded.planning.budget import (
    ample_levels,
    budget_levels,
    default_context,
    flags_for,
    useful_context,
)
from raysharded.planning.caches import PoolCosts, PoolSizer
from raysharded.planning.drafts import DraftFootprint, max_drafts
from raysharded.planning.footprint import Footprint, PerLayer
from raysharded.planning.memory import MemoryModel, PlanBudget
from raysharded.planning.partition import can_partition_at, partition_at
from raysharded.planning.plan import DoesNotFitError, Plan, StagePlan, stage_budgets
from raysharded.planning.timing import TimeModel, bandwidths, busy_batch
from raysharded.stage.config import StageConfig
from raysharded.stage.device import DeviceInfo
from raysharded.stage.limits import CHEAP_ROWS, Limits, Pools
from raysharded.terminal import format_bytes

_USEFUL_REQUESTS = 8
_AMPLE_REQUESTS = 64
"""A split gives up no speed for a KV cache that admits more typical requests than this."""
_SPEED_WEIGHT = 1.25
"""At 1, filling a slow card would gain as much KV cache as it loses speed, however slow it is."""
_POOL_GROWTH = 1.02
_CPU_POOL_CONTEXTS = 8
_KEPT_KV_SHARE = 0.9
"""Of the KV cache, where a larger batch and graphs for prompts take from it."""
_SHORT_REQUEST = 512
_GPU_CHECKED_TOKENS = 64
_LEAST_DEFAULT_CONTEXT = 4 * BLOCK_TOKENS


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
    if options.layers:
        _check_stated_split(spec, options.layers, stages)


def _check_stated_split(spec: ModelSpec, counts: tuple[int, ...], stages: int) -> None:
    flag = _layers_flag(counts)
    if len(counts) != stages:
        raise InputError(f"{flag} has {len(counts)} count(s) for {stages} stage(s).")
    if sum(counts) != spec.num_layers:
        raise InputError(
            f"{flag} adds up to {sum(counts)} layers, not the model's {spec.num_layers}."
        )
    for cut in accumulate(counts):
        if cut not in spec.cuts:
            [joined] = (own for own in spec.segments(range(spec.num_layers)) if cut in own)
            raise InputError(
                f"{flag} begins a stage at layer {cut}, but layers {joined[0]}-{joined[-1]} share "
                "state, and must be on one stage."
            )


def _layers_flag(counts: Sequence[int]) -> str:
    return f"--layers {' '.join(map(str, counts))}"


def allowed_cuts(spec: ModelSpec, options: LoadOptions) -> list[int]:
    """Where a stage may end. A stated split leaves no choice."""
    return [*(accumulate(options.layers) if options.layers else spec.cuts)]


def describe_budgets(budgets: list[int], options: LoadOptions) -> str:
    stated = f" as {_layers_flag(options.layers)}" if options.layers else ""
    return " + ".join(map(format_bytes, budgets)) + stated


def make_plan(
    spec: ModelSpec,
    storage: Storage,
    options: LoadOptions,
    devices: list[DeviceInfo],
    adapters: Sequence[Mapping[str, int]] = (),
    vision: Vision | None = None,
    drafter: Drafter | None = None,
) -> Plan:
    """`devices` has one entry per stage; `adapters` has the ranks of each that loads at once."""
    check_against_model(spec, options, len(devices))
    footprint = Footprint(spec, storage, choose_dtype(options, devices))
    budgets = stage_budgets(options, devices)
    given = [footprint.adapter(ranks) for ranks in adapters]
    whole_image = vision.max_tokens if vision and vision.tower.bidirectional else 0
    levels = budget_levels(footprint, options, devices[0].kind, min(budgets), whole_image)
    draft = DraftFootprint(drafter.beside(storage), footprint) if drafter else None
    planners = [
        Planner(footprint, given, options, devices, budgets, x, vision, draft) for x in levels
    ]

    roomy, frugal = planners[0], planners[-1]
    context = options.max_context or roomy.longest_context()
    if context < (useful := useful_context(spec, options)):
        context = default_context(context, frugal.longest_context(), useful)
    elif context > useful and (spec.window or spec.recurrent_caches):
        context = max(roomy.longest_context(_USEFUL_REQUESTS), useful)
    for planner in planners if context else ():
        if split := planner.split(context, _USEFUL_REQUESTS) or planner.split(context):
            plan = planner.plan(split, context, levels[0])
            if planner is roomy and devices[0].kind == "cuda":
                plan = planner.with_spare_memory(plan)
            return replace(plan, given_adapters=len(adapters))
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
        vision: Vision | None = None,
        draft: DraftFootprint | None = None,
    ) -> None:
        self._vision, self._adapters, self._draft = vision, adapters, draft
        self._footprint, self._spec, self._options = footprint, footprint.spec, options
        self._devices, self._budgets, self._plan_budget = devices, budgets, plan_budget
        self._kv_cap = None if options.kv_memory is None else round(options.kv_memory * GIB)
        running = plan_budget.step_sequences * len(devices)
        shares_prefixes = options.prefix_cache and not self._spec.has_growing_state
        self._sizer = PoolSizer(self._spec, plan_budget.step_tokens, running, shares_prefixes)
        self._cuts, self.bandwidths = allowed_cuts(self._spec, options), bandwidths(devices)
        self._time_model = cache(TimeModel)
        self.memory = []
        for device in devices:
            kernels = self._kernels(device)
            graphs = kernels == "Triton" and options.cuda_graphs and footprint.routable
            graphs &= not self._spec.model.why_no_graphs
            given = (footprint, adapters, device.kind, kernels, graphs, plan_budget)
            kv_int8 = options.kv_dtype == "int8"
            self.memory.append(
                MemoryModel(
                    *given, kv_int8, vision, stages=len(devices), cores=device.cores, draft=draft
                )
            )

    def plan(self, split: list[range], context: int, defaults: PlanBudget) -> Plan:
        plan_budget, spec = self._plan_budget, self._spec
        limits = Limits(
            context=context,
            pools=self._pools(split, context),
            step_tokens=plan_budget.step_tokens,
            step_sequences=plan_budget.step_sequences,
            window=spec.window,
            lookbehind=spec.lookbehind,
            shares_prefixes=self._sizer.shares_prefixes,
            max_drafts=max_drafts(
                spec, self._options, self._draft.drafter if self._draft else None
            ),
            whole_images=bool(self._vision and self._vision.tower.bidirectional),
            stages=len(split),
            checked_tokens=_GPU_CHECKED_TOKENS
            if all(m.graphs for m in self.memory)
            else CHEAP_ROWS,
            graph_tokens=plan_budget.graph_tokens,
        )
        stages = [self.stage(stage, layers, limits) for stage, layers in enumerate(split)]
        check_host_memory(stages)
        economies = flags_for(plan_budget, defaults)
        return Plan(stages, limits, self._footprint, plan_budget.spare_adapters, economies)

    def with_spare_memory(self, plan: Plan) -> Plan:
        """With the largest batch that the KV cache could fill, if that takes little from it."""
        split, context = [stage.config.layers for stage in plan.stages], plan.limits.context
        for level in ample_levels(self._plan_budget, self._spec, self._options):
            planner = Planner(
                self._footprint,
                self._adapters,
                self._options,
                self._devices,
                self._budgets,
                level,
                self._vision,
                self._draft,
            )
            ample = planner.plan(split, context, defaults=level)
            short = ample.sizer.while_decoding(min(context, _SHORT_REQUEST))
            fills_it = all(
                need * level.step_sequences <= size
                for need, size in zip(short, ample.limits.pools, strict=True)
            )
            if (
                (fills_it or level.step_sequences == plan.limits.step_sequences)
                and ample.typical_requests >= min(plan.typical_requests, _USEFUL_REQUESTS)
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
        return "PyTorch" if self._footprint.dtype == torch.float32 else "Triton"

    def _room(self, stage: int, layers: range, context: int) -> int:
        """Bytes for the cache beside those layers; negative if they do not fit."""
        room = self._budgets[stage] - self.memory[stage].without_kv(layers, context)
        return min(room, self._kv_cap or room)

    def _seconds(self, stage: int, layers: range, context: int) -> float:
        memory = self.memory[stage]
        batch = busy_batch(memory.device_kind, self._plan_budget.step_sequences, context)
        how = (memory.device_kind, memory.kernels, memory.graphs)
        model = self._time_model(self._footprint, batch, *how)
        return model.seconds(layers, self.bandwidths[stage])

    def split(self, context: int, requests: int = 1) -> list[range] | None:
        """Of the splits that hold the context, the one with the best KV cache and throughput.

        The slowest stage sets the throughput and the fullest sets the cache. So this starts at the
        fastest split, and goes on to the fastest with a larger cache, until no other can win.
        """
        if not self._fits(context, requests):
            return None
        sizer, least = self._sizer, self._sizer.for_requests(context, requests)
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

            return partition_at(self._cuts, len(self._devices), seconds)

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
        return self._sizer.largest(
            context,
            least,
            self._most_pools(context, self._sizer.max_running),
            lambda pools: self._sizer.requests(context, pools) <= _AMPLE_REQUESTS,
        )

    def _fits(self, context: int, requests: int) -> bool:
        least = self._sizer.for_requests(context, requests)

        def fits(stage: int, layers: range) -> bool:
            kv_bytes = self.memory[stage].pool_costs(layers).of(least)
            return kv_bytes <= self._room(stage, layers, context)

        return can_partition_at(self._cuts, len(self._devices), fits)

    def longest_context(self, requests: int = 1) -> int:
        """0 if not even a short one fits."""
        own = self._spec.context
        if self._fits(own, requests):
            return own
        lengths = range(_LEAST_DEFAULT_CONTEXT, own, BLOCK_TOKENS)
        fitting = bisect_left(lengths, True, key=lambda length: not self._fits(length, requests))
        return lengths[fitting - 1] if fitting else 0

    def _pools(self, split: list[range], context: int) -> Pools:
        sizer, least = self._sizer, self._sizer.for_one_request(context)
        costs = [self.memory[stage].pool_costs(layers) for stage, layers in enumerate(split)]
        rooms = [self._room(stage, layers, context) for stage, layers in enumerate(split)]
        contexts = sizer.max_running
        if self._devices[0].kind == "cpu" and self._kv_cap is None:
            # The rest of the machine needs its memory too.
            contexts, rooms = _CPU_POOL_CONTEXTS, [min(room, GIB) for room in rooms]
        most, pairs = self._most_pools(context, contexts), list(zip(costs, rooms, strict=True))
        return sizer.largest(
            context, least, most, lambda pools: all(c.of(pools) <= r for c, r in pairs)
        )

    def _most_pools(self, context: int, contexts: int) -> Pools:
        one = self._sizer.for_one_request(context)
        states = self._sizer.max_running + one.states - 1
        return Pools(contexts * one.full, contexts * one.window, states)

    def stage(self, stage: int, layers: range, limits: Limits) -> StagePlan:
        memory, footprint = self.memory[stage], self._footprint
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
                slab_bytes=self._plan_budget.slab_bytes,
                adapters=memory.adapter_room(layers),
                kv_int8=memory.kv_int8,
                vision=None if layers.start else self._vision,
                drafter=draft.drafter if draft else None,
                draft_cost=draft.cost(*how) if draft else 0.0,
            ),
            self._devices[stage],
            budget_bytes=self._budgets[stage],
            weight_bytes=memory.weights(layers),
            host_bytes=memory.on_host(layers),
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

    def shortfall(self, context: int) -> DoesNotFitError:
        longest = self.longest_context()
        error = DoesNotFitError(self._describe_shortfall(context, longest))
        error.longest_context = longest
        return error

    def _describe_shortfall(self, context: int, longest: int) -> str:
        stages = len(self._devices)
        shorter = f"--max-context {longest} would fit. " if longest else ""

        def kv(stage: int, layers: range) -> int:
            return self.memory[stage].pool_costs(layers).of(self._sizer.for_one_request(context))

        def need(stage: int, layers: range) -> int:
            return self.memory[stage].without_kv(layers, context) + kv(stage, layers)

        def lack(stage: int, layers: range) -> int | None:
            if self._kv_cap is not None and kv(stage, layers) > self._kv_cap:
                return None
            return max(need(stage, layers) - self._budgets[stage], 0)

        split = partition_at(self._cuts, stages, lack)
        if split is None:
            even = partition_at(self._cuts, stages, kv) or []
            least = max(kv(stage, layers) for stage, layers in enumerate(even))
            return (
                f"--kv-memory {format_bytes(self._kv_cap or 0)} is too small: a context of "
                f"{context} tokens needs {format_bytes(least)} per stage. {shorter}".strip()
            )
        needs = [need(stage, layers) for stage, layers in enumerate(split)]
        pairs = list(zip(needs, self._budgets, strict=True))
        short = sum(max(needed - budget, 0) for needed, budget in pairs)
        enough = " ".join(f"{-(-max(pair) // 2**20)}MiB" for pair in pairs)
        parts = {"its vision tower": self._vision, "the draft model": self._draft}
        extras = [name for name, part in parts.items() if part]
        beside = f" with {' and '.join(extras)}" if extras else ""
        return (
            f"The model ({self._footprint.storage.label}){beside} does not fit in "
            f"{describe_budgets(self._budgets, self._options)} with a context of {context} tokens: "
            f"it is {format_bytes(short)} short. {shorter}Budgets that would fit: --gpu-memory "
            f"{enough}."
        )


def check_host_memory(stages: list[StagePlan]) -> None:
    needs: Counter[str] = Counter()
    for stage in stages:
        if host := stage.device.host:
            needs[host.name] += stage.host_bytes
            if stage.host_bytes and needs[host.name] > host.available_bytes:
                raise InputError(
                    f"The model keeps {format_bytes(needs[host.name])} of lookup tables in host "
                    f"memory, and {host.name} has {format_bytes(host.available_bytes)} available."
                )


def choose_dtype(options: LoadOptions, devices: list[DeviceInfo]) -> torch.dtype:
    lacking = next((device for device in devices if not device.has_bfloat16), None)
    if options.dtype == "bfloat16" and lacking:
        raise InputError(f"{lacking.name} has no bfloat16. Use --dtype float16.")
    if options.dtype:
        return getattr(torch, options.dtype)
    if devices[0].kind == "cpu":
        return torch.float32
    return torch.float16 if lacking else torch.bfloat16
