"""The loop over a run's steps."""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace

import torch

from raysharded.engine.executor import PipelineDownError
from raysharded.errors import RayShardedError, StageError
from raysharded.planning.plan import Plan
from raysharded.stage import train_commands
from raysharded.training import snapshots, validation
from raysharded.training.batches import Packer
from raysharded.training.checkpointer import Checkpointer, NotFiniteError
from raysharded.training.journal import Journal
from raysharded.training.objectives.interface import Figures, Pipeline
from raysharded.training.pipeline_schedule import PipelineSchedule, StoppedError
from raysharded.training.rates import LossScale, learning_rate
from raysharded.training.recipe import Recipe
from raysharded.training.snapshots import LogEntry
from raysharded.training.timetable import TimeLeft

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
    validations: dict[int, Figures]
    """All figures of each, by the number of the step. Step 0 is before training."""
    best_step: int | None
    """With `keep_best`: the step whose adapter is the output."""


def summarize(
    entries: list[LogEntry], examples: int, output: str, cut: int, skipped: int
) -> Trained:
    """Also says which step did best, if that one was kept."""
    validations = validation.validations_in(entries)
    if (best := entries[-1].get("best_step") if entries else None) is not None:
        validation.report_best(best, validations.get(best, {}))
    return Trained(
        losses=[entry["loss"] for entry in entries],
        examples=examples,
        output=output,
        val_losses={entry["step"]: entry["val_loss"] for entry in entries if "val_loss" in entry},
        cut=cut,
        skipped=skipped,
        validations=validations,
        best_step=best,
    )


class Trainer:
    """If its pipeline goes down, it can be run again on another."""

    _pipeline_schedule: PipelineSchedule

    def __init__(self, recipe: Recipe) -> None:
        self._recipe, self._options, self._output = recipe, recipe.options, recipe.output
        self._checkpointer = Checkpointer(recipe)
        self._log = list(recipe.earlier_log)
        self._reported = len(self._log)
        """The last step that `on_step` has seen."""
        self._missed: int | None = None
        """The best step, once it has been said that its checkpoint is gone."""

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
        self._restore()
        try:
            with closing(Journal(output, self._log, recipe.tensorboard)) as journal:
                self._prepare(journal)
                while len(self._log) < recipe.steps:
                    self._advance(journal, on_step)
            earlier = None if self._best == len(self._log) else self._best
            self._checkpointer.finish(pipeline_schedule, earlier)
        except StoppedError:
            with suppress(NotFiniteError):
                self._save()
            log.warning(
                "Stopped after step %d of %d. %s", len(self._log), recipe.steps, output.advice
            )
            raise
        except NotFiniteError:
            raise self._not_finite("adapter", len(self._log)) from None
        except PipelineDownError:
            raise
        except StageError as error:
            raise StageError(f"{str(error).rstrip('.')}. {output.advice}") from None
        counts = (len(recipe.encoded.cut), len(recipe.encoded.skipped))
        return summarize(self._log, recipe.rows, str(output.path), *counts)

    def _restore(self) -> None:
        recipe, saved = self._recipe, self._checkpointer.state
        self._log = [dict(entry) for entry in saved.log] if saved else []
        self._scale = LossScale(saved.loss_scale, saved.clean_steps) if saved else LossScale()
        self._initial: Figures = {}
        self._best: int | None = None
        self._time_left = TimeLeft(self._log, recipe.saves, recipe.validations)
        self._time_left.validation_seconds = saved.validation_seconds if saved else 0.0
        self._time_left.save_seconds = self._checkpointer.restore(self._pipeline_schedule)
        if saved:
            log.info("Resuming after step %d of %d.", len(self._log), recipe.steps)
        self._output.begin(len(self._log) if saved else None)
        recipe.objective.begin(len(self._log))

    def _prepare(self, journal: Journal) -> None:
        """Validate step 0, or the step whose validation a stop has cut short."""
        recipe, step = self._recipe, len(self._log)
        if not recipe.steps:
            return
        if recipe.starts_with_checkpoint and self._checkpointer.last is None:
            self._checkpointer.save(self._pipeline_schedule, self._state(), None)
        if recipe.validation and not step:
            self._initial = self._validate()
        elif self._is_validated(step) and step not in validation.validations_in(self._log):
            self._log[-1] |= _named(validation.AFTER_STEP, self._validate())
        self._choose_best()
        if step == recipe.steps:  # The result is read from the last entry, and no other follows.
            self._log[-1].pop("best_step", None)
            self._log[-1] |= self._standing()
        journal.replace(self._log)

    def _advance(self, journal: Journal, on_step: OnStep) -> None:
        recipe, step = self._recipe, len(self._log) + 1
        self._log.append(entry := self._step(step - 1))
        self._time_left.add(entry)
        if step == 1:
            entry |= _named(validation.BEFORE_TRAINING, self._initial)
        entry["seconds_left"] = self._time_left.after(step)
        try:
            if self._is_validated(step):
                entry |= _named(validation.AFTER_STEP, self._validate())
                self._choose_best()
                entry |= self._standing()
        finally:
            journal.add(entry)
        if step in recipe.saves or step == self._best:
            self._save()
        if step <= self._reported:
            return
        self._reported = step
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
        with self._saving_on_failure():
            batch = recipe.objective.batch(recipe.batches[step], step, self._pipeline)
        while True:
            scale = self._scale.value if self._float16 else 1.0
            found = pipeline_schedule.run(batch.micro_batches, scale * batch.weight, batch.losses)
            with self._saving_on_failure():
                figures = batch.figures(found)
            if not math.isfinite(figures["loss"]):
                raise self._not_finite("loss", step + 1)
            norm = pipeline_schedule.gradient_norm() / scale
            # An overflow on any stage has them all take the batch again, so no step is lost.
            if math.isfinite(norm) or not (self._float16 and self._scale.lower()):
                break
            pipeline_schedule.tell(train_commands.Discard())
        if not math.isfinite(norm):
            raise self._not_finite("gradient", step + 1)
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

    def _is_validated(self, step: int) -> bool:
        return step in (self._recipe.validations or ())

    def _validate(self) -> Figures:
        began = time.perf_counter()
        with self._saving_on_failure():
            figures = self._recipe.objective.validate(self._recipe.validation, self._pipeline)
        if not math.isfinite(figures[name := validation.criterion(figures)]):
            raise self._not_finite(f"validation {name}", len(self._log))
        self._time_left.validation_seconds = time.perf_counter() - began
        return figures

    def _choose_best(self) -> None:
        """Among the steps whose adapter can still be had."""
        if not self._options.keep_best:
            return
        found = validation.validations_in(self._log) if self._log else {0: self._initial}
        steps = range(self._recipe.state.comparable_from, len(self._log) + 1)
        saved = (*self._checkpointer.by_step, len(self._log))
        self._best = validation.best_of(found, filter(steps.__contains__, saved))
        if (best := validation.best_of(found, steps)) not in (self._best, self._missed):
            log.warning("Step %d did best so far, but its checkpoint is gone.", best)
            self._missed = best

    def _standing(self) -> LogEntry:
        return {} if self._best is None else {"best_step": self._best}

    @contextmanager
    def _saving_on_failure(self) -> Iterator[None]:
        """An objective changes no weights, so the stages still hold the last whole step."""
        try:
            yield
        except (StageError, StoppedError):
            raise
        except Exception as error:
            with suppress(RayShardedError):
                self._save()
            if isinstance(error, RayShardedError):
                error.args = (f"{str(error).rstrip('.')}. {self._output.advice}",)
            else:
                error.add_note(self._output.advice)
            raise

    def _not_finite(self, what: str, step: int) -> RayShardedError:
        wider = ", or use --dtype bfloat16 or float32" if self._float16 else ""
        return RayShardedError(
            f"The {what} is not finite at step {step}. Lower --lr{wider}. {self._output.advice}"
        )

    def _save(self) -> None:
        saved = self._checkpointer.state
        if len(self._log) == (len(saved.log) if saved else 0):
            return
        began = time.perf_counter()
        self._checkpointer.save(self._pipeline_schedule, self._state(), self._best)
        self._time_left.save_seconds = time.perf_counter() - began

    def _state(self) -> snapshots.State:
        return replace(
            self._recipe.state,
            model=self._recipe.base,  # How the weights are held is settled when they are loaded.
            loss_scale=self._scale.value,
            clean_steps=self._scale.clean_steps,
            log=list(self._log),
            validation_seconds=self._time_left.validation_seconds,
        )


def _named(prefix: str, figures: Figures) -> LogEntry:
    return {prefix + name: value for name, value in figures.items()}
