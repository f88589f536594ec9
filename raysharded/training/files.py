"""Find a dataset's records, each with the line on which it begins."""

from __future__ import annotations

import csv
import io
import json
import logging
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from glob import escape
from pathlib import Path
from typing import Any, NamedTuple

from raysharded.config import FinetuneOptions, existing_path
from raysharded.errors import InputError, summary
from raysharded.text_files import read_text

log = logging.getLogger(__name__)

MAX_DATASET_BYTES = 2**30
MAX_JOB_BYTES = 128 * 2**20
"""Of a request that brings its records to a server."""
LEADING_FIELDS = (
    *("input_ids", "messages", "conversations", "conversation"),
    *("instruction", "prompt", "text"),
)
"""The first of these that a record has tells its shape."""
ANSWER_FIELDS = ("output", "completion", "response")

_JSON, _TABLES, _TEXTS = (".json", ".jsonl", ".ndjson"), (".csv", ".tsv"), (".txt", ".text", ".md")
_HUB_ID = re.compile(r"(\w[\w.-]*(?:/[\w.-]+)?)(?::([\w.-]+))?")
# A byte-order mark is left between rows when files are joined.
_BETWEEN_VALUES = re.compile(r"[\s,\ufeff]*")
_BEFORE_HEADER = re.compile(r'(?:(?:[ \t,;|"]*|"?sep=."?)\n)*')
_PIECES = {"line": r".+", "paragraph": r"(?m)(?:^[^\S\n]*\S.*\n?)+", "document": r"(?s).+"}


class Record(NamedTuple):
    where: str
    fields: Any


def numbered(rows: Iterable[Any], source: str = "The dataset") -> list[Record]:
    return [Record(f"{source}, row {number}", row) for number, row in enumerate(rows, 1)]


def read_dataset(options: FinetuneOptions, rows: Iterable[Any] | None = None) -> list[Record]:
    """The records of `options.dataset`, or the `rows` that a program gave instead."""
    if rows is not None:
        return numbered(rows)
    return read_records(str(options.dataset), options.split, options.sample_by)


def read_records(name: str, split: str = "train", sample_by: str = "line") -> list[Record]:
    suffix, path = Path(name).suffix.lower(), existing_path(name)
    if path and suffix == ".parquet":
        return _through_datasets(name, "a Parquet file", "parquet", data_files=escape(str(path)))
    if path and path.is_dir():
        return _through_datasets(name, "a folder", str(path), split=split)
    if not path and suffix not in (*_JSON, *_TABLES, *_TEXTS) and (hub := _HUB_ID.fullmatch(name)):
        return _through_datasets(name, "not a file here", hub[1], name=hub[2], split=split)
    text = read_text(name, MAX_DATASET_BYTES)
    # By content first, since people save JSON as .txt and CSV as anything.
    if suffix in _JSON or re.match(r'[\s\ufeff]*(\[\s*)?\{\s*"', text):
        found = _json_rows(name, text)
    elif suffix in _TABLES or set(_find_header(text)[0]) & {
        *ANSWER_FIELDS,
        "messages",
        "conversations",
    }:
        found = _table_rows(name, text)
    else:
        log.info("%s is plain text, with one example per %s. See --sample-by.", name, sample_by)
        found = _text_rows(text, sample_by)
    return [Record(f"{name}, line {line}", fields) for line, fields in found]


class _Lines:
    """Numbers the lines of rising offsets."""

    def __init__(self, text: str) -> None:
        self._text, self._offset, self._line = text, 0, 1

    def at(self, offset: int) -> int:
        self._line += self._text.count("\n", self._offset, offset)
        self._offset = offset
        return self._line


def _json_rows(name: str, text: str) -> Iterator[tuple[int, Any]]:
    """An array, or values one after another as in JSON Lines, or {"data": [...]}."""
    lines, decoder, in_array = _Lines(text), json.JSONDecoder(), False
    text, at = _unwrapped(text)
    while (at := _BETWEEN_VALUES.match(text, at).end()) < len(text):  # type: ignore[union-attr]
        if text[at] == ("]" if in_array else "["):
            in_array, at = not in_array, at + 1
            continue
        line = lines.at(at)
        try:
            value, at = decoder.raw_decode(text, at)
        except (ValueError, RecursionError) as error:
            raise InputError(f"{name}, line {line}: not valid JSON: {summary(error)}.") from None
        yield line, value
    if in_array:
        raise InputError(f"{name}, line {lines.at(at)}: the file ends before its array does.")


def _unwrapped(text: str) -> tuple[str, int]:
    """If the file is one object around its rows: the text up to their end, and their start."""
    if wrapper := re.match(r'\s*\{\s*"(?:data|rows|examples|train)"\s*:\s*(?=\[)', text):
        with suppress(ValueError, RecursionError):
            end = json.JSONDecoder().raw_decode(text, wrapper.end())[1]
            if not json.loads(f'{{"": 0{text[end:]}').keys() & LEADING_FIELDS:
                return text[:end], wrapper.end()
    return text, 0


def _find_header(text: str) -> tuple[list[str], dict[str, Any], int]:
    """The columns, if any is known; the settings for `csv`; and where the header begins."""
    start = _BEFORE_HEADER.match(text).end()  # type: ignore[union-attr]
    line = text[start : start + 2**16].partition("\n")[0]
    best: tuple[list[str], dict[str, Any], int] = ([], {}, start)
    for delimiter in ",;\t|":
        settings = {"delimiter": delimiter, "skipinitialspace": f"{delimiter} " in line}
        cells = next(csv.reader([line], **settings), [])  # type: ignore[arg-type]
        columns = [cell.strip().lower() for cell in cells]
        if set(columns) & set(LEADING_FIELDS) and len(columns) > len(best[0]):
            best = (columns, settings, start)
    return best


def _table_rows(name: str, text: str) -> Iterator[tuple[int, Any]]:
    columns, settings, start = _find_header(text)
    if not text[start:].strip():
        return
    first = _Lines(text).at(start)
    if not columns:
        raise InputError(
            f"{name}, line {first}: the header must name the columns, such as instruction, input "
            "and output; prompt and completion; messages; or text."
        )
    delimiter = settings["delimiter"]
    try:
        rows = _cells(name, text[start:], first, settings)
    except InputError:
        if delimiter != "\t" and len(columns) > 1:
            raise
        # Tabs and single columns are often written without quoting, so a quote is then text.
        rows = _cells(name, text[start:], first, settings | {"quoting": csv.QUOTE_NONE})
    for line, cells in rows:
        is_header = [cell.strip().lstrip("\ufeff").lower() for cell in cells] == columns
        if is_header or not "".join(cells).strip(" \t,;|\ufeff"):
            continue
        if len(columns) == 1:
            cells = [delimiter.join(cells)]
        if "".join(cells[len(columns) :]).strip():
            raise InputError(
                f"{name}, line {line}: {len(cells)} cells under {len(columns)} columns. Put a cell "
                f"that holds {delimiter!r} in quotes."
            )
        yield line, dict(zip(columns, cells, strict=False))


def _cells(
    name: str, text: str, first: int, settings: dict[str, Any]
) -> list[tuple[int, list[str]]]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_DATASET_BYTES))
    reader, line, rows = csv.reader(io.StringIO(text), strict=True, **settings), first, []
    try:
        for cells in reader:
            rows.append((line, cells))
            line = first + reader.line_num
    except csv.Error as error:
        raise InputError(f"{name}, line {line}: not valid CSV: {summary(error)}.") from None
    return rows


def _text_rows(text: str, sample_by: str) -> Iterator[tuple[int, Any]]:
    lines = _Lines(text)
    for piece in re.finditer(_PIECES[sample_by], text):
        if piece[0].strip():
            yield lines.at(piece.start()), {"text": piece[0].strip("\n")}


def _through_datasets(given: str, what: str, path: str, **settings: Any) -> list[Record]:
    try:
        from datasets import load_dataset
    except ImportError:
        raise InputError(
            f"{given} is {what}. For hub datasets, folders and Parquet, install "
            "raysharded[datasets]."
        ) from None
    try:
        dataset = load_dataset(path, **{"split": "train"} | settings)
    except Exception as error:
        raise InputError(
            f"{given} is {what}, and `datasets` cannot load it: {summary(error)}"
        ) from None
    if dataset.data.nbytes > MAX_DATASET_BYTES:
        raise InputError(f"{given} is larger than 1 GiB. Take a part, as in --split 'train[:5%]'.")
    return numbered(dataset, given)
