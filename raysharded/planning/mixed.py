"""Plan for GPUs and then one CPU stage, which takes as few layers as it can."""

from __future__ import annotations

from bisect import bisect_left

from raysharded.planning.budget import budget_levels, useful_context
from raysharded.planning.inputs import PlanInputs
from raysharded.planning.plan import Plan
from raysharded.planning.resident import USEFUL_REQUESTS, Planner, longest_that_fits


def plan_mixed(inputs: PlanInputs) -> Plan | None:
    """At the useful context, or else the longest that fits. A layer on the CPU costs more than any
    default gains, so they all give way to it."""
    levels, useful = budget_levels(inputs), useful_context(inputs.spec, inputs.options)
    frugal = Planner(inputs, levels[-1])
    context = inputs.options.max_context or longest_that_fits(useful, frugal.fits)
    if not context or not frugal.fits(context):
        return None
    starts = inputs.cuts[:-1]
    fitting = bisect_left(
        starts, True, key=lambda start: not Planner(inputs, levels[-1], start).fits(context)
    )
    planners = (Planner(inputs, level, cpu_start=starts[fitting - 1]) for level in levels)
    planner = next(each for each in planners if each.fits(context))
    split = planner.split(context, USEFUL_REQUESTS) or planner.split(context)
    assert split is not None
    return planner.with_draft_cost(planner.plan(split, context, levels[0]))
