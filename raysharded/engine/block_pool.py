"""Who holds each block of one pool. Block numbers mean the same on every stage.

A full block can be cached under a hash that stands for every token up to its end. It is then shared
by all who ask for that hash, and outlives its last holder until the room is needed.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterable


class BlockPool:
    def __init__(self, size: int) -> None:
        self.size = size
        # A stack, so that a CPU stage touches no more pages than it must.
        self._empty = list(reversed(range(size)))
        self._holders: dict[int, int] = {}
        self._by_key: dict[bytes, int] = {}
        self._keys: dict[int, bytes] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()
        """Cached blocks without a holder, the longest unused first."""

    @property
    def used(self) -> int:
        return len(self._holders)

    @property
    def cached(self) -> int:
        return len(self._idle)

    @property
    def free(self) -> int:
        return len(self._empty) + len(self._idle)

    def __contains__(self, key: bytes) -> bool:
        return key in self._by_key

    def allocate(self, count: int) -> list[int]:
        """That many must be free."""
        blocks = [self._empty.pop() if self._empty else self._evict() for _ in range(count)]
        self._holders.update(dict.fromkeys(blocks, 1))
        return blocks

    def unheld(self) -> list[int]:
        return [*self._empty, *self._idle]

    def touch(self, block: int) -> None:
        """It has just been used, so it is evicted last."""
        if block in self._idle:
            self._idle.move_to_end(block)

    def release(self, blocks: list[int]) -> None:
        # From the end, so that a prefix is evicted after what follows it.
        for block in reversed(blocks):
            self._holders[block] -= 1
            if not self._holders[block]:
                del self._holders[block]
                if block in self._keys:
                    self._idle[block] = None
                else:
                    self._empty.append(block)

    def cache(self, key: bytes, block: int) -> None:
        if key not in self._by_key:
            self._by_key[key], self._keys[block] = block, key

    def find(self, keys: Iterable[bytes]) -> list[int]:
        """The blocks of the keys, up to the first that has none."""
        found = []
        for key in keys:
            if key not in self._by_key:
                break
            found.append(self._by_key[key])
        return found

    def count_held(self, blocks: list[int]) -> int:
        return sum(block in self._holders for block in blocks)

    def share(self, blocks: list[int]) -> None:
        for block in blocks:
            self._holders[block] = self._holders.get(block, 0) + 1
            self._idle.pop(block, None)

    def reset_cache(self) -> None:
        self._empty.extend(self._idle)
        for table in (self._idle, self._by_key, self._keys):
            table.clear()

    def audit(self, holders: dict[int, int]) -> None:
        """`holders` counts the tables that each block is in."""
        if holders != self._holders or self.used + self.free != self.size:
            raise AssertionError(
                f"{len(holders)} blocks in tables, {self.used} held, {self.free} free, "
                f"{self.size} in all"
            )

    def _evict(self) -> int:
        block, _ = self._idle.popitem(last=False)
        del self._by_key[self._keys.pop(block)]
        return block
