"""A dataset's records, which become rows once it is known what the run optimizes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from raysharded.config import TrainOptions
from raysharded.terminal import OnProgress
from raysharded.training.examples import Encoded, Encoder
from raysharded.training.files import Record
from raysharded.training.parallel import encode_rows
from raysharded.training.preferences import check_preferences
from raysharded.training.prompt_rows import check_prompts
from raysharded.training.rows import check_rows

READERS: dict[str, Callable[[list[Record]], list[Any]]] = {
    "sft": check_rows,
    "dpo": check_preferences,
    "grpo": check_prompts,
}
"""By objective: what gives its encoder's rows, and raises for a bad record with its location.
Like the encoders, they run in a server's workers, which do not import PyTorch."""


class RowSource:
    def __init__(self, records: list[Record], stated: TrainOptions) -> None:
        """Raises for a bad row at once, unless the objective is that of a checkpoint."""
        self.records = records
        self._rows: dict[str, list[Any]] = {}
        if "objective" in stated.stated or not stated.resume:
            self._read(stated.objective)

    def tokenize(self, encoder: Encoder, on_progress: OnProgress | None = None) -> Encoded:
        return encode_rows(encoder, self._read(encoder.options.objective), on_progress)

    def encode(self, encoder: Encoder) -> Encoded:
        """Like `tokenize`, but it starts no processes."""
        return encoder.encode(self._read(encoder.options.objective))

    def _read(self, objective: str) -> list[Any]:
        if objective not in self._rows:
            self._rows[objective] = READERS[objective](self.records)
        return self._rows[objective]
