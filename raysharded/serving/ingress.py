"""A replica that accepts HTTP connections itself, past Serve's proxy.

Through the proxy, a chunk costs two processes about a millisecond. The command owns the listening
socket and lends it to each replica in turn, so connections wait there while none is up.
"""

from __future__ import annotations

import asyncio
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import uvicorn
from starlette.responses import JSONResponse, PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from raysharded.serving import local_sockets

_BACKLOG = 2048
_KEEP_ALIVE_SECONDS = 90


def listen(host: str, port: int) -> socket.socket:
    """As with Serve's proxy, `::` takes IPv4 too."""
    is_ipv6 = ":" in host
    family = socket.AF_INET6 if is_ipv6 else socket.AF_INET
    listener = socket.create_server(
        (host, port), family=family, backlog=_BACKLOG, dualstack_ipv6=is_ipv6
    )
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


@contextmanager
def lending(listener: socket.socket) -> Iterator[bytes]:
    """Yields the address for `borrow`."""

    def lend() -> None:
        with suppress(OSError):  # The lender has been shut down.
            while True:
                with local_sockets.accept(lender) as borrower, suppress(ConnectionError):
                    socket.send_fds(borrower, [b"l"], [listener.fileno()])

    with listener, local_sockets.listen() as lender:
        threading.Thread(target=lend, daemon=True).start()
        try:
            yield lender.getsockname()
        finally:
            lender.shutdown(socket.SHUT_RDWR)


def borrow(address: bytes) -> socket.socket:
    with local_sockets.connect(address) as lender:
        _, [descriptor], _, _ = socket.recv_fds(lender, 1, 1)
    listener = socket.socket(fileno=descriptor)
    listener.set_inheritable(False)
    return listener


class Ingress:
    """Serves `app` on the running loop, as the proxy would for the application `name`."""

    def __init__(self, app: ASGIApp, name: str, listener: socket.socket) -> None:
        self._app = app
        self._proxy_routes: dict[str, ASGIApp] = {
            "/-/healthz": PlainTextResponse("success"),
            "/-/routes": JSONResponse({"/": name}),
        }
        config = uvicorn.Config(
            self._handle,
            interface="asgi3",
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            backlog=_BACKLOG,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        )
        self._server = uvicorn.Server(config)
        self._serving = asyncio.create_task(self._server.serve([listener]))

    async def close(self) -> None:
        """Does not wait for requests."""
        self._server.should_exit = self._server.force_exit = True
        await self._serving

    async def _handle(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._proxy_routes.get(scope["path"], self._app)
        await _Exchange(receive, send).run(app, scope)


class _Exchange:
    """Cancels a request's handler when its client leaves, which uvicorn does not."""

    def __init__(self, receive: Receive, send: Send) -> None:
        self._receive, self._send = receive, send
        self._handler = asyncio.current_task()
        self._watcher: asyncio.Task[Message] | None = None
        self._answered = self._left = False

    async def run(self, app: ASGIApp, scope: Scope) -> None:
        try:
            await app(scope, self.receive, self.send)
        except asyncio.CancelledError:
            if not self._left:
                raise
        finally:
            if self._watcher:
                self._watcher.cancel()

    async def receive(self) -> Message:
        if self._watcher:
            return await asyncio.shield(self._watcher)
        message = await self._receive()
        if not message.get("more_body"):
            self._watcher = asyncio.create_task(self._watch())
        return message

    async def send(self, message: Message) -> None:
        self._answered = message["type"] == "http.response.body" and not message.get("more_body")
        await self._send(message)

    async def _watch(self) -> Message:
        message = await self._receive()
        if self._handler and not self._answered:
            self._left = self._handler.cancel()
        return message
