"""The plan for a pipeline that takes another's place."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from raysharded.config import LoadOptions
from raysharded.errors import InputError
from raysharded.planning.plan import Plan
from raysharded.stage.device import DeviceInfo


def plan_successor(
    first: Plan,
    last: Plan,
    options: LoadOptions,
    holds_adapters: Callable[[Plan], bool],
    plan_anew: Callable[[LoadOptions, list[DeviceInfo]], Plan],
    devices: dict[int, DeviceInfo],
) -> Plan:
    """`devices` is by the stage's place in the `first` plan, whose budget goes with it.

    An earlier plan is best, since the stages that survive then keep their weights. A new one keeps
    the dtype, so that answers go on as they began, and if it can the context, then a stated split.
    It does not begin to offload for the sake of those two.
    """
    on_gpus = [pp_rank for pp_rank in devices if pp_rank < len(options.gpu_memory or ())]
    budgets = options.gpu_memory and tuple(options.gpu_memory[pp_rank] for pp_rank in on_gpus)
    on_host = options.cpu_memory
    if on_host and first.cpu_layers:
        on_host = on_host[-1:]
    elif on_host and len(on_host) > 1:
        on_host = tuple(on_host[pp_rank] for pp_rank in devices)
    dtype, listed = str(first.dtype).removeprefix("torch."), list(devices.values())
    changes = {"gpu_memory": budgets or None, "cpu_memory": on_host, "dtype": dtype}
    options = options.model_copy(update=changes)
    for earlier in (first, last):
        if (moved := earlier.moved_to(listed, options)) and holds_adapters(moved):
            return moved
    unsplit = options.model_copy(update={"layers": None})
    same_context: dict[str, Any] = {"max_context": first.limits.context}
    if not (first.offloads or first.cpu_layers):
        same_context["cpu_memory"] = (0,)
    if options.layers and len(options.layers) == len(listed):
        with suppress(InputError):
            return plan_anew(options.model_copy(update=same_context), listed)
    with suppress(InputError):
        return plan_anew(unsplit.model_copy(update=same_context), listed)
    return plan_anew(unsplit, listed)


def hindering(
    devices: dict[int, DeviceInfo], plan_on: Callable[[dict[int, DeviceInfo]], Plan]
) -> list[int]:
    """Of devices that have no plan, the weakest, if the others have one without them."""
    order = sorted(devices, key=lambda p: (devices[p].has_bfloat16, devices[p].available_bytes))
    for count in range(1, len(order)):
        with suppress(InputError):
            plan_on(
                {pp_rank: devices[pp_rank] for pp_rank in devices if pp_rank not in order[:count]}
            )
            return order[:count]
    return []
