"""Ask the nodes of a pipeline for their memory."""

from __future__ import annotations

import logging
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

from raysharded.cluster.nodes import Node
from raysharded.cluster.process_registry import NodeUse, ProcessRegistry
from raysharded.cluster.worker_handle import WorkerHandle
from raysharded.engine.hosts import (
    COORDINATOR_BYTES,
    PROCESS_BYTES,
    NodeMemory,
    OtherReplica,
    describe_hosts,
)
from raysharded.stage.device import Host
from raysharded.stage.host_memory import MemoryReport, ProcessId

log = logging.getLogger(__name__)

_EXIT_SECONDS = 60
_POLL_SECONDS = 0.05
_UNUSED = NodeUse(0, [])

Ask = Callable[[dict[int, list[ProcessId]]], list[MemoryReport]]
"""Has each of these stages report on its node, and on those processes."""


class _Stage(NamedTuple):
    number: int
    handle: WorkerHandle
    process: ProcessId


class HostSurvey:
    def __init__(self, registry: ProcessRegistry, booked_gpus: int) -> None:
        """`booked_gpus` is by each replica. Without any, all replicas may be on any node."""
        self._registry, self._booked_gpus = registry, booked_gpus
        self.has_loaded = False

    def run(
        self, handles: Sequence[WorkerHandle], processes: Sequence[ProcessId], ask: Ask
    ) -> dict[Node, Host]:
        """First waits for earlier stages on these nodes to exit, since only then are their GPU
        memory and their pinned memory free."""
        stages: defaultdict[Node, list[_Stage]] = defaultdict(list)
        for stage in map(_Stage, range(len(handles)), handles, processes):
            stages[stage.handle.reservation.node].append(stage)
        others = self._registry.others()
        uses = {node: [each[node.id] for each in others if node.id in each] for node in stages}
        leaving, questions = {}, {}
        for node, own in stages.items():
            present = [stage.process for stage in own]
            earlier = self._registry.own.get(node.id, _UNUSED).processes
            leaving[node] = [process for process in earlier if process not in present]
            theirs = [process for use in uses[node] for process in use.processes]
            questions[own[0].number] = [*present, *leaving[node], *theirs]

        deadline = time.monotonic() + _EXIT_SECONDS
        while True:
            reports = dict(zip(stages, ask(questions), strict=True))
            for node, report in reports.items():
                leaving[node] = [process for process in leaving[node] if process in report.held]
            if not any(leaving[node] or 0 in reports[node].held.values() for node in stages):
                break
            if time.monotonic() > deadline:
                log.warning("An earlier stage has not exited, so its memory counts as taken.")
                break
            time.sleep(_POLL_SECONDS)

        nodes = [self._memory(node, stages[node], uses[node], reports[node]) for node in stages]
        self._registry.publish(
            {
                node.id: NodeUse(memory.share, [*(s.process for s in stages[node]), *leaving[node]])
                for node, memory in zip(stages, nodes, strict=True)
            }
        )
        return dict(zip(stages, describe_hosts(nodes), strict=True))

    def _memory(
        self, node: Node, stages: list[_Stage], uses: list[NodeUse], report: MemoryReport
    ) -> NodeMemory:
        def held(processes: list[ProcessId]) -> int:
            return sum(report.held.get(process, 0) for process in processes)

        handles = [stage.handle for stage in stages]
        overhead = sum(PROCESS_BYTES[handle.reservation.kind] for handle in handles)
        return NodeMemory(
            node.name,
            report.free,
            share=self._share(node, handles),
            # By a recovery, the coordinator has done its growing.
            overhead=overhead + COORDINATOR_BYTES * (not self.has_loaded),
            store=node.store_bytes,
            held=held([stage.process for stage in stages]),
            planned=sum(handle.host_bytes for handle in handles if handle.holds),
            others=[OtherReplica(use.share, held(use.processes)) for use in uses],
        )

    def _share(self, node: Node, handles: list[WorkerHandle]) -> float:
        """Booked GPUs tell how many of the other replicas' stages the node has room for."""
        replicas = self._registry.replicas
        own = len({handle.reservation for handle in handles if handle.reservation.group})
        if not own:
            return 1 / replicas
        return own / min(node.gpus, own + (replicas - 1) * self._booked_gpus)
