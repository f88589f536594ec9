"""The adapters that the stages hold: their names, their numbers in a step, and the room left."""

from __future__ import annotations

import itertools
import threading
from contextlib import suppress

from raysharded.checkpoint.adapter import Adapter
from raysharded.engine.engine import Engine
from raysharded.engine.pipeline import Pipeline
from raysharded.errors import InputError, RayShardedError, UnknownModelError
from raysharded.planning.plan import Plan
from raysharded.terminal import format_bytes


class Adapters:
    def __init__(self, pipeline: Pipeline, plan: Plan, given: dict[str, Adapter]) -> None:
        """Loads those that the plan was made with."""
        self._pipeline, self._plan = pipeline, plan
        self._numbers: dict[str, int] = {}
        self._bytes: dict[int, list[int]] = {}
        """On each stage. An adapter that has lost its name is here until its requests end."""
        self.sources: dict[str, str] = {}
        """Where each was loaded from."""
        self._reserved: dict[str, list[int]] = {}
        self._unused_numbers = itertools.count(1)
        self._most = len(given) + plan.spare_adapters
        self._changing = threading.Lock()
        for name, adapter in given.items():
            self.load(name, adapter)

    @property
    def names(self) -> list[str]:
        return list(self._numbers)

    def number(self, name: str | None) -> int:
        """0 stands for the base model."""
        if name is None:
            return 0
        number = self._numbers.get(name) if isinstance(name, str) else None
        if number is None:
            loaded = ", ".join(map(repr, self.names)) or "none"
            raise UnknownModelError(f"No adapter is called {name!r:.200}. Loaded: {loaded}.")
        return number

    def reserve(self, name: str, ranks: dict[str, int]) -> None:
        """Keep a name and room for an adapter that is still being trained."""
        with self._changing:
            self._reserved[name] = self._check_room(name, ranks, "The new adapter")

    def release(self, name: str) -> None:
        with self._changing:
            self._reserved.pop(name, None)

    def load(self, name: str, adapter: Adapter, reserved: bool = False) -> None:
        """On all stages or, if that fails, on none."""
        with self._changing:
            if reserved:
                del self._reserved[name]
            needs = self._check_room(name, adapter.ranks, adapter.files.source.name)
            shares = [
                adapter.read(names, self._plan.dtype) for names in self._plan.linears_by_stage()
            ]
            number, touched = next(self._unused_numbers), []
            try:
                for stage, loras in enumerate(shares):
                    if loras:
                        touched.append(stage)
                        self._pipeline.set_adapter(stage, number, loras)
            except RayShardedError:
                for stage in touched:
                    with suppress(RayShardedError):
                        self._pipeline.set_adapter(stage, number, {})
                raise
            self._bytes[number], self._numbers[name] = needs, number
            self.sources[name] = adapter.where

    def unload(self, name: str, engine: Engine) -> None:
        """The name goes at once, and the weights when the requests under way have ended."""
        with self._changing:
            number = self.number(name or "")
            del self._numbers[name], self.sources[name]
        engine.retire(number)
        with self._changing:
            for stage, size in enumerate(self._bytes.pop(number)):
                if size:
                    self._pipeline.set_adapter(stage, number, {})

    def _check_room(self, name: str, ranks: dict[str, int], label: str) -> list[int]:
        """What an adapter of those ranks needs on each stage."""
        if name in self._numbers:
            raise InputError(f"An adapter called {name!r} is loaded already. Unload it first.")
        if name in self._reserved:
            raise InputError(f"An adapter called {name!r} is being trained.")
        held = [*self._bytes.values(), *self._reserved.values()]
        if len(held) >= self._most:
            raise InputError(
                f"The plan has room for {self._plan.spare_adapters} adapter(s) loaded later, and "
                f"none is left for {name!r}. Unload one, or raise --max-adapters."
            )
        size = self._plan.footprint.adapter(ranks)
        needs = [size(stage.config.layers) for stage in self._plan.stages]
        for stage, need in enumerate(needs):
            taken = sum(sizes[stage] for sizes in held)
            room = self._plan.stages[stage].adapter_bytes - taken
            if need > room:
                raise InputError(
                    f"{label} (rank {max(ranks.values())}) needs "
                    f"{format_bytes(need)} on stage {stage}, where {format_bytes(room)} is left. "
                    "Load the model with it in --adapter, or with a larger --max-lora-rank."
                )
        return needs
