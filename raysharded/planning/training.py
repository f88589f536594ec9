"""What training needs on each stage, and where that room comes from."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import product

import torch

from raysharded.checkpoint.storage import Storage
from raysharded.config import LoadOptions
from raysharded.errors import InputError
from raysharded.kernels.interface import KernelSet
from raysharded.kernels.reference.training import WINDOW_TILE
from raysharded.layers.caches import Paged
from raysharded.layers.lora import Target, bytes_per_value, count_values
from raysharded.layers.weights import LinearSpec
from raysharded.models.interface import Outside, Place
from raysharded.models.spec import ModelSpec
from raysharded.planning.fetching import seconds_to_fetch
from raysharded.planning.footprint import Footprint, PerLayer, routed_share
from raysharded.planning.hosts import has_cpu_stage
from raysharded.planning.inputs import PlanInputs
from raysharded.planning.memory import PlanBudget, step_activations
from raysharded.planning.offload import Offloader, offloading
from raysharded.planning.partition import partition_at
from raysharded.planning.plan import DoesNotFitError, Plan, StagePlan
from raysharded.planning.planner import check_against_model, check_cpu_memory, choose_dtype
from raysharded.planning.refusal import budget_advice, host_shortfall, least_budgets, short_by
from raysharded.planning.resident import Planner
from raysharded.planning.tables import with_tables_placed
from raysharded.planning.timing import OPERATIONS_PER_BYTE
from raysharded.planning.training_experts import expert_bytes
from raysharded.stage.device import DeviceInfo
from raysharded.stage.limits import Limits, Pools
from raysharded.stage.trainer import loss_rows
from raysharded.terminal import format_bytes

LEAST_SERVING_CONTEXT = 512
"""A loaded model keeps KV for this many tokens while it trains."""

_MICRO_BATCH_TOKENS = {"cuda": (4096, 2048, 1024, 512), "cpu": (1024, 512)}
_SHORTER_STEPS = (2048, 256)
# The small operations around a layer's matmuls, as multiplications per value that they touch.
_PER_ACTIVATION = 200
# Partly filled pages, since tensors of many sizes come and go.
_ALLOCATOR_SLACK = {"cuda": 192 * 2**20, "cpu": 2**16}


@dataclass(frozen=True)
class Needs:
    targets: dict[str, Target]
    dropout: bool
    longest: int
    """Tokens in the longest example."""
    most_tokens: int
    """That a micro-batch could have."""
    counted_share: float = 1.0
    """Of the tokens, that count in the loss."""
    paired: bool = False
    """Whether two examples must share a micro-batch. `longest` is then that of a pair."""
    keeps_reference: bool = False
    """Whether the stages hold a frozen copy of the adapter."""
    rollouts: int = 0
    """How many completions a step draws from the engine. Each may be of the longest length."""

    @property
    def described(self) -> str:
        return f"{'pairs' if self.paired else 'examples'} of {self.longest} tokens"

    def micro_batch_sizes(self, device_kind: str) -> list[int]:
        """In tokens, from fast to frugal."""
        sizes = (min(size, self.most_tokens) for size in _MICRO_BATCH_TOKENS[device_kind])
        return sorted({self.longest, *(max(size, self.longest) for size in sizes)}, reverse=True)


class TrainingMemory:
    """Beyond a stage's workspace, which has the matmul's scratch. Tests hold it to the truth."""

    def __init__(self, footprint: Footprint, needs: Needs, stages: int, device_kind: str) -> None:
        self._footprint, self._needs, self._stages = footprint, needs, stages
        self._spec, self._size, self._kind = footprint.spec, footprint.dtype.itemsize, device_kind

        def state(linear: LinearSpec) -> int:
            values = count_values(linear, needs.targets)
            own = values * bytes_per_value(footprint.dtype) + 4 * linear.inputs
            return values and own + needs.keeps_reference * (
                values * self._size + 4 * linear.inputs
            )

        self._state = PerLayer.of_linears(footprint.spec, state)
        spec = footprint.spec
        self._hidden = max(spec.hidden_size, *spec.cuts.values())
        self._head_dim = max((cache.head_dim for cache in spec.paged_caches), default=0)
        self._longest_segment = max(map(len, spec.segments(range(spec.num_layers))))
        self._layer_per_token = cache(self._count_per_token)
        self._rank = max(target.rank for target in needs.targets.values())

    def of_stage(self, stage: int, layers: range, kernels: KernelSet, tokens: int) -> int:
        spec = self._spec
        # One forward, one backward: a stage holds a micro-batch for each stage from it to the end.
        per_pass = len(layers) * self._hidden * self._size + 4 * self._head_dim + 64
        kept = (self._stages - stage) * tokens * per_pass
        per_token = self._layer_per_token(kernels, min(self._needs.longest, tokens))
        passing = tokens * per_token * self._longest_segment
        if layers.stop == spec.num_layers:
            rows = min(loss_rows(spec.vocab_size, self._kind), tokens)
            logits = rows * (spec.vocab_size * (8 + self._size) + 32 * spec.hidden_size)
            passing = max(passing, logits + 3 * tokens * spec.hidden_size * self._size)
        return self._state(layers) + kept + passing + _ALLOCATOR_SLACK[self._kind]

    def _count_per_token(self, kernels: KernelSet, longest: int) -> int:
        """The peak of a layer's second forward pass and its backward pass."""
        spec, size, hidden = self._spec, self._size, self._hidden
        caches = spec.paged_caches
        queries = max((c.num_heads * c.head_dim for c in caches), default=0)
        qkv = max(((c.num_heads + 2 * c.num_kv_heads) * c.head_dim for c in caches), default=0)
        # Without Triton, a gradient is summed in float32 and reordered, and keys may be repeated.
        plain = kernels != "Triton"
        copies = plain * 4 + self._footprint.has_copies * size + self._needs.dropout * (4 + size)
        held = size * (9 * hidden + qkv + (4 if plain else 1) * queries + 8 * self._rank)
        held += spec.scratch.per_trained_token + spec.scratch.per_trained_score * longest
        windows = [c.window for c in caches if c.window and c.window < longest]
        held += plain * bool(windows) * size * (max(windows, default=0) + WINDOW_TILE)

        widest = size * (2 * qkv + 3 * queries) + 4 * queries + copies * hidden
        for linear in self._footprint.linears:
            if not linear.num_experts and spec.lm_head not in linear.names:
                widest = max(widest, (5 * size + copies) * linear.inputs)
        for layer in range(spec.num_layers):
            given = (self._needs.targets, self._needs.dropout, kernels)
            widest = max(widest, sum(expert_bytes(self._footprint, layer, *given)))
        return held + max(widest, 16 * hidden)


def make_room(plan: Plan, needs: Needs) -> Plan:
    """The plan of a loaded model while it trains: the KV pool gives up what training takes.
    Where experts are offloaded the pool is small, so the steps shrink, and then the caches."""
    kind, pools, context = plan.stages[-1].device.kind, plan.limits.pools, plan.limits.context
    memory = _training_memory(plan.footprint, [stage.device for stage in plan.stages], needs)

    def attempt(tokens: int, least: Pools, serving: Plan, cached_layers: int | None) -> Plan:
        """With the largest pools that fit, but no less than `least`. Caches of experts may shrink
        to that many layers'."""
        stages = [
            replace(
                s, training_bytes=memory[i].of_stage(i, s.config.layers, s.config.kernels, tokens)
            )
            for i, s in enumerate(serving.stages)
        ]
        if cached_layers:
            stages = [_with_smaller_cache(stage, least, cached_layers) for stage in stages]

        def resized(own: Pools) -> Plan:
            smaller = [replace(stage, kv_bytes=stage.pool_costs.of(own)) for stage in stages]
            limits = replace(serving.limits, pools=own)
            return replace(plan, stages=smaller, limits=limits, training_tokens=tokens)

        return resized(
            plan.sizer.largest(context, least, pools, lambda own: not lack(resized(own)))
        )

    def lack(attempted: Plan) -> int:
        return sum(max(stage.peak_bytes - stage.budget_bytes, 0) for stage in attempted.stages)

    whole = Pools(*map(min, plan.sizer.for_one_request(context), pools))
    kept_tokens = max(LEAST_SERVING_CONTEXT, needs.longest if needs.rollouts else 0)
    least = Pools(*map(min, plan.sizer.for_one_request(kept_tokens), whole))
    # Longer micro-batches gain a little speed, which is not worth more than half of the pools.
    half = Pools(*(max(one, size // 2) for one, size in zip(whole, pools, strict=True)))
    sizes = needs.micro_batch_sizes(kind)
    servings = [plan, *(_with_shorter_steps(plan, n) for n in _SHORTER_STEPS if plan.offloads)]
    choices = [
        *product(sizes, [half], servings, [None]),
        *product(sizes, [half], servings[1:], [2]),
        *product([needs.longest], [least], servings, [None]),
        (needs.longest, least, servings[-1], 1),
    ]
    for choice in choices:
        if not lack(attempted := attempt(*choice)):
            return attempted
    raise InputError(
        f"Training on {needs.described} does not fit beside the loaded model: it "
        f"is {format_bytes(lack(attempted))} short."
        f"{_shorter(needs, lambda tokens: not lack(attempt(tokens, *choices[-1][1:])))} A lower "
        "--lora-r needs less, and so does `raysharded finetune`, which keeps no room for serving."
        + " So do weights in --quantize nf4." * (plan.storage.method in ("none", "int8"))
        + " --no-vision leaves more room." * bool(plan.vision)
    )


def _with_smaller_cache(stage: StagePlan, pools: Pools, cached_layers: int) -> StagePlan:
    """By as much as it lacks beside those pools."""
    if (own := stage.placement) is None:
        return stage
    spare = stage.budget_bytes - replace(stage, kv_bytes=stage.pool_costs.of(pools)).peak_bytes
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
    inputs = PlanInputs(footprint, options.model_copy(update={"cuda_graphs": False}), devices)
    check_cpu_memory(inputs)
    planner = _TrainingPlanner(inputs, needs)
    plan = planner.resident()
    if plan is None and (mapping := inputs.mapping_tables()):
        planner = _TrainingPlanner(mapping, needs)
        plan = planner.resident()
    if plan is None and inputs.may_offload:
        plan = planner.offloaded()
    if plan is None:
        raise planner.refusal()
    return with_tables_placed(make_room(plan, needs), inputs)


class _TrainingPlanner:
    def __init__(self, inputs: PlanInputs, needs: Needs) -> None:
        self._inputs, self._needs, self._work = inputs, needs, _work(inputs.footprint, needs)
        self._memory = _training_memory(inputs.footprint, inputs.devices, needs)
        roomy, self._frugal = (
            Planner(inputs, PlanBudget(1, 1, slab_mib * 2**20, 0, 0)) for slab_mib in (128, 32)
        )
        sizes = needs.micro_batch_sizes(inputs.devices[-1].kind)
        self._choices = [*((roomy, tokens) for tokens in sizes), (self._frugal, needs.longest)]

    def resident(self) -> Plan | None:
        splits = ((own, self._split(own, tokens)) for own, tokens in self._choices)
        plans = (self._plan(planner, split) for planner, split in splits if split)
        if has_cpu_stage(self._inputs.devices):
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
        inputs, longest = self._inputs, self._needs.longest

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
        return self._inputs.budgets[stage] - need

    def _seconds(self, stage: int, layers: range) -> float:
        """For each token."""
        rate = OPERATIONS_PER_BYTE[self._inputs.devices[stage].kind]
        return 2 * self._work(layers) / self._frugal.bandwidths[stage] / rate

    def _split(self, planner: Planner, tokens: int) -> list[range] | None:
        def seconds(stage: int, layers: range) -> float | None:
            fits = self._spare(planner, tokens, stage, layers) >= 0
            return self._seconds(stage, layers) if fits else None

        return partition_at(self._inputs.cuts, len(self._inputs.devices), seconds)

    def _offloader(self, planner: Planner, tokens: int, cached_layers: int = 1) -> Offloader:
        spare = cache(partial(self._spare, planner, tokens))
        return Offloader(self._inputs, self._inputs.hosts, spare, cached_layers)

    def _offloaded_cost(
        self, offloader: Offloader, tokens: int, stage: int, layers: range
    ) -> float:
        """A square, so that the least sum evens the stages out. There is a pass each way."""
        absent = max(-offloader.spare(stage, layers), 0)
        streaming = 2 * seconds_to_fetch(self._inputs.devices[stage], absent)
        return (tokens * self._seconds(stage, layers) + streaming) ** 2

    def _plan(self, planner: Planner, split: list[range]) -> Plan:
        limits = Limits(self._needs.longest, Pools(), 1, 1)
        stages = [planner.stage(stage, layers, limits) for stage, layers in enumerate(split)]
        return Plan(stages, limits, self._inputs.footprint, 0, [])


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
