"""The memory through which one sender passes large messages to one receiver.

It is a memfd, so it needs no /dev/shm and ends with the last process that maps it. A byte ahead
of each message says whether the receiver still needs it.
"""

from __future__ import annotations

import mmap
import os
import weakref
from collections.abc import Sequence

import numpy as np

Part = bytes | bytearray | memoryview
"""Of a message. A view must be of flat bytes."""

CAPACITY = 256 * 2**20
"""Of one link. Only pages that have been written take memory."""
_ALIGNMENT = 64
_FREE, _IN_USE = 0, 1


class Writer:
    def __init__(self, descriptor: int) -> None:
        os.ftruncate(descriptor, CAPACITY)
        self._memory = mmap.mmap(descriptor, CAPACITY)
        self._blocks: list[tuple[int, int]] = []

    def write(self, parts: Sequence[Part]) -> int | None:
        """The message's offset, or None if there is no room."""
        size = _ALIGNMENT + -(-sum(map(len, parts)) // _ALIGNMENT) * _ALIGNMENT
        if (start := self._allocate(size)) is None:
            return None
        self._memory[start] = _IN_USE
        offset = end = start + _ALIGNMENT
        for part in (np.frombuffer(each, np.uint8) for each in parts):
            # NumPy copies without the GIL.
            np.frombuffer(self._memory, np.uint8, len(part), end)[:] = part
            end += len(part)
        return offset

    def _allocate(self, size: int) -> int | None:
        """The lowest gap that fits, so that the same pages are used again."""
        self._blocks = [block for block in self._blocks if self._memory[block[0]] == _IN_USE]
        start = 0
        for index, (next_start, next_end) in enumerate([*self._blocks, (CAPACITY, CAPACITY)]):
            if start + size <= next_start:
                self._blocks.insert(index, (start, start + size))
                return start
            start = next_end
        return None


class Reader:
    def __init__(self, descriptor: int) -> None:
        self._memory = mmap.mmap(descriptor, 0)

    def read(self, offset: int, size: int) -> memoryview:
        """Not a copy. The writer gets the room back when the last view of it is gone."""
        message = np.frombuffer(self._memory, np.uint8, size, offset)
        weakref.finalize(
            message, self._memory.__setitem__, offset - _ALIGNMENT, _FREE
        ).atexit = False
        return message.data
