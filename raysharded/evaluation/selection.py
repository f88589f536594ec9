"""Choose the rows, so that all models are measured on the same ones."""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from raysharded.config import TrainOptions
from raysharded.errors import InputError
from raysharded.evaluation.candidates import Candidate
from raysharded.evaluation.cases import Case, CaseReader
from raysharded.terminal import OnProgress
from raysharded.training.batches import hold_out

log = logging.getLogger(__name__)


class _Choice(NamedTuple):
    row: Any
    held: list[int] | None = None
    """Which of its examples training held out, if it learned the others."""
    items: int = 0


def select_cases(
    rows: Sequence[Any],
    candidates: Sequence[Candidate],
    options: TrainOptions,
    limit: int | None,
    on_progress: OnProgress,
) -> list[list[Case]]:
    """By candidate, and then by row."""
    readers = {each.reader: CaseReader(each.reader, options) for each in candidates}
    chosen = [_Choice(row) for row in rows]
    if options.val_set_size:
        trained = next((each for each in candidates if each.adapter), candidates[0])
        chosen = _held_out(rows, readers[trained.reader], options, on_progress)
    chosen, kept, skipped = chosen[:limit], list[list[Case]](), defaultdict[str, list[str]](list)
    for done, choice in enumerate(chosen, 1):
        by_format = {key: _read(reader, choice) for key, reader in readers.items()}
        cases = [own for each in candidates if isinstance(own := by_format[each.reader], Case)]
        if causes := [own for own in by_format.values() if isinstance(own, str)]:
            skipped[causes[0]].append(choice.row.where)
        elif all(case.question for case in cases):
            kept.append(cases)
        else:
            kept.append([replace(case, question=None) for case in cases])
        on_progress(done, len(chosen))
    _report(kept, skipped, candidates[0].reader.context)
    return [list(own) for own in zip(*kept, strict=True)]


def _held_out(
    rows: Sequence[Any], reader: CaseReader, options: TrainOptions, on_progress: OnProgress
) -> list[_Choice]:
    """Training splits examples, of which a row may give several."""
    counts = []
    for row in rows:
        counts.append(reader.count_items(row))
        on_progress(len(counts), len(rows))
    items = [(index, place) for index, count in enumerate(counts) for place in range(count)]
    places = defaultdict(list)
    for index, place in hold_out(items, options.val_set_size, options.seed)[1]:
        places[index].append(place)
    return [
        _Choice(rows[index], held if len(held) < counts[index] else None, counts[index])
        for index, held in places.items()
    ]


def _read(reader: CaseReader, choice: _Choice) -> Case | str:
    case = reader.read(choice.row)
    if isinstance(case, str) or choice.held is None:
        return case
    if len(case.examples) != choice.items:
        return "turns of which only some were held out"
    question = case.question if choice.items - 1 in choice.held else None
    return replace(case, examples=[case.examples[at] for at in choice.held], question=question)


def _report(kept: list[list[Case]], skipped: dict[str, list[str]], cutoff: int) -> None:
    if not kept:
        raise InputError(f"Nothing is left to evaluate: every row has {', or '.join(skipped)}.")
    for why, rows in skipped.items():
        log.warning("%d row(s) were skipped for %s. The first: %s.", len(rows), why, rows[0])
    if cut := [cases[0] for cases in kept if any(case.cut for case in cases)]:
        log.warning(
            "%d row(s) were cut to the --cutoff-len of %d tokens%s. The first: %s.",
            *(len(cut), cutoff, "" if cut[0].question else ", and count only in the loss"),
            cut[0].row.where,
        )
