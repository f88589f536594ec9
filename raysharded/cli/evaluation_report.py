"""An evaluation's results, for a person to read."""

from __future__ import annotations

import json
import textwrap
from collections.abc import Callable, Iterator

from rich.cells import cell_len, set_cell_size

from raysharded.evaluation.questions import Reply
from raysharded.evaluation.scores import Evaluation, Sample, Scores
from raysharded.terminal import printable

_SHOWN_CHARACTERS = 400

_COLUMNS: dict[str, Callable[[Scores], str | None]] = {
    "loss": lambda own: None if own.loss is None else f"{own.loss:.4f}",
    "exact": lambda own: _share(own.exact, own.answers),
    "preferred": lambda own: _share(own.preferred, own.pairs),
    "improved": lambda own: _share(own.improved, own.pairs),
    "reward": lambda own: None if own.reward is None else f"{own.reward:.4f}",
}


def describe(evaluation: Evaluation) -> str:
    heading = f"{evaluation.model} ({evaluation.weights}), {evaluation.rows} row(s)"
    parts = [[heading], _table(evaluation.results), list(_notes(evaluation))]
    parts += (_sample(sample, evaluation.results) for sample in evaluation.samples)
    return printable("\n\n".join("\n".join(lines) for lines in parts if lines))


def _name(scores: Scores) -> str:
    return scores.adapter or "(base)"


def _share(count: int | None, total: int) -> str | None:
    return None if count is None else f"{count}/{total} {count / total:6.1%}"


def _table(results: list[Scores]) -> list[str]:
    """Nothing is shortened to fit a terminal, and a figure that no model has gets no column."""
    columns = [_padded(["", *map(_name, results)])]
    for title, cell in _COLUMNS.items():
        cells = [title, *(cell(own) or "" for own in results)]
        if any(cells[1:]):
            columns.append([text.rjust(max(map(len, cells))) for text in cells])
    if len(columns) == 1:
        return []
    if _formats_differ(results):
        columns.append(["format", *(", ".join(own.formats) for own in results)])
    return ["   ".join(row) for row in zip(*columns, strict=True)]


def _padded(texts: list[str]) -> list[str]:
    width = max(map(cell_len, texts))
    return [set_cell_size(text, width) for text in texts]


def _formats_differ(results: list[Scores]) -> bool:
    return any(own.formats != results[0].formats for own in results)


def _notes(evaluation: Evaluation) -> Iterator[str]:
    if not _table(evaluation.results):
        yield "Prompts alone have no loss, and no --reward scored an answer."
    if _formats_differ(evaluation.results):
        yield "The prompts differ: each is asked in the format that it was trained with."
    for own in evaluation.results:
        if own.trained_on:
            yield f"{_name(own)} was trained on other weights ({own.trained_on}). See --quantize."
        if own.unfinished:
            yield f"{_name(own)}: {own.unfinished} answer(s) were cut off. See --max-new-tokens."


def _sample(sample: Sample, results: list[Scores]) -> list[str]:
    rows = [("prompt", "", _shortened(sample.prompt, keep_end=True))]
    if sample.expected:
        rows.append(("expected", "", _shown(sample.expected)))
    marks = ["=" if own else "x" for own in sample.matches or ()] or [""] * len(results)
    for own, mark, answer in zip(results, marks, sample.answers, strict=True):
        rows.append((_name(own), mark, _shown(answer)))
    lines = [sample.where]
    for label, (_, mark, text) in zip(_padded([row[0] for row in rows]), rows, strict=True):
        margin = f"  {label} {mark:1} "
        lines.append(margin + textwrap.indent(text, " " * cell_len(margin)).lstrip(" "))
    return lines


def _shown(reply: Reply) -> str:
    calls = [
        f"{call['name']}({json.dumps(call['arguments'], ensure_ascii=False)})"
        for call in reply.tool_calls
    ]
    text = _shortened("\n".join(filter(None, [reply.text, *calls])))
    if not reply.finished:
        return f"{text} (cut off)" if text or not reply.reasoning else "(cut off while reasoning)"
    return text or "(empty)"


def _shortened(text: str, keep_end: bool = False) -> str:
    if len(text) <= _SHOWN_CHARACTERS:
        return text
    return "..." + text[-_SHOWN_CHARACTERS:] if keep_end else text[:_SHOWN_CHARACTERS] + "..."
