"""Call a worker without waiting for it."""

from __future__ import annotations

import ctypes
import errno
import pickle
import socket
import threading
from collections import deque
from collections.abc import Callable
from typing import Any

from raysharded.isolation.child import LENGTH
from raysharded.isolation.poller import call_logged, shared_poller
from raysharded.isolation.worker import Worker

# Unlike a socket's methods, these keep the GIL. Getting it back from a busy thread takes 5 ms.
_libc = ctypes.PyDLL(None, use_errno=True)
_send, _recv = _libc.send, _libc.recv
_send.argtypes = _recv.argtypes = (ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
_send.restype = _recv.restype = ctypes.c_ssize_t
_FLAGS = int(socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)
# Only the poller's thread reads.
_buffer = ctypes.create_string_buffer(2**18)
_buffer_view = memoryview(_buffer)

OnReply = Callable[[Any], object]


class Channel:
    """Has a worker to itself until `close`. No method waits.

    The worker answers calls in their order. One that raises or breaks its budget ends the worker,
    and the later ones fail with the same exception.
    """

    def __init__(self, worker: Worker, seconds: float) -> None:
        """Each call may take `seconds`, from when the worker begins it."""
        self._worker, self._descriptor, self._seconds = worker, worker.fileno(), seconds
        self._lock = threading.Lock()
        self._pending: deque[OnReply] = deque()
        self._unsent, self._received = b"", bytearray()
        self._watched = True
        self._failure: Exception | None = None
        self._poller = shared_poller()
        self._poller.watch(self._descriptor, self._on_ready)

    def call(self, function: Callable[..., object], *arguments: object, on_reply: OnReply) -> None:
        """Like `Worker.call`, but the poller's thread gives `on_reply` the result or exception."""
        message = pickle.dumps((function, arguments, self._seconds))
        with self._lock:
            if self._failure:
                self._poller.call_later(0, on_reply, self._failure)
                return
            self._pending.append(on_reply)
            if self._unsent:
                self._unsent += message
            elif rest := self._write(message):
                self._unsent = rest
                self._poller.watch_writable(self._descriptor, True)

    def close(self, grace: float, on_idle: Callable[[], object]) -> None:
        """Kills the worker, unless its calls succeed within `grace` seconds: then `on_idle`."""
        with self._lock:
            idle = self._watched and not self._pending
            if idle:
                self._unwatch()
        if idle:
            on_idle()
        elif grace:
            self._poller.call_later(grace, self.close, 0, on_idle)
        else:
            self._worker.kill()

    def _write(self, data: bytes) -> bytes:
        """Returns what did not fit. If the worker has ended, reading tells why."""
        count = _send(self._descriptor, data, len(data), _FLAGS)
        if count >= 0:
            return data[count:]
        return data if ctypes.get_errno() == errno.EAGAIN else b""

    def _on_ready(self) -> None:
        with self._lock:
            if not self._watched:
                return
            if self._unsent:
                self._unsent = self._write(self._unsent)
                self._poller.watch_writable(self._descriptor, bool(self._unsent))
            replies: list[tuple[OnReply, Any]] = []
            try:
                self._read(replies)
            except Exception as error:
                self._failure = error
                self._unwatch()
                self._worker.kill()
                replies += [(on_reply, error) for on_reply in self._pending]
                self._pending.clear()
        for on_reply, reply in replies:
            call_logged(on_reply, reply)

    def _read(self, replies: list[tuple[OnReply, Any]]) -> None:
        """Adds the results that have come whole."""
        count = _recv(self._descriptor, _buffer, len(_buffer), _FLAGS)
        if count < 0 and ctypes.get_errno() == errno.EAGAIN:
            return
        if count <= 0:
            raise self._worker.cut_short()
        received = self._received
        received += _buffer_view[:count]
        while len(received) >= LENGTH.size:
            end = LENGTH.size + LENGTH.unpack_from(received)[0]
            if len(received) < end:
                return
            reply = pickle.loads(received[LENGTH.size : end])
            del received[:end]
            result = self._worker.result(reply, self._seconds)
            replies.append((self._pending.popleft(), result))

    def _unwatch(self) -> None:
        self._watched = False
        self._poller.forget(self._descriptor)
