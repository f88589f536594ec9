"""Move the adapter between the stages and a run's files, a few linears at a time."""

from __future__ import annotations

import os
import shutil
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch

from raysharded.checkpoint.adapter import WEIGHTS_FILE, Adapter, stored_matrices
from raysharded.errors import InputError, RayShardedError
from raysharded.layers.lora import Kind, Matrices, Target, count_values
from raysharded.models.spec import ModelSpec
from raysharded.stage import train_commands
from raysharded.training import lora, snapshots
from raysharded.training.pipeline_schedule import PipelineSchedule
from raysharded.training.recipe import Recipe

# 32 MiB. A call to a stage holds up its requests, and passes through Ray's object store.
_VALUES_AT_ONCE = 2**23


class NotFiniteError(RayShardedError):
    """The adapter was not saved, since its training diverged."""


def in_groups(spec: ModelSpec, targets: dict[str, Target]) -> list[list[str]]:
    """The targets in the model's order. Only a single linear makes a group too large."""
    groups: list[list[str]] = []
    room = 0
    for linear in spec.linears():
        if not (values := count_values(linear, targets)):
            continue
        if values > room:
            groups.append([])
            room = _VALUES_AT_ONCE
        groups[-1] += filter(targets.__contains__, linear.lora_names)
        room -= values
    return groups


class Checkpointer:
    def __init__(self, recipe: Recipe) -> None:
        self._recipe, self._output, self._spec = recipe, recipe.output, recipe.model.spec
        self._groups = in_groups(self._spec, recipe.targets)
        self.last, self.state = recipe.resumed, recipe.earlier
        """The checkpoint that the run would go on from, and what it says."""

    @property
    def by_step(self) -> dict[int, Path]:
        """The checkpoints that there are of this run."""
        resumed = self._recipe.resumed  # It may be in another output.
        found = {len(self._recipe.earlier_log): resumed} if resumed and resumed.exists() else {}
        return found | self._output.by_step

    def restore(self, stages: PipelineSchedule) -> float:
        """Give the stages the last checkpoint, or else the first weights. Returns the seconds that
        a save would take if matrices went out as fast as these came in."""
        recipe, sources = self._recipe, self._sources()
        dropout = recipe.options.lora_dropout
        stages.begin(train_commands.Begin(recipe.targets, dropout, recipe.keeps_reference))
        began = time.perf_counter()
        for names in self._groups:
            for kind, read in sources.items():
                stages.write(kind, read(names))
        return (time.perf_counter() - began) / len(sources) * (1 + len(snapshots.MOMENTS))

    def save(self, stages: PipelineSchedule, state: snapshots.State, best: int | None) -> None:
        """The checkpoint of the step `best` is kept however old it is."""
        step, limit = len(state.log), self._recipe.options.save_total_limit
        with self._output.new_checkpoint(step, limit, best) as folder:
            self._write_adapter(stages, folder)
            for kind in snapshots.MOMENTS if step else ():
                snapshots.write_moment(folder, kind, self._recipe.shapes, self._read(stages, kind))
            if state.has_reference:
                name = snapshots.file_of("reference")
                _share(self.last / name if self.last else folder / WEIGHTS_FILE, folder / name)
            snapshots.write_state(folder, state)
        self.last, self.state = self._output.checkpoints[-1], state

    def finish(self, stages: PipelineSchedule, step: int | None) -> None:
        """Write the run's adapter: that of an earlier step, or else what the stages hold."""
        with self._output.new_adapter() as folder:
            if step is None:
                self._write_adapter(stages, folder)
                return
            for name in snapshots.ADAPTER_FILES:
                shutil.copyfile(self.by_step[step] / name, folder / name)

    def _sources(self) -> dict[Kind, Callable[[list[str]], Matrices]]:
        recipe = self._recipe
        kinds: list[Kind] = ["weights", "reference"] if recipe.keeps_reference else ["weights"]
        if self.last is None or self.state is None:
            return dict.fromkeys(kinds, self._first_weights)
        adapter = Adapter.open(str(self.last), self._spec, recipe.model.files)
        kinds += snapshots.MOMENTS if self.state.log else ()
        files = {kind: snapshots.open_like(self.last, kind, adapter.files) for kind in kinds}
        return {kind: partial(_matrices, replace(adapter, files=files[kind])) for kind in kinds}

    def _first_weights(self, names: list[str]) -> Matrices:
        recipe = self._recipe
        if recipe.start is None:
            own = {name: recipe.targets[name] for name in names}
            return lora.first_weights(self._spec, own, recipe.options.seed)
        try:
            return _matrices(recipe.start, names)
        finally:  # It was opened before the model was loaded, or before earlier runs had ended.
            if recipe.start_has_changed():
                raise InputError(
                    f"{recipe.start.where} has changed since the run was set up. Start it again."
                ) from None

    def _write_adapter(self, stages: PipelineSchedule, folder: Path) -> None:
        recipe = self._recipe
        config = lora.peft_config(
            self._spec, recipe.targets, recipe.model.name, recipe.options.lora_dropout
        )
        weights = self._read(stages, "weights")
        snapshots.write_adapter(folder, config, recipe.notes, recipe.shapes, weights)

    def _read(self, stages: PipelineSchedule, kind: Kind) -> Iterator[tuple[str, np.ndarray]]:
        """By their keys in the file."""
        for names in self._groups:
            for name, pair in stages.read(kind, names).items():
                if not all(np.isfinite(matrix).all() for matrix in pair):
                    raise NotFiniteError
                yield from stored_matrices(self._spec, self._recipe.targets, name, *pair).items()


def _matrices(adapter: Adapter, names: list[str]) -> Matrices:
    read = adapter.read(names, torch.float32, scaled=False)
    return {name: (lora_a.numpy(), lora_b.numpy()) for name, (lora_a, lora_b) in read.items()}


def _share(source: Path, target: Path) -> None:
    try:
        os.link(source, target)
    except OSError:  # Not every file system has hard links.
        shutil.copyfile(source, target)
