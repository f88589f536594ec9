"""Check where the command's server is to listen."""

from __future__ import annotations

import logging
import socket
from typing import Any

from raysharded.config import ServeOptions
from raysharded.errors import InputError
from raysharded.serving.deployment import APP
from raysharded.serving.rpc import SERVICER

log = logging.getLogger(__name__)


def address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def check_ports(options: ServeOptions) -> int | None:
    """On this machine. Returns gRPC's port, or None if nobody asked for one and 9000 is taken."""
    if problem := _obstacle(options.host, options.port):
        raise InputError(f"{problem} Choose another --port or --host.")
    problem = _obstacle(options.host, options.grpc_port)
    if options.grpc_port == options.port:
        problem = f"Port {options.port} is for HTTP."
    return (
        _without_grpc(options, f"{problem} Choose another --grpc-port.")
        if problem
        else options.grpc_port
    )


def check_running_serve(options: ServeOptions, details: dict[str, Any]) -> int | None:
    """It would silently replace an application, or ignore our ports. Returns gRPC's."""
    for name, application in details["applications"].items():
        if name == APP or application["route_prefix"] == "/":
            raise InputError(
                f"The Serve application {name!r} is in the way on this cluster: only one can have "
                "the route / or that name. End it first, or use another cluster."
            )
    host, port = (details["http_options"].get(key) for key in ("host", "port"))
    if (host, port) != (options.host, options.port):
        raise InputError(
            f"Ray Serve already runs on this cluster at {host}:{port}. Give that --host and --port."
        )
    grpc = details.get("grpc_options") or {}
    if SERVICER not in grpc.get("grpc_servicer_functions", ()):
        return _without_grpc(options, f"Ray Serve already runs on this cluster without {SERVICER}.")
    port = grpc.get("port", ServeOptions.model_fields["grpc_port"].default)
    if port != options.grpc_port and "grpc_port" in options.model_fields_set:
        raise InputError(f"Ray Serve already runs on this cluster with --grpc-port {port}.")
    return port


def _without_grpc(options: ServeOptions, reason: str) -> int | None:
    if "grpc_port" in options.model_fields_set:
        raise InputError(reason)
    log.warning("gRPC is off. %s", reason)
    return None


def _obstacle(host: str, port: int) -> str | None:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        socket.create_server((host, port), family=family).close()
    except OSError as error:
        return f"Cannot listen on {address(host, port)}: {error.strerror}."
    return None
