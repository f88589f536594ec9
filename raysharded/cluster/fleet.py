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
from raysharded.cluster.member import Deadlines, Member
from raysharded.cluster.nodes import check_connected, live_nodes
from raysharded.cluster.pipeline import RayPipeline
from raysharded.cluster.placement import Berth, OnChosenGpus, OnCpus, Placement
from raysharded.config import LoadOptions
from raysharded.engine.pipeline import PipelineDownError, assign_gpus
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


class RayFleet:
    def __init__(self, options: LoadOptions, stages: int, replica: int) -> None:
        self._replica, self._links = (replica, options.copies), options.transport == "auto"
        self._pipelines: WeakSet[RayPipeline] = WeakSet()
        self._placement = place(options, stages, replica)
        kind = "cpu" if isinstance(self._placement, OnCpus) else "cuda"
        self._deadlines = Deadlines(options.step_seconds(kind))
        self._members: dict[int, Member] = {}
        """By post."""
        self._dismissed: list[psutil.Process] = []
        self._width = self._full_width = stages
        self._next_look = 0.0
        self._losses: dict[str, None] = {}
        """Why devices are missing."""
        self._closed, self._changing = False, threading.Lock()

    def assemble(self) -> RayPipeline:
        with self._changing:
            self._check_open()
            self._replace_the_lost()
            members = [self._members[post] for post in sorted(self._members)]
        if not members:
            raise StageError(f"No device is left. {' '.join(self._losses)}".strip())
        pipeline = RayPipeline(members, self._deadlines, *self._replica, self._links)
        self._pipelines.add(pipeline)
        self._width = len(members)
        return pipeline

    def keep(self, posts: Collection[int]) -> None:
        with self._changing:
            for member in [m for m in self._members.values() if m.post not in posts]:
                self._dismiss(member)
            self._placement.keep(posts)
            self._full_width = len(posts)

    def can_grow(self) -> bool:
        if self._width == self._full_width or time.monotonic() < self._next_look:
            return False
        with self._changing:
            self._check_open()
            self._placement.refill()
            if sum(berth is not None for berth in self._placement.by_post) > self._width:
                return True
        self._next_look = time.monotonic() + _LOOK_SECONDS
        return False

    def close(self) -> None:
        with self._changing:
            closed, self._closed = self._closed, True
            for pipeline in list(self._pipelines):
                pipeline.abandon(PipelineDownError("The model is closed."))
            if not closed and ray.is_initialized():
                for member in list(self._members.values()):
                    self._dismiss(member)
                self._placement.release()
                # A GPU's memory is free only once its process is gone.
                psutil.wait_procs(self._dismissed, timeout=_EXIT_SECONDS)

    def _check_open(self) -> None:
        check_connected()
        if self._closed:
            raise StageError("The model is closed.")

    def _replace_the_lost(self) -> None:
        placement, members = self._placement, self._members
        failed = [member for member in members.values() if member.fault]
        for berth in {member.berth for member in failed}:
            berth.deaths += 1
        unfit = {m.berth for m in failed if m.fault == "unfit" or m.berth.deaths >= _MOST_DEATHS}
        placement.shun(unfit.intersection(placement.by_post))
        # Before a node is asked, since that may take seconds and other stages wait on these.
        predecessors: defaultdict[Berth, list[int]] = defaultdict(list)
        for member in failed:
            predecessors[member.berth] += [member.seat.pid] if member.seat else []
            self._dismiss(member)
        gone = placement.refill({member.berth.node for member in failed})
        self._losses |= dict.fromkeys(f"The node {node.name} is gone." for node in gone)
        self._losses |= dict.fromkeys(f"Stages fail on {berth.node.name}." for berth in unfit)

        berths = placement.by_post
        for member in [m for m in members.values() if m.berth is not berths[m.post]]:
            self._dismiss(member)
        for post, its in enumerate(berths):
            if its and post not in members:
                members[post] = Member(post, its, berths.count(its), predecessors[its])
        self._width = min(self._width, len(members))
        if len(members) == self._full_width:
            self._losses.clear()

    def _dismiss(self, member: Member) -> None:
        del self._members[member.post]
        ray.kill(member.actor)
        self._dismissed = [process for process in self._dismissed if process.is_running()]
        self._dismissed += [member.process] if member.process else []
