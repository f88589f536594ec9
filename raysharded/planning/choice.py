"""The defaults that depend on the devices: how exact the weights are, and which GPUs are used."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import combinations

from raysharded.checkpoint.storage import AUTO_METHODS, Storage
from raysharded.checkpoint.vision import Vision
from raysharded.config import LoadOptions
from raysharded.errors import InputError
from raysharded.models.spec import ModelSpec
from raysharded.planning.budget import (
    ESSENTIAL_CONTEXT,
    RESIDENT_CONTEXT,
    SPARE_ADAPTERS,
    USEFUL_CONTEXT,
    useful_context,
)
from raysharded.planning.fetching import fetch_seconds, stream_seconds
from raysharded.planning.hosts import has_cpu_stage
from raysharded.planning.plan import Plan
from raysharded.planning.timing import HANDOVER_SECONDS
from raysharded.stage.device import DeviceInfo

_CPU_SHARE = 0.8
_PROMPT_TOKENS, _ANSWER_TOKENS = 8192, 512
_KEPT_RESIDENT_SHARE = 0.9
_MOST_DRAFT_COST = 0.5
"""In plain steps. A dearer draft must nearly always be accepted to gain anything."""
# Each choice of GPUs takes a plan, so only this many of the weakest are tried in all combinations.
_MOST_COMBINED = 4

MakePlan = Callable[[Storage, LoadOptions, list[DeviceInfo]], Plan]


def choose_plan(
    spec: ModelSpec,
    storages: Sequence[Storage],
    options: LoadOptions,
    devices: list[DeviceInfo],
    make: MakePlan,
) -> Plan:
    """With the first of the storages that holds a useful context, or else with the last. Only
    that one may offload, or put layers on a CPU."""
    useful = useful_context(spec, options)
    if options.expects_adapters and options.stated_adapters is None:
        # Their room then outranks the precision, and all but an essential context.
        with suppress(InputError):
            stated = options.model_copy(update={"max_adapters": SPARE_ADAPTERS})
            plan = choose_plan(spec, storages, stated, devices, make)
            if plan.limits.context >= min(useful, ESSENTIAL_CONTEXT):
                return plan
    modest = [_modest(device, options) for device in devices]
    resident = options.model_copy(update={"cpu_memory": (0,)})

    def quantizing_holds_tables() -> bool:
        with suppress(InputError):
            return not _maps_tables(make(storages[-1], resident, devices))
        return False

    for storage in () if has_cpu_stage(devices) else storages[:-1]:
        with suppress(InputError):
            trial = make(storage, resident, modest)
            is_enough = trial.training_tokens or trial.limits.context >= useful
            if is_enough and not (_maps_tables(trial) and quantizing_holds_tables()):
                is_final = modest == devices and not options.cpu_memory
                return trial if is_final else make(storage, options, devices)
    return make(storages[-1], options, devices)


def with_tower_if_room(
    vision: Vision, useful: int, plan_with: Callable[[Vision | None], Plan]
) -> Plan:
    """A tower that nobody asked for may shrink the KV pool, and the context down to a `useful`
    one. It may take a little from a cache of experts. Nothing else gives way to it."""
    plain = plan_with(None)
    with suppress(InputError):
        plan = plan_with(vision)
        if (
            plan.storage is plain.storage
            and plan.limits.context >= min(plain.limits.context, useful)
            and plan.spare_adapters >= plain.spare_adapters
            and len(plan.economies) <= len(plain.economies)
            and _is_as_resident(plan, plain)
        ):
            return plan
    return plain


def with_mtp_if_room(plain: Plan, options: LoadOptions, plan_with_mtp: Callable[[], Plan]) -> Plan:
    """An MTP layer may shrink the KV pool, the context down to a useful one, and the room for
    adapters that nobody expects. Nothing else gives way to it, but for a cache of experts: by a
    little if the drafts would gain, and by what it takes if they are asked for."""
    with suppress(InputError):
        plan = plan_with_mtp()
        given_up = {*plan.economies} - {
            *(plain.economies if plain.offloads or plain.cpu_layers else ())
        }
        is_cheap = _is_as_resident(plan, plain) and all(
            flag.startswith("--max-adapters") for flag in given_up
        )
        if plain.offloads:
            gains = plan.stages[-1].config.draft_cost < _MOST_DRAFT_COST
            is_cheap = bool(options.speculate) or (is_cheap and gains)
        if (
            is_cheap
            and plan.limits.context >= useful_context(plan.footprint.spec, options)
            and (plan.spare_adapters >= plain.spare_adapters or not options.expects_adapters)
        ):
            return plan
    return replace(plain, mtp_gave_way=True)


def _maps_tables(plan: Plan) -> bool:
    return any(stage.config.maps_tables for stage in plan.stages)


def _is_as_resident(plan: Plan, plain: Plan) -> bool:
    return (
        plan.offloads <= plain.offloads
        and plan.resident_share >= _KEPT_RESIDENT_SHARE * plain.resident_share
        and (plan.limits.step_tokens >= plain.limits.step_tokens or not plan.offloads)
        and plan.cpu_layers <= plain.cpu_layers
        and _maps_tables(plan) <= _maps_tables(plain)
    )


def _modest(device: DeviceInfo, options: LoadOptions) -> DeviceInfo:
    """A CPU's memory is also for the other replicas, and for the processes around the tensors."""
    if device.kind != "cpu" or options.gpu_memory:
        return device
    share = int(device.available_bytes * _CPU_SHARE) // options.copies
    return replace(device, available_bytes=share)


def helpful_gpus(
    gpus: list[DeviceInfo], plan_on: Callable[[list[DeviceInfo]], Plan]
) -> tuple[list[int], Plan]:
    """The indices of those to use, and their plan. Some are left out if that gains.

    All stages have the same number of KV blocks, so a small GPU limits the others, and a slow one
    holds them up. Plans are ranked by one measure, and the choices without a GPU are among the
    choices with it, so adding a GPU never lowers the rank.
    """
    plans, refusals = [], []
    for kept in _choices(gpus):
        try:
            plans.append((kept, plan_on([gpus[index] for index in kept])))
        except InputError as error:
            refusals.append(error)
    if not plans:
        raise refusals[0]
    return max(plans, key=lambda own: _merit(own[1]))


def _choices(gpus: list[DeviceInfo]) -> Iterator[list[int]]:
    """The indices to keep, beginning with all. Of choices that are alike, only the first."""

    def strength(index: int) -> tuple[bool, bool, float]:
        gpu = gpus[index]
        return gpu.has_bfloat16, not gpu.obstacle, gpu.available_bytes * (gpu.bandwidth or 1)

    order = sorted(range(len(gpus)), key=strength)
    seen = set()
    for count in range(len(gpus)):
        for left_out in combinations(order[: max(count, _MOST_COMBINED)], count):
            kept = [index for index in range(len(gpus)) if index not in left_out]
            traits = tuple((replace(gpus[i], identity=""), gpus[i].link_bandwidth) for i in kept)
            if traits not in seen:
                seen.add(traits)
                yield kept


def _merit(plan: Plan) -> tuple[float, ...]:
    method = plan.storage.method
    loss = AUTO_METHODS.index(method) if method in AUTO_METHODS else 0
    modern = all(s.device.has_bfloat16 and not s.device.obstacle for s in plan.stages)
    capacity = plan.kv_bytes / token_seconds_under_load(plan)
    context = plan.limits.context
    residence = min(context, RESIDENT_CONTEXT), not plan.offloads
    useful = min(context, USEFUL_CONTEXT), -plan.cpu_layers, -_waiting_seconds(plan)
    return -loss, *residence, *useful, bool(plan.vision), context, modern, capacity


def _waiting_seconds(plan: Plan) -> float:
    """Of a typical request, for absent experts. A small card may raise the resident share, and yet
    force short steps on all the others."""
    steps = -(-_PROMPT_TOKENS // plan.limits.step_tokens)
    return sum(
        steps * stream_seconds(s) + _ANSWER_TOKENS * fetch_seconds(s, 1) for s in plan.stages
    )


def token_seconds_under_load(plan: Plan) -> float:
    """Between two tokens of a request. A step is in flight for each stage, and all of them queue
    at the slowest, so a stage that takes over little work only adds to the wait."""
    return len(plan.stages) * (plan.slowest_step_seconds + HANDOVER_SECONDS)
