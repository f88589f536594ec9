"""The parent's handles of a fork server and its workers."""

from __future__ import annotations

import os
import pickle
import select
import socket
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar

from raysharded.errors import InputError, RayShardedError
from raysharded.isolation.child import LENGTH, refuse_worker
from raysharded.isolation.memfd import memfd_create

T = TypeVar("T")

_PROGRAM = "from raysharded.isolation.child import main; main()"
# A library's pool of threads would not survive a fork.
_ONE_THREAD = {
    "TOKENIZERS_PARALLELISM": "false",
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
}


class BudgetError(InputError):
    """A call took too long or too much memory, or crashed its worker."""


class ForkServer:
    """A process that runs `initializer(*arguments)` once, and then forks workers that have the
    result as their state. It and its workers end with this process. Any thread may use it.

    A worker may allocate `memory` bytes. If there is a `total_memory`, the workers are measured
    ten times a second, and the largest are killed until the others fit. `task` is the subject of
    error messages, such as "Reading the request".

    Workers have a low CPU priority. `urgent` ones get it only after computing for 0.25 s on end,
    since on a busy machine it delays every call by milliseconds.
    """

    def __init__(
        self,
        initializer: Callable[..., object],
        *arguments: object,
        task: str,
        memory: int,
        total_memory: int = 0,
        urgent: bool = False,
    ) -> None:
        self.task, self.memory = task, memory
        self._settings = (memory, total_memory, int(urgent))
        self._setup = pickle.dumps((initializer, arguments))
        self._lock, self._closed = threading.Lock(), False
        self._requests = ThreadPoolExecutor(1, "raysharded-fork")
        self._start()

    def fork(self) -> Worker:
        """Waits neither for the server nor for the worker. The worker's first call does."""
        if self._closed:
            raise RayShardedError("The model is closed.")
        ours, theirs = socket.socketpair()
        self._requests.submit(self._request_fork, theirs)
        return Worker(ours, self)

    def close(self) -> None:
        """Kills all workers. Their calls under way fail."""
        self._closed = True
        self._stop()  # First without the lock, which a blocked request may hold.
        with self._lock:
            self._stop()

    def _request_fork(self, connection: socket.socket) -> None:
        with self._lock, connection:
            if self._closed:
                return
            try:
                if self._process.poll() is not None:
                    self._stop()
                    self._start()
                socket.send_fds(self._control, [b"f"], [connection.fileno()])
            except OSError as error:
                refuse_worker(connection, error)

    def _start(self) -> None:
        self._control, theirs = socket.socketpair()
        numbers = (os.getpid(), theirs.fileno(), *self._settings)
        # Writing to a pipe instead would wait until the interpreter has started.
        with theirs, os.fdopen(memfd_create("setup"), "w+b") as setup:
            setup.write(self._setup)
            setup.seek(0)
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _PROGRAM, *map(str, numbers)],
                stdin=setup,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=os.environ | _ONE_THREAD | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
                process_group=0,  # Ctrl-C is for the parent.
            )
        self._stop = weakref.finalize(self, _stop, self._process, self._control, os.getpid())


def _stop(process: subprocess.Popen[bytes], control: socket.socket, parent: int) -> None:
    if os.getpid() == parent:
        control.shutdown(socket.SHUT_RDWR)
        # It kills its workers and waits for them, unless it is still setting up.
        with suppress(subprocess.TimeoutExpired):
            process.wait(0.5)
        process.kill()
        process.wait()
    control.close()


def _close(*streams: Any) -> None:
    for stream in streams:
        with suppress(OSError):
            stream.close()


class Worker:
    """One process. One thread at a time may call it, and any may kill it."""

    def __init__(self, connection: socket.socket, server: ForkServer) -> None:
        self._connection, self._server = connection, server
        connection.setblocking(True)
        self._reader = connection.makefile("rb", 2**16)
        self._writer = connection.makefile("wb")
        self.memory = 0
        """Bytes that it had allocated at the end of its last call."""
        # Not closed by `kill`, since the calling thread may be about to use the descriptor.
        weakref.finalize(self, _close, self._writer, self._reader, connection).atexit = False

    @property
    def alive(self) -> bool:
        """Between calls, when only its end makes the socket readable."""
        poll = select.poll()
        poll.register(self._connection, select.POLLIN)
        return not poll.poll(0)

    def call(
        self, function: Callable[..., T], *arguments: object, seconds: float, spent: float = 0.0
    ) -> T:
        """`function(state, *arguments)`, which the worker must be able to import.

        Where several calls share the `seconds`, `spent` is what the earlier ones took.
        """
        try:
            reply = self._exchange((function, arguments, max(seconds - spent, 1e-6)))
        except BaseException:
            self.kill()  # It may have half a message.
            raise
        try:
            return self.result(reply, seconds)
        finally:
            del reply  # Or a traceback would keep the arguments until a collection.

    def result(self, reply: tuple[Any, ...], seconds: float) -> Any:
        """Returns or raises what the fields of a `Reply` say."""
        kind, value, self.memory = reply
        if kind == "result":
            return value
        if kind == "error":
            try:
                raise value
            finally:
                del reply, value
        self.kill()
        task = self._server.task
        if kind == "time":
            raise BudgetError(f"{task} takes too long: over {seconds:g} s.")
        if kind == "memory":
            most = self._server.memory // 2**20
            raise BudgetError(f"{task} takes too much memory: the most is {most} MiB.")
        raise BudgetError(f"{task} crashed ({value}). The input may be nested too deeply.")

    def cut_short(self) -> RayShardedError:
        """The error for a connection that ends without a reply."""
        return RayShardedError(f"{self._server.task} was cut short. Try again.")

    def fileno(self) -> int:
        return self._connection.fileno()

    def kill(self) -> None:
        """Does not wait. A call under way fails at once."""
        with suppress(OSError):
            self._connection.shutdown(socket.SHUT_RDWR)

    def _exchange(self, message: tuple[Any, ...]) -> tuple[Any, ...]:
        # Pickling to a stream does not copy large bytes, so it does not hold the GIL for them.
        with suppress(ConnectionError):
            pickle.dump(message, self._writer)
            self._writer.flush()
        try:
            self._reader.read(LENGTH.size)
            return pickle.load(self._reader)
        except (ConnectionError, EOFError, pickle.UnpicklingError):
            raise self.cut_short() from None
