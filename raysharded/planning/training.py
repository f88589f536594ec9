"""Where the room for training comes from, beside serving or in a plan of its own."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from itertools import product, starmap
from typing import NamedTuple

import torch

from raysharded.checkpoint.storage import Storage
from raysharded.config import LoadOptions
from raysharded.errors import InputError
from raysharded.layers.caches import Paged
from raysharded.layers.weights import LinearSpec
from raysharded.models.interface import Outside, Place
from raysharded.models.spec import ModelSpec
from raysharded.planning.fetching import seconds_to_fetch
from raysharded.planning.footprint import Footprint, PerLayer, routed_share
from raysharded.planning.hosts import HostBudgets, has_cpu_stage
from raysharded.planning.inputs import PlanInputs
from raysharded.planning.memory import PlanBudget, step_activations
from raysharded.planning.offload import Offloader, offloading
from raysharded.planning.partition import partition_at
from raysharded.planning.plan import DoesNotFitError, Plan, StagePlan
from raysharded.planning.planner import check_against_model, check_cpu_memory, choose_dtype
from raysharded.planning.refusal import budget_advice, host_shortfall, least_budgets, short_by
from raysharded.planning.resident import Planner, may_capture
from raysharded.planning.tables import with_tables_placed
from raysharded.planning.timing import OPERATIONS_PER_BYTE
from raysharded.planning.training_memory import Needs, TrainingMemory
from raysharded.planning.training_speed import Speedup
from raysharded.stage.device import DeviceInfo
from raysharded.stage.limits import Limits, Pools
from raysharded.stage.train_commands import PassRoom
from raysharded.terminal import format_bytes

LEAST_SERVING_CONTEXT = 512
"""A loaded model keeps KV for this many tokens while it trains."""

_SHORTER_STEPS = (2048, 256)
# The small operations around a layer's matmuls, as multiplications per value that they touch.
_PER_ACTIVATION = 200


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
        on_host: _training_memory(plan.footprint, devices, replace(needs, inputs_on_host=on_host))
        for on_host in (False, True)
    }

    def stages_of(choice: _Choice) -> list[StagePlan]:
        """With the least pools."""
        stages = [
            _training_on(stage, index, memories[choice.inputs_on_host][index], *choice[:2])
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
        f"{_shorter(needs, lambda tokens: fits(last._replace(tokens=tokens)))} A lower "
        "--lora-r needs less, and so does `raysharded finetune`, which keeps no room for serving."
        + " So do weights in --quantize nf4." * (plan.storage.method in ("none", "int8"))
        + " --no-vision leaves more room." * bool(plan.vision)
    )


def _training_on(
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


def plan_training(
    spec: ModelSpec, storage: Storage, options: LoadOptions, devices: list[DeviceInfo], needs: Needs
) -> Plan:
    """For a model that only trains: no KV pool, and a split that evens out training's work."""
    check_against_model(spec, options, len(devices))
    footprint = Footprint(spec, storage, choose_dtype(options, devices))
    inputs = PlanInputs(footprint, options, devices)
    check_cpu_memory(inputs)
    planners = [_TrainingPlanner(own, needs) for own in (inputs, inputs.mapping_tables()) if own]
    usual = planners[-1]
    frugal = _TrainingPlanner(usual.inputs, replace(needs, inputs_on_host=True))
    on_host = [frugal] if devices[0].kind == "cuda" and frugal.host_has_room else []
    attempts = [planner.resident for planner in (*planners, *on_host)]
    attempts += [planner.offloaded for planner in (usual, *on_host) if inputs.may_offload]
    for attempt in attempts:
        if (plan := attempt()) and plan.fits_hosts:
            return with_tables_placed(make_room(plan, needs), inputs)
    raise (frugal if on_host and not inputs.may_offload else usual).refusal()


class _TrainingPlanner:
    def __init__(self, inputs: PlanInputs, needs: Needs) -> None:
        self.inputs, self._needs, self._work = inputs, needs, _work(inputs.footprint, needs)
        no_graphs = replace(
            inputs, options=inputs.options.model_copy(update={"cuda_graphs": False})
        )
        self._memory = _training_memory(inputs.footprint, inputs.devices, needs)
        roomy, self._frugal = (
            Planner(no_graphs, PlanBudget(1, 1, slab_mib * 2**20, 0, 0)) for slab_mib in (128, 32)
        )
        sizes = needs.micro_batch_sizes(inputs.devices[-1].kind)
        self._choices = [*((roomy, tokens) for tokens in sizes), (self._frugal, needs.longest)]

    @property
    def host_has_room(self) -> bool:
        """For the layers' inputs, under an even split."""
        inputs = self.inputs
        split = partition_at(inputs.cuts, len(inputs.devices), lambda _, layers: len(layers) ** 2)
        return bool(split) and self._plan(self._frugal, split or []).fits_hosts

    def resident(self) -> Plan | None:
        splits = ((own, self._split(own, tokens)) for own, tokens in self._choices)
        plans = (self._plan(planner, split) for planner, split in splits if split)
        if has_cpu_stage(self.inputs.devices):
            return min(plans, key=lambda plan: plan.cpu_layers, default=None)
        return next(plans, None)

    def offloaded(self) -> Plan | None:
        """Each pass of a micro-batch streams the absent experts, so the longest is the best."""
        for cached_layers in (2, 1):
            for planner, tokens in self._choices:
                offloader = self._offloader(planner, tokens, cached_layers)
                split = offloader.split(partial(self._offloaded_cost, offloader, tokens))
                if split and (placements := offloader.place(split)):
                    plan = self._plan(planner, split)
                    return replace(plan, stages=[*map(offloading, plan.stages, placements)])
        return None

    def refusal(self) -> DoesNotFitError:
        inputs, longest = self.inputs, self._needs.longest

        def excess(stage: int, layers: range) -> int:
            return max(-self._spare(self._frugal, longest, stage, layers), 0)

        def offloader(own: PlanInputs) -> Offloader:
            planner = _TrainingPlanner(own, self._needs)
            return planner._offloader(planner._frugal, longest)

        def fits(tokens: int) -> bool:
            if inputs.may_offload:
                return bool(self._offloader(self._frugal, tokens).split())
            return bool(self._split(self._frugal, tokens))

        split = partition_at(inputs.cuts, len(inputs.devices), excess) or []
        enough = [inputs.budgets[stage] + excess(stage, own) for stage, own in enumerate(split)]
        short = short_by(inputs, enough)
        if inputs.may_offload:
            enough = least_budgets(inputs, enough, offloader)
            short = host_shortfall(offloader(inputs)) or short_by(inputs, enough)
        return DoesNotFitError(
            f"Training the model ({inputs.footprint.storage.label}) on {self._needs.described} "
            f"does not fit in {inputs.describe_budgets()}{short}"
            f"{_shorter(self._needs, fits)}{budget_advice(inputs, enough)}"
        )

    def _spare(self, planner: Planner, tokens: int, stage: int, layers: range) -> int:
        model = planner.memory[stage]
        training = self._memory[stage].of_stage(stage, layers, model.kernels, tokens)
        need = model.without_kv(layers, self._needs.longest) + training
        return self.inputs.budgets[stage] - need

    def _seconds(self, stage: int, layers: range) -> float:
        """For each token."""
        rate = OPERATIONS_PER_BYTE[self.inputs.devices[stage].kind]
        return 2 * self._work(layers) / self._frugal.bandwidths[stage] / rate

    def _split(self, planner: Planner, tokens: int) -> list[range] | None:
        def seconds(stage: int, layers: range) -> float | None:
            fits = self._spare(planner, tokens, stage, layers) >= 0
            return self._seconds(stage, layers) if fits else None

        return partition_at(self.inputs.cuts, len(self.inputs.devices), seconds)

    def _offloader(self, planner: Planner, tokens: int, cached_layers: int = 1) -> Offloader:
        spare = cache(partial(self._spare, planner, tokens))
        return Offloader(self.inputs, self.inputs.hosts, spare, cached_layers)

    def _offloaded_cost(
        self, offloader: Offloader, tokens: int, stage: int, layers: range
    ) -> float:
        """A square, so that the least sum evens the stages out. There is a pass each way."""
        absent = max(-offloader.spare(stage, layers), 0)
        streaming = 2 * seconds_to_fetch(self.inputs.devices[stage], absent)
        return (tokens * self._seconds(stage, layers) + streaming) ** 2

    def _plan(self, planner: Planner, split: list[range]) -> Plan:
        limits = Limits(self._needs.longest, Pools(), 1, 1)
        stages = [planner.stage(stage, layers, limits) for stage, layers in enumerate(split)]
        for index, (stage, memory) in enumerate(zip(stages, self._memory, strict=True)):
            # No step is captured without a KV pool, but training's passes may be.
            graphs = may_capture(self.inputs.options, self.inputs.footprint, stage.config.kernels)
            stage = replace(stage, config=replace(stage.config, graphs=graphs))
            stages[index] = _training_on(stage, index, memory, self._needs.longest, Pools())
        hosts = HostBudgets.for_training(self.inputs.options, self.inputs.devices)
        return Plan(stages, limits, self.inputs.footprint, 0, [], hosts=hosts)


def _training_memory(
    footprint: Footprint, devices: list[DeviceInfo], needs: Needs
) -> list[TrainingMemory]:
    """By stage."""
    own = [TrainingMemory(footprint, needs, len(devices), devices[0].kind)] * len(devices)
    if has_cpu_stage(devices):
        own[-1] = TrainingMemory(footprint.in_dtype(torch.float32), needs, len(devices), "cpu")
    return own


def _work(footprint: Footprint, needs: Needs) -> PerLayer:
    """Multiplications per token. A layer runs three times, but for its last matmul; the head runs
    twice, for the tokens that count."""
    spec = footprint.spec

    def size(linear: LinearSpec) -> float:
        one = linear.inputs * linear.outputs + _PER_ACTIVATION * (linear.inputs + linear.outputs)
        return one * (linear.num_experts or 1) * routed_share(linear)

    work: dict[Place, float] = {
        Outside.LAST: 2 * spec.vocab_size * spec.hidden_size * needs.counted_share
    }
    for layer, caches in spec.caches_by_layer.items():
        linears = [each for each in spec.weights_by_place[layer] if isinstance(each, LinearSpec)]
        skipped = sum(size(linear) for linear in linears[-1:] if not linear.num_experts)
        queries = sum(c.num_heads * c.head_dim for c in caches if isinstance(c, Paged))
        work[layer] = 3 * sum(map(size, linears)) - skipped + 4 * queries * needs.longest
    return PerLayer(spec.num_layers, work)


def _shorter(needs: Needs, fits: Callable[[int], bool]) -> str:
    sides = 1 + needs.paired
    lengths = range(32, needs.longest // sides, 32)
    fitting = bisect_left(lengths, True, key=lambda tokens: not fits(sides * tokens))
    return f" --cutoff-len {lengths[fitting - 1]} would fit." if fitting else ""
