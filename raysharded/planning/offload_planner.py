"""Plan a mixture that offloads experts: context, steps and KV pools against the cache."""

from __future__ import annotations

from dataclasses import replace
from functools import cache

from raysharded.kernels.interface import blocks_for
from raysharded.planning.budget import offload_levels, useful_context
from raysharded.planning.caches import TYPICAL_REQUEST
from raysharded.planning.fetching import fetch_seconds, miss_rate, seconds_to_fetch, streamed_tokens
from raysharded.planning.hosts import UNLIMITED
from raysharded.planning.inputs import PlanInputs
from raysharded.planning.memory import PlanBudget
from raysharded.planning.offload import Offloader, offloading
from raysharded.planning.plan import Plan
from raysharded.planning.resident import SHORT_REQUEST, USEFUL_REQUESTS, Planner, longest_that_fits
from raysharded.planning.timing import ONE_STREAM
from raysharded.stage.limits import CHEAP_ROWS, Pools

_TYPICAL_REQUESTS = 3
"""That the KV pool holds beside one of the full context."""
_KEPT_SHARE, _ADDED_ABSENCE = 2 / 3, 1.5
"""A default may leave no less than this of the resident experts, and multiply the absent ones by no
more than that. With few absent, long steps gain little."""


def plan_offloaded(inputs: PlanInputs) -> Plan | None:
    """At the useful context, or else the longest that fits."""
    context = inputs.options.max_context or longest_offloaded(inputs)
    levels = offload_levels(inputs, context)
    *others, frugal = (OffloadPlanner(inputs, level, context, levels[0]) for level in levels)
    lean = (frugal.least_plan(2) or frugal.least_plan(1)) if context else None
    if lean is None or not lean.offloads:
        return None
    for planner in others if _streams_ahead(lean) else ():
        if (plan := planner.least_plan(2)) and _is_affordable(plan, lean):
            return planner.finished(plan)
    return frugal.finished(lean)


def frugal_offloader(inputs: PlanInputs, context: int) -> Offloader:
    """With the least that works of everything."""
    level = offload_levels(inputs, context)[-1]
    planner = OffloadPlanner(inputs, level, context, level)
    return planner.offloader(planner.least_pools, cached_layers=1)


def longest_offloaded(inputs: PlanInputs) -> int:
    """Up to the useful context. 0 if not even a short one fits."""
    return longest_that_fits(
        useful_context(inputs.spec, inputs.options),
        lambda context: frugal_offloader(inputs, context).split() is not None,
    )


def _streams_ahead(plan: Plan) -> bool:
    return all(stage.placement.streams_ahead for stage in plan.stages if stage.placement)


def _is_affordable(plan: Plan, without: Plan) -> bool:
    return (
        plan.resident_share >= _KEPT_SHARE * without.resident_share
        and plan.absent_experts <= _ADDED_ABSENCE * without.absent_experts
    )


class OffloadPlanner:
    """For one level of the defaults, and one context."""

    def __init__(
        self, inputs: PlanInputs, level: PlanBudget, context: int, defaults: PlanBudget
    ) -> None:
        self._inputs, self._context, self._defaults = inputs, context, defaults
        self._planner = Planner(inputs, level)
        self.least_pools = self._planner.sizer.for_one_request(context)

    def offloader(self, pools: Pools, cached_layers: int) -> Offloader:
        inputs, kv_cap = self._inputs, self._planner.kv_cap

        @cache
        def spare(stage: int, layers: range) -> int:
            memory = self._planner.memory[stage]
            kv_bytes = memory.pool_costs(layers).of(pools)
            if kv_cap is not None and kv_bytes > kv_cap:
                return -UNLIMITED
            return inputs.budgets[stage] - memory.without_kv(layers, self._context) - kv_bytes

        return Offloader(inputs, inputs.hosts, spare, cached_layers)

    def least_plan(self, cached_layers: int) -> Plan | None:
        """With pools for one request, on the split that takes the least time for a token."""
        inputs, offloader = self._inputs, self.offloader(self.least_pools, cached_layers)

        def seconds(stage: int, layers: range) -> float:
            absent = inputs.placer.absent_share(layers, offloader.spare(stage, layers))
            missed = inputs.footprint.experts_per_token(layers) * miss_rate(absent)
            resident = self._planner.seconds(stage, layers, ONE_STREAM)
            return resident + seconds_to_fetch(inputs.devices[stage], missed)

        split = offloader.split(seconds)
        return self._plan(split, self.least_pools, cached_layers) if split else None

    def finished(self, least: Plan) -> Plan:
        """With room for more requests, and with what the engine must know of fetching."""
        plan, planner = self._with_larger_pools(least), self._planner
        stages = [
            replace(
                stage,
                busy_step_seconds=stage.busy_step_seconds
                + fetch_seconds(stage, planner.busy_batch(index, self._context).rows),
            )
            for index, stage in enumerate(plan.stages)
        ]
        # Each draft token fetches its own misses.
        limits = replace(
            plan.limits,
            checked_tokens=CHEAP_ROWS,
            streamed_tokens=streamed_tokens(plan, planner.bandwidths),
        )
        stages = [replace(stage, config=replace(stage.config, limits=limits)) for stage in stages]
        return planner.with_draft_cost(replace(plan, stages=stages, limits=limits))

    def _with_larger_pools(self, least: Plan) -> Plan:
        options, split = self._inputs.options, [stage.config.layers for stage in least.stages]
        is_asked = bool(options.kv_memory or options.max_batch)

        @cache
        def plan_with(pools: Pools) -> Plan | None:
            plan = self._plan(split, pools, cached_layers=2)
            return plan if plan and (is_asked or _is_affordable(plan, least)) else None

        pools = self._planner.sizer.largest(
            self._context, self.least_pools, self._wanted_pools(), lambda own: bool(plan_with(own))
        )
        return plan_with(pools) or least

    def _wanted_pools(self) -> Pools:
        options, sizer, context = self._inputs.options, self._planner.sizer, self._context
        if options.kv_memory:
            return self._planner.most_pools(context, sizer.max_running)
        requests = sizer.max_running if options.max_batch else USEFUL_REQUESTS
        others = max(
            min(_TYPICAL_REQUESTS, requests - 1) * blocks_for(min(context, TYPICAL_REQUEST)),
            (requests - 1) * blocks_for(min(context, SHORT_REQUEST)),
        )
        pools = sizer.for_requests(context, requests)
        return pools._replace(full=pools.full and pools.full + others)

    def _plan(self, split: list[range], pools: Pools, cached_layers: int) -> Plan | None:
        if (placements := self.offloader(pools, cached_layers).place(split)) is None:
            return None
        plan = self._planner.plan(split, self._context, self._defaults, pools)
        return replace(plan, stages=[*map(offloading, plan.stages, placements)])
