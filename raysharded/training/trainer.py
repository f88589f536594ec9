"""The loop over a run's steps."""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from raysharded.checkpoint.adapter import Adapter
from raysharded.engine.executor import PipelineDownError
from raysharded.errors import RayShardedError, StageError
from raysharded.layers.lora import Matrices
from raysharded.planning.plan import Plan
from raysharded.stage import train_commands
from raysharded.training import lora, snapshots
from raysharded.training.batches import Packer
from raysharded.training.journal import Journal
from raysharded.training.objectives.interface import Pipeline
from raysharded.training.pipeline_schedule import PipelineSchedule, StoppedError
from raysharded.training.rates import LossScale, learning_rate
from raysharded.training.recipe import Recipe
from raysharded.training.snapshots import LogEntry, State

log = logging.getLogger(__name__)

OnStep = Callable[[LogEntry], object]


@dataclass(frozen=True)
class Trained:
    losses: list[float]
    """One per step, those before a resume too."""
    examples: int
    """Rows read."""
    output: str
    val_losses: dict[int, float]
    """By the number of the step, from 1."""
    cut: int
    skipped: int


def summarize(
    entries: list[LogEntry], examples: int, output: str, cut: int, skipped: int
) -> Trained:
    checked = {entry["step"]: entry["val_loss"] for entry in entries if "val_loss" in entry}
    return Trained([entry["loss"] for entry in entries], examples, output, checked, cut, skipped)


class Trainer:
    """If its pipeline goes down, it can be run again on another."""

    _pipeline_schedule: PipelineSchedule

    def __init__(self, recipe: Recipe) -> None:
        self._recipe, self._options, self._output = recipe, recipe.options, recipe.output
        earlier = recipe.earlier
        self._log = list(recipe.earlier_log)
        self._reported = self._saved = len(self._log)
        """The last step that `on_step` has seen."""
        self._checkpoint = recipe.resumed
        self._saved_scale = (earlier.loss_scale, earlier.clean_steps) if earlier else None

    @property
    def step(self) -> int:
        """The step that is running."""
        return min(len(self._log) + 1, self._recipe.steps)

    def run(self, plan: Plan, pipeline_schedule: PipelineSchedule, on_step: OnStep) -> Trained:
        """Train from the last checkpoint. On a stop, save one and raise `StoppedError`."""
        recipe, output, self._pipeline_schedule = self._recipe, self._output, pipeline_schedule
        packer = Packer(
            len(plan.stages),
            plan.stages[0].device.kind,
            plan.training_tokens,
            recipe.options.micro_batch_size,
        )
        self._pipeline = Pipeline(pipeline_schedule, packer)
        self._float16 = plan.dtype == torch.float16
        self._begin()
        try:
            with closing(Journal(output, self._log, recipe.tensorboard)) as journal:
                while len(self._log) < recipe.steps:
                    self._advance(journal, on_step)
            weights = self._read_weights()
        except StoppedError:
            self._save()
            log.warning(
                "Stopped after step %d of %d. %s", len(self._log), recipe.steps, output.advice
            )
            raise
        except PipelineDownError:
            raise
        except StageError as error:
            raise StageError(f"{str(error).rstrip('.')}. {output.advice}") from None
        with output.new_adapter() as folder:
            self._write_adapter(folder, weights)
        counts = (len(recipe.encoded.cut), len(recipe.encoded.skipped))
        return summarize(self._log, recipe.rows, str(output.path), *counts)

    def _begin(self) -> None:
        recipe, pipeline_schedule = self._recipe, self._pipeline_schedule
        del self._log[self._saved :]
        self._scale = LossScale(*self._saved_scale) if self._saved_scale else LossScale()
        start = recipe.start
        if self._checkpoint != recipe.resumed:
            start = Adapter.open(str(self._checkpoint), recipe.model.spec, recipe.model.files)
        pipeline_schedule.tell(
            train_commands.Begin(recipe.targets, self._options.lora_dropout, recipe.keeps_reference)
        )
        if start is None:
            weights = lora.first_weights(recipe.model.spec, recipe.targets, self._options.seed)
        else:
            read = start.read(recipe.targets, torch.float32, scaled=False)
            weights = {name: (down.numpy(), up.numpy()) for name, (down, up) in read.items()}
        pipeline_schedule.write("weights", weights)
        if recipe.keeps_reference:
            saved = self._checkpoint
            self._reference = (
                snapshots.read_moment(saved, "reference", weights) if saved else weights
            )
            pipeline_schedule.write("reference", self._reference)
        if self._checkpoint:
            for kind in snapshots.MOMENTS:
                pipeline_schedule.write(
                    kind, snapshots.read_moment(self._checkpoint, kind, weights)
                )
            log.info("Resuming after step %d of %d.", len(self._log), recipe.steps)
        self._output.begin(len(self._log))
        recipe.objective.begin(len(self._log))

    def _advance(self, journal: Journal, on_step: OnStep) -> None:
        options, steps = self._options, self._recipe.steps
        self._log.append(entry := self._step(len(self._log)))

        def due(every: int) -> bool:
            return entry["step"] == steps or bool(every and entry["step"] % every == 0)

        try:
            if self._recipe.validation and due(options.eval_steps or options.save_steps):
                entry |= self._validate()
        finally:
            journal.add(entry)
        if due(options.save_steps):
            self._save()
        if entry["step"] <= self._reported:
            return
        self._reported = entry["step"]
        try:
            on_step(dict(entry))
        except BaseException:  # That is how a caller stops early.
            with suppress(PipelineDownError):
                self._save()
            raise

    def _step(self, step: int) -> LogEntry:
        began, options, recipe, pipeline_schedule = (
            time.perf_counter(),
            self._options,
            self._recipe,
            self._pipeline_schedule,
        )
        batch = recipe.objective.batch(recipe.batches[step], step, self._pipeline)
        while True:
            scale = self._scale.value if self._float16 else 1.0
            found = pipeline_schedule.run(batch.micro_batches, scale * batch.weight, batch.losses)
            figures = batch.figures(found)
            self._finite("loss", figures["loss"], step + 1)
            norm = pipeline_schedule.gradient_norm() / scale
            # An overflow on any stage has them all take the batch again, so no step is lost.
            if math.isfinite(norm) or not (self._float16 and self._scale.lower()):
                break
            pipeline_schedule.tell(train_commands.Discard())
        self._finite("gradient", norm, step + 1)
        self._scale.note_clean_step()
        clip = min(options.max_grad_norm / (norm + 1e-6), 1) if options.max_grad_norm else 1
        rate = learning_rate(options, step, recipe.steps)
        pipeline_schedule.tell(
            train_commands.Optimize(step + 1, rate, options.weight_decay, clip / scale)
        )
        tokens = sum(len(each.token_ids) for each in batch.micro_batches)
        return {
            "step": step + 1,
            "steps": recipe.steps,
            "epoch": (step + 1) / recipe.batches.per_epoch,
            **figures,
            "lr": rate,
            "grad_norm": norm,
            "tokens": tokens,
            "tokens_per_second": tokens / (time.perf_counter() - began),
        }

    def _validate(self) -> LogEntry:
        figures = self._recipe.objective.validate(self._recipe.validation, self._pipeline)
        self._finite("validation loss", figures["loss"], len(self._log))
        return {f"val_{name}": value for name, value in figures.items()}

    def _finite(self, what: str, value: float, step: int) -> float:
        if not math.isfinite(value):
            wider = ", or use --dtype bfloat16 or float32" if self._float16 else ""
            raise RayShardedError(
                f"The {what} is not finite at step {step}. Lower --lr{wider}. {self._output.advice}"
            )
        return value

    def _read_weights(self) -> Matrices:
        weights = self._pipeline_schedule.read("weights")
        largest = np.max([np.abs(matrix).max() for pair in weights.values() for matrix in pair])
        self._finite("adapter", float(largest), len(self._log))
        return weights

    def _save(self) -> None:
        recipe, step = self._recipe, len(self._log)
        if step == self._saved:
            return
        scale = (self._scale.value, self._scale.clean_steps)
        with self._output.new_checkpoint(step, self._options.save_total_limit) as folder:
            self._write_adapter(folder, self._read_weights())
            for kind in snapshots.MOMENTS:
                snapshots.write_moment(folder, kind, self._pipeline_schedule.read(kind))
            began = (recipe.base, recipe.began, recipe.settings, recipe.data)
            state = State(*began, *scale, log=self._log, rows=recipe.encoded.rows_hash)
            if recipe.keeps_reference:
                state.keeps_reference = True
                snapshots.write_moment(folder, "reference", self._reference)
            snapshots.write_state(folder, state)
        self._saved, self._saved_scale = step, scale
        self._checkpoint = self._output.checkpoints[-1]

    def _write_adapter(self, folder: Path, weights: Matrices) -> None:
        recipe, model = self._recipe, self._recipe.model
        config = lora.peft_config(
            model.spec, recipe.targets, model.name, self._options.lora_dropout
        )
        snapshots.write_adapter(folder, config, recipe.notes, weights)
