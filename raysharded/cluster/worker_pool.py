"""Start, replace and end the actors of one model."""

from __future__ import annotations

import threading
import time
from collections.abc import Collection
from weakref import WeakSet

import psutil
import ray

from raysharded.cluster.booking import OnBookedGpus
from raysharded.cluster.embedded import is_embedded
from raysharded.cluster.executor import RayExecutor
from raysharded.cluster.host_survey import HostSurvey
from raysharded.cluster.nodes import check_connected, live_nodes
from raysharded.cluster.placement import BesideGpus, OnChosenGpus, OnCpus, Placement, Reservation
from raysharded.cluster.process_registry import ProcessRegistry, SharedNotes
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
    def __init__(
        self, options: LoadOptions, stages: int, replica: int, notes: SharedNotes | None = None
    ) -> None:
        """Replicas tell each other of their stages through `notes`."""
        self._options = options
        self._replica, self._links = (replica, options.copies), options.transport == "auto"
        self._executors: WeakSet[RayExecutor] = WeakSet()
        registry = ProcessRegistry(replica, options.copies, notes)
        self._placements = [place(options, stages, replica)]
        """The second, if there is one, is of a CPU stage that follows the GPUs."""
        self._kind = "cpu" if isinstance(self._placements[0], OnCpus) else "cuda"
        self._deadlines = Deadlines(options.step_seconds(self._kind))
        booked = {each for each in self._reservations if each and each.group}
        self._survey = HostSurvey(registry, len(booked))
        self._handles: dict[int, WorkerHandle] = {}
        """Keyed by `pp_rank`."""
        self._dismissed: list[psutil.Process] = []
        self.stages = self._width = self._full_width = stages
        self._next_look = 0.0
        self._losses: dict[str, None] = {}
        """Why devices are missing."""
        self._closed, self._changing = False, threading.Lock()

    @property
    def _reservations(self) -> list[Reservation | None]:
        """By `pp_rank`."""
        return [each for placement in self._placements for each in placement.by_pp_rank]

    def start(self) -> None:
        """Start the actors without waiting for them. Otherwise `assemble` does."""
        with self._changing:
            self._replace_the_lost()

    def assemble(self) -> RayExecutor:
        with self._changing:
            self._check_open()
            self._replace_the_lost()
            handles = [self._handles[pp_rank] for pp_rank in sorted(self._handles)]
        if not any(handle.reservation.kind == self._kind for handle in handles):
            raise StageError(f"No device is left. {' '.join(self._losses)}".strip())
        executor = RayExecutor(handles, self._deadlines, self._survey, *self._replica, self._links)
        self._executors.add(executor)
        self._width = len(handles)
        return executor

    def keep(self, pp_ranks: Collection[int]) -> None:
        with self._changing:
            for handle in [m for m in self._handles.values() if m.pp_rank not in pp_ranks]:
                self._dismiss(handle)
            self._placements[0].keep(pp_ranks)
            self._full_width = len(pp_ranks)

    def add_cpu_stage(self) -> None:
        with self._changing:
            self._placements.append(BesideGpus(self._placements[0]))
            self._full_width += 1
            self._deadlines.step_seconds = self._options.step_seconds("cpu")

    def can_grow(self) -> bool:
        if self._width == self._full_width or time.monotonic() < self._next_look:
            return False
        with self._changing:
            self._check_open()
            for placement in self._placements:
                placement.refill()
            if sum(reservation is not None for reservation in self._reservations) > self._width:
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
                for placement in self._placements:
                    placement.release()
                # A GPU's memory is free only once its process is gone.
                psutil.wait_procs(self._dismissed, timeout=_EXIT_SECONDS)

    def _check_open(self) -> None:
        check_connected()
        if self._closed:
            raise StageError("The model is closed.")

    def _replace_the_lost(self) -> None:
        handles = self._handles
        failed = [handle for handle in handles.values() if handle.fault]
        for reservation in {handle.reservation for handle in failed}:
            reservation.deaths += 1
        unfit = {
            m.reservation
            for m in failed
            if m.fault == "unfit" or m.reservation.deaths >= _MOST_DEATHS
        }
        for placement in self._placements:
            placement.shun(unfit)
        # Before a node is asked, since that may take seconds and other stages wait on these.
        for handle in failed:
            self._dismiss(handle)
        doubted = {handle.reservation.node for handle in failed}
        gone = [node for placement in self._placements for node in placement.refill(doubted)]
        self._losses |= dict.fromkeys(f"The node {node.name} is gone." for node in gone)
        self._losses |= dict.fromkeys(
            f"Stages fail on {reservation.node.name}." for reservation in unfit
        )

        reservations = self._reservations
        for handle in [m for m in handles.values() if m.reservation is not reservations[m.pp_rank]]:
            self._dismiss(handle)
        for pp_rank, its in enumerate(reservations):
            if its and pp_rank not in handles:
                handles[pp_rank] = WorkerHandle(pp_rank, its, reservations.count(its))
        self._width = min(self._width, len(handles))
        if len(handles) == self._full_width:
            self._losses.clear()

    def _dismiss(self, handle: WorkerHandle) -> None:
        del self._handles[handle.pp_rank]
        ray.kill(handle.actor)
        self._dismissed = [process for process in self._dismissed if process.is_running()]
        self._dismissed += [handle.process] if handle.process else []
