"""Runs at the start of every worker of the embedded cluster, so it imports little."""

import os
import socket
from typing import Any

PUBLIC_GRPC = "RAYSHARDED_GRPC_ADDRESS"
"""Names the variable that holds `HOST:PORT` of the one gRPC server that clients are to reach."""
REUSE_PORT = "SERVE_SOCKET_REUSE_PORT_ENABLED"
"""Names Serve's variable for whether other programs may listen on its ports too."""


def set_up() -> None:
    _confine_grpc()
    if os.environ.get(REUSE_PORT) == "0":
        _reuse_addresses()


def _reuse_addresses() -> None:
    """Without SO_REUSEPORT Serve sets no SO_REUSEADDR either, so after a restart its HTTP port
    would be busy for a minute."""
    bind = socket.socket.bind

    def bind_again(listener: socket.socket, address: Any) -> None:
        if listener.type == socket.SOCK_STREAM:
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        bind(listener, address)

    socket.socket.bind = bind_again  # type: ignore[assignment, method-assign]


def _confine_grpc() -> None:
    """Serve binds its gRPC servers to every interface, and has no setting for that."""
    from grpc.aio._server import Server

    add_port, public = Server.add_insecure_port, os.environ.get(PUBLIC_GRPC, "")

    def add_confined_port(server: Any, address: str) -> int:
        port = address.rpartition(":")[2]
        return add_port(server, public if public.endswith(f":{port}") else f"127.0.0.1:{port}")

    Server.add_insecure_port = add_confined_port
