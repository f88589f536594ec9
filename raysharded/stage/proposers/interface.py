"""What the last stage asks of a source of draft tokens."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from raysharded.layers.context import PagedContext
from raysharded.stage.input_batch import InputBatch
from raysharded.stage.request_table import UnreadDrafts
from raysharded.stage.sampler import Sampled
from raysharded.stage.transfer import Marker

ReadDrafts = Callable[[], dict[int, list[int]]]
"""Gives the drafts, by index into the step's `sampled`. It is called when the device has finished
the step, and its new tokens have been added to the requests."""


@dataclass(frozen=True)
class DeviceDrafts:
    """`ReadDrafts` whose number is known beforehand. So the next step can be launched as soon as
    the sampler has finished, and take the drafts from the device."""

    sampled: Marker
    """After the step's sampler."""
    unread: dict[int, UnreadDrafts]
    read: ReadDrafts

    def __call__(self) -> dict[int, list[int]]:
        return self.read()


class Proposer(Protocol):
    def launch(
        self, batch: InputBatch, ctx: PagedContext, hidden: Tensor, sampled: Sampled | None
    ) -> ReadDrafts | None:
        """After every step's sampler, without waiting for the device. Each sampled sequence may get
        `batch.step.max_drafts` drafts. `ctx` may be padded, as a CUDA graph's is.

        None promises that there will be no drafts, so that the next step need not wait for this
        one. Its requests may then lack their last token at the next call.
        """
