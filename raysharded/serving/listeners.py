"""Claim the ports and the route on which the command's server is to listen."""

from __future__ import annotations

import errno
import logging
import socket
from contextlib import ExitStack
from typing import Any

import ray

from raysharded.config import ServeOptions
from raysharded.errors import InputError
from raysharded.serving import ingress
from raysharded.serving.deployment import APP
from raysharded.serving.rpc import GENERATED_SERVICER, SERVICER

log = logging.getLogger(__name__)


def address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def claim_ports(options: ServeOptions, claims: ExitStack, shared: bool = False) -> int | None:
    """On this machine, until `claims` closes. Returns gRPC's port, or None if nobody asked for one
    and 9000 is taken. On a `shared` cluster the host may be another node's."""
    if problem := _claim(options.host, options.port, claims, shared):
        raise InputError(f"{problem} Choose another --port or --host.")
    if options.grpc_port == options.port:
        problem = f"Port {options.port} is for HTTP."
    else:
        problem = _claim(options.host, options.grpc_port, claims, shared)
    return (
        _without_grpc(options, f"{problem} Choose another --grpc-port.")
        if problem
        else options.grpc_port
    )


def listen(options: ServeOptions) -> socket.socket:
    """On the HTTP port, which has been claimed."""
    try:
        return ingress.listen(options.host, options.port)
    except OSError as error:
        where = address(options.host, options.port)
        raise InputError(f"Cannot listen on {where}: {error.strerror}.") from None


def claim_cluster(claims: ExitStack) -> None:
    """Of two commands that start at once, each would find no application and replace the other's.
    An actor's name is taken at once, and is free again when its maker has died."""
    actor: Any = ray.remote(num_cpus=0)(type("Claim", (), {}))
    try:
        claims.callback(ray.kill, actor.options(name="serve", namespace=APP).remote())
    except ValueError:
        raise InputError(
            "Another `raysharded serve` is in the way on this cluster: only one can have the "
            "route /. End it first, or use another cluster."
        ) from None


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
    if {SERVICER, GENERATED_SERVICER}.isdisjoint(grpc.get("grpc_servicer_functions", ())):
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


def _claim(host: str, port: int, claims: ExitStack, shared: bool) -> str | None:
    """Returns what is in the way. Serve listens only many seconds from now, and holding the TCP
    port would keep it out too, so the UDP port of that number stands in for it."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        claims.enter_context(socket.socket(family, socket.SOCK_DGRAM)).bind((host, port))
        socket.create_server((host, port), family=family).close()
    except OSError as error:
        if not shared or error.errno == errno.EADDRINUSE:
            return f"Cannot listen on {address(host, port)}: {error.strerror}."
    return None
