"""Run the application from the command line until it is interrupted."""

from __future__ import annotations

import logging
import os
import signal
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import ray
from ray import serve
from ray.exceptions import RayError
from ray.serve.context import _get_global_client
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle

from raysharded.cluster import embedded
from raysharded.cluster.loopback import PUBLIC_GRPC
from raysharded.config import PATH_SETTINGS, ServeOptions, existing_path
from raysharded.errors import RayShardedError, summary
from raysharded.launch import Blueprint
from raysharded.serving import access, listeners
from raysharded.serving.application import Application
from raysharded.serving.deployment import APP, bind, check_adapter_root
from raysharded.serving.peers import Notes
from raysharded.serving.rpc import SERVICER
from raysharded.serving.service import MAX_BODY_BYTES
from raysharded.terminal import progress_bar

log = logging.getLogger(__name__)

# For the proxy to pass on the last chunks.
_FLUSH_SECONDS = 1.0


def run(options: ServeOptions) -> None:
    """SIGTERM lets the requests under way end. Ctrl-C, or a second SIGTERM, does not.
    After either, fine-tuning jobs save."""
    with deployed(options) as application:
        try:
            application.watch()
        except KeyboardInterrupt:
            application.drain(0)
            raise
        except SystemExit as ending:
            if ending.code != 128 + signal.SIGTERM:
                raise
        log.info("Draining: requests under way have %g s to end.", options.drain_timeout)
        if left := application.drain(options.drain_timeout):
            log.warning("%d request(s) were cut off.", left)
        time.sleep(_FLUSH_SECONDS)


@contextmanager
def deployed(options: ServeOptions, tidy: bool = False) -> Iterator[Application]:
    """A server that is ready to answer. Unless `tidy`, an embedded one ends with the program."""
    blueprint = Blueprint(options)
    check_adapter_root(options)
    grpc_port = options.grpc_port if blueprint.address else listeners.check_ports(options)
    blueprint.preflight()
    blueprint.open_weights()

    # Only an embedded cluster's processes inherit these.
    os.environ[PUBLIC_GRPC] = listeners.address(options.host, grpc_port) if grpc_port else ""
    os.environ.setdefault("RAY_SERVE_GRPC_MAX_MESSAGE_SIZE", str(2 * MAX_BODY_BYTES))
    embedded.connect(blueprint.address)
    logging.getLogger("ray.serve").disabled = True
    shared = not embedded.is_embedded()
    if running := _serve_details():
        grpc_port = listeners.check_running_serve(options, running)
    access.warn_if_open(options)
    application, identity = None, uuid.uuid4().hex
    try:
        with progress_bar("Starting Ray Serve"):
            application = Application(_deploy(options, grpc_port, identity), identity, options)
        application.wait_until_loaded()
        grpc = f", and gRPC on port {grpc_port}" if grpc_port else ""
        where = listeners.address(options.host, options.port)
        log.info("Serving %s at http://%s%s", options.name, where, grpc)
        yield application
    finally:
        if (shared or tidy or blueprint.address) and _serve_details():
            if application:  # Serve would wait for the requests under way.
                application.drain(0)
            serve.delete(APP)
            Notes(identity).erase()
            if not running and not serve.status().applications:
                serve.shutdown()


def _serve_details() -> dict[str, Any] | None:
    """None if Serve does not run. Its public status has neither routes nor the HTTP address."""
    client = _get_global_client(raise_if_no_controller_running=False)
    return client.get_serve_details() if client else None


def _deploy(options: ServeOptions, grpc_port: int | None, application: str) -> DeploymentHandle:
    # The replica may have another working directory.
    def absolute(name: str) -> str:
        return str(existing_path(name) or name)

    paths = {name: getattr(options, name) for name in PATH_SETTINGS}
    changes = {name: absolute(path) for name, path in paths.items() if path} | {
        "adapter": {name: absolute(path) for name, path in options.adapter.items()},
        "served_name": options.name,
    }
    http, quiet = {"host": options.host, "port": options.port}, {"enable_access_log": False}
    grpc = {
        "port": grpc_port,
        "grpc_servicer_functions": [SERVICER],
        "enable_reflection": not options.api_key,  # The proxy answers that itself, to anyone.
    }
    try:
        serve.start(
            http_options=http, grpc_options=grpc if grpc_port else None, logging_config=quiet
        )
        here = ray.get_runtime_context().get_node_id()
        app = bind(options.model_copy(update=changes), application, here)
        return serve.run(app, name=APP, logging_config=quiet)
    except (RayError, RayServeException, RuntimeError) as error:
        raise RayShardedError(f"Ray Serve did not start: {summary(error)}") from None
