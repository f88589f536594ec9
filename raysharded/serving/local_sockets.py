"""Unix sockets between two processes of one user.

They have abstract addresses, which leave no file behind a process that is killed. Those have no
permissions either, so each side checks the other's user before anything is sent or read.
"""

from __future__ import annotations

import os
import secrets
import socket
import struct

from raysharded.errors import RayShardedError

_CREDENTIALS = struct.Struct("iII")


def listen() -> socket.socket:
    """Its `getsockname()` is the address for `connect`."""
    return socket.create_server(f"\0raysharded-{secrets.token_hex(16)}", family=socket.AF_UNIX)


def accept(listener: socket.socket) -> socket.socket:
    while not _is_ours(connection := listener.accept()[0]):
        connection.close()
    return connection


def connect(address: bytes) -> socket.socket:
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(address)
    if not _is_ours(connection):
        connection.close()
        raise RayShardedError("Another user's process holds the server's internal socket.")
    return connection


def _is_ours(connection: socket.socket) -> bool:
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    _, user, _ = _CREDENTIALS.unpack(credentials)
    return user == os.geteuid()
