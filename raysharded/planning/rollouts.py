"""Plan a run that generates too: a KV pool, a LoRA slot and graphs beside training's room."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from raysharded.checkpoint.storage import Storage
from raysharded.config import GIB, LoadOptions
from raysharded.errors import InputError
from raysharded.layers.lora import ranks_of
from raysharded.models.spec import ModelSpec
from raysharded.planning.hosts import has_cpu_stage, stage_budgets
from raysharded.planning.plan import DoesNotFitError, Plan
from raysharded.planning.planner import make_plan
from raysharded.planning.resident import USEFUL_REQUESTS
from raysharded.planning.training import plan_training
from raysharded.planning.training_memory import Needs
from raysharded.planning.training_room import make_room
from raysharded.stage.device import DeviceInfo
from raysharded.terminal import format_bytes

_LARGEST_BATCH = 256
_CPU_POOL_BYTES = 2 * GIB
"""The rest of the machine needs its memory too."""
_WITHHELD_SHARES = (0, 0.25, 0.5, 0.75, 1, 1.25)
"""Of training's memory, from the budgets of generation's plan. That plan then economizes or
offloads for training's sake."""


def plan_for_run(loaded: Plan, needs: Needs) -> Plan:
    """The plan of a loaded model while it trains."""
    if needs.rollouts and needs.longest > loaded.limits.context:
        raise InputError(
            f"A prompt and its completion may have {needs.longest} tokens, but the model was "
            f"loaded with a context of {loaded.limits.context}. Lower --cutoff-len or "
            "--max-new-tokens, or raise --max-context."
        )
    return loaded if needs.rollouts and loaded.training_tokens else make_room(loaded, needs)


def rollouts_at_once(plan: Plan, needs: Needs) -> int:
    """Of the longest length. More fit, since a group shares its prompt and most end early."""
    pairs = zip(plan.limits.pools, plan.sizer.while_decoding(needs.longest), strict=True)
    held = (size // need for size, need in pairs if need)
    return min(needs.rollouts, plan.limits.max_running, *held)


def plan_rollouts(
    spec: ModelSpec,
    storage: Storage,
    options: LoadOptions,
    devices: list[DeviceInfo],
    needs: Needs,
    last_resort: Storage,
) -> Plan:
    """For a model that does nothing but this run. Only with the weights in the form that is the
    `last_resort` may the KV pool hold fewer rollouts than is useful."""
    alone = plan_training(spec, storage, options, devices, replace(needs, rollouts=0))
    useful = min(needs.rollouts, USEFUL_REQUESTS, options.max_batch or USEFUL_REQUESTS)
    plans: list[Plan] = []
    ranks = ranks_of(needs.targets)
    budgets = stage_budgets(options, devices)
    for settings in _attempts(options, alone, needs):
        with suppress(InputError):
            serving = make_plan(spec, storage, settings, devices, [ranks])
            pairs = zip(serving.stages, budgets, strict=True)
            stages = [replace(stage, budget_bytes=budget) for stage, budget in pairs]
            plan = _as_loaded(make_room(replace(serving, stages=stages), needs))
            if plans and (
                plan.offloads > plans[0].offloads or plan.cpu_layers > plans[0].cpu_layers
            ):
                break  # That costs more time than a larger pool saves.
            if rollouts_at_once(plan, needs) >= useful:
                return plan
            plans.append(plan)
    if plans and storage is last_resort:
        return max(plans, key=lambda plan: rollouts_at_once(plan, needs))
    raise DoesNotFitError(
        f"Training the model ({storage.label}) fits in {' + '.join(map(format_bytes, budgets))}, "
        f"but not together with generating rollouts of {needs.longest} tokens. A lower "
        "--max-new-tokens, --cutoff-len or --lora-r needs less, and so does --kv-dtype int8."
    )


def _attempts(options: LoadOptions, alone: Plan, needs: Needs) -> Iterator[LoadOptions]:
    """Settings for generation, from the most wanted. `alone` is the plan without it."""
    devices = [stage.device for stage in alone.stages]
    base = options.model_copy(
        update={"max_context": needs.longest, "max_adapters": 0, "speculate": 0}
    )
    if devices[0].kind == "cpu" and options.kv_memory is None:
        one = replace(alone.sizer, step_tokens=needs.longest).for_one_request(needs.longest)
        least = sum(stage.pool_costs.of(one) for stage in alone.stages)
        base = base.model_copy(update={"kv_memory": max(2 * least, _CPU_POOL_BYTES) / GIB})
    batch = min(-(-needs.rollouts // alone.micro_batches), _LARGEST_BATCH)
    # Training's passes take longer than decoding, so their split comes first.
    wanted = {"layers": tuple(len(stage.config.layers) for stage in alone.stages)}
    limited = alone.stages[: len(devices) - has_cpu_stage(devices)]
    for share in _WITHHELD_SHARES:
        budgets = tuple(max(s.budget_bytes - share * s.training_bytes, 1) / GIB for s in limited)
        frugal = base.model_copy(update={"gpu_memory": budgets})
        yield frugal.model_copy(update={**wanted, "max_batch": options.max_batch or batch})
        yield frugal


def _as_loaded(plan: Plan) -> Plan:
    """The stages allocate only the pools that training leaves."""
    stages = [replace(s, config=replace(s.config, limits=plan.limits)) for s in plan.stages]
    return replace(plan, stages=stages)
