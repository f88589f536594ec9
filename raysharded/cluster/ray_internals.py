"""Every use of Ray's private parts, and every patch of its behaviour. Check these on an upgrade.

Each worker of the embedded cluster imports this module, so Serve and gRPC are imported late.
"""

from __future__ import annotations

import asyncio
import socket
import subprocess
from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager
from functools import cache
from typing import Any
from unittest.mock import patch
from weakref import WeakValueDictionary

import ray
from ray.experimental import internal_kv


class _NewSessionPopen(subprocess.Popen):
    """A signal to the program's process group must not end Ray before the program has drained."""

    def __init__(self, *arguments: Any, **settings: Any) -> None:
        settings["start_new_session"] = True
        super().__init__(*arguments, **settings)


def init_local(temp_dir: str, most_store_bytes: int, **settings: Any) -> None:
    """Start a cluster on loopback, without the dashboard, the autoscaler and the log monitor.
    `settings` go to `ray.init`."""
    ray._private.ray_constants.ENABLE_RAY_CLUSTER = False  # Ray read its variable at import.
    # The dashboard's process starts even when it is off, and probes cloud metadata addresses.
    with (
        patch("ray._private.services.start_api_server", return_value=("", None)),
        # One node has nothing to scale, and no logs go to the driver.
        patch("ray._private.node.Node.start_monitor"),
        patch("ray._private.node.Node.start_log_monitor"),
        patch("ray._private.ray_constants.DEFAULT_OBJECT_STORE_MAX_MEMORY_BYTES", most_store_bytes),
        patch("ray._private.services.ConsolePopen", _NewSessionPopen),
    ):
        ray.init(
            "local",
            include_dashboard=False,
            _temp_dir=temp_dir,
            # Otherwise Ray starts a spare Python process for every core.
            _system_config={"enable_worker_prestart": False, "prestart_worker_first_driver": False},
            **settings,
        )


def never_auto_init() -> None:
    """After `ray.shutdown`, a call from one of Serve's threads would start a plain, open Ray."""
    ray._private.auto_init_hook.enable_auto_connect = False


def without_error_listener() -> AbstractContextManager[Any]:
    """Keep `ray.init` from starting to print workers' deaths to stdout."""
    return patch("ray._private.worker.listen_error_messages", lambda *_: None)


def without_sigterm_handler() -> AbstractContextManager[Any]:
    """Keep `ray.init` from replacing the program's Python handler for SIGTERM."""
    return patch("ray._private.utils.set_sigterm_handler")


def actor_id(actor: Any) -> str:
    return actor._actor_id.hex()


def available_resources_per_node() -> dict[str, dict[str, float]]:
    return ray._private.state.available_resources_per_node()


def kv_get(key: str, namespace: bytes) -> bytes | None:
    return internal_kv._internal_kv_get(key, namespace=namespace)


def kv_put(key: str, value: bytes, namespace: bytes, *, overwrite: bool) -> bool:
    """Returns whether the key already existed."""
    return internal_kv._internal_kv_put(key, value, overwrite=overwrite, namespace=namespace)


def kv_delete_prefix(prefix: str, namespace: bytes) -> None:
    internal_kv._internal_kv_del(prefix, del_by_prefix=True, namespace=namespace)


def serve_details() -> dict[str, Any] | None:
    """None if Serve does not run. Its public status has neither routes nor the HTTP address."""
    from ray.serve.context import _get_global_client

    client = _get_global_client(raise_if_no_controller_running=False)
    return client.get_serve_details() if client else None


def serve_http_host() -> str | None:
    from ray.serve.context import _get_global_client

    client = _get_global_client()
    return client.http_config.host if client else None


async def serve_proxies() -> list[Any]:
    from ray.serve.context import _get_global_client

    client: Any = _get_global_client()
    return list((await client._controller.get_proxies.remote()).values())


def serve_request_id() -> str:
    """Of the request being handled. It is the same in the proxy and in the replica."""
    from ray.serve.context import _get_serve_request_context

    return _get_serve_request_context()._internal_request_id


def chunks_taken_by(proxy: Any) -> Awaitable[dict[str, int]]:
    """By request, for those under way. A proxy counts from the first time that it is asked."""
    return proxy.__ray_call__.remote(_chunks_taken)


def _chunks_taken(_: object) -> dict[str, int]:
    return {request: response.taken for request, response in _counted_responses().items()}


@cache
def _counted_responses() -> WeakValueDictionary[str, Any]:
    """Runs in a proxy, which takes a response's next chunk once it has written the last."""
    from ray.serve._private.proxy_response_generator import ProxyResponseGenerator

    responses = WeakValueDictionary[str, Any]()
    take = ProxyResponseGenerator.__anext__

    async def take_and_count(self: Any) -> Any:
        if not hasattr(self, "taken"):
            self.taken, responses[serve_request_id()] = 0, self
        chunk = await take(self)
        self.taken += 1
        return chunk

    ProxyResponseGenerator.__anext__ = take_and_count  # type: ignore[method-assign]
    return responses


def unchecked_deployment_handle(deployment: str, app_name: str) -> Any:
    """A handle, without asking Serve's controller whether the deployment exists."""
    from ray import serve

    return serve.get_deployment_handle(deployment, app_name, _check_exists=False)


def rewrite_grpc_addresses(rewrite: Callable[[str], str]) -> None:
    """Serve binds its gRPC servers to every interface, and has no setting for that."""
    from grpc.aio._server import Server

    add_port = Server.add_insecure_port

    def add_rewritten_port(server: Any, address: str) -> int:
        return add_port(server, rewrite(address))

    Server.add_insecure_port = add_rewritten_port


def force_reuse_address() -> None:
    """Without SO_REUSEPORT Serve sets no SO_REUSEADDR either, so after a restart its HTTP port
    would be busy for a minute."""
    bind = socket.socket.bind

    def bind_again(listener: socket.socket, address: Any) -> None:
        if listener.type == socket.SOCK_STREAM:
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        bind(listener, address)

    socket.socket.bind = bind_again  # type: ignore[assignment, method-assign]


def cancel_abandoned_grpc_calls() -> None:
    """Serve's proxy cancels a replica's call only while it awaits the next message, so it misses a
    gRPC client that leaves while a message is being written."""
    from ray.serve._private import proxy
    from ray.serve._private.proxy_response_generator import ProxyResponseGenerator

    class EndsWithItsRpc(ProxyResponseGenerator):
        def __init__(self, response: Any, **settings: Any) -> None:
            super().__init__(response, **settings)
            # An HTTP request has a task that watches for its client's leaving.
            if self._disconnected_task is None and (rpc := asyncio.current_task()):
                rpc.add_done_callback(self._cancel)

        def _cancel(self, _: object) -> None:
            if not self._done:
                self._response.cancel()

    proxy.ProxyResponseGenerator = EndsWithItsRpc  # type: ignore[misc]
