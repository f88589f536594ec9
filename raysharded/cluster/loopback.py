"""Runs at the start of every worker of the embedded cluster, so it imports little."""

from typing import Any


def confine_grpc() -> None:
    """Serve binds its gRPC servers to every interface, and has no setting for that."""
    from grpc.aio._server import Server

    add_port = Server.add_insecure_port

    def add_loopback_port(server: Any, address: str) -> int:
        return add_port(server, f"127.0.0.1:{address.rpartition(':')[2]}")

    Server.add_insecure_port = add_loopback_port
