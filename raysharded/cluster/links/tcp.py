"""The route between nodes: ZeroMQ over TCP, encrypted with CURVE.

A receiver makes new keys, and CURVE admits only those who know the public one. It never crosses
the network, so it serves as the secret.

Messages travel in numbered chunks. The receiver takes only the next in order, and answers every
chunk with the number that it needs now. A thread at each end does this while the owners compute.
When the answers stop, the sender asks for that number over new connections, and carries on over
the first that answers. So nothing is sent twice to a receiver that is frozen or unreachable.
"""

from __future__ import annotations

import math
import secrets
import select
import struct
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

import zmq

from raysharded.cluster.links.shared_memory import Part
from raysharded.cluster.links.wakeup import Wakeup

# The sender's id, the chunk's number, and whether it ends a message.
_HEADER = struct.Struct("<16sq?")
_ACK = struct.Struct("<q")
_PROBE = -1  # In place of a number, it only asks for an acknowledgement.
_CHUNK_BYTES = 256 * 2**10
_WINDOW_BYTES = 16 * 2**20
# How long a sender waits for an acknowledgement. It grows on a connection that is slow.
_MIN_TIMEOUT, _MAX_TIMEOUT = 0.3, 10.0
_TIMEOUT_DECAY = 0.9
# Several are open at once, since a handshake with a distant node outlasts the timeout.
_MAX_PROBES = 8
_KEEPALIVE_SECONDS = 60


def _socket(context: zmq.Context[zmq.Socket[bytes]], kind: int, endpoint: str) -> zmq.Socket[bytes]:
    connection = context.socket(kind)
    connection.ipv6 = "[" in endpoint
    connection.hwm = connection.linger = 0  # The window bounds what is queued.
    connection.maxmsgsize = 2 * _CHUNK_BYTES
    # The kernel then ends connections that the other end gave up unnoticed.
    connection.tcp_keepalive, connection.tcp_keepalive_idle = 1, _KEEPALIVE_SECONDS
    return connection


@dataclass
class _Progress:
    needed: int = 0
    message: bytearray = field(default_factory=bytearray)


class Receiver:
    def __init__(self, host: str, deliver: Callable[[bytearray], None]) -> None:
        """`deliver` is called on another thread."""
        endpoint = f"tcp://[{host}]:*" if ":" in host else f"tcp://{host}:*"
        self._deliver, self._context = deliver, zmq.Context()
        self._senders: defaultdict[bytes, _Progress] = defaultdict(_Progress)
        try:
            self._socket = _socket(self._context, zmq.ROUTER, endpoint)
            self.key, self._socket.curve_secretkey = zmq.curve_keypair()
            self._socket.curve_server = True
            self._socket.bind(endpoint)
        except zmq.ZMQError as error:
            self._context.destroy()
            raise OSError(error.errno, f"Cannot listen on {host}: {error.strerror}") from error
        self.endpoint = self._socket.getsockopt_string(zmq.LAST_ENDPOINT)
        self._thread = threading.Thread(target=self._run, name="raysharded-link", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._context.term()
        self._thread.join()
        self._senders.clear()

    def _run(self) -> None:
        with self._socket, suppress(zmq.ContextTerminated):
            while True:
                self._take_chunk()

    def _take_chunk(self) -> None:
        connection, chunk = self._socket.recv(), self._socket.recv()
        sender, number, is_last = _HEADER.unpack_from(chunk)
        progress = self._senders[sender]
        if number == progress.needed:
            progress.needed += 1
            progress.message += memoryview(chunk)[_HEADER.size :]
            if is_last:
                self._deliver(progress.message)
                progress.message = bytearray()
        self._socket.send_multipart([connection, _ACK.pack(progress.needed)])


class _Chunk(NamedTuple):
    number: int
    data: memoryview
    is_last: bool


class Sender:
    def __init__(self, endpoint: str, key: bytes) -> None:
        self._endpoint, self._key, self._id = endpoint, key, secrets.token_bytes(16)
        self._context, self._wakeup = zmq.Context(), Wakeup()
        self._lock = threading.Lock()  # For all that follows, and the sockets.
        self._connection = self._connect()
        self._probes: deque[zmq.Socket[bytes]] = deque()
        self._unsent: deque[_Chunk] = deque()
        self._in_flight: deque[_Chunk] = deque()
        self._next_number = self._bytes_in_flight = 0
        self._timeout, self._waiting_since, self._close_by = _MIN_TIMEOUT, 0.0, math.inf
        threading.Thread(target=self._run, name="raysharded-link", daemon=True).start()

    def send(self, *parts: Part) -> None:
        view = memoryview(b"".join(parts))
        with self._lock:
            for start in range(0, len(view) or 1, _CHUNK_BYTES):
                end = start + _CHUNK_BYTES
                self._unsent.append(_Chunk(self._next_number, view[start:end], end >= len(view)))
                self._next_number += 1
            self._fill_window()
        self._wakeup.set()

    def close(self, linger: float) -> None:
        self._close_by = time.monotonic() + linger
        self._wakeup.set()

    def _run(self) -> None:
        try:
            while time.monotonic() < self._close_by:
                closing = self._close_by < math.inf  # Read first: no message comes after it.
                with self._lock:
                    self._advance()
                    if closing and not self._in_flight:
                        return
                self._wait()
        finally:
            self._wakeup.close()
            self._context.destroy()

    def _wait(self) -> None:
        """For an acknowledgement, a call or a deadline.

        ZeroMQ's own poll would need the lock throughout. Its descriptors signal only what comes
        after a socket's last use, which is why `send` wakes this thread.
        """
        poller = select.poll()
        poller.register(self._wakeup, select.POLLIN)
        with self._lock:
            for connection in (self._connection, *self._probes):
                if _is_readable(connection):
                    return
                poller.register(connection.FD, select.POLLIN)
            timeout_at = self._waiting_since + self._timeout if self._in_flight else math.inf
        left = max(min(timeout_at, self._close_by) - time.monotonic(), 0)
        if self._wakeup.fileno() in dict(poller.poll(left * 1000 if left < math.inf else None)):
            self._wakeup.clear()

    def _connect(self) -> zmq.Socket[bytes]:
        connection = _socket(self._context, zmq.DEALER, self._endpoint)
        connection.curve_publickey, connection.curve_secretkey = zmq.curve_keypair()
        connection.curve_serverkey = self._key
        connection.reconnect_ivl = -1  # It would carry on after a gap.
        connection.connect(self._endpoint)
        return connection

    def _transmit(self, connection: zmq.Socket[bytes], chunk: _Chunk) -> None:
        header = _HEADER.pack(self._id, chunk.number, chunk.is_last)
        with suppress(zmq.Again):  # The connection has ended, which the timeout will show.
            connection.send(header + chunk.data, zmq.NOBLOCK)

    def _fill_window(self) -> None:
        if not self._in_flight:
            self._waiting_since = time.monotonic()
        while self._unsent and self._bytes_in_flight < _WINDOW_BYTES:
            self._transmit(self._connection, self._unsent[0])
            self._bytes_in_flight += len(self._unsent[0].data)
            self._in_flight.append(self._unsent.popleft())

    def _advance(self) -> None:
        """Act on what has been acknowledged, or on the timeout."""
        if (needed := _latest_ack(self._connection)) is not None and self._release(needed):
            # Within a transfer it shrinks gradually, since acknowledgements come in bursts.
            floor = self._timeout * _TIMEOUT_DECAY if self._in_flight else 0
            self._restart_timer(max(2 * (time.monotonic() - self._waiting_since), floor))
            self._close_probes()
        for probe in self._probes:
            if (needed := _latest_ack(probe)) is not None:
                self._release(needed)
                self._switch_to(probe)
                break
        if self._in_flight and time.monotonic() >= self._waiting_since + self._timeout:
            self._probe()
        self._fill_window()

    def _release(self, needed: int) -> bool:
        """Whether that was progress."""
        before = len(self._in_flight)
        while self._in_flight and self._in_flight[0].number < needed:
            self._bytes_in_flight -= len(self._in_flight.popleft().data)
        return len(self._in_flight) < before

    def _probe(self) -> None:
        if len(self._probes) == _MAX_PROBES:
            self._probes.popleft().close()
        self._probes.append(self._connect())
        self._transmit(self._probes[-1], _Chunk(_PROBE, memoryview(b""), is_last=False))
        self._restart_timer(self._timeout)

    def _switch_to(self, probe: zmq.Socket[bytes]) -> None:
        is_open = int(self._connection.events) & zmq.POLLOUT
        may_be_slow = is_open and self._in_flight
        self._restart_timer(2 * self._timeout if may_be_slow else _MIN_TIMEOUT)
        self._probes.remove(probe)
        self._close_probes()
        self._connection.close()
        self._connection = probe
        for chunk in self._in_flight:
            self._transmit(probe, chunk)

    def _close_probes(self) -> None:
        while self._probes:
            self._probes.pop().close()

    def _restart_timer(self, timeout: float) -> None:
        self._timeout = min(max(timeout, _MIN_TIMEOUT), _MAX_TIMEOUT)
        self._waiting_since = time.monotonic()


def _latest_ack(connection: zmq.Socket[bytes]) -> int | None:
    needed = None
    while _is_readable(connection):
        [needed] = _ACK.unpack(connection.recv())
    return needed


def _is_readable(connection: zmq.Socket[bytes]) -> bool:
    return bool(int(connection.events) & zmq.POLLIN)
