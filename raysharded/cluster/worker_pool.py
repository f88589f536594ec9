"""Start, replace and end the actors of one model."""

from __future__ import annotations

import threading
import time
from collections import defaultdict
from collections.abc import Collection
from weakref import WeakSet

import psutil
import ray

from raysharded.cluster.booking import OnBookedGpus
from raysharded.cluster.embedded import is_embedded
from raysharded.cluster.executor import RayExecutor
from raysharded.cluster.nodes import check_connected, live_nodes
from raysharded.cluster.placement import OnChosenGpus, OnCpus, Placement, Reservation
from raysharded.cluster.worker_handle import Deadlines, WorkerHandle
from raysharded.config import LoadOptions
from raysharded.engine.executor import PipelineDownError, assign_gpus
from raysharded.errors import InputError, StageError

_EXIT_SECONDS = 10
_LOOK_SECONDS = 2.0
# The stage that was lost, and three replacements that did not get to work.
_MOST_DEATHS = 4


def count_gpus() -> int:
    return sum(node.gpus for node in live_nodes())


def place(options: LoadOptions, stages: int, replica: int) -> Placement:
    nodes, gpus = live_nodes(), count_gpus()
    if options.gpus and len(nodes) > 1:
        raise InputError("--gpus chooses among one machine's GPUs; this cluster has several nodes.")
    if options.gpus or (is_embedded() and len(nodes) == 1):
        chosen = assign_gpus(options, gpus, stages, replica)
        return OnChosenGpus(nodes[0], chosen) if chosen else OnCpus(stages)
    if options.num_gpus is None:
        wanted = min(stages, max(gpus // options.copies, 1) if gpus else 0)
    else:
        wanted = options.num_gpus
    if wanted:
        return OnBookedGpus(wanted, stages, options.placement_timeout)
    return OnCpus(stages, options.placement_timeout if options.num_gpus == 0 else 0)


class RayWorkerPool:
    def __init__(self, options: LoadOptions, stages: int, replica: int) -> None:
        self._replica, self._links = (replica, options.copies), options.transport == "auto"
        self._executors: WeakSet[RayExecutor] = WeakSet()
        self._placement = place(options, stages, replica)
        kind = "cpu" if isinstance(self._placement, OnCpus) else "cuda"
        self._deadlines = Deadlines(options.step_seconds(kind))
        self._handles: dict[int, WorkerHandle] = {}
        """Keyed by `pp_rank`."""
        self._dismissed: list[psutil.Process] = []
        self.stages = self._width = self._full_width = stages
        self._next_look = 0.0
        self._losses: dict[str, None] = {}
        """Why devices are missing."""
        self._closed, self._changing = False, threading.Lock()

    def start(self) -> None:
        """Start the actors without waiting for them. Otherwise `assemble` does."""
        with self._changing:
            self._replace_the_lost()

    def assemble(self) -> RayExecutor:
        with self._changing:
            self._check_open()
            self._replace_the_lost()
            handles = [self._handles[pp_rank] for pp_rank in sorted(self._handles)]
        if not handles:
            raise StageError(f"No device is left. {' '.join(self._losses)}".strip())
        executor = RayExecutor(handles, self._deadlines, *self._replica, self._links)
        self._executors.add(executor)
        self._width = len(handles)
        return executor

    def keep(self, pp_ranks: Collection[int]) -> None:
        with self._changing:
            for handle in [m for m in self._handles.values() if m.pp_rank not in pp_ranks]:
                self._dismiss(handle)
            self._placement.keep(pp_ranks)
            self._full_width = len(pp_ranks)

    def can_grow(self) -> bool:
        if self._width == self._full_width or time.monotonic() < self._next_look:
            return False
        with self._changing:
            self._check_open()
            self._placement.refill()
            if (
                sum(reservation is not None for reservation in self._placement.by_pp_rank)
                > self._width
            ):
                return True
        self._next_look = time.monotonic() + _LOOK_SECONDS
        return False

    def close(self) -> None:
        with self._changing:
            closed, self._closed = self._closed, True
            for executor in list(self._executors):
                executor.abandon(PipelineDownError("The model is closed."))
            if not closed and ray.is_initialized():
                for handle in list(self._handles.values()):
                    self._dismiss(handle)
                self._placement.release()
                # A GPU's memory is free only once its process is gone.
                psutil.wait_procs(self._dismissed, timeout=_EXIT_SECONDS)

    def _check_open(self) -> None:
        check_connected()
        if self._closed:
            raise StageError("The model is closed.")

    def _replace_the_lost(self) -> None:
        placement, handles = self._placement, self._handles
        failed = [handle for handle in handles.values() if handle.fault]
        for reservation in {handle.reservation for handle in failed}:
            reservation.deaths += 1
        unfit = {
            m.reservation
            for m in failed
            if m.fault == "unfit" or m.reservation.deaths >= _MOST_DEATHS
        }
        placement.shun(unfit.intersection(placement.by_pp_rank))
        # Before a node is asked, since that may take seconds and other stages wait on these.
        predecessors: defaultdict[Reservation, list[int]] = defaultdict(list)
        for handle in failed:
            predecessors[handle.reservation] += [handle.worker.pid] if handle.worker else []
            self._dismiss(handle)
        gone = placement.refill({handle.reservation.node for handle in failed})
        self._losses |= dict.fromkeys(f"The node {node.name} is gone." for node in gone)
        self._losses |= dict.fromkeys(
            f"Stages fail on {reservation.node.name}." for reservation in unfit
        )

        reservations = placement.by_pp_rank
        for handle in [m for m in handles.values() if m.reservation is not reservations[m.pp_rank]]:
            self._dismiss(handle)
        for pp_rank, its in enumerate(reservations):
            if its and pp_rank not in handles:
                handles[pp_rank] = WorkerHandle(
                    pp_rank, its, reservations.count(its), predecessors[its]
                )
        self._width = min(self._width, len(handles))
        if len(handles) == self._full_width:
            self._losses.clear()

    def _dismiss(self, handle: WorkerHandle) -> None:
        del self._handles[handle.pp_rank]
        ray.kill(handle.actor)
        self._dismissed = [process for process in self._dismissed if process.is_running()]
        self._dismissed += [handle.process] if handle.process else []
