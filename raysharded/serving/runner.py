"""Run the application from the command line until it is interrupted."""

from __future__ import annotations

import logging
import socket
import time
from typing import Any, NoReturn

from ray import serve
from ray.exceptions import RayError
from ray.serve.context import _get_global_client
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle

from raysharded.cluster import embedded
from raysharded.config import ServeOptions, existing_path
from raysharded.errors import InputError, RayShardedError, summary
from raysharded.launch import Blueprint
from raysharded.serving.deployment import Startup, bind
from raysharded.terminal import progress_bar

log = logging.getLogger(__name__)

_APP = "raysharded"
_WATCH_SECONDS = 1.0
_ANSWER_SECONDS = 60


def run(options: ServeOptions) -> NoReturn:
    blueprint = Blueprint(options)
    if not blueprint.address:
        _check_port(options.host, options.port)
    blueprint.preflight()
    blueprint.checkpoint.open_weights()
    if options.host not in ("127.0.0.1", "localhost", "::1"):
        log.warning("Anyone who can reach %s can use this server: it takes no key.", options.host)

    embedded.connect(blueprint.address)
    logging.getLogger("ray.serve").disabled = True
    shared = not embedded.is_embedded()
    joins_serve = shared and _check_running_serve(options)
    try:
        with progress_bar("Starting Ray Serve"):
            handle = _deploy(options)
        _follow_loading(handle)
        host = f"[{options.host}]" if ":" in options.host else options.host
        name = options.served_name or options.model
        log.info("Serving %s at http://%s:%d", name, host, options.port)
        _watch(handle)
    finally:
        if shared and _serve_details():
            serve.delete(_APP)
            if not joins_serve and not serve.status().applications:
                serve.shutdown()


def _serve_details() -> dict[str, Any] | None:
    """None if Serve does not run. Its public status has neither routes nor the HTTP address."""
    client = _get_global_client(raise_if_no_controller_running=False)
    return client.get_serve_details() if client else None


def _check_running_serve(options: ServeOptions) -> bool:
    """Whether Serve runs already. It would silently replace an application or ignore our port."""
    details = _serve_details()
    if details is None:
        return False
    for name, application in details["applications"].items():
        if name == _APP or application["route_prefix"] == "/":
            raise InputError(
                f"The Serve application {name!r} is in the way on this cluster: only one can have "
                "the route / or that name. End it first, or use another cluster."
            )
    host, port = (details["http_options"].get(key) for key in ("host", "port"))
    if (host, port) != (options.host, options.port):
        raise InputError(
            f"Ray Serve already runs on this cluster at {host}:{port}. Give that --host and --port."
        )
    return True


def _check_port(host: str, port: int) -> None:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        socket.create_server((host, port), family=family).close()
    except OSError as error:
        raise InputError(
            f"Cannot listen on {host}:{port}: {error.strerror}. Choose another --port or --host."
        ) from None


def _deploy(options: ServeOptions) -> DeploymentHandle:
    # The replica may have another working directory.
    paths = {name: getattr(options, name) for name in ("model", "weights")}
    absolute = {k: str(found) for k, v in paths.items() if v and (found := existing_path(v))}
    named = {"served_name": options.served_name or options.model}
    quiet = {"enable_access_log": False}
    try:
        serve.start(http_options={"host": options.host, "port": options.port}, logging_config=quiet)
        app = bind(options.model_copy(update=absolute | named), in_background=True)
        return serve.run(app, name=_APP, logging_config=quiet)
    except (RayError, RayServeException, RuntimeError) as error:
        raise RayShardedError(f"Ray Serve did not start: {summary(error)}") from None


def _ask(handle: DeploymentHandle) -> Startup | None:
    """None while Serve replaces the replica."""
    try:
        return handle.startup.remote().result(timeout_s=_ANSWER_SECONDS)
    except (RayError, RayServeException, TimeoutError):
        return None


def _follow_loading(handle: DeploymentHandle) -> None:
    shown = 0
    with progress_bar("Loading") as report:
        while True:
            startup = _ask(handle)
            if startup is None:
                raise RayShardedError("The server's process died while it loaded the model.")
            for level, message in startup.messages[shown:]:
                log.log(level, "%s", message)
            shown = len(startup.messages)
            if startup.error:
                raise startup.error
            if startup.ready:
                return
            if startup.total:
                report(startup.done, startup.total)
            time.sleep(0.2)


def _watch(handle: DeploymentHandle) -> NoReturn:
    """Report a failure and the reload that follows it. A reload that fails ends the server."""
    reported = None
    while True:
        time.sleep(_WATCH_SECONDS)
        startup = _ask(handle)
        if startup is None and _APP not in serve.status().applications:
            raise RayShardedError("The application was deleted from the cluster.")
        if startup and not startup.ready:
            _follow_loading(handle)
            reported = None
        elif startup and startup.failure and startup.failure != reported:
            log.error("%s The server does so by itself.", reported := startup.failure)
