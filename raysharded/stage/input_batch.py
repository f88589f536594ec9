"""A step as one stage sees it, once its tokens are exact."""

from __future__ import annotations

import numpy as np

from raysharded.protocol import SchedulerOutput, StageInput
from raysharded.stage.request_table import RunningRequest, UnreadDrafts


class InputBatch:
    def __init__(
        self, step: SchedulerOutput, requests: list[RunningRequest], given: StageInput
    ) -> None:
        self.step, self.requests, self.input = step, requests, given
        self.rows = step.spans[0]
        self.starts, self.lengths, self.num_drafts = given.spans
        self.ends = self.lengths.cumsum()
        """Per sequence: where its tokens end among the step's."""
        self.owners = np.arange(len(requests)).repeat(self.lengths)
        """Per token: its sequence."""
        firsts = self.starts + self.lengths - self.ends
        self.positions = np.arange(len(self.token_ids)) + firsts[self.owners]
        self.adapters = {request.adapter for request in requests} - {0}
        self.num_unread = 0
        """How many leading tokens are only on the device, as the sampler left them."""
        self.unread_drafts: list[tuple[slice, UnreadDrafts]] = []
        """The draft tokens that are only on the device, with their places among the step's."""

    @property
    def token_ids(self) -> np.ndarray:
        return self.input.token_ids

    @property
    def num_tokens(self) -> int:
        return len(self.token_ids)

    @property
    def num_single(self) -> int:
        """How many leading sequences have one token."""
        return int((self.lengths == 1).cumprod().sum())

    def find_unread_drafts(self) -> None:
        for request, end, count in zip(
            self.requests, self.ends.tolist(), self.num_drafts.tolist(), strict=True
        ):
            if count and (drafts := request.unread_drafts):
                own = UnreadDrafts(drafts.on_device[:count], drafts.on_host[:count])
                self.unread_drafts.append((slice(end - count, end), own))

    def read_drafts(self) -> None:
        """Once the step before has finished."""
        for place, drafts in self.unread_drafts:
            self.token_ids[place] = drafts.on_host.numpy()

    def sampled_tokens(self) -> np.ndarray | slice:
        """The tokens whose logits the sampler needs: each sampled sequence's last, and drafts."""
        if len(self.requests) == self.step.num_decodes:
            return slice(self.num_tokens)
        return self.ends[self.step.sampled] - 1  # A step with a prompt has no drafts.

    def exact_positions(self, scheduled: np.ndarray) -> np.ndarray:
        """From positions that the coordinator gave for each token, by its upper bounds."""
        _, starts, lengths = self.step.spans
        skipped = (lengths.cumsum() - lengths) - (self.ends - self.lengths)
        own = scheduled[np.arange(self.num_tokens) + skipped[self.owners]]
        return (own.T + (self.starts - starts)[self.owners]).T.astype(np.int32, order="C")
