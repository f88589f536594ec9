"""Which blocks of the KV pool are free. Block numbers mean the same on every stage."""

from __future__ import annotations

from raysharded.kernels.interface import blocks_for


class BlockPool:
    def __init__(self, size: int) -> None:
        self.size = size
        # A stack, so that a CPU stage touches only as many pages as it ever needs at once.
        self._free = list(reversed(range(size)))

    @property
    def free(self) -> int:
        return len(self._free)

    def grow(self, table: list[int], tokens: int) -> bool:
        """Extend `table` to hold that many tokens, or leave it alone and return False."""
        missing = blocks_for(tokens) - len(table)
        if missing > len(self._free):
            return False
        for _ in range(missing):
            table.append(self._free.pop())
        return True

    def release(self, table: list[int]) -> None:
        self._free.extend(reversed(table))
        table.clear()
