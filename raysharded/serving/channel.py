"""Calls and notifications between a replica's front and its engine, over one socket."""

from __future__ import annotations

import asyncio
import itertools
import pickle
import socket
import struct
import threading
from collections import deque
from collections.abc import Callable
from typing import Any

from raysharded.errors import RayShardedError
from raysharded.serving.api_errors import ApiError

_LENGTH = struct.Struct("Q")
_READ_BYTES = 2**18
_NOTIFY, _CALL, _CANCEL, _RESULT, _ERROR = range(5)


class Channel:
    """Messages arrive in the order in which they were sent, and sending never blocks. Any thread
    may `notify`, also before `open`. All else belongs to the event loop that opened it."""

    def __init__(self, lost: str, on_close: Callable[[], object] = lambda: None) -> None:
        """`lost` is the error of calls that the other side can no longer answer."""
        self._lost, self._on_close = lost, on_close
        self.handler: object = None
        """The other side notifies its plain methods, and calls its coroutines."""
        self.before_reply: Callable[[], object] = lambda: None
        self._socket: socket.socket | None = None
        self._closed, self._sending = False, threading.Lock()
        self._unsent: deque[memoryview] = deque()
        self._received = bytearray()
        self._numbers = itertools.count()
        self._calls: dict[int, asyncio.Future[Any]] = {}
        self._answering: dict[int, asyncio.Task[None]] = {}

    def open(self, connection: socket.socket) -> None:
        self._loop = asyncio.get_running_loop()
        connection.setblocking(False)
        with self._sending:
            self._socket = connection
        self._loop.add_reader(connection.fileno(), self._read, connection)
        self._write_backlog()

    def close(self) -> None:
        with self._sending:
            connection, self._socket, self._closed = self._socket, None, True
            self._unsent.clear()
        if connection is None:
            return
        self._loop.remove_reader(connection.fileno())
        self._loop.remove_writer(connection.fileno())
        connection.close()
        for number in list(self._calls):
            self._settle(_ERROR, number, RayShardedError(self._lost))
        for task in self._answering.values():
            task.cancel()
        self._on_close()

    def notify(self, method: str, *arguments: Any) -> None:
        self._send(_NOTIFY, 0, (method, arguments))

    async def call(self, method: str, *arguments: Any) -> Any:
        """What the method raises arrives as an `ApiError`. Cancelling this cancels the method."""
        if self._closed:
            raise RayShardedError(self._lost)
        number = next(self._numbers)
        self._send(_CALL, number, (method, arguments))
        del arguments  # They may hold a large body.
        self._calls[number] = reply = asyncio.get_running_loop().create_future()
        try:
            return await reply
        finally:
            if self._calls.pop(number, None):
                self._send(_CANCEL, number, None)

    def _send(self, kind: int, number: int, content: Any) -> None:
        data = pickle.dumps((kind, number, content), pickle.HIGHEST_PROTOCOL)
        frame = memoryview(_LENGTH.pack(len(data)) + data)
        with self._sending:
            if self._closed:
                return
            self._unsent.append(frame)
            # From this thread, since waking the loop's would cost a handover of the GIL.
            if self._socket and len(self._unsent) == 1 and not self._write(self._socket):
                self._loop.call_soon_threadsafe(self._write_backlog)

    def _write(self, connection: socket.socket) -> bool:
        """As much as the socket takes. Tells whether that was all."""
        unsent = self._unsent
        try:
            while unsent:
                unsent[0] = unsent[0][connection.send(unsent[0], socket.MSG_NOSIGNAL) :]
                if not unsent[0]:
                    unsent.popleft()
        except BlockingIOError:
            return False
        except ConnectionError:  # The reader will find it closed.
            unsent.clear()
        return True

    def _write_backlog(self) -> None:
        with self._sending:
            if connection := self._socket:
                if self._write(connection):
                    self._loop.remove_writer(connection.fileno())
                else:
                    self._loop.add_writer(connection.fileno(), self._write_backlog)

    def _read(self, connection: socket.socket) -> None:
        try:
            data = connection.recv(_READ_BYTES)
        except BlockingIOError:
            return
        except ConnectionError:
            data = b""
        if not data:
            self.close()
        received = self._received
        received += data
        while len(received) >= _LENGTH.size:
            if len(received) < (end := _LENGTH.size + _LENGTH.unpack_from(received)[0]):
                break
            frame = received[_LENGTH.size : end]
            del received[:end]
            try:
                self._dispatch(*pickle.loads(frame))
            except Exception:
                self.close()  # Whoever waits for that message would wait for ever.
                raise

    def _dispatch(self, kind: int, number: int, content: Any) -> None:
        if kind == _NOTIFY:
            method, arguments = content
            getattr(self.handler, method)(*arguments)
        elif kind == _CALL:
            task = self._answering[number] = self._loop.create_task(self._answer(number, *content))
            task.add_done_callback(lambda _: self._answering.pop(number))
        elif kind != _CANCEL:
            self._settle(kind, number, content)
        elif number in self._answering:
            self._answering[number].cancel()

    async def _answer(self, number: int, method: str, arguments: tuple[Any, ...]) -> None:
        try:
            try:
                result = await getattr(self.handler, method)(*arguments)
            finally:
                self.before_reply()
            self._send(_RESULT, number, result)
        except Exception as error:
            self._send(_ERROR, number, ApiError.of(error))

    def _settle(self, kind: int, number: int, content: Any) -> None:
        if (reply := self._calls.pop(number, None)) and not reply.done():
            (reply.set_result if kind == _RESULT else reply.set_exception)(content)
