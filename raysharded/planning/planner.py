"""From a model, its settings and the devices at hand to one configuration per stage."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import accumulate

import torch

from raysharded.checkpoint.drafter import Drafter
from raysharded.checkpoint.storage import Storage
from raysharded.checkpoint.vision import Vision
from raysharded.config import LoadOptions
from raysharded.errors import InputError
from raysharded.models.spec import ModelSpec
from raysharded.planning.budget import budget_levels, resident_context
from raysharded.planning.footprint import Footprint
from raysharded.planning.hosts import HostBudgets, has_cpu_stage
from raysharded.planning.inputs import PlanInputs, layers_flag
from raysharded.planning.mixed import plan_mixed
from raysharded.planning.offload_planner import plan_offloaded
from raysharded.planning.plan import Plan
from raysharded.planning.refusal import refusal
from raysharded.planning.resident import plan_resident
from raysharded.planning.tables import with_tables_placed
from raysharded.stage.device import DeviceInfo


def make_plan(
    spec: ModelSpec,
    storage: Storage,
    options: LoadOptions,
    devices: list[DeviceInfo],
    adapters: Sequence[Mapping[str, int]] = (),
    vision: Vision | None = None,
    drafter: Drafter | None = None,
) -> Plan:
    """`devices` has one entry per stage, all of one kind or else GPUs and then one CPU. `adapters`
    has the ranks of each that loads at once."""
    check_against_model(spec, options, len(devices))
    footprint = Footprint(spec, storage, choose_dtype(options, devices))
    inputs = PlanInputs(footprint, options, devices, adapters, vision, drafter)
    check_cpu_memory(inputs)

    def context_of(plan: Plan | None) -> int:
        return plan.limits.context if plan else 0

    if has_cpu_stage(devices):
        inputs = inputs.mapping_tables() or inputs
        plan = plan_mixed(inputs)
    else:
        enough = resident_context(spec, options)
        plan = plan_resident(inputs, budget_levels(inputs))
        if context_of(plan) < enough and (mapping := inputs.mapping_tables()):
            inputs = mapping
            plan = max(plan, plan_resident(inputs, budget_levels(inputs)), key=context_of)
        if context_of(plan) < enough and inputs.may_offload:
            plan = max(plan, plan_offloaded(inputs), key=context_of)
    if plan is None:
        raise refusal(inputs)
    hosts = HostBudgets.for_training(options, devices)
    return replace(with_tables_placed(plan, inputs), given_adapters=len(adapters), hosts=hosts)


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
    flag = layers_flag(counts)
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


def check_cpu_memory(inputs: PlanInputs) -> None:
    """A dense model takes only the last value, for its CPU stage."""
    given, stages = len(inputs.options.cpu_memory or ()), len(inputs.devices)
    is_dense = not inputs.footprint.has_experts
    counts = (stages, stages - 1 if has_cpu_stage(inputs.devices) else stages + is_dense)
    if given > 1 and given not in counts:
        raise InputError(
            f"--cpu-memory takes one value, or one per stage: got {given} for {stages} stage(s)."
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
