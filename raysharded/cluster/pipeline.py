"""A row of actors joined by object references: each call takes the one before it as its input."""

from __future__ import annotations

import socket
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any

import psutil
import ray
from ray.exceptions import GetTimeoutError, RayError

from raysharded.checkpoint.tensors import TensorFiles
from raysharded.cluster.actor import StageActor
from raysharded.cluster.placement import place
from raysharded.config import LoadOptions
from raysharded.engine.pipeline import PipelineDownError, Seat
from raysharded.errors import RayShardedError, summary
from raysharded.model.linear import Lora
from raysharded.planning.plan import Plan
from raysharded.stage.device_memory import MemoryUse
from raysharded.stage.messages import Step, StepResult
from raysharded.stage.orders import Order
from raysharded.terminal import OnProgress

_START_SECONDS = 300
# Generous, since a stage on another machine may be downloading a weight file.
_LOAD_PART_SECONDS = 3600
_EXIT_SECONDS = 10


class RayPipeline:
    def __init__(self, options: LoadOptions, stages: int) -> None:
        """Start empty actors, which report their devices; the plan is made from those reports."""
        self.seats: list[Seat] = []
        self._actors: list[Any] = []
        self._actor_ids: list[str] = []
        self._processes: list[psutil.Process] = []
        self._placement = place(options, stages)
        try:
            self._start()
        except BaseException:
            self.close()
            raise

    def _start(self) -> None:
        # A restarted actor would answer from an empty KV pool, so Ray must never restart one.
        settings: dict[str, Any] = {"num_cpus": 0, "max_restarts": 0, "enable_task_events": False}
        actor: Any = ray.remote(**settings)(StageActor)
        for index, slot in enumerate(self._placement.slots):
            handle = actor.options(**slot.actor_options).remote(index, slot.on_gpu, slot.forced_gpu)
            self._actors.append(handle)
        found = self._gather([actor.whereabouts.remote() for actor in self._actors])
        nodes, self._actor_ids = [node for node, _ in found], [actor_id for _, actor_id in found]
        self.seats = self._gather(
            [
                actor.take_seat.remote(nodes[:index].count(node), nodes.count(node))
                for index, (actor, node) in enumerate(zip(self._actors, nodes, strict=True))
            ]
        )
        with suppress(psutil.Error):
            here = socket.gethostname()
            self._processes = [psutil.Process(s.pid) for s in self.seats if s.node == here]

    def load(self, plan: Plan, files: TensorFiles | None, on_progress: OnProgress) -> None:
        pairs = list(zip(self._actors, plan.stages, strict=True))
        self._gather([actor.assign.remote(stage, files) for actor, stage in pairs])
        parts = {
            actor.load_next.remote(): index
            for index, (actor, stage) in enumerate(pairs)
            for _ in range(stage.config.load_parts)
        }
        pending = list(parts)
        while pending:
            ready, pending = ray.wait(pending, timeout=_LOAD_PART_SECONDS)
            part = (ready or pending)[0]
            self._get(part, parts[part], timeout=0.1 if not ready else None)
            on_progress(len(parts) - len(pending), len(parts))

    def submit(self, step: Step) -> Future[StepResult]:
        self._check_connected()
        message: Any = step
        for actor in self._actors:
            message = actor.run.remote(message)
        return self._outcome(message)

    def silent_stage(self) -> int | None:
        calls = [actor.whereabouts.remote() for actor in self._actors]
        _, silent = ray.wait(calls, num_returns=len(calls), timeout=1)
        return min(map(calls.index, silent), default=None)

    def set_adapter(self, stage: int, adapter: int, loras: dict[str, Lora]) -> None:
        self._check_connected()
        self._get(self._actors[stage].set_adapter.remote(adapter, loras), stage, _START_SECONDS)

    def resize_pool(self, blocks: int) -> None:
        self._check_connected()
        self._gather([actor.resize_pool.remote(blocks) for actor in self._actors])

    def train(self, stage: int, order: Order, carried: Any = None) -> tuple[Future[Any], Any]:
        self._check_connected()
        answer, passed_on = self._actors[stage].train.remote(order, carried)
        return self._outcome(answer), passed_on

    def memory_use(self) -> list[MemoryUse | None]:
        # One after another: a stage may have to find itself among a GPU's processes by growing.
        actors = enumerate(self._actors)
        return [self._get(actor.memory_use.remote(), i, _START_SECONDS) for i, actor in actors]

    def close(self) -> None:
        actors, self._actors = self._actors, []
        if actors and ray.is_initialized():
            for actor in actors:
                ray.kill(actor)
            self._placement.release()
            # A GPU's memory is free only once its process is gone.
            psutil.wait_procs(self._processes, timeout=_EXIT_SECONDS)

    def _check_connected(self) -> None:
        if not ray.is_initialized():  # A call now would silently start a new Ray.
            raise PipelineDownError("Ray was shut down while the model was loaded.")
        if not self._actors:
            raise PipelineDownError("The model is closed.")

    def _outcome(self, call: Any) -> Future[Any]:
        result: Future[Any] = Future()
        call.future().add_done_callback(partial(self._settle, result))
        return result

    def _settle(self, result: Future[Any], call: Future[Any]) -> None:
        if error := call.exception():
            cause = getattr(error, "cause", error)
            actor_id = getattr(cause, "actor_id", None)
            index = self._actor_ids.index(actor_id) if actor_id in self._actor_ids else None
            result.set_exception(self._lost(index, cause))
        elif isinstance(call.result(), RayShardedError):
            result.set_exception(call.result())
        else:
            result.set_result(call.result())

    def _gather(self, calls: list[Any]) -> list[Any]:
        return [self._get(call, index, _START_SECONDS) for index, call in enumerate(calls)]

    def _get(self, call: Any, index: int, timeout: float | None) -> Any:
        try:
            value = ray.get(call, timeout=timeout)
        except GetTimeoutError:
            raise PipelineDownError(f"Stage {index} stopped answering while it started.") from None
        except RayError as error:
            raise self._lost(index, error) from None
        if isinstance(value, RayShardedError):
            raise value
        return value

    def _lost(self, index: int | None, error: BaseException) -> PipelineDownError:
        if index is None or index >= len(self.seats):
            last_line = str(error).strip().rpartition("\n")[2]
            return PipelineDownError(f"A stage was lost: {summary(Exception(last_line))}")
        seat = self.seats[index]
        return PipelineDownError(
            f"Stage {index} died (process {seat.pid} on {seat.node}, {seat.device}): it crashed, "
            "was killed or ran out of host memory. Load the model again."
        )
