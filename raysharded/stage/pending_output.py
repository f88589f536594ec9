"""The last stage's output of a step that its device may still be running."""

from __future__ import annotations

from collections.abc import Callable

from raysharded.protocol import Feedback, ModelOutput
from raysharded.stage.input_batch import InputBatch
from raysharded.stage.proposers.interface import DeviceDrafts, ReadDrafts
from raysharded.stage.request_table import RequestTable, RunningRequest


class PendingOutput:
    """Reading it also gives the stage's requests their new tokens and drafts."""

    def __init__(
        self,
        batch: InputBatch,
        table: RequestTable,
        read_tokens: Callable[[], ModelOutput],
        read_drafts: ReadDrafts | None,
    ) -> None:
        self._batch, self._table = batch, table
        self._read_tokens, self._read_drafts = read_tokens, read_drafts
        self.is_plain = read_drafts is None and not batch.num_drafts.any()
        """Whether it gives each of its requests exactly one token, and no drafts."""

    def read(self) -> ModelOutput:
        """Once the device has finished the step."""
        output = self._record_tokens()
        output.drafts = self._read_drafts() if self._read_drafts else {}
        for index, drafts in output.drafts.items():
            request = self._sampled(index)
            if request.drafts or not request.unread_drafts:  # Or a step has taken them.
                request.drafts = drafts
            request.unread_drafts = None
        return output

    def read_ahead(self) -> bool:
        """Take the tokens while a drafter still runs. Tells whether they have come."""
        drafting = self._read_drafts
        if not (isinstance(drafting, DeviceDrafts) and drafting.sampled.is_reached()):
            return False
        self._record_tokens()
        for index, drafts in drafting.unread.items():
            request = self._sampled(index)
            request.drafts, request.unread_drafts = [0] * len(drafts.on_device), drafts
        return True

    def _record_tokens(self) -> ModelOutput:
        """The table takes a step's tokens only once."""
        output = self._read_tokens()
        self._table.record(self._batch.step.number, Feedback(output.tokens))
        return output

    def _sampled(self, index: int) -> RunningRequest:
        return self._batch.requests[self._batch.step.sampled[index]]
