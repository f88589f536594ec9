"""What a cache of experts asks of a set of kernels.

All mixtures of a stage share its **slots**, each of which holds one expert's record. The tables are
on the device, so a step finds and fetches its misses without the host.

A miss takes the slot of the expert that has sat out the most passes of its own layer. Among equals,
it takes that of the layer whose turn is furthest off: by plain LRU, a step that needs more experts
than there are slots would evict each just before its next use. A layer never evicts its own.
"""

from __future__ import annotations

from enum import Enum
from typing import NamedTuple

import torch
from torch import Tensor

MAX_SLOTS = 2**15
"""One block of threads holds a key for each."""
MAX_AGE = 2**18
"""In passes. Older experts rank alike, and only an empty slot goes before them."""
NONE = -1


class Access(Enum):
    DECODE = 0
    PROMPT = 1
    """It counts as no use, and what it fetches is evicted first. So a prompt, which needs most
    experts once, leaves those of the decodes in the cache."""
    AHEAD = 2
    """The same, for experts that no router has chosen yet."""


class CacheTables(NamedTuple):
    slot_of: Tensor
    """int32 [layers, experts], or `NONE`."""
    owners: Tensor
    """int32 [slots]: an index into `slot_of`, or `NONE`."""
    last_used: Tensor
    """int32 [slots]: the clock's value then. Only differences count, so it may wrap."""
    clock: Tensor
    """int32 [1]: the decode steps so far."""
    counts: Tensor
    """int64 [layers, 3]: hits, misses, and experts fetched ahead."""
    misses: Tensor
    """int32 [layers, 1 + 2 * experts]: how many the layer's last look-up had, and then each one's
    expert and slot."""

    @classmethod
    def empty(cls, slots: int, layers: int, experts: int, device: torch.device) -> CacheTables:
        def filled(value: int, *shape: int) -> Tensor:
            return torch.full(shape, value, dtype=torch.int32, device=device)

        return cls(
            slot_of=filled(NONE, layers, experts),
            owners=filled(NONE, slots),
            last_used=filled(0, slots),
            clock=filled(0, 1),
            counts=filled(0, layers, 3).long(),
            misses=filled(0, layers, 1 + 2 * experts),
        )

    @staticmethod
    def nbytes(slots: int, layers: int, experts: int) -> int:
        """With the list of all experts that a cache keeps for streaming."""
        return 8 * slots + layers * (12 * experts + 28) + 8 * experts + 4
