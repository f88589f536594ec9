"""Runs at the start of every worker of the embedded cluster, so it imports little."""

import gc
import os

from raysharded.cluster import ray_internals

PUBLIC_GRPC = "RAYSHARDED_GRPC_ADDRESS"
"""Names the variable that holds `HOST:PORT` of the one gRPC server that clients are to reach."""
REUSE_PORT = "SERVE_SOCKET_REUSE_PORT_ENABLED"
"""Names Serve's variable for whether other programs may listen on its ports too."""


def set_up() -> None:
    # By default, full collections take a seventh of the time that a worker's imports do.
    gc.set_threshold(*gc.get_threshold()[:2], 100)
    public = os.environ.get(PUBLIC_GRPC, "")

    def confined(address: str) -> str:
        port = address.rpartition(":")[2]
        return public if public.endswith(f":{port}") else f"127.0.0.1:{port}"

    ray_internals.rewrite_grpc_addresses(confined)
    if os.environ.get(REUSE_PORT) == "0":
        ray_internals.force_reuse_address()
