"""Join a Ray cluster, or start a private one that ends with the program.

A plain `ray.init()` listens on every interface, probes cloud metadata addresses and writes a token
to the user's home. Preventing that takes `ray_internals`; tests/cluster checks the result.
"""

from __future__ import annotations

import atexit
import ctypes
import logging
import os
import runpy
import secrets
import shutil
import signal
import socket
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from importlib.metadata import distribution

import psutil
import ray

from raysharded.cluster import ray_internals, signals
from raysharded.errors import InputError, RayShardedError, summary
from raysharded.stage.host_memory import EMBEDDED_STORE_BYTES

EMBEDDED_RESOURCE = "raysharded_embedded"

_ENVIRONMENT = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Selects the loopback address, on Linux too.
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_AUTH_MODE": "token",
    "RAY_IGNORE_UNHANDLED_ERRORS": "1",  # A dead stage is reported once, by the engine.
    "RAY_DISABLE_FAILURE_SIGNAL_HANDLER": "1",
}
# Ray appends about 70 characters to this for a Unix socket, whose path may have 107.
_LONGEST_TEMP_ROOT = 20
_MARKER = "RAYSHARDED_CLUSTER"
_starting = threading.Lock()
_started_here = threading.Event()


def connect(address: str | None) -> None:
    """Does nothing if this process already uses Ray."""
    with _starting:
        address = None if address == "local" else address
        if ray.is_initialized():
            if address and _started_here.is_set() and is_embedded():
                raise InputError(
                    f"Cannot join {address}: this program already runs an embedded Ray cluster. "
                    "Give the address from the first load on."
                )
            return
        # Ray would print a worker's death to stdout, among the program's results.
        with ray_internals.without_error_listener(), _own_sigterm():
            if address:
                _join(address)
            elif threading.current_thread() is threading.main_thread():
                _start_embedded()
            else:
                _on_lasting_thread(_start_embedded)


def is_embedded() -> bool:
    return any(EMBEDDED_RESOURCE in node["Resources"] for node in ray.nodes())


@contextmanager
def _own_sigterm() -> Iterator[None]:
    """Keep the program's handler. If it has none, Ray's is better than none: it exits cleanly."""
    handler = signal.getsignal(signal.SIGTERM)
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield
        return
    try:
        with ray_internals.without_sigterm_handler():
            yield
    finally:
        signal.signal(signal.SIGTERM, handler)  # Ray's native code may have set its own.


def _join(address: str) -> None:
    host, _, port = address.removeprefix("ray://").rpartition(":")
    try:
        if port.isdigit():  # Ray itself would keep trying for minutes.
            socket.create_connection((host.strip("[]"), int(port)), timeout=5).close()
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except Exception as error:
        raise InputError(f"Cannot join the Ray cluster at {address}: {summary(error)}") from None


def _start_embedded() -> None:
    _started_here.set()
    os.environ.update(_ENVIRONMENT)
    os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
    root = tempfile.gettempdir()
    folder = tempfile.mkdtemp(prefix="rs", dir=root if len(root) <= _LONGEST_TEMP_ROOT else "/tmp")
    atexit.register(_stop_embedded, folder, os.getpid())
    os.environ[_MARKER] = folder
    try:
        ray_internals.init_local(
            folder,
            most_store_bytes=EMBEDDED_STORE_BYTES,
            num_gpus=_count_gpus(),
            resources={EMBEDDED_RESOURCE: 1},
            logging_level=logging.ERROR,
            log_to_driver=False,
            runtime_env={"worker_process_setup_hook": "raysharded.cluster.loopback.set_up"},
        )
    except Exception as error:
        raise RayShardedError(f"Ray did not start: {summary(error)}") from error
    finally:
        del os.environ[_MARKER]


def _count_gpus() -> int:
    """As PyTorch would, but without taking seconds to import it."""
    if torch := sys.modules.get("torch"):
        return torch.cuda.device_count()
    count = ctypes.c_int()
    if runpy.run_path(str(distribution("torch").locate_file("torch/version.py")))["cuda"]:
        with suppress(OSError):  # There is no driver.
            driver = ctypes.CDLL("libcuda.so.1")
            if driver.cuInit(0) == 0:
                driver.cuDeviceGetCount(ctypes.byref(count))
    return count.value


def _stop_embedded(folder: str, owner: int) -> None:
    if os.getpid() != owner:  # A fork inherits exit handlers.
        return
    ours: set[psutil.Process] = set()
    with suppress(BaseException):  # A signal only cuts the graceful part short.
        ours = _processes_using(folder)
        ray_internals.never_auto_init()
        ray.shutdown()
    # Ray neither waits for its workers nor knows the processes of an interrupted start. Those
    # may have started others meanwhile, hence the second round.
    with signals.ignored():
        _kill(ours)
        _kill(_processes_using(folder))
        shutil.rmtree(folder, ignore_errors=True)


def _processes_using(folder: str) -> set[psutil.Process]:
    """Those that our Ray started, even if they have lost their parent."""
    found: set[psutil.Process] = set()
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if folder in " ".join(process.cmdline()) and process.environ().get(_MARKER) == folder:
                found.update((process, *process.children(recursive=True)))
    return found


def _kill(processes: set[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.Error):
            process.kill()
    psutil.wait_procs(list(processes), timeout=1)


def _on_lasting_thread(start: Callable[[], None]) -> None:
    """Linux ends Ray's processes together with the thread that started them."""
    started: Future[None] = Future()

    def start_and_stay() -> None:
        try:
            start()
        except BaseException as error:
            started.set_exception(error)
        else:
            started.set_result(None)
            threading.Event().wait()

    threading.Thread(target=start_and_stay, name="raysharded-cluster", daemon=True).start()
    started.result()
