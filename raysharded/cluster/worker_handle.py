"""The coordinator's record of one stage's process, and how long it waits for one."""

from __future__ import annotations

import socket
from contextlib import suppress
from typing import Any, Literal

import psutil
import ray

from raysharded.cluster import ray_internals
from raysharded.cluster.actor import StageActor
from raysharded.cluster.placement import Reservation
from raysharded.engine.executor import WorkerInfo
from raysharded.stage.config import StageConfig

Task = Literal["start", "load"]

_UNTRIED_SECONDS: dict[Task, float] = {"start": 300, "load": 3600}


class WorkerHandle:
    def __init__(self, pp_rank: int, reservation: Reservation, sharers: int) -> None:
        self.pp_rank, self.reservation = pp_rank, reservation
        # A restarted actor would answer from an empty KV pool, so Ray must never restart one.
        settings: dict[str, Any] = {"num_cpus": 0, "max_restarts": 0, "enable_task_events": False}
        actor: Any = ray.remote(**settings | reservation.actor_options(sharers))(StageActor)
        self.actor = actor.remote(pp_rank, reservation.on_gpu, reservation.forced_gpu)
        self.id = ray_internals.actor_id(self.actor)
        self.worker: WorkerInfo | None = None
        self.process: psutil.Process | None = None
        """Set only if the worker runs on this machine."""
        self.holds: tuple[StageConfig, int] | None = None
        """The stage that it has loaded, and the memory limit that it was loaded under."""
        self.host_bytes = 0
        """What the plan gives that stage of its node's memory."""
        self.adapters: set[int] = set()
        self.fault: Literal["lost", "unfit"] | None = None
        """Lost: dead, silent or broken. Unfit: it answers that it cannot start or load."""

    def set_info(self, worker: WorkerInfo) -> None:
        self.worker = worker
        if not self.process and self.reservation.node.host == socket.gethostname():
            with suppress(psutil.Error):
                self.process = psutil.Process(worker.pid)

    def __str__(self) -> str:
        node, worker = self.reservation.node.name, self.worker
        return (
            f"process {worker.pid} on {node}, {worker.device}" if worker else f"starting on {node}"
        )


class Deadlines:
    """Timeouts for starting a worker and loading a layer, learned from the first success."""

    def __init__(self, step_seconds: float) -> None:
        self.step_seconds = step_seconds
        self._longest: dict[Task, float] = dict.fromkeys(_UNTRIED_SECONDS, 0.0)
        self._known, self._misses = False, 0

    def seconds(self, task: Task) -> float:
        if not self._known:
            return _UNTRIED_SECONDS[task]
        return (self.step_seconds + 3 * self._longest[task]) * 2 ** min(self._misses, 5)

    def note_time(self, task: Task, seconds: float) -> None:
        if not self._known:
            self._longest[task] = max(self._longest[task], seconds)

    def note_miss(self) -> None:
        """The worker may only have been slow, so its replacement gets a longer timeout."""
        self._misses += 1

    def note_success(self) -> None:
        self._known, self._misses = True, 0
