"""The two ends of a link, whichever route it takes."""

from __future__ import annotations

import select
import threading
import time
from collections import deque
from contextlib import ExitStack
from typing import NamedTuple

from raysharded.cluster.links import local, tcp
from raysharded.cluster.links.shared_memory import Part
from raysharded.cluster.links.wakeup import Wakeup

Received = bytearray | memoryview

_LINGER_SECONDS = 1.0


class Address(NamedTuple):
    endpoint: str
    local_name: str
    key: bytes
    """The secret that admits a sender. It travels only through Ray."""


class Inbox:
    """Takes messages from any number of outboxes."""

    def __init__(self, host: str) -> None:
        """Raises OSError if it cannot listen."""
        self._poller, self._receiving = select.poll(), threading.Lock()
        self._from_tcp: deque[bytearray] = deque()
        self._woken = self._closed = False
        with ExitStack() as stack:
            self._wakeup = Wakeup()
            stack.callback(self._wakeup.close)
            self._poller.register(self._wakeup, select.POLLIN)
            remote = tcp.Receiver(host, self._deliver)
            stack.callback(remote.close)
            self._local = local.Receiver(remote.key, self._poller)
            stack.callback(self._local.close)
            self._resources = stack.pop_all()
        self.address = Address(remote.endpoint, self._local.name, remote.key)

    def receive(self, timeout: float | None) -> list[Received]:
        """All that has come. Waits up to `timeout` seconds for the first, or until `wake`.

        A message stays valid as long as it or a view of it is referenced. A large one may occupy
        its link's shared memory for that long.
        """
        deadline = None if timeout is None else time.monotonic() + timeout
        messages: list[Received] = []
        with self._receiving:
            while not self._closed:
                left = None if deadline is None else max(deadline - time.monotonic(), 0) * 1000
                for descriptor, _ in self._poller.poll(left):
                    if descriptor == self._wakeup.fileno():
                        self._wakeup.clear()
                    else:
                        messages += self._local.read(descriptor)
                while self._from_tcp:
                    messages.append(self._from_tcp.popleft())
                if self._woken:
                    self._woken = False
                    break
                if messages or left == 0:
                    break
        return messages

    def wake(self) -> None:
        """Make the current or the next `receive` return. Any thread may call it."""
        self._woken = True
        self._wakeup.set()

    def close(self) -> None:
        """From then on, `receive` returns nothing, at once."""
        self._closed = True
        self._wakeup.set()
        with self._receiving:
            self._resources.close()
            self._from_tcp.clear()

    def _deliver(self, message: bytearray) -> None:
        self._from_tcp.append(message)
        self._wakeup.set()


class Outbox:
    """For one thread at a time."""

    def __init__(self, address: Address) -> None:
        self._sender: local.Sender | tcp.Sender | None
        try:
            self._sender = local.Sender(address.local_name, address.key)
        except OSError:
            self._sender = tcp.Sender(address.endpoint, address.key)

    def send(self, *parts: Part) -> None:
        """One message, of the parts end to end, which may then be reused. It never waits for the
        peer, and does not tell if it is dead."""
        if self._sender:
            self._sender.send(*parts)

    def close(self) -> None:
        """Returns at once. What was sent has a second to leave, and later messages are dropped."""
        sender, self._sender = self._sender, None
        if sender:
            sender.close(_LINGER_SECONDS)
