"""One-way ZeroMQ links, encrypted with CURVE.

An inbox makes new keys, and CURVE admits only those who know the public one. It never crosses a
link, so it serves as the secret: senders get it through Ray.
"""

from __future__ import annotations

from typing import NamedTuple

import zmq

from raysharded.cluster import wire

LARGEST_MESSAGE = 64 * 2**20
_LINGER_MILLISECONDS = 1000


class Address(NamedTuple):
    endpoint: str
    key: bytes


def _socket(kind: int, host: str) -> zmq.Socket[bytes]:
    socket: zmq.Socket[bytes] = zmq.Context.instance().socket(kind)
    socket.ipv6 = "[" in host
    socket.hwm = 0  # The engine bounds what is in flight, and a frozen peer must block nobody.
    return socket


class Inbox:
    def __init__(self, host: str) -> None:
        host = f"[{host}]" if ":" in host else host
        self.socket = socket = _socket(zmq.PULL, host)
        public, secret = zmq.curve_keypair()
        socket.curve_secretkey, socket.curve_server = secret, True
        socket.maxmsgsize = LARGEST_MESSAGE
        try:
            socket.bind(f"tcp://{host}:*")
        except zmq.ZMQError:
            self.close()
            raise
        self.address = Address(socket.getsockopt_string(zmq.LAST_ENDPOINT), public)

    def receive(self) -> tuple[int, wire.Message]:
        return wire.decode(self.socket.recv())

    def close(self) -> None:
        self.socket.close(0)


class Outbox:
    """Sending never waits."""

    def __init__(self, address: Address) -> None:
        self._socket = socket = _socket(zmq.PUSH, address.endpoint)
        socket.curve_publickey, socket.curve_secretkey = zmq.curve_keypair()
        socket.curve_serverkey = address.key
        socket.reconnect_ivl_max = 5000
        socket.connect(address.endpoint)

    def send(self, number: int, message: wire.Message) -> None:
        self.send_encoded(wire.encode(number, message))

    def send_encoded(self, data: bytes) -> None:
        try:
            self._socket.send(data, zmq.NOBLOCK)
        except zmq.Again:  # The peer refused us for good. Whoever awaits an answer has a deadline.
            return

    def close(self) -> None:
        self._socket.close(_LINGER_MILLISECONDS)
