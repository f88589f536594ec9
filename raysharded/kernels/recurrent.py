"""What all kernels with a recurrent state have in common."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from torch import Tensor

MAX_DRAFT_TOKENS = 7
"""Of one request in one step. Each takes about 1% of a delta rule's state."""


@dataclass(eq=False)
class StateMetadata:
    """Where a step's sequences keep their recurrent state. Tensors are int32, per sequence."""

    query_starts: Tensor
    """And one more: its first token in this step. Padding has no tokens."""
    rows: Tensor
    first_positions: Tensor
    """A sequence that starts at 0 ignores what its row holds."""
    num_drafts: Tensor
    """Its last tokens, which do not change the state yet."""
    num_stepwise: int
    """How many leading sequences go token by token. Unless all do, each has just one."""
    longest_query: int

    def sequences(self) -> Iterator[tuple[slice, int, int, int]]:
        """Each one's tokens, row, first position and drafts. Asking waits for the device."""
        others = (each.tolist() for each in (self.rows, self.first_positions, self.num_drafts))
        for (first, stop), row, position, drafts in zip(
            pairwise(self.query_starts.tolist()), *others, strict=True
        ):
            if first < stop:
                yield slice(first, stop), row, position, drafts


class Conv(NamedTuple):
    """A depthwise causal convolution. Its history is [rows, reach + drafts, channels]: each
    sequence's last inputs, and then those of its draft tokens."""

    weight: Tensor
    """[taps, channels]"""
    dilation: int = 1
    silu: bool = True

    @property
    def reach(self) -> int:
        return (len(self.weight) - 1) * self.dilation
