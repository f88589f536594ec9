"""How much of each node's memory a pipeline may plan with.

What the model's own stages hold counts as free, whichever replica they belong to. So a replica gets
the same share whether the others have loaded yet or not, and the same again when it recovers.
"""

from __future__ import annotations

import socket
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from raysharded.config import GIB
from raysharded.stage.device import Host
from raysharded.stage.host_memory import EMBEDDED_STORE_BYTES, free_by_limit

PROCESS_BYTES = {"cuda": 7 * GIB // 2, "cpu": GIB}
"""What a stage's process may take beside its plan: Python, PyTorch, CUDA's context, Triton's
compiler, staging buffers, and the shared memory of two links."""
COORDINATOR_BYTES = GIB
"""What the processes around the stages may grow by once the model is planned."""

_DEFAULT_SHARE = 0.7


class OtherReplica(NamedTuple):
    share: float
    held: int


@dataclass(frozen=True)
class NodeMemory:
    """A node, as one pipeline finds it."""

    name: str
    free: dict[str, int]
    """See `free_by_limit`."""
    share: float
    """The pipeline's, among the replicas that may have stages here."""
    overhead: int = 0
    """What the pipeline's processes here may take beside the plan."""
    store: int = 0
    """The capacity of Ray's object store."""
    held: int = 0
    """By the pipeline's processes here, now."""
    planned: int = 0
    """For its stages here that are loaded already."""
    others: Sequence[OtherReplica] = ()


def describe_hosts(nodes: Sequence[NodeMemory]) -> list[Host]:
    """Nodes under one limit, such as two pods on a machine, divide what it leaves."""
    pools: dict[str, int] = {}
    for key in {key for node in nodes for key in node.free}:
        under = [node for node in nodes if key in node.free]
        ours = sum(node.held + sum(other.held for other in node.others) for node in under)
        stores = sum(node.store for node in under)
        pools[key] = max(min(node.free[key] for node in under) + ours - stores, 0)
    alone = [min(pools[key] for key in node.free) for node in nodes]
    wanted = {
        key: sum(size for node, size in zip(nodes, alone, strict=True) if key in node.free)
        for key in pools
    }
    return [
        _host(node, min(size * pools[key] // max(wanted[key], 1) for key in node.free))
        for node, size in zip(nodes, alone, strict=True)
    ]


def _host(node: NodeMemory, pool: int) -> Host:
    # Another replica may have been planned while more was free.
    excess = sum(max(other.held - int(other.share * pool), 0) for other in node.others)
    available = int(node.share * pool) - excess - node.overhead
    default = min(int(_DEFAULT_SHARE * node.share * pool), available)
    return Host(node.name, max(available, node.planned), max(default, node.planned))


def host_in_process(kinds: Sequence[str], replicas: int = 1) -> Host:
    """For stages in this process, which has imported PyTorch already."""
    overhead = PROCESS_BYTES["cuda"] * ("cuda" in kinds)
    node = NodeMemory(socket.gethostname(), free_by_limit(), 1 / replicas, overhead)
    return describe_hosts([node])[0]


def expected_host(kinds: Sequence[str], replicas: int) -> Host:
    """What stages of these kinds would find if an embedded Ray started them here now."""
    overhead = COORDINATOR_BYTES + sum(PROCESS_BYTES[kind] for kind in kinds)
    name, free = socket.gethostname(), free_by_limit()
    return describe_hosts([NodeMemory(name, free, 1 / replicas, overhead, EMBEDDED_STORE_BYTES)])[0]


def idle_host(replicas: int) -> Host:
    """More than stages can ever find here."""
    node = NodeMemory(socket.gethostname(), free_by_limit(if_idle=True), 1 / replicas)
    return describe_hosts([node])[0]
