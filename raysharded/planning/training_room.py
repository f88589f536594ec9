"""Where the room for training comes from in the plan of a loaded model."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace
from itertools import product, starmap
from typing import NamedTuple

from raysharded.errors import InputError
from raysharded.planning.memory import step_activations
from raysharded.planning.plan import Plan, StagePlan
from raysharded.planning.training_memory import Needs, TrainingMemory, memory_by_stage
from raysharded.planning.training_speed import Speedup
from raysharded.stage.limits import Pools
from raysharded.stage.train_commands import PassRoom
from raysharded.terminal import format_bytes

LEAST_SERVING_CONTEXT = 512
"""A loaded model keeps KV for this many tokens while it trains."""

_SHORTER_STEPS = (2048, 256)


class _Choice(NamedTuple):
    tokens: int
    least: Pools
    serving: Plan
    cached_layers: int | None
    """Caches of experts may shrink to that many layers'."""
    inputs_on_host: bool


def make_room(plan: Plan, needs: Needs) -> Plan:
    """The plan of a loaded model while it trains: the KV pool gives up what training takes.
    Where experts are offloaded the pool is small, so the steps shrink, and then the caches."""
    kind, pools, context = plan.stages[-1].device.kind, plan.limits.pools, plan.limits.context
    devices = [stage.device for stage in plan.stages]
    memories = {
        on_host: memory_by_stage(plan.footprint, devices, replace(needs, inputs_on_host=on_host))
        for on_host in (False, True)
    }

    def stages_of(choice: _Choice) -> list[StagePlan]:
        """With the least pools."""
        stages = [
            training_on(stage, index, memories[choice.inputs_on_host][index], *choice[:2])
            for index, stage in enumerate(choice.serving.stages)
        ]
        if layers := choice.cached_layers:
            stages = [_with_smaller_cache(stage, layers) for stage in stages]
        return stages

    def lack(stages: list[StagePlan]) -> int:
        return sum(max(stage.peak_bytes - stage.budget_bytes, 0) for stage in stages)

    def host_has_room(choice: _Choice) -> bool:
        return not choice.inputs_on_host or replace(plan, stages=stages_of(choice)).fits_hosts

    def fits(choice: _Choice) -> bool:
        return not lack(stages_of(choice)) and host_has_room(choice)

    def with_largest_pools(choice: _Choice, stages: list[StagePlan]) -> Plan:
        def resized(own: Pools) -> list[StagePlan]:
            return [replace(stage, kv_bytes=stage.pool_costs.of(own)) for stage in stages]

        own = plan.sizer.largest(context, choice.least, pools, lambda own: not lack(resized(own)))
        limits = replace(choice.serving.limits, pools=own)
        return replace(plan, stages=resized(own), limits=limits, training_tokens=choice.tokens)

    def sped_up(choice: _Choice) -> tuple[float, _Choice, list[StagePlan]]:
        """With the cost of a token."""
        stages, costs = [], []
        for index, stage in enumerate(stages_of(choice)):
            spare = stage.budget_bytes - stage.peak_bytes
            if stage.device.kind == "cpu":  # Its budget may be all that the machine has.
                spare = (spare + stage.kv_bytes - stage.pool_costs.of(pools)) // 2
            speedup = Speedup(stage, index, memories[False][index], choice.tokens)
            room, size = speedup.within(spare)
            stages.append(
                replace(stage, pass_room=room, training_bytes=stage.training_bytes + size)
            )
            costs.append(speedup.cost(room) * len(stage.config.layers))
        return max(costs), choice, stages

    whole = Pools(*map(min, plan.sizer.for_one_request(context), pools))
    kept_tokens = max(LEAST_SERVING_CONTEXT, needs.longest if needs.rollouts else 0)
    least = Pools(*map(min, plan.sizer.for_one_request(kept_tokens), whole))
    # Faster training is not worth more than half of the pools.
    half = Pools(*(max(one, size // 2) for one, size in zip(whole, pools, strict=True)))
    sizes, longest = needs.micro_batch_sizes(kind), [needs.longest]
    # Nor is it worth drawing a step's rollouts in two turns.
    drawn = (needs.rollouts * one for one in plan.sizer.while_decoding(needs.longest))
    for kept in dict.fromkeys((Pools(*map(min, pools, map(max, half, drawn))), half)):
        roomy = [*filter(fits, (_Choice(tokens, kept, plan, None, False) for tokens in sizes))]
        if roomy and not plan.offloads:
            return with_largest_pools(*min(map(sped_up, roomy), key=lambda each: each[0])[1:])

    servings = [plan, *(_with_shorter_steps(plan, n) for n in _SHORTER_STEPS if plan.offloads)]
    choices = [
        *starmap(_Choice, product(sizes, [half], servings, [None], [False])),
        *starmap(_Choice, product(sizes, [half], servings[1:], [2], [False])),
        *starmap(_Choice, product(longest, [half], servings, [None], [True])),
        *starmap(_Choice, product(longest, [least], servings, [None], [False, True])),
        *starmap(_Choice, product(longest, [least], servings[-1:], [1], [False, True])),
    ]
    if choice := next(filter(fits, choices), None):
        return with_largest_pools(choice, stages_of(choice))
    last = next(filter(host_has_room, reversed(choices)))
    raise InputError(
        f"Training on {needs.described} does not fit beside the loaded model: it "
        f"is {format_bytes(lack(stages_of(last)))} short."
        f"{cutoff_advice(needs, lambda tokens: fits(last._replace(tokens=tokens)))} A lower "
        "--lora-r needs less, and so does `raysharded finetune`, which keeps no room for serving."
        + " So do weights in --quantize nf4." * (plan.storage.method in ("none", "int8"))
        + " --no-vision leaves more room." * bool(plan.vision)
    )


def training_on(
    stage: StagePlan, index: int, memory: TrainingMemory, tokens: int, pools: Pools
) -> StagePlan:
    config = stage.config
    on_host = memory.on_host(index, config.layers, tokens)
    return replace(
        stage,
        kv_bytes=stage.pool_costs.of(pools),
        training_bytes=memory.of_stage(index, config.layers, config.kernels, tokens),
        pass_room=PassRoom(memory.in_flight(index), host_tokens=tokens * bool(on_host)),
        host_bytes=stage.host_bytes - stage.host_input_bytes + on_host,
        host_input_bytes=on_host,
    )


def _with_smaller_cache(stage: StagePlan, cached_layers: int) -> StagePlan:
    """By as much as it lacks."""
    if (own := stage.placement) is None:
        return stage
    spare = stage.budget_bytes - stage.peak_bytes
    slots = max(own.offload.slots + spare // own.slot_bytes, cached_layers * own.layer_experts)
    offload = own.offload._replace(slots=min(slots, own.offload.slots))
    config = replace(stage.config, offload=offload)
    return replace(stage, config=config, placement=replace(own, offload=offload))


def _with_shorter_steps(plan: Plan, tokens: int) -> Plan:
    """The stages need not know: the scheduler keeps to the limits."""
    limits, vision = plan.limits, plan.vision
    whole_image = vision.max_tokens if vision and limits.whole_images else 0
    tokens = min(max(tokens, limits.step_sequences, whole_image), limits.step_tokens)
    before, after = (step_activations(plan.footprint, n) for n in (limits.step_tokens, tokens))
    saved = (before - after) * (not plan.footprint.spec.model.runs_requests_apart)
    stages = [
        replace(stage, workspace_bytes=stage.workspace_bytes - saved) for stage in plan.stages
    ]
    streamed = min(limits.streamed_tokens, tokens)
    limits = replace(limits, step_tokens=tokens, streamed_tokens=streamed)
    return replace(plan, stages=stages, limits=limits)


def cutoff_advice(needs: Needs, fits: Callable[[int], bool]) -> str:
    sides = 1 + needs.paired
    lengths = range(32, needs.longest // sides, 32)
    fitting = bisect_left(lengths, True, key=lambda tokens: not fits(sides * tokens))
    return f" --cutoff-len {lengths[fitting - 1]} would fit." if fitting else ""
