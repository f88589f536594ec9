"""A training run on a loaded model, which goes on generating meanwhile."""

from __future__ import annotations

import asyncio
import logging
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from dataclasses import replace
from os import PathLike
from typing import Self

from raysharded.config import NamedAdapter
from raysharded.engine.executor import ActivePlan, Handover, PipelineDownError
from raysharded.engine.kv_cache_manager import KVCacheManager
from raysharded.errors import InputError, RayShardedError, StageError
from raysharded.layers.lora import ranks_of
from raysharded.planning.plan import Plan, describe_pools
from raysharded.planning.rollouts import plan_for_run
from raysharded.runtime import Runtime
from raysharded.stage import train_commands
from raysharded.training.output import Output
from raysharded.training.pipeline_schedule import PipelineSchedule, StoppedError
from raysharded.training.recipe import USUAL_CUTOFF, Recipe, Tokenize, TrainRequest
from raysharded.training.trainer import OnStep, Trained, Trainer

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.1
_MOST_LOSSES_AT_A_STEP = 3

Load = Callable[[str, str, bool], None]
"""Like `Runtime.load_adapter`."""


class Tuning:
    """On a thread of its own, so that no interrupt can fall between two stages' updates. Runs on
    one model take turns. When it has ended, its output is closed."""

    def __init__(
        self,
        runtime: Runtime,
        recipe: Recipe,
        name: str | None,
        on_step: OnStep,
        load: Load | None = None,
    ) -> None:
        """Raises at once if there is no room. With a `name`, the result is loaded under it."""
        self._runtime, self.recipe, self._name, self._on_step = runtime, recipe, name, on_step
        self._load = load or runtime.load_adapter
        runtime.engine.check()
        recipe.check_weights()
        plan_for_run(runtime.engine.active.loaded_plan, recipe.needs)
        if name is not None:
            NamedAdapter(name=name, path=recipe.output.path)
        if name is not None or recipe.needs.rollouts:  # They use the room that the result will.
            ranks = ranks_of(recipe.targets)
            runtime.adapters.reserve(name or self, ranks)
        self.started = self.training = False
        self.result: Future[Trained] = Future()
        self._stop, self._awaited = threading.Event(), False
        self._thread = threading.Thread(target=self._run, name="raysharded-training", daemon=True)
        runtime.tunings.append(self)
        self._thread.start()

    @classmethod
    def of(
        cls,
        runtime: Runtime,
        train_request: TrainRequest,
        tokenize: Tokenize,
        where: str | PathLike[str],
        name: str | None,
        on_step: OnStep | None,
        load: Load | None = None,
    ) -> Self:
        """Examples are cut, by default, to the model's context or the usual length."""
        cutoff = {"cutoff_len": min(runtime.plan.limits.context, USUAL_CUTOFF)}
        output = Output(where, train_request.stated.resume, train_request.stated.overwrite)
        try:
            recipe = Recipe(
                replace(train_request, defaults=cutoff), tokenize, runtime.checkpoint, output
            )
            return cls(runtime, recipe, name, on_step or (lambda _: None), load)
        except BaseException:
            output.close()
            raise

    def stop(self) -> None:
        """It saves a checkpoint, and then fails with `StoppedError`."""
        self._stop.set()

    def end(self) -> None:
        """Stop, and wait for that unless an earlier wait was given up."""
        self.stop()
        awaited, self._awaited = self._awaited, True
        if not awaited and threading.current_thread() is not self._thread:
            wait([self.result])

    def wait(self) -> Trained:
        """An interrupt is passed on once the run has saved; a second one at once."""
        try:
            while not wait([self.result], _POLL_SECONDS).done:
                pass
        except BaseException:
            log.info("Saving before it stops. Interrupt again to stop at once.")
            self.end()
            if not isinstance(error := self.result.exception(), StoppedError | None):
                log.error("%s", error)
            raise
        return self.result.result()

    async def await_end(self) -> Trained:
        try:
            return await asyncio.shield(ended := asyncio.wrap_future(self.result))
        except asyncio.CancelledError:
            self.stop()
            with suppress(Exception):
                await asyncio.shield(ended)
            raise

    def _run(self) -> None:
        try:
            try:
                trained = self._train()
            finally:
                self.recipe.output.close()
                self._runtime.adapters.release(self._name or self)
                self._runtime.tunings.remove(self)
        except BaseException as error:
            self.result.set_exception(error)
        else:
            self.result.set_result(trained)

    def _train(self) -> Trained:
        runtime = self._runtime
        self._wait_until(lambda: runtime.tunings[0] is self)
        self.started = True
        trained = self._outlast_losses()
        if self._name is not None:
            try:
                self._load(self._name, trained.output, True)
            except RayShardedError as error:
                raise type(error)(
                    f"The adapter is saved in {trained.output}, but not loaded. {error}"
                ) from None
        return trained

    def _outlast_losses(self) -> Trained:
        engine, trainer = self._runtime.engine, Trainer(self.recipe)
        culprits = engine.crash_isolator.culprits
        lost_steps: list[int] = []
        while True:
            active, plan = self._await_executor()
            if culprits < engine.crash_isolator.culprits:  # The last loss was a request's doing.
                culprits, lost_steps = engine.crash_isolator.culprits, lost_steps[:-1]
            pipeline_schedule = PipelineSchedule(active.executor, engine, plan, self._stop)
            try:
                with self._room(active, plan, pipeline_schedule):
                    return trainer.run(plan, pipeline_schedule, self._on_step)
            except Handover:
                continue
            except PipelineDownError as error:
                engine.give_up(active.executor, error)
                lost_steps.append(step := trainer.step)
                if lost_steps.count(step) == _MOST_LOSSES_AT_A_STEP:
                    raise StageError(
                        f"A stage was lost {_MOST_LOSSES_AT_A_STEP} times before step {step} was "
                        f"done. {error} {self.recipe.output.advice}"
                    ) from None

    def _await_executor(self) -> tuple[ActivePlan, Plan]:
        """One that works, with its plan for training. A lost device gets time to come back."""
        runtime, output, short_since = self._runtime, self.recipe.output, None
        while True:
            active, obstacle = runtime.engine.active, runtime.engine.outage
            # Beside a request on trial, either would be blamed for a stage that the other kills.
            if not (
                runtime.engine.trouble or active.executor.down or runtime.engine.crash_isolator.open
            ):
                try:
                    return active, plan_for_run(active.loaded_plan, self.recipe.needs)
                except InputError as error:
                    obstacle = StageError(str(error))
            short_since = (short_since or time.monotonic()) if obstacle else None
            expired = short_since and time.monotonic() - short_since > runtime.capacity_seconds
            hopeless = expired and not runtime.recovering
            if ending := runtime.engine.failure or (hopeless and obstacle):
                raise type(ending)(f"{ending} {output.advice}")
            if self._stop.wait(_POLL_SECONDS):
                log.warning("Stopped while the model was recovering. %s", output.advice)
                raise StoppedError

    def _wait_until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            if self._runtime.engine.failure:
                self._runtime.engine.check()
            if self._stop.wait(_POLL_SECONDS):
                raise StoppedError

    @contextmanager
    def _room(
        self, active: ActivePlan, plan: Plan, pipeline_schedule: PipelineSchedule
    ) -> Iterator[None]:
        engine, limits = self._runtime.engine, plan.limits
        if limits.pools != active.plan.limits.pools:
            log.info("While it trains, the cache is smaller: %s.", describe_pools(limits.pools))
            if tokens := KVCacheManager(limits, prefix_cache=False).room_if_short(limits.context):
                log.warning("Until training ends, requests of over %d tokens fail.", tokens)
                self._wait_until(engine.when_live_have_ended().done)
        if plan.resident_share < active.plan.resident_share:
            log.info(
                "While it trains, %.0f%% of the experts are resident.", 100 * plan.resident_share
            )
        try:
            engine.adopt(active.executor, plan)
            self.training = True
            yield
        finally:
            self.training = False
            try:
                pipeline_schedule.tell(train_commands.End())
                engine.adopt(active.executor, active.loaded_plan)
            except PipelineDownError as error:  # Its successor starts with the whole pool.
                engine.give_up(active.executor, error)
            except RayShardedError as error:
                if not engine.failure:
                    log.warning("The KV pool did not get its room back. %s", error)
