"""Runs at the start of every worker of the embedded cluster, so it imports little."""

import os
from typing import Any

PUBLIC_GRPC = "RAYSHARDED_GRPC_ADDRESS"
"""Names the variable that holds `HOST:PORT` of the one gRPC server that clients are to reach."""


def confine_grpc() -> None:
    """Serve binds its gRPC servers to every interface, and has no setting for that."""
    from grpc.aio._server import Server

    add_port, public = Server.add_insecure_port, os.environ.get(PUBLIC_GRPC, "")

    def add_confined_port(server: Any, address: str) -> int:
        port = address.rpartition(":")[2]
        return add_port(server, public if public.endswith(f":{port}") else f"127.0.0.1:{port}")

    Server.add_insecure_port = add_confined_port
