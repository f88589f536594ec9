"""Why a model does not fit, and what would."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from raysharded.config import GIB
from raysharded.planning.budget import budget_levels, useful_context
from raysharded.planning.hosts import (
    UNLIMITED,
    HostBudgets,
    cpu_stage_memory,
    has_cpu_stage,
    total_by,
)
from raysharded.planning.inputs import PlanInputs
from raysharded.planning.offload import HostNeeds, Offloader
from raysharded.planning.offload_planner import frugal_offloader, longest_offloaded
from raysharded.planning.partition import partition_at
from raysharded.planning.plan import DoesNotFitError
from raysharded.planning.resident import LEAST_DEFAULT_CONTEXT, Planner
from raysharded.stage.device import DeviceInfo
from raysharded.terminal import format_bytes

_BUDGET_STEPS = 256
_MOST_ADVISED_CPU_SHARE = 0.5
_GPU_WEIGHT = 2**20
"""Of what a GPU lacks, against what a CPU stage after it does."""


class _Shortfall(NamedTuple):
    context: int
    text: str
    """The end of the sentence that says what does not fit, and advice on host memory."""
    budgets: list[int]
    """Of the devices, that would fit."""


class _Deferred:
    """A text that is made when it is read. Most refusals only end a trial, and are never read."""

    def __init__(self, make: Callable[[], str]) -> None:
        self._text = cache(make)

    def __str__(self) -> str:
        return self._text()

    def __repr__(self) -> str:
        return repr(self._text())

    def __reduce__(self) -> tuple[type[str], tuple[str]]:
        return str, (self._text(),)


def refusal(inputs: PlanInputs) -> DoesNotFitError:
    frugal = Planner(inputs, budget_levels(inputs)[-1])
    longest = max(frugal.longest_context(), inputs.may_offload and longest_offloaded(inputs))
    error = DoesNotFitError(_Deferred(lambda: _describe(frugal, longest)))
    error.longest_context = longest
    return error


def _describe(frugal: Planner, longest: int) -> str:
    inputs, options = frugal.inputs, frugal.inputs.options
    context = options.max_context or min(LEAST_DEFAULT_CONTEXT, inputs.spec.context)
    shorter = f" --max-context {longest} would fit." if longest else ""
    if not _least_short_split(frugal, context):
        return _describe_kv_cap(frugal, context) + shorter
    if inputs.may_offload:
        shortfall = _with_offloading(frugal, context)
    elif has_cpu_stage(inputs.devices):
        shortfall = _with_cpu_stage(frugal, context)
    else:
        enough = _resident_budgets(frugal, context)
        advice = _host_advice(inputs) if inputs.devices[0].kind == "cuda" else ""
        shortfall = _Shortfall(context, short_by(inputs, enough) + advice, enough)
    parts = {"its vision tower": inputs.vision, "the draft model": inputs.drafter}
    extras = [name for name, part in parts.items() if part]
    beside = f" with {' and '.join(extras)}" if extras else ""
    return (
        f"The model ({inputs.footprint.storage.label}){beside} does not fit in "
        f"{inputs.describe_budgets()} with a context of {shortfall.context} tokens"
        f"{shortfall.text}{shorter}{budget_advice(inputs, shortfall.budgets)}"
    )


def short_by(inputs: PlanInputs, enough: list[int]) -> str:
    return f": it is {format_bytes(sum(enough) - sum(inputs.budgets))} short."


def budget_advice(inputs: PlanInputs, enough: list[int]) -> str:
    if not has_cpu_stage(inputs.devices):
        return f" Budgets that would fit: --gpu-memory {in_mib(enough)}."
    (*on_gpus, on_cpu), cpu = enough, inputs.devices[-1]
    host = f" --cpu-memory {in_mib([on_cpu])}" * (on_cpu != inputs.budgets[-1])
    gpus = f" --gpu-memory {in_mib(on_gpus)}" * (on_gpus != inputs.budgets[:-1])
    more = {cpu.host.name: on_cpu - cpu_stage_memory(inputs.devices)} if cpu.host else {}
    return f" Budgets that would fit:{host}{gpus}{_with_more_ram(more)}."


def in_mib(sizes: Sequence[int]) -> str:
    return " ".join(f"{-(-size // 2**20)}MiB" if size else "0" for size in sizes)


def _kv_bytes(frugal: Planner, context: int, stage: int, layers: range) -> int:
    return frugal.memory[stage].pool_costs(layers).of(frugal.sizer.for_one_request(context))


def _resident_bytes(frugal: Planner, context: int, stage: int, layers: range) -> int:
    kv_bytes = _kv_bytes(frugal, context, stage, layers)
    return frugal.memory[stage].without_kv(layers, context) + kv_bytes


def _least_short_split(frugal: Planner, context: int) -> list[range]:
    """With resident weights. It is empty if --kv-memory allows none."""
    inputs = frugal.inputs

    def lack(stage: int, layers: range) -> int | None:
        if frugal.kv_cap is not None and _kv_bytes(frugal, context, stage, layers) > frugal.kv_cap:
            return None
        weight = _GPU_WEIGHT if inputs.devices[stage].kind != inputs.devices[-1].kind else 1
        need = _resident_bytes(frugal, context, stage, layers)
        return weight * max(need - inputs.budgets[stage], 0)

    return partition_at(inputs.cuts, len(inputs.devices), lack) or []


def _resident_budgets(frugal: Planner, context: int) -> list[int]:
    split = _least_short_split(frugal, context)
    needs = (_resident_bytes(frugal, context, *own) for own in enumerate(split))
    return [*map(max, needs, frugal.inputs.budgets)]


def _describe_kv_cap(frugal: Planner, context: int) -> str:
    def kv_bytes(stage: int, layers: range) -> int:
        return _kv_bytes(frugal, context, stage, layers)

    even = partition_at(frugal.inputs.cuts, len(frugal.inputs.devices), kv_bytes) or []
    least = max(kv_bytes(*own) for own in enumerate(even))
    return (
        f"--kv-memory {format_bytes(frugal.kv_cap or 0)} is too small: a context of {context} "
        f"tokens needs {format_bytes(least)} per stage."
    )


def _with_offloading(frugal: Planner, least_context: int) -> _Shortfall:
    """For the useful context, if host memory alone would give it."""
    inputs, context = frugal.inputs, useful_context(frugal.inputs.spec, frugal.inputs.options)
    if not (text := host_shortfall(frugal_offloader(inputs, context))):
        context = least_context
        text = host_shortfall(frugal_offloader(inputs, context))
    resident = _resident_budgets(frugal, context)
    enough = least_budgets(inputs, resident, lambda own: frugal_offloader(own, context))
    text = text or f", even with its experts offloaded{short_by(inputs, enough)}"
    return _Shortfall(context, text, enough)


def _with_cpu_stage(frugal: Planner, least_context: int) -> _Shortfall:
    """For the useful context, if host memory alone would give it."""
    inputs, context = frugal.inputs, useful_context(frugal.inputs.spec, frugal.inputs.options)
    if _resident_budgets(frugal, context)[:-1] != inputs.budgets[:-1]:
        context = least_context
    enough = _resident_budgets(frugal, context)
    return _Shortfall(context, short_by(inputs, enough), enough)


def host_shortfall(offloader: Offloader) -> str | None:
    """See `_Shortfall.text`. None if no amount of host memory would do."""
    if (needs := offloader.least_needs()) is None:
        return None
    hosts, lacking = offloader.hosts, _lacking_ram(offloader.hosts, needs)
    excesses = (max(need - most, 0) for need, most in zip(needs.experts, hosts.stages, strict=True))
    over_own = total_by(hosts.nodes, excesses)
    short = sum(
        max(total - hosts.shared[node], over_own[node], lacking[node])
        for node, total in total_by(hosts.nodes, needs.experts).items()
    )
    return (
        f": offloading its experts takes at least {format_bytes(sum(needs.experts))} of host "
        f"memory, and it is {format_bytes(short)} short. {_cpu_memory_advice(hosts, needs)}"
    )


def _lacking_ram(hosts: HostBudgets, needs: HostNeeds) -> dict[str, int]:
    totals = total_by(hosts.nodes, map(sum, zip(*needs, strict=True)))
    return {node: total - hosts.available[node] for node, total in totals.items()}


def _cpu_memory_advice(hosts: HostBudgets, needs: HostNeeds) -> str:
    more_ram = _with_more_ram(_lacking_ram(hosts, needs))
    return f"--cpu-memory {in_mib(needs.experts)} would fit{more_ram}."


def _with_more_ram(lacking: dict[str, int]) -> str:
    """Rounded up, so that it is enough."""
    sizes = [
        f"{-(-100 * size // GIB) / 100:.2f} GiB more RAM free on {node or 'this machine'}"
        for node, size in lacking.items()
        if size > 0
    ]
    return f", with {' and '.join(sizes)}" if sizes else ""


def least_budgets(
    inputs: PlanInputs, resident: list[int], offloader: Callable[[PlanInputs], Offloader]
) -> list[int]:
    """Of the devices, with the host memory as it is. The `resident` ones need none."""
    devices = [
        replace(device, available_bytes=UNLIMITED) if device.kind == "cuda" else device
        for device in inputs.devices
    ]

    def between(step: int) -> list[int]:
        pairs = zip(inputs.budgets, resident, strict=True)
        sizes = (least + (most - least) * step // _BUDGET_STEPS for least, most in pairs)
        return [size + -size % 2**20 for size in sizes]

    def fits(sizes: list[int]) -> bool:
        budgets = tuple(size / GIB for size in sizes)
        options = inputs.options.model_copy(update={"gpu_memory": budgets})
        return offloader(replace(inputs, options=options, devices=devices)).split() is not None

    enough = between(bisect_left(range(_BUDGET_STEPS), True, key=lambda step: fits(between(step))))
    for stage, budget in enumerate(between(0)):  # One small card may be all that is short.
        if fits(fewer := [*enough[:stage], budget, *enough[stage + 1 :]]):
            enough = fewer
    return enough


def _host_advice(inputs: PlanInputs) -> str:
    """For GPUs that use no host memory, how that would give them the useful context."""
    options, spec, hosts = inputs.options, inputs.spec, inputs.hosts
    context = useful_context(spec, options)
    if inputs.footprint.has_experts:
        needs = frugal_offloader(inputs, context).least_needs()
        return f" By offloading experts, {_cpu_memory_advice(hosts, needs)}" if needs else ""
    if options.layers or len(inputs.devices) == spec.max_stages:
        return ""
    mixed = replace(
        inputs,
        options=options.model_copy(update={"cpu_memory": None}),
        devices=[*inputs.devices, DeviceInfo("cpu", "CPU", "", 0)],
    )
    frugal = Planner(mixed.mapping_tables() or mixed, budget_levels(mixed)[-1])
    if not (split := _least_short_split(frugal, context)):
        return ""
    *on_gpus, on_cpu = _resident_budgets(frugal, context)
    fits = on_gpus == inputs.budgets and on_cpu <= hosts.available[hosts.nodes[-1]]
    if not fits or len(split[-1]) > _MOST_ADVISED_CPU_SHARE * spec.num_layers:
        return ""
    return (
        f" With its last {len(split[-1])} layer(s) on the CPU, which is far slower, --cpu-memory "
        f"{in_mib([on_cpu])} would fit."
    )
