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
from ray.exceptions import RayActorError, RayError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle

from raysharded.checkpoint.locate import Locator
from raysharded.cluster import embedded, ray_internals, signals
from raysharded.cluster.loopback import PUBLIC_GRPC, REUSE_PORT
from raysharded.config import ServeOptions
from raysharded.errors import RayShardedError, summary
from raysharded.serving import access, ingress, listeners, preflight
from raysharded.serving.admission import MAX_BODY_BYTES
from raysharded.serving.application import Application
from raysharded.serving.deployment import APP, bind, check_adapter_root
from raysharded.serving.engine_actor import start_engine
from raysharded.serving.engine_client import ENGINE_DIED
from raysharded.serving.notes import Notes
from raysharded.serving.rpc import SERVICER
from raysharded.terminal import progress_bar

log = logging.getLogger(__name__)

# For the last chunks to be passed on.
_FLUSH_SECONDS = 1.0
_POLL_SECONDS = 0.2


def run(options: ServeOptions) -> None:
    """SIGTERM lets the requests under way end. Ctrl-C, or a second SIGTERM, does not.
    After either, fine-tuning jobs save."""
    with _deployed(options) as application:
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
def _deployed(options: ServeOptions) -> Iterator[Application]:
    """A server that is ready to answer. An embedded one ends with the program."""
    address, identity = options.address or os.environ.get("RAY_ADDRESS"), uuid.uuid4().hex
    check_adapter_root(options)
    locate, joins = Locator(), bool(address)
    with ExitStack() as claims:
        grpc_port = options.grpc_port if joins else listeners.claim_ports(options, claims)
        if "/" in options.model:  # Not a preset.
            locate(options.model, options.revision)
        wait_for_check = claims.enter_context(preflight.checking(options))
        _connect(address, options.host, grpc_port)
        shared = not embedded.is_embedded()
        if shared:
            listeners.claim_cluster(claims)
        if running := ray_internals.serve_details():
            grpc_port = listeners.check_running_serve(options, running)
        elif joins:
            grpc_port = listeners.claim_ports(options, claims, shared)
        access.warn_if_open(options)
        access.warn_if_no_admin(options)
        locate.propose(Notes(identity).agree)
        options = options.with_absolute_paths().model_copy(update={"served_name": options.names})
        # They load while Serve starts, and the first replicas take them over.
        engines = [start_engine(options, identity, n, named=True) for n in range(options.replicas)]
        loads = [engine.load.remote() for engine in engines]
        for engine in engines:
            claims.callback(ray.kill, engine)
        wait_for_check()
        lender = None
        # Serve balances and scales replicas by the requests that pass its proxy.
        if options.copies == 1 and not (shared or joins or running):
            lender = claims.enter_context(ingress.lending(listeners.listen(options)))
        application = None
        try:
            with progress_bar("Starting Ray Serve"):
                handle = _deploy(options, grpc_port, identity, lender, loads)
            application = Application(handle, identity, options)
            application.wait_until_loaded()
            grpc = f", and gRPC on port {grpc_port}" if grpc_port else ""
            where = listeners.address(options.host, options.port)
            log.info("Serving %s at http://%s%s", options.name, where, grpc)
            yield application
        finally:
            if shared or joins:
                _remove(application, identity, own_serve=not running)


def _connect(address: str | None, host: str, grpc_port: int | None) -> None:
    signals.check()
    log.info("Starting Ray Serve.")
    # Only an embedded cluster's processes inherit these.
    os.environ[PUBLIC_GRPC] = listeners.address(host, grpc_port) if grpc_port else ""
    os.environ[REUSE_PORT] = "0"
    os.environ.setdefault("RAY_SERVE_GRPC_MAX_MESSAGE_SIZE", str(2 * MAX_BODY_BYTES))
    # The proxy starts beside the engines' and the stages' imports. Serve would give up after 15 s.
    os.environ.setdefault("RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S", "60")
    embedded.connect(address)
    logging.getLogger("ray.serve").disabled = True
    signals.check()


def _remove(application: Application | None, identity: str, own_serve: bool) -> None:
    if ray_internals.serve_details():
        if application:  # Serve would wait for the requests under way.
            application.drain(0)
        serve.delete(APP)
        Notes(identity).erase()
        if own_serve and not serve.status().applications:
            serve.shutdown()


def _deploy(
    options: ServeOptions,
    grpc_port: int | None,
    application: str,
    lender: bytes | None,
    loads: list[ray.ObjectRef],
) -> DeploymentHandle:
    """Raises at once if one of the engines' `loads` fails meanwhile."""
    # The proxy is needed for gRPC, and cannot be without an HTTP port.
    host, port = ("127.0.0.1", 0) if lender else (options.host, options.port)
    quiet = {"enable_access_log": False}
    grpc = {
        "port": grpc_port,
        "grpc_servicer_functions": [SERVICER],
        "enable_reflection": not options.all_keys,  # The proxy answers that itself, to anyone.
    }
    try:
        serve.start(
            http_options={"host": host, "port": port},
            grpc_options=grpc if grpc_port else None,
            logging_config=quiet,
        )
        _check(loads)
        app = bind(options, application, ray.get_runtime_context().get_node_id(), lender)
        target = serve.RunTarget(app, name=APP, logging_config=quiet)
        [handle] = serve.run_many([target], wait_for_applications_running=False)
        while (found := serve.status().applications[APP]).status != "RUNNING":
            if found.status == "DEPLOY_FAILED":
                raise RuntimeError(found.message)
            _check(loads)
            time.sleep(_POLL_SECONDS)
        return handle
    except (RayError, RayServeException, RuntimeError) as error:
        raise RayShardedError(f"Ray Serve did not start: {summary(error)}") from None


def _check(loads: list[ray.ObjectRef]) -> None:
    signals.check()
    ended, _ = ray.wait(loads, num_returns=len(loads), timeout=0)
    try:
        errors = ray.get(ended)
    except RayActorError:
        raise RayShardedError(ENGINE_DIED) from None
    for error in filter(None, errors):
        raise error
