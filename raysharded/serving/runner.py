"""Run the application from the command line until it is interrupted."""

from __future__ import annotations

import logging
import os
import signal
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import ray
from ray import serve
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle

from raysharded.cluster import embedded, ray_internals, signals
from raysharded.cluster.loopback import PUBLIC_GRPC, REUSE_PORT
from raysharded.config import PATH_SETTINGS, ServeOptions, existing_path
from raysharded.errors import RayShardedError, summary
from raysharded.launch import Launcher
from raysharded.serving import access, listeners
from raysharded.serving.admission import MAX_BODY_BYTES
from raysharded.serving.application import Application
from raysharded.serving.deployment import APP, bind, check_adapter_root
from raysharded.serving.peers import Notes
from raysharded.serving.rpc import SERVICER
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
        except (Exception, SystemExit):
            if signals.received() != signal.SIGTERM:
                raise
        log.info("Draining: requests under way have %g s to end.", options.drain_timeout)
        if left := application.drain(options.drain_timeout):
            log.warning("%d request(s) were cut off.", left)
        time.sleep(_FLUSH_SECONDS)
        application.show_last_lines()


@contextmanager
def deployed(options: ServeOptions, tidy: bool = False) -> Iterator[Application]:
    """A server that is ready to answer. Unless `tidy`, an embedded one ends with the program."""
    launcher = Launcher(options)
    check_adapter_root(options)
    with ExitStack() as claims:
        joins = bool(launcher.address)
        grpc_port = options.grpc_port if joins else listeners.claim_ports(options, claims)
        launcher.preflight()
        launcher.open_weights()
        _connect(launcher.address, options.host, grpc_port)
        shared = not embedded.is_embedded()
        if shared:
            listeners.claim_cluster(claims)
        if running := ray_internals.serve_details():
            grpc_port = listeners.check_running_serve(options, running)
        elif joins:
            grpc_port = listeners.claim_ports(options, claims, shared)
        access.warn_if_open(options)
        access.warn_if_no_admin(options)
        tidy = tidy or shared or joins
        identity = uuid.uuid4().hex
        # The replicas load the commits whose files are here now.
        launcher.checkpoint.locate.propose(Notes(identity).agree)
        with _application(options, identity, grpc_port, tidy, not running) as application:
            yield application


def _connect(address: str | None, host: str, grpc_port: int | None) -> None:
    signals.check()
    log.info("Starting Ray Serve.")
    # Only an embedded cluster's processes inherit these.
    os.environ[PUBLIC_GRPC] = listeners.address(host, grpc_port) if grpc_port else ""
    os.environ[REUSE_PORT] = "0"
    os.environ.setdefault("RAY_SERVE_GRPC_MAX_MESSAGE_SIZE", str(2 * MAX_BODY_BYTES))
    embedded.connect(address)
    logging.getLogger("ray.serve").disabled = True
    signals.check()


@contextmanager
def _application(
    options: ServeOptions, identity: str, grpc_port: int | None, tidy: bool, own_serve: bool
) -> Iterator[Application]:
    application = None
    try:
        with progress_bar("Starting Ray Serve"):
            application = Application(_deploy(options, grpc_port, identity), identity, options)
        application.wait_until_loaded()
        grpc = f", and gRPC on port {grpc_port}" if grpc_port else ""
        where = listeners.address(options.host, options.port)
        log.info("Serving %s at http://%s%s", options.name, where, grpc)
        yield application
    finally:
        if tidy and ray_internals.serve_details():
            if application:  # Serve would wait for the requests under way.
                application.drain(0)
            serve.delete(APP)
            Notes(identity).erase()
            if own_serve and not serve.status().applications:
                serve.shutdown()


def _deploy(options: ServeOptions, grpc_port: int | None, application: str) -> DeploymentHandle:
    # The replica may have another working directory.
    def absolute(name: str) -> str:
        return str(existing_path(name) or name)

    paths = {name: getattr(options, name) for name in PATH_SETTINGS}
    changes = {name: absolute(path) for name, path in paths.items() if path} | {
        "adapter": {name: absolute(path) for name, path in options.adapter.items()},
        "served_name": options.names,
    }
    http, quiet = {"host": options.host, "port": options.port}, {"enable_access_log": False}
    grpc = {
        "port": grpc_port,
        "grpc_servicer_functions": [SERVICER],
        "enable_reflection": not options.all_keys,  # The proxy answers that itself, to anyone.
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
