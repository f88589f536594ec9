"""The adapters that the stages hold: their names, their numbers in a step, and the room left."""

from __future__ import annotations

import itertools
import threading
import time
from collections.abc import Callable, Hashable, Iterator
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from raysharded.checkpoint.adapter import Adapter
from raysharded.engine.core import Engine
from raysharded.engine.executor import Executor, PipelineDownError
from raysharded.errors import InputError, RayShardedError, StageError, UnknownModelError
from raysharded.layers.linear import Lora, lora_ranks
from raysharded.layers.packed_loras import PackedLoras, pack_in_batches
from raysharded.planning.plan import Plan
from raysharded.stage.config import StageConfig
from raysharded.terminal import format_bytes
from raysharded.tokenization.prompts import PromptFormat

Ranks = dict[str, int]

_LOAD_ATTEMPTS = 3


class _Held(NamedTuple):
    ranks: Ranks
    loras: dict[str, Lora]
    """Kept for a stage's replacement, since the adapter's files may change or go."""


class Adapters:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._numbers: dict[str, int] = {}
        self._held: dict[int, _Held] = {}
        """An adapter that has lost its name is here until its requests end."""
        self.sources: dict[str, str] = {}
        """Where each was loaded from."""
        self.formats: dict[str, PromptFormat] = {}
        """How each is to be asked."""
        self._reserved: dict[Hashable, Ranks] = {}
        """By the name that each is to have, or by its run."""
        self._unconfirmed: set[int] = set()
        """Those that a stage may hold only in part, since a `restore` failed."""
        self._unused_numbers = itertools.count(1)
        self.changing = threading.Lock()
        """Whoever prepares another pipeline holds it until the engine has that."""

    @property
    def names(self) -> list[str]:
        return list(self._numbers)

    @property
    def ranks(self) -> list[Ranks]:
        """Of every adapter that needs room."""
        return [*(held.ranks for held in self._held.values()), *self._reserved.values()]

    @property
    def reservations(self) -> int:
        return len(self._reserved)

    @property
    def vacancies(self) -> int:
        plan = self._engine.active.loaded_plan
        return plan.given_adapters + plan.spare_adapters - len(self.ranks)

    def number(self, name: str | None) -> int:
        """0 stands for the base model."""
        if name is None:
            return 0
        number = self._numbers.get(name) if isinstance(name, str) else None
        if number is None:
            loaded = ", ".join(map(repr, self.names)) or "none"
            raise UnknownModelError(f"No adapter is called {name!r:.200}. Loaded: {loaded}.")
        return number

    def reserve(self, name: Hashable, ranks: Ranks) -> None:
        """Keep room for an adapter that is still being trained, and its name if it is a string."""
        with self.changing:
            self._check_room(name, ranks, "The new adapter")
            self._reserved[name] = ranks

    def release(self, name: Hashable) -> None:
        self._reserved.pop(name, None)

    def load(self, name: str, adapter: Adapter, reserved: bool = False) -> None:
        """On all stages or, if that fails, on none. It waits for a recovery."""
        engine = self._engine
        for _ in range(_LOAD_ATTEMPTS):
            while engine.trouble:
                engine.check()
                time.sleep(0.05)
            with self.changing:
                if reserved:
                    self.release(name)
                executor, plan, _ = engine.active
                try:
                    return self._load(name, adapter, executor, plan)
                except PipelineDownError as error:
                    engine.give_up(executor, cause := error)
        raise StageError(f"A stage was lost each time that {name!r} was loaded. {cause}")

    def withdraw(self, name: str) -> Callable[[], None]:
        """The name goes at once. The result frees the room, once the requests under way end."""
        with self.changing:
            number = self.number(name or "")
            del self._numbers[name], self.sources[name], self.formats[name]
        return partial(self._free, number)

    def fit(self, plan: Plan) -> bool:
        return len(self.ranks) <= plan.given_adapters + plan.spare_adapters and (
            min(self._room(plan)) >= 0
        )

    def restore(self, executor: Executor, plan: Plan) -> None:
        """Leave each stage of a new pipeline with exactly its shares."""
        doubtful = self._unconfirmed.copy()
        for stage, own in enumerate(plan.stages):
            kept = executor.adapters_on(stage)
            for number in kept - self._held.keys():
                executor.set_adapter(stage, number, None)
            for number in sorted(self._held.keys() - (kept - doubtful)):
                self._unconfirmed.add(number)
                for batch in _share(own.config, self._held[number].loras):
                    executor.set_adapter(stage, number, batch)
        self._unconfirmed.clear()

    def _load(self, name: str, adapter: Adapter, executor: Executor, plan: Plan) -> None:
        self._check_room(name, adapter.ranks, adapter.files.source.name)
        held = _Held(adapter.ranks, adapter.read(adapter.ranks, plan.dtype))
        number, touched = next(self._unused_numbers), set()
        try:
            for stage, own in enumerate(plan.stages):
                for batch in _share(own.config, held.loras):
                    touched.add(stage)
                    executor.set_adapter(stage, number, batch)
        except RayShardedError:
            for stage in touched:
                with suppress(RayShardedError):
                    executor.set_adapter(stage, number, None)
            raise
        self.sources[name], self.formats[name] = adapter.where, adapter.prompt_format
        self._held[number], self._numbers[name] = held, number

    def _free(self, number: int) -> None:
        self._engine.retire(number)
        with self.changing:
            held, (executor, plan, _) = self._held.pop(number), self._engine.active
            try:
                for stage, size in enumerate(_sizes(plan, held.ranks)):
                    if size:
                        executor.set_adapter(stage, number, None)
            except PipelineDownError as error:  # `restore` will do the rest.
                self._engine.give_up(executor, error)

    def _room(self, plan: Plan) -> list[int]:
        sizes = [_sizes(plan, ranks) for ranks in self.ranks]
        return [s.adapter_bytes - sum(own[i] for own in sizes) for i, s in enumerate(plan.stages)]

    def _check_room(self, name: Hashable, ranks: Ranks, label: str) -> None:
        if name in self._numbers:
            raise InputError(f"An adapter called {name!r} is loaded already. Unload it first.")
        if name in self._reserved:
            raise InputError(f"An adapter called {name!r} is being trained.")
        plan = self._engine.active.loaded_plan
        if self.vacancies <= 0:
            whose = repr(name) if isinstance(name, str) else "the one that rollouts are drawn with"
            raise InputError(
                f"The plan has room for {plan.spare_adapters} adapter(s) loaded later, and "
                f"none is left for {whose}. Unload one, or raise --max-adapters."
            )
        sizes = _sizes(plan, ranks)
        for stage, room in enumerate(self._room(plan)):
            if (need := sizes[stage]) > room:
                remedy = _larger_room(plan, ranks, stage)
                raise InputError(
                    f"{label} (rank {max(ranks.values())}) needs "
                    f"{format_bytes(need)} on stage {stage}, where {format_bytes(room)} is left. "
                    f"Load the model with it in --adapter, or with {remedy}."
                )


def _share(config: StageConfig, loras: dict[str, Lora]) -> Iterator[PackedLoras]:
    """In the stage's own dtype, which is wider on a CPU stage that follows GPUs."""
    return pack_in_batches(config.spec.linears(config.layers), loras, config.dtype)


def _larger_room(plan: Plan, ranks: Ranks, stage: int) -> str:
    """The option that would keep room for such an adapter."""
    stacks = (linear for linear in plan.footprint.linears if linear.num_experts)
    rank = max(lora_ranks(stacks, ranks).values(), default=0)
    if rank > plan.stages[stage].config.adapters.spare_expert_rank:
        return f"--max-expert-lora-rank {rank}, since it changes experts"
    return "a larger --max-lora-rank"


def _sizes(plan: Plan, ranks: Ranks) -> list[int]:
    """By stage."""
    size, configs = plan.footprint.adapter(ranks), (stage.config for stage in plan.stages)
    return [size(own.layers) * own.dtype.itemsize // plan.dtype.itemsize for own in configs]
