"""One thread that waits for many sockets and timers."""

from __future__ import annotations

import logging
import os
import sched
import select
import threading
from collections.abc import Callable
from functools import cache, partial

log = logging.getLogger(__name__)


class Poller:
    """Any thread may use it. Callbacks run on the poller's thread and must not block."""

    def __init__(self) -> None:
        self._epoll = select.epoll()
        self._callbacks: dict[int, Callable[[], object]] = {}
        self._timers = sched.scheduler(delayfunc=lambda _: None)
        self._wakeup = os.eventfd(0)
        self.watch(self._wakeup, partial(os.eventfd_read, self._wakeup))
        threading.Thread(target=self._run, name="raysharded-poller", daemon=True).start()

    def watch(self, descriptor: int, on_ready: Callable[[], object]) -> None:
        """`on_ready` may be called in vain, also once after `forget`."""
        self._callbacks[descriptor] = on_ready
        self._epoll.register(descriptor, select.EPOLLIN)

    def watch_writable(self, descriptor: int, wanted: bool) -> None:
        self._epoll.modify(descriptor, select.EPOLLIN | (select.EPOLLOUT if wanted else 0))

    def forget(self, descriptor: int) -> None:
        del self._callbacks[descriptor]
        self._epoll.unregister(descriptor)

    def call_later(
        self, seconds: float, callback: Callable[..., object], *arguments: object
    ) -> None:
        self._timers.enter(seconds, 0, call_logged, (callback, *arguments))
        os.eventfd_write(self._wakeup, 1)

    def _run(self) -> None:
        while True:
            self._dispatch()

    def _dispatch(self) -> None:
        for descriptor, _ in self._epoll.poll(self._timers.run(blocking=False)):
            if on_ready := self._callbacks.get(descriptor):
                call_logged(on_ready)


def call_logged(callback: Callable[..., object], *arguments: object) -> None:
    """One callback's exception must not keep the others from being called."""
    try:
        callback(*arguments)
    except Exception:
        log.exception("A callback for a worker failed.")


@cache
def shared_poller() -> Poller:
    return Poller()
