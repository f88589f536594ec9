"""Plan a model that only trains."""

from __future__ import annotations

from dataclasses import replace
from functools import cache, partial

from raysharded.checkpoint.storage import Storage
from raysharded.config import LoadOptions
from raysharded.layers.caches import Paged
from raysharded.layers.weights import LinearSpec
from raysharded.models.interface import Outside, Place
from raysharded.models.spec import ModelSpec
from raysharded.planning.fetching import seconds_to_fetch
from raysharded.planning.footprint import Footprint, PerLayer, routed_share
from raysharded.planning.hosts import HostBudgets, has_cpu_stage
from raysharded.planning.inputs import PlanInputs
from raysharded.planning.memory import PlanBudget
from raysharded.planning.offload import Offloader, offloading
from raysharded.planning.partition import partition_at
from raysharded.planning.plan import DoesNotFitError, Plan
from raysharded.planning.planner import check_against_model, check_cpu_memory, choose_dtype
from raysharded.planning.refusal import budget_advice, host_shortfall, least_budgets, short_by
from raysharded.planning.resident import Planner, may_capture
from raysharded.planning.tables import with_tables_placed
from raysharded.planning.timing import OPERATIONS_PER_BYTE
from raysharded.planning.training_memory import Needs, memory_by_stage
from raysharded.planning.training_room import cutoff_advice, make_room, training_on
from raysharded.stage.device import DeviceInfo
from raysharded.stage.limits import Limits, Pools

# The small operations around a layer's matmuls, as multiplications per value that they touch.
_PER_ACTIVATION = 200


def plan_training(
    spec: ModelSpec, storage: Storage, options: LoadOptions, devices: list[DeviceInfo], needs: Needs
) -> Plan:
    """It has no KV pool, and a split that evens out training's work."""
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
        self._memory = memory_by_stage(inputs.footprint, inputs.devices, needs)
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
            f"{cutoff_advice(self._needs, fits)}{budget_advice(inputs, enough)}"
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
            stages[index] = training_on(stage, index, memory, self._needs.longest, Pools())
        hosts = HostBudgets.for_training(self.inputs.options, self.inputs.devices)
        return Plan(stages, limits, self.inputs.footprint, 0, [], hosts=hosts)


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
