"""The cluster's machines."""

from __future__ import annotations

import socket
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import ray

from raysharded.cluster import ray_internals
from raysharded.errors import StageError

_ANSWER_SECONDS = 5
_HTTP2_GREETING = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\4\0\0\0\0\0"


@dataclass(frozen=True)
class Node:
    id: str
    name: str = field(compare=False)
    """Its host's name, with the start of its id if that host has several nodes."""
    host: str
    raylet: tuple[str, int]
    cpus: float
    gpus: int
    store_bytes: int
    """The capacity of its object store."""

    @property
    def selector(self) -> dict[str, str]:
        return {"ray.io/node-id": self.id}


def check_connected() -> None:
    if not ray.is_initialized():  # A call now would silently start a new Ray.
        raise StageError("Ray was shut down while the model was loaded.")


def live_nodes() -> list[Node]:
    """This process's node comes first, and the nodes of one host are adjacent."""
    check_connected()
    entries = [entry for entry in ray.nodes() if entry["Alive"]]
    per_host, nodes = Counter(entry["NodeManagerHostname"] for entry in entries), []
    for entry in entries:
        identity, host, has = entry["NodeID"], entry["NodeManagerHostname"], entry["Resources"]
        name = host if per_host[host] == 1 else f"{host}/{identity[:8]}"
        raylet = (entry["NodeManagerAddress"], entry["NodeManagerPort"])
        gpus, store_bytes = int(has.get("GPU", 0)), int(has.get("object_store_memory", 0))
        nodes.append(Node(identity, name, host, raylet, has.get("CPU", 0), gpus, store_bytes))
    here = ray.get_runtime_context().get_node_id()
    return sorted(nodes, key=lambda node: (node.id != here, node.name))


def free_gpus(nodes: Sequence[Node]) -> dict[Node, int]:
    available = ray_internals.available_resources_per_node()
    return {node: int(available.get(node.id, {}).get("GPU", 0)) for node in nodes}


def answering(nodes: Sequence[Node]) -> list[Node]:
    """Ray takes 15 s to declare a killed node dead, and a minute for a frozen one."""
    with ThreadPoolExecutor(64) as threads:
        answers = list(threads.map(_answers, nodes))
    return [node for node, answer in zip(nodes, answers, strict=True) if answer]


def _answers(node: Node) -> bool:
    # The kernel accepts a connection for a frozen process too, so wait for the server's reply.
    try:
        with socket.create_connection(node.raylet, _ANSWER_SECONDS) as connection:
            connection.sendall(_HTTP2_GREETING)
            connection.recv(1)
    except OSError:
        return False
    return True
