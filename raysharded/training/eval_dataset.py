"""A second dataset, which a run is validated on."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from raysharded.config import FinetuneOptions
from raysharded.errors import InputError
from raysharded.training.examples import Encoded, Encoder
from raysharded.training.files import Record, read_dataset
from raysharded.training.row_source import RowSource

log = logging.getLogger(__name__)


class EvalDataset(NamedTuple):
    name: str
    tokenize: Callable[[Encoder], Encoded]

    def encode(self, encoder: Encoder, training: Encoded) -> Encoded:
        encoded, cutoff = self.tokenize(encoder), encoder.reader.context
        if len(encoded.skipped) == encoded.rows:
            raise InputError(
                f"Nothing is left to validate on: no row of {self.name} can be used within the "
                f"--cutoff-len of {cutoff} tokens."
            )
        log.info(
            "Validating on the %d row(s) of %s, of which %d were cut and %d skipped.",
            *(encoded.rows, self.name, len(encoded.cut), len(encoded.skipped)),
        )
        trained_on = set(_row_hashes(training))
        if shared := sum(row in trained_on for row in _row_hashes(encoded)):
            log.warning("%d of those rows are trained on too, so they will look too good.", shared)
        return encoded


def read_eval_records(options: FinetuneOptions, rows: Iterable[Any] | None = None) -> list[Record]:
    """Those of `options.eval_dataset`, or the `rows` that a program gave instead."""
    if rows is None and options.eval_dataset is None:
        raise InputError("--eval-split goes with --eval-dataset, which may name --dataset again.")
    own = {"dataset": options.eval_dataset, "split": options.eval_split or options.split}
    records = read_dataset(options.model_copy(update=own), rows)
    if rows is None:
        return records
    return [Record(f"eval_dataset, row {n}", each.fields) for n, each in enumerate(records, 1)]


def open_eval_dataset(
    options: FinetuneOptions, rows: Iterable[Any] | None = None
) -> EvalDataset | None:
    if rows is None and not (options.eval_dataset or options.eval_split):
        return None
    source = RowSource(read_eval_records(options, rows), options)
    return EvalDataset(options.eval_dataset or "eval_dataset", source.tokenize)


def _row_hashes(encoded: Encoded) -> Iterable[bytes]:
    hashes, size = bytes(encoded.row_hashes), len(encoded.row_hashes) // encoded.rows
    return (hashes[start : start + size] for start in range(0, len(hashes), size))
