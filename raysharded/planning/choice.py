"""The defaults that depend on the devices: how exact the weights are, and which GPUs are used."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace

from raysharded.checkpoint.storage import AUTO_METHODS, Storage
from raysharded.config import LoadOptions
from raysharded.errors import InputError
from raysharded.models.spec import ModelSpec
from raysharded.planning.budget import ESSENTIAL_CONTEXT, SPARE_ADAPTERS, useful_context
from raysharded.planning.plan import Plan
from raysharded.stage.device import DeviceInfo

_CPU_SHARE = 0.8

MakePlan = Callable[[Storage, LoadOptions, list[DeviceInfo]], Plan]


def choose_plan(
    spec: ModelSpec,
    storages: Sequence[Storage],
    options: LoadOptions,
    devices: list[DeviceInfo],
    make: MakePlan,
) -> Plan:
    """With the first of the storages that holds a useful context, or else with the last."""
    useful = useful_context(spec, options)
    if options.expects_adapters and options.max_adapters is None:
        # Their room then outranks the precision, and all but an essential context.
        with suppress(InputError):
            stated = options.model_copy(update={"max_adapters": SPARE_ADAPTERS})
            plan = choose_plan(spec, storages, stated, devices, make)
            if plan.limits.context >= min(useful, ESSENTIAL_CONTEXT):
                return plan
    modest = [_modest(device, options) for device in devices]
    for storage in storages[:-1]:
        with suppress(InputError):
            trial = make(storage, options, modest)
            if trial.training_tokens or trial.limits.context >= useful:
                return trial if modest == devices else make(storage, options, devices)
    return make(storages[-1], options, devices)


def _modest(device: DeviceInfo, options: LoadOptions) -> DeviceInfo:
    """A CPU's memory is also for the other replicas, and for the processes around the tensors."""
    if device.kind != "cpu" or options.gpu_memory:
        return device
    share = int(device.available_bytes * _CPU_SHARE) // options.copies
    return replace(device, available_bytes=share)


def helpful_gpus(
    gpus: list[DeviceInfo], plan_on: Callable[[list[DeviceInfo]], Plan]
) -> tuple[list[int], Plan]:
    """The indices of those to use, and their plan. The weakest are left out if that gains.

    All stages have the same number of KV blocks, so a small GPU limits the others. One without
    bfloat16 or the fast kernels slows them.
    """

    def strength(index: int) -> tuple[bool, bool, int]:
        return gpus[index].has_bfloat16, not gpus[index].obstacle, gpus[index].available_bytes

    order = sorted(range(len(gpus)), key=strength)
    best: tuple[list[int], Plan] | None = None
    refusals = []
    for count in range(len(gpus)):
        kept = sorted(order[count:])
        try:
            plan = plan_on([gpus[index] for index in kept])
        except InputError as error:
            refusals.append(error)
            continue
        if best is None or _gains(plan, best[1]):
            best = kept, plan
    if best is None:
        raise refusals[0]
    return best


def _gains(fewer: Plan, more: Plan) -> bool:
    def merit(plan: Plan) -> tuple[int, int, bool]:
        method = plan.storage.method
        loss = AUTO_METHODS.index(method) if method in AUTO_METHODS else 0
        modern = all(s.device.has_bfloat16 and not s.device.obstacle for s in plan.stages)
        return -loss, plan.limits.context, modern

    if merit(fewer) != merit(more):
        return merit(fewer) > merit(more)
    return _capacity(fewer) > _capacity(more)


def _capacity(plan: Plan) -> float:
    """The KV pool times the speed, so that a larger pool must make up for a slower step."""
    slowest = max(stage.step_cost_bytes / stage.device.speed for stage in plan.stages)
    return (plan.limits.pools.blocks or plan.limits.pools.states) / slowest
