"""Find the options under which a model that barely fits gets a useful context."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import combinations
from typing import Any

from raysharded.checkpoint.quantize import Quantization
from raysharded.checkpoint.storage import Storage
from raysharded.config import LoadOptions, Method
from raysharded.models.spec import ModelSpec
from raysharded.planning.budget import useful_context
from raysharded.planning.plan import DoesNotFitError, Plan
from raysharded.stage.device import DeviceInfo

_MOST_REMEDIES = 3
_WORTHWHILE_GAIN = 1.25
_SMALLER_METHODS: dict[str, tuple[Method, ...]] = {
    "none": ("int8", "nf4", "int4"),
    "int8": ("nf4", "int4"),
    "nf4": ("int4",),
    "fp4": ("int4",),
}
# Unless they are stated, the planner sets these to suit the context.
_YIELDING = (
    "layers",
    "kv_memory",
    "max_adapters",
    "max_expert_lora_rank",
    "max_batch",
    "step_tokens",
)

Changes = dict[str, Any]
"""New values of options. None stands for leaving the option out."""
PlanWith = Callable[[list[Storage], LoadOptions, list[DeviceInfo]], Plan]


@dataclass(frozen=True)
class Remedy:
    changes: Changes
    context: int
    """Of the plan with those changes."""

    @property
    def flags(self) -> str:
        given, dropped = [], []
        for name, value in self.changes.items():
            flag = f"--{name.replace('_', '-')}"
            if value is None:
                dropped.append(flag)
            else:
                given += [flag, *map(_word, value if isinstance(value, tuple) else [value])]
        parts = {"with": given, "without": dropped}
        return " and ".join(" ".join([word, *own]) for word, own in parts.items() if own)


def _word(value: Any) -> str:
    return str(value).removesuffix(".0")


@dataclass(frozen=True)
class Advisor:
    spec: ModelSpec
    storages: list[Storage]
    options: LoadOptions
    devices: list[DeviceInfo]
    plan_with: PlanWith

    def remedies(self, context: int) -> list[Remedy]:
        """The smallest sets of changes that give a useful context, those that keep the weights'
        precision first. If none does, the one that comes nearest, provided that it beats `context`.
        After them comes a longer context that only needs to be asked for. Where offloading alone
        would give a useful context, these are the ways to one without it.
        """
        useful = useful_context(self.spec, self.options)
        enough: list[Changes] = []
        nearest, longest = None, self._reach({}, useful)
        if longest == useful and self._plan({"max_context": useful}, self.storages[-1:]).offloads:
            resident = self.options.model_copy(update={"cpu_memory": (0,)})
            return replace(self, options=resident).remedies(context)
        is_shorter = context * _WORTHWHILE_GAIN < longest < useful and context > 0
        as_it_is = [self._checked({}, longest)] if is_shorter else []
        for changes in self._candidates():
            if any(known.keys() <= changes.keys() for known in enough):
                continue
            reach = self._reach(changes, useful)
            if reach == useful:
                enough.append(changes)
            elif reach > context:
                nearest, context = changes, reach
            if len(enough) == _MOST_REMEDIES:
                break
        if enough:
            return [*(self._checked(changes, useful) for changes in enough), *as_it_is]
        return [self._checked(nearest, context)] if nearest is not None else []

    def _candidates(self) -> Iterator[Changes]:
        options, quantization = self.options, self.storages[-1].quantization
        levers: list[Changes] = [{n: None} for n in _YIELDING if getattr(options, n) is not None]
        if options.kv_dtype != "int8" and self.spec.paged_caches:
            levers.append({"kv_dtype": "int8"})
        if fewer := self._without_the_smallest_budget():
            levers.append(fewer)
        methods = _SMALLER_METHODS.get(quantization.method, ()) if quantization else ()
        rest: list[Changes] = [] if self.storages[-1].packs_rest else [{"quantize_rest": "int8"}]
        # On dense weights it would do no more than --quantize int8, which is the plainer advice.
        alone = [] if quantization and quantization.method == "none" else rest
        smaller: list[Changes] = [{"quantize": method} for method in methods]
        for weights in ({}, *alone, *smaller, *(a | b for a in smaller[-1:] for b in rest)):
            for count in range(len(levers) + 1):
                for chosen in combinations(levers, count):
                    yield weights | {name: lever[name] for lever in chosen for name in lever}

    def _without_the_smallest_budget(self) -> Changes:
        """A stated budget is always used, even one that can barely hold a layer."""
        options, budgets = self.options, self.options.gpu_memory or ()
        counted_too = options.stages or options.layers or options.gpus or options.num_gpus
        if counted_too or len(budgets) < 2 or min(budgets) == max(budgets):
            return {}
        stage = budgets.index(min(budgets))
        by_stage = {"gpu_memory": budgets, "bandwidth": options.bandwidth or ()}
        if len(options.cpu_memory or ()) == len(budgets):
            by_stage["cpu_memory"] = options.cpu_memory or ()
        return {n: own[:stage] + own[stage + 1 :] for n, own in by_stage.items() if len(own) > 1}

    def _reach(self, changes: Changes, useful: int) -> int:
        """The longest context that fits, up to the useful one."""
        try:
            return self._plan(changes | {"max_context": useful}, self.storages[-1:]).limits.context
        except DoesNotFitError as error:
            return error.longest_context

    def _checked(self, changes: Changes, context: int) -> Remedy:
        """From a plan with exactly the options that the remedy names."""
        stated = changes | {"max_context": context}
        if "layers" in changes:  # Leaving it out could change the number of stages too.
            stages = self._plan(stated, self.storages).stages
            changes = changes | {"layers": tuple(len(stage.config.layers) for stage in stages)}
        with suppress(DoesNotFitError):
            if (own := self._plan(changes, self.storages).limits.context) >= context:
                return Remedy(changes, own)
        stated |= changes
        return Remedy(stated, self._plan(stated, self.storages).limits.context)

    def _plan(self, changes: Changes, storages: list[Storage]) -> Plan:
        options, devices = self.options.model_copy(update=changes), self.devices
        if "layers" in changes:
            options = options.model_copy(update={"stages": len(devices)})
        if "gpu_memory" in changes and (budgets := self.options.gpu_memory):
            smallest = budgets.index(min(budgets))
            devices = devices[:smallest] + devices[smallest + 1 :]
        if "quantize" in changes:
            form = Quantization(changes["quantize"], options.group_size, storages[-1].packs_rest)
            storages = [Storage.quantized(self.spec, form)]
        if "quantize_rest" in changes:
            storages = [storage.with_rest_packed(self.spec) for storage in storages]
        return self.plan_with(storages, options, devices)
