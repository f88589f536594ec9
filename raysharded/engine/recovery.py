"""Give the engine another pipeline when it has lost one, or when a lost device is back."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable

from raysharded.checkpoint.tensors import TensorFiles
from raysharded.engine.adapters import Adapters
from raysharded.engine.core import Engine
from raysharded.engine.executor import ActivePlan, Executor, Handover, PipelineDownError, WorkerPool
from raysharded.errors import RayShardedError, summary
from raysharded.planning.plan import Plan

log = logging.getLogger(__name__)

ATTEMPTS = 8
_OUTAGE = "The model cannot run until capacity returns."
_POLL_SECONDS = 0.5
# In an outage even with no new device, since another program may have left one of the others.
_FIRST_RETRY_SECONDS, _LONGEST_RETRY_SECONDS = 15.0, 600.0
# Growing pauses the requests, so it waits this long for a moment without any.
_GROWTH_SECONDS = 300.0


class Supervisor:
    def __init__(
        self,
        workers: WorkerPool,
        engine: Engine,
        adapters: Adapters,
        replan: Callable[[Executor], Plan],
        files: TensorFiles | None,
        training: Callable[[], bool],
    ) -> None:
        """`replan` raises `InputError` if the model does not fit a pipeline."""
        self._workers, self._engine, self._adapters = workers, engine, adapters
        self._replan, self._files, self._training = replan, files, training
        self.attempting = False
        """Whether stages are starting or loading, which may end an outage."""
        self._setback = ""
        """Why a stage last failed to recover, which is often why its device is missing."""
        self._thread = threading.Thread(target=self._run, name="raysharded-recovery", daemon=True)
        self._thread.start()

    def join(self) -> None:
        """Once the engine and the worker pool are closed."""
        self._engine.paused.set()
        self._thread.join()

    def _run(self) -> None:
        engine, could_grow_since = self._engine, None
        while not engine.failure:
            try:
                if engine.paused.wait(_POLL_SECONDS):
                    self._see_through()
                elif not self._workers.can_grow():
                    could_grow_since = None
                elif not self._training():
                    could_grow_since = could_grow_since or time.monotonic()
                    if not engine.busy or time.monotonic() - could_grow_since > _GROWTH_SECONDS:
                        self._grow()
            except Exception as error:  # Or the requests would wait for ever.
                if not (engine.failure or isinstance(error, RayShardedError)):
                    log.exception("Recovery stopped")
                engine.close(f"The model cannot recover: {summary(error)}")

    def _see_through(self) -> None:
        engine, began, patience = self._engine, time.monotonic(), _FIRST_RETRY_SECONDS
        self._setback, self.attempting = "", True
        while obstacle := self._recover():
            if engine.failure:
                return
            causes = (str(engine.active.executor.down), self._setback, str(obstacle))
            reason = " ".join(filter(None, dict.fromkeys((_OUTAGE, *causes))))
            if not engine.outage:
                log.error("%s", reason)
            engine.declare_outage(reason)
            self.attempting = False
            retry = time.monotonic() + patience
            patience = min(2 * patience, _LONGEST_RETRY_SECONDS)
            while time.monotonic() < retry and not engine.failure:
                time.sleep(_POLL_SECONDS)
                if self._workers.can_grow():
                    break
            self.attempting = True
        self.attempting = False
        log.info("Recovered in %.1f s.", time.monotonic() - began)

    def _recover(self) -> RayShardedError | None:
        """What stands in the way, if it did not succeed."""
        for _ in range(ATTEMPTS):
            if self._engine.failure:
                return self._engine.failure
            executor = None
            try:
                self._hand_over(executor := self._workers.assemble())
                return None
            except RayShardedError as error:
                # Failed stages are avoided, so only after one can another attempt differ.
                if not (isinstance(error, PipelineDownError) or (executor and executor.down)):
                    return error
                if not self._engine.failure:
                    log.warning("While recovering: %s", error)
                self._setback = str(error)
        return RayShardedError(f"{ATTEMPTS} attempts to recover failed.")

    def _hand_over(self, executor: Executor) -> None:
        with self._adapters.changing:
            plan = self._replan(executor)
            executor.load(plan, self._files, lambda *_: None)
            self._adapters.restore(executor, plan)
            executor.probe()
            self._engine.resume(ActivePlan(executor, plan, plan))

    def _grow(self) -> None:
        """The new stages start, and may fail to, while the present ones go on."""
        engine, present = self._engine, self._engine.active.executor
        # After a failure, the next assembly lets go of the device that caused it.
        for _ in range(ATTEMPTS):
            try:
                if len((larger := self._workers.assemble()).worker_infos) <= len(
                    present.worker_infos
                ):
                    return
                with self._adapters.changing:
                    self._replan(larger)
            except RayShardedError as error:
                if engine.failure or engine.paused.is_set():
                    return
                log.warning("A device that came back is not used yet. %s", error)
            else:
                log.info("A device is back, so the model is spread over it.")
                engine.give_up(present, Handover("A device is being added."))
                engine.paused.wait()
                return
