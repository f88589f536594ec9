"""What runs in the child processes: the fork server, and the workers that it forks.

The fork server has one thread, so forking it is safe. It gets a socket for each worker to fork,
kills the worker when the other end is shut down, and writes to it why the worker ended.
"""

from __future__ import annotations

import ctypes
import gc
import io
import mmap
import os
import pickle
import resource
import select
import signal
import socket
import struct
import sys
import time
import traceback
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, BinaryIO, Literal, NamedTuple, NoReturn

from raysharded.errors import RayShardedError, summary

_NICENESS = 10
_WATCH_SECONDS = 0.1
_MOST_BUSY_TICKS = 0.25 * os.sysconf("SC_CLK_TCK")
_PR_SET_PDEATHSIG = 1
_OUT_OF_MEMORY = 12
"""A worker's exit code."""
LENGTH = struct.Struct("Q")
"""It precedes each reply."""


class Reply(NamedTuple):
    kind: Literal["result", "error", "time", "memory", "crash"]
    """With the last three, the worker has ended."""
    value: Any = None
    memory: int = 0
    """Bytes that the worker has allocated since it was forked."""

    def encode(self) -> bytes:
        # Written in place, since a copy of a large result would count towards the memory budget.
        stream = io.BytesIO()
        stream.seek(LENGTH.size)
        pickle.dump(tuple(self), stream)  # Unpickling a class would cost an import.
        LENGTH.pack_into(stream.getbuffer(), 0, stream.tell() - LENGTH.size)
        return stream.getvalue()


@dataclass
class _Child:
    connection: socket.socket
    evicted: bool = False
    rested_at: int = 0
    """Its CPU time, in clock ticks, when it was last found asleep."""


class _PollingReader(socket.SocketIO):
    """A process that waits in `recv` is also woken whenever its peer reads, at the peer's cost."""

    def __init__(self, connection: socket.socket) -> None:
        super().__init__(connection, "rb")
        self._poll = select.poll()
        self._poll.register(connection, select.POLLIN)

    def readinto(self, buffer: Any) -> int | None:
        self._poll.poll()
        return super().readinto(buffer)


def main() -> None:
    """The arguments are the parent's id and the control socket. The set-up is on stdin."""
    parent, control, memory, total_memory, urgent = map(int, sys.argv[1:])
    os.nice(0 if urgent else _NICENESS)
    # Unlike 0, a limit of 1 also stops the dumps that the kernel would pipe to a program.
    with suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_CORE, (1, 1))
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # The parent needs its workers while it drains.
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    _Server(socket.socket(fileno=control), memory, total_memory, bool(urgent)).run(parent)


class _Server:
    def __init__(
        self, control: socket.socket, memory: int, total_memory: int, urgent: bool
    ) -> None:
        self._control, self._memory, self._total_memory = control, memory, total_memory
        self._urgent = urgent
        self._children: dict[int, _Child] = {}
        self._state: Any = None
        self._failure: Exception | None = None
        try:
            initializer, arguments = pickle.load(sys.stdin.buffer)
            self._state = initializer(*arguments)
        except Exception as error:
            self._failure = error
        gc.freeze()  # A worker's collections would copy every page that holds an object.
        self._prctl = ctypes.CDLL(None).prctl

    def run(self, parent: int) -> NoReturn:
        ended, wakeup = os.pipe2(os.O_NONBLOCK)
        signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        self._poll = select.poll()
        self._poll.register(self._control, select.POLLIN)
        self._poll.register(ended, select.POLLIN)
        watched = time.monotonic()
        # A fork of the parent could keep the control socket open after the parent's death.
        while os.getppid() == parent:
            ready = dict(self._poll.poll(_WATCH_SECONDS * 1000))
            for pid, child in self._children.items():
                if child.connection.fileno() in ready:
                    os.kill(pid, signal.SIGKILL)
                    self._poll.unregister(child.connection)
            if ended in ready:
                os.read(ended, 4096)
                self._reap()
            if self._control.fileno() in ready:
                _, descriptors, *_ = socket.recv_fds(self._control, 1, 1)
                if not descriptors:
                    break
                self._fork(socket.socket(fileno=descriptors[0]))
            if time.monotonic() - watched >= _WATCH_SECONDS:
                watched = time.monotonic()
                if self._total_memory:
                    self._evict_largest()
                if self._urgent:
                    self._demote_busy()
        for pid in self._children:
            os.kill(pid, signal.SIGKILL)
        for pid in self._children:
            os.waitpid(pid, 0)
        os._exit(0)

    def _fork(self, connection: socket.socket) -> None:
        connection.setblocking(True)
        server = os.getpid()
        try:
            pid = os.fork()
        except OSError as error:
            refuse_worker(connection, error)
            return
        if pid == 0:
            self._become_worker(connection, server)
        self._children[pid] = _Child(connection)
        self._poll.register(connection, select.POLLHUP)

    def _reap(self) -> None:
        while self._children and (ended := os.waitpid(-1, os.WNOHANG))[0]:
            child, code = self._children.pop(ended[0]), os.waitstatus_to_exitcode(ended[1])
            # Rust aborts when an allocation fails.
            if child.evicted or code in (_OUT_OF_MEMORY, -signal.SIGABRT):
                reply = Reply("memory")
            elif code == -signal.SIGALRM:
                reply = Reply("time")
            else:
                reply = Reply("crash", signal.strsignal(-code) if code < 0 else f"exit code {code}")
            with suppress(KeyError):
                self._poll.unregister(child.connection)
            _send_last(child.connection, reply)

    def _evict_largest(self) -> None:
        own = _address_space()
        sizes = {
            pid: max(_address_space(pid) - own, 0)
            for pid, child in self._children.items()
            if not child.evicted
        }
        while sum(sizes.values()) > self._total_memory:
            largest = max(sizes, key=sizes.__getitem__)
            del sizes[largest]
            self._children[largest].evicted = True
            os.kill(largest, signal.SIGKILL)

    def _demote_busy(self) -> None:
        niceness = os.nice(0) + _NICENESS
        for pid, child in self._children.items():
            fields = _read(f"/proc/{pid}/stat").rpartition(b")")[2].split()
            state, ticks = fields[0], int(fields[11]) + int(fields[12])
            if state != b"R":
                child.rested_at = ticks
            elif ticks - child.rested_at >= _MOST_BUSY_TICKS:
                with suppress(OSError):
                    os.setpriority(os.PRIO_PROCESS, pid, niceness)

    def _become_worker(self, connection: socket.socket, server: int) -> NoReturn:
        code = 1
        try:
            self._prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
            for other in (self._control, *(each.connection for each in self._children.values())):
                other.close()
            # A library's last words may quote a client's input.
            os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
            size = _address_space()
            statm = os.open("/proc/self/statm", os.O_RDONLY)  # Opening costs more than most calls.
            with suppress(ValueError):  # The user's own limit is lower.
                resource.setrlimit(resource.RLIMIT_AS, (size + self._memory,) * 2)
            stream = io.BufferedReader(_PollingReader(connection))
            while os.getppid() == server:
                connection.sendall(self._answer(stream, statm, size))
        except MemoryError:
            code = _OUT_OF_MEMORY
        finally:
            os._exit(code)

    def _answer(self, stream: BinaryIO, statm: int, initial_size: int) -> bytes:
        try:
            function, arguments, seconds = pickle.load(stream)
            # The signal's default action ends the process, even inside native code.
            signal.setitimer(signal.ITIMER_REAL, seconds)
            if self._failure:
                raise self._failure
            reply = Reply("result", function(self._state, *arguments))
        except MemoryError:
            raise
        except Exception as error:
            if not isinstance(error, RayShardedError):
                error.add_note("".join(traceback.format_tb(error.__traceback__, -8)))
            reply = Reply("error", error)
        try:
            memory = _total_size(os.pread(statm, 256, 0)) - initial_size
            message = reply._replace(memory=memory).encode()
        except (pickle.PicklingError, TypeError, AttributeError, RecursionError) as error:
            problem = reply.value if reply.kind == "error" else error
            message = Reply("error", RayShardedError(summary(problem))).encode()
        signal.setitimer(signal.ITIMER_REAL, 0)
        return message


def refuse_worker(connection: socket.socket, error: OSError) -> None:
    failure = RayShardedError(f"Cannot start a worker process: {summary(error)}")
    _send_last(connection, Reply("error", failure))


def _send_last(connection: socket.socket, reply: Reply) -> None:
    with connection, suppress(OSError):
        connection.send(reply.encode(), socket.MSG_DONTWAIT)


def _address_space(pid: int | str = "self") -> int:
    return _total_size(_read(f"/proc/{pid}/statm"))


def _total_size(statm: bytes) -> int:
    return int(statm.split()[0]) * mmap.PAGESIZE


def _read(path: str) -> bytes:
    with open(path, "rb", buffering=0) as file:  # noqa: PTH123 (a Path costs more than the read)
        return file.read(256)
