"""The route within a node: a Unix stream socket, and shared memory for large messages.

The socket's name is abstract, so it leaves no file and is found only in its network namespace.
Each end checks that the other runs as the same user. The sender begins with the key and its shared
memory. Both ends work on their callers' threads, unless the socket is full.
"""

from __future__ import annotations

import os
import secrets
import select
import socket
import struct
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress

from raysharded.cluster.links import shared_memory
from raysharded.isolation.memfd import memfd_create

MACHINE = "RAYSHARDED_MACHINE"
"""Names a variable. Processes that differ in it link as if they were on different machines."""

# A message's size, and its offset in shared memory, or 0 if it follows in the stream.
_HEADER = struct.Struct("<QQ")
_CREDENTIALS = struct.Struct("iII")
_LARGEST_INLINE = 32 * 2**10
_SEND_BUFFER = 4 * 2**20
_READ_SIZE = 2**20


def _path(name: str) -> str:
    return f"\0raysharded-{name}{os.environ.get(MACHINE, '')}"


def _is_same_user(peer: socket.socket) -> bool:
    credentials = peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    _, user, _ = _CREDENTIALS.unpack(credentials)
    return user == os.geteuid()


class Sender:
    def __init__(self, name: str, key: bytes) -> None:
        """Raises OSError if the receiver cannot be reached this way."""
        with ExitStack() as stack, os.fdopen(memfd_create("raysharded-link"), "rb") as memory:
            self._socket = stack.enter_context(socket.socket(socket.AF_UNIX))
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER)
            self._socket.setblocking(False)
            self._socket.connect(_path(name))
            if not _is_same_user(self._socket):
                raise PermissionError("The inbox belongs to another user.")
            self._memory = shared_memory.Writer(memory.fileno())
            socket.send_fds(self._socket, [key], [memory.fileno()])
            self._socket.setblocking(True)
            stack.pop_all()
        self._lock = threading.Lock()
        self._backlog: deque[memoryview] = deque()
        self._flusher: threading.Thread | None = None
        self._receiver_gone = False

    def send(self, *data: shared_memory.Part) -> None:
        if self._receiver_gone:
            return
        size = sum(map(len, data))
        offset = self._memory.write(data) if size > _LARGEST_INLINE else None
        parts = [_HEADER.pack(size, offset or 0), *(() if offset else data)]
        with self._lock:
            sent = 0
            if not self._flusher:
                with suppress(OSError):  # If it lasts, the flusher meets it too.
                    flags = socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL
                    sent = self._socket.sendmsg(parts, (), flags)
            for part in parts:
                if sent < len(part):
                    self._backlog.append(memoryview(bytes(part))[sent:])
                sent = max(sent - len(part), 0)
            if self._backlog and not self._flusher:
                self._flusher = _start(self._flush)

    def close(self, linger: float) -> None:
        def close_after(flusher: threading.Thread) -> None:
            flusher.join(linger)
            with suppress(OSError):
                self._socket.shutdown(socket.SHUT_WR)
            flusher.join()
            self._socket.close()

        if flusher := self._flusher:
            _start(lambda: close_after(flusher))
        else:
            self._socket.close()

    def _flush(self) -> None:
        while True:
            with self._lock:
                if self._receiver_gone or not self._backlog:
                    self._backlog.clear()
                    self._flusher = None
                    return
            try:
                self._socket.sendall(self._backlog.popleft(), socket.MSG_NOSIGNAL)
            except OSError:
                self._receiver_gone = True


def _start(work: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(target=work, name="raysharded-link", daemon=True)
    thread.start()
    return thread


class Receiver:
    """Keeps its sockets registered with `poller`, whose owner calls `read` for those it reports."""

    def __init__(self, key: bytes, poller: select.poll) -> None:
        self.name, self._key, self._poller = secrets.token_hex(16), key, poller
        self._listener = socket.create_server(_path(self.name), family=socket.AF_UNIX)
        self._listener.setblocking(False)
        poller.register(self._listener, select.POLLIN)
        self._connections: dict[int, _Connection] = {}
        self._scratch = memoryview(bytearray(_READ_SIZE))

    def read(self, descriptor: int) -> list[bytearray | memoryview]:
        if descriptor == self._listener.fileno():
            return [message for accepted in self._accept() for message in self.read(accepted)]
        connection = self._connections[descriptor]
        messages: list[bytearray | memoryview] = []
        try:
            for message in connection.read(self._scratch):
                messages.append(message)
        except BlockingIOError:
            pass
        except (EOFError, PermissionError, ConnectionError):
            self._poller.unregister(descriptor)
            self._connections.pop(descriptor).socket.close()
        return messages

    def close(self) -> None:
        self._listener.close()
        while self._connections:
            self._connections.popitem()[1].socket.close()

    def _accept(self) -> Iterator[int]:
        while True:
            try:
                peer, _ = self._listener.accept()
            except BlockingIOError:
                return
            if not _is_same_user(peer):
                peer.close()
                continue
            peer.setblocking(False)
            self._poller.register(peer, select.POLLIN)
            self._connections[peer.fileno()] = _Connection(peer, self._key)
            yield peer.fileno()


class _Connection:
    """Cuts one sender's stream into messages."""

    def __init__(self, peer: socket.socket, key: bytes) -> None:
        self.socket, self._key = peer, key
        self._memory: shared_memory.Reader | None = None
        self._part = bytearray()
        self._inline_size = 0  # Of the message in `_part`, or 0 while that is a header.

    def read(self, scratch: memoryview) -> Iterator[bytearray | memoryview]:
        self._memory = self._memory or self._admit()
        count = len(scratch)
        while count == len(scratch):
            if not (count := self.socket.recv_into(scratch)):
                raise EOFError
            yield from self._parse(scratch[:count], self._memory)

    def _admit(self) -> shared_memory.Reader:
        key, descriptors, _, _ = socket.recv_fds(self.socket, len(self._key), 1)
        try:
            if not (descriptors and secrets.compare_digest(key, self._key)):
                raise PermissionError
            return shared_memory.Reader(descriptors[0])
        finally:
            for descriptor in descriptors:
                os.close(descriptor)

    def _parse(
        self, data: memoryview, memory: shared_memory.Reader
    ) -> Iterator[bytearray | memoryview]:
        while data:
            missing = (self._inline_size or _HEADER.size) - len(self._part)
            self._part += data[:missing]
            if len(data) < missing:
                return
            data, part, self._part = data[missing:], self._part, bytearray()
            if self._inline_size:
                self._inline_size = 0
                yield part
                continue
            size, offset = _HEADER.unpack(part)
            if offset:
                yield memory.read(offset, size)
            elif size:
                self._inline_size = size
            else:
                yield bytearray()
