"""An event that a thread can poll together with sockets."""

from __future__ import annotations

import os
import threading


class Wakeup:
    def __init__(self) -> None:
        self._descriptor = os.eventfd(0, os.EFD_CLOEXEC)
        self._lock = threading.Lock()  # Once closed, the number may belong to another file.
        self._closed = False

    def fileno(self) -> int:
        return self._descriptor

    def set(self) -> None:
        """Does nothing after `close`."""
        with self._lock:
            if not self._closed:
                os.eventfd_write(self._descriptor, 1)

    def clear(self) -> None:
        """Only after a poll has reported it."""
        os.eventfd_read(self._descriptor)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            os.close(self._descriptor)
