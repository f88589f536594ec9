"""Why a model does not fit, and what would."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache

from raysharded.config import GIB
from raysharded.planning.budget import budget_levels, useful_context
from raysharded.planning.hosts import UNLIMITED, has_cpu_stage, total_by
from raysharded.planning.inputs import PlanInputs
from raysharded.planning.mixed import plan_mixed
from raysharded.planning.offload import Offloader
from raysharded.planning.offload_planner import frugal_offloader, longest_offloaded
from raysharded.planning.partition import partition_at
from raysharded.planning.plan import DoesNotFitError
from raysharded.planning.resident import LEAST_DEFAULT_CONTEXT, Planner
from raysharded.stage.device import DeviceInfo
from raysharded.terminal import format_bytes

_BUDGET_STEPS = 256
_GPU_WEIGHT = 2**20
"""Of what a GPU lacks, against what a CPU stage after it does."""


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
    shorter = f"--max-context {longest} would fit. " if longest else ""
    if (needs := _resident_needs(frugal, context)) is None:
        return f"{_describe_kv_cap(frugal, context)} {shorter}".strip()
    enough = [*map(max, needs, inputs.budgets)]
    short = f": it is {format_bytes(sum(enough) - sum(inputs.budgets))} short. "
    if inputs.may_offload:
        context, short, enough = _with_offloading(frugal, context)
    elif has_cpu_stage(inputs.devices):
        short += _cpu_stage_advice(inputs, enough.pop(), enough == inputs.budgets[:-1])
    elif inputs.devices[0].kind == "cuda":
        short += _host_advice(inputs)
    parts = {"its vision tower": inputs.vision, "the draft model": inputs.drafter}
    extras = [name for name, part in parts.items() if part]
    beside = f" with {' and '.join(extras)}" if extras else ""
    return (
        f"The model ({inputs.footprint.storage.label}){beside} does not fit in "
        f"{inputs.describe_budgets()} with a context of {context} tokens{short}{shorter}"
        f"Budgets that would fit: --gpu-memory {in_mib(enough)}."
    )


def in_mib(sizes: Sequence[int]) -> str:
    return " ".join(f"{-(-size // 2**20)}MiB" if size else "0" for size in sizes)


def _kv_bytes(frugal: Planner, context: int, stage: int, layers: range) -> int:
    return frugal.memory[stage].pool_costs(layers).of(frugal.sizer.for_one_request(context))


def _resident_needs(frugal: Planner, context: int) -> list[int] | None:
    """Of each stage, on the split that lacks the least. None if --kv-memory allows none."""
    inputs = frugal.inputs

    def need(stage: int, layers: range) -> int:
        kv_bytes = _kv_bytes(frugal, context, stage, layers)
        return frugal.memory[stage].without_kv(layers, context) + kv_bytes

    def lack(stage: int, layers: range) -> int | None:
        if frugal.kv_cap is not None and _kv_bytes(frugal, context, stage, layers) > frugal.kv_cap:
            return None
        weight = _GPU_WEIGHT if inputs.devices[stage].kind != inputs.devices[-1].kind else 1
        return weight * max(need(stage, layers) - inputs.budgets[stage], 0)

    split = partition_at(inputs.cuts, len(inputs.devices), lack)
    return split and [need(*own) for own in enumerate(split)]


def _describe_kv_cap(frugal: Planner, context: int) -> str:
    def kv_bytes(stage: int, layers: range) -> int:
        return _kv_bytes(frugal, context, stage, layers)

    even = partition_at(frugal.inputs.cuts, len(frugal.inputs.devices), kv_bytes) or []
    least = max(kv_bytes(*own) for own in enumerate(even))
    return (
        f"--kv-memory {format_bytes(frugal.kv_cap or 0)} is too small: a context of {context} "
        f"tokens needs {format_bytes(least)} per stage."
    )


def _with_offloading(frugal: Planner, least_context: int) -> tuple[int, str, list[int]]:
    """The context that the advice is for, the shortfall, and device budgets that would fit."""
    inputs, context = frugal.inputs, useful_context(frugal.inputs.spec, frugal.inputs.options)
    if not (short := host_shortfall(frugal_offloader(inputs, context))):
        context = least_context
        short = host_shortfall(frugal_offloader(inputs, context))
    resident = [*map(max, _resident_needs(frugal, context) or [], inputs.budgets)]
    enough = least_budgets(inputs, resident, lambda own: frugal_offloader(own, context))
    lack = format_bytes(sum(enough) - sum(inputs.budgets))
    return context, short or f", even with its experts offloaded: it is {lack} short. ", enough


def host_shortfall(offloader: Offloader) -> str | None:
    """The end of a sentence that says what does not fit, and the advice. None if no amount of host
    memory would do."""
    if (needs := offloader.least_needs()) is None:
        return None
    (experts, tables), hosts = needs, offloader.hosts
    totals = total_by(hosts.nodes, experts)
    over_own = total_by(
        hosts.nodes, (max(a - b, 0) for a, b in zip(experts, hosts.stages, strict=True))
    )
    overdrawn = hosts.overdrawn([*map(sum, zip(experts, tables, strict=True))])
    short = sum(
        max(
            total - hosts.shared[node],
            over_own[node],
            overdrawn.get(node, 0) - hosts.available[node],
        )
        for node, total in totals.items()
    )
    return (
        f": offloading its experts takes {format_bytes(sum(experts))} of host memory or more, and "
        f"it is {format_bytes(short)} short. {_cpu_memory_advice(offloader, *needs)}"
    )


def _cpu_memory_advice(offloader: Offloader, experts: list[int], tables: list[int]) -> str:
    hosts = offloader.hosts
    overdrawn = hosts.overdrawn([*map(sum, zip(experts, tables, strict=True))])
    more = {node: need - hosts.available[node] for node, need in overdrawn.items()}
    return f"--cpu-memory {in_mib(experts)} would fit{_with_more_ram(more)}. "


def _with_more_ram(by_node: dict[str, int]) -> str:
    """Rounded up, so that it is enough."""
    sizes = (
        f"{-(-100 * size // GIB) / 100:.2f} GiB more RAM free on {node or 'this machine'}"
        for node, size in by_node.items()
    )
    return f", with {' and '.join(sizes)}" if by_node else ""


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

    def fits(step: int) -> bool:
        budgets = tuple(size / GIB for size in between(step))
        options = inputs.options.model_copy(update={"gpu_memory": budgets})
        return offloader(replace(inputs, options=options, devices=devices)).split() is not None

    return between(bisect_left(range(_BUDGET_STEPS), True, key=fits))


def _cpu_stage_advice(inputs: PlanInputs, need: int, gpus_suffice: bool) -> str:
    cpu, more = inputs.devices[-1], need - inputs.devices[-1].available_bytes
    ram = _with_more_ram({cpu.host.name if cpu.host else "": more} if more > 0 else {})
    if gpus_suffice:
        return f"--cpu-memory {in_mib([need])} would fit{ram}. "
    return f"The CPU stage needs --cpu-memory {in_mib([need])}{ram}, and the GPUs more too. "


def _host_advice(inputs: PlanInputs) -> str:
    """For GPUs that use no host memory, how that would help."""
    options, spec = inputs.options, inputs.spec
    if inputs.footprint.has_experts:
        offloader = frugal_offloader(inputs, useful_context(spec, options))
        needs = offloader.least_needs()
        return f"By offloading experts, {_cpu_memory_advice(offloader, *needs)}" if needs else ""
    if options.layers or len(inputs.devices) == spec.max_stages:
        return ""
    cpu = DeviceInfo("cpu", "CPU", "", inputs.hosts.available[inputs.hosts.nodes[-1]])
    options = options.model_copy(update={"cpu_memory": (UNLIMITED / GIB,)})
    plan = plan_mixed(replace(inputs, options=options, devices=[*inputs.devices, cpu]))
    if plan is None or plan.cpu_layers > spec.num_layers / 2:
        return ""
    return (
        f"With its last {plan.cpu_layers} layer(s) on the CPU, which is far slower, --cpu-memory "
        f"{in_mib([plan.stages[-1].peak_bytes])} would fit. "
    )
