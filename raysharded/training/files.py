"""Find a dataset's records, each with the line on which it begins."""

from __future__ import annotations

import json
import logging
import re
from collections.abc import Iterable, Iterator
from glob import escape
from pathlib import Path
from typing import Any, NamedTuple

from raysharded.config import FinetuneOptions, existing_path
from raysharded.errors import InputError, summary
from raysharded.text_files import read_text
from raysharded.training import arrow, tables
from raysharded.training.columns import ColumnMap
from raysharded.training.fields import ANSWER_FIELDS, CHAT_FIELDS, CONTENT_FIELDS, field_name

log = logging.getLogger(__name__)

MAX_DATASET_BYTES = 2**30
MAX_JOB_BYTES = 128 * 2**20
"""The size limit of a request that sends its records to a server."""

_JSON, _TABLES = (".json", ".jsonl", ".ndjson"), (".csv", ".tsv", ".tab")
_TEXTS = (".txt", ".text", ".md")
_HUB_ID = re.compile(r"(\w[\w.-]*(?:/[\w.-]+)?)(?::([\w.-]+))?")
_JSON_START = re.compile(r'[\s\ufeff]*(\[\s*)?\{\s*"')
# A byte-order mark is left between rows when files are joined.
_BETWEEN_ROWS = re.compile(r"[\s,\[\]\ufeff]*")
_CODE_FENCE = re.compile(r"(?s)```\w*(\n.*\n)```\s*")
"""Left around rows that a chat model wrote."""
_WRAPPERS = ("data", "train", "rows", "examples")
_PIECES = {"line": r".+", "paragraph": r"(?m)(?:^[^\S\n]*\S.*\n?)+", "document": r"(?s).+"}


class Record(NamedTuple):
    where: str
    fields: Any


def numbered(rows: Iterable[Any], source: str = "The dataset") -> list[Record]:
    return [Record(f"{source}, row {number}", row) for number, row in enumerate(rows, 1)]


def read_dataset(options: FinetuneOptions, rows: Iterable[Any] | None = None) -> list[Record]:
    """The records of `options.dataset`, or the `rows` that a program gave instead."""
    columns = ColumnMap(options.columns)
    if rows is None:
        records = _read(str(options.dataset), options, columns.columns)
    else:
        records = numbered(arrow.without_padding(rows))
    if not options.columns:
        return records
    columns.check(record.fields for record in records)
    return [Record(where, columns.apply(fields)) for where, fields in records]


def _read(name: str, options: FinetuneOptions, columns: set[str]) -> list[Record]:
    suffix, path = Path(name).suffix.lower(), existing_path(name)

    def loaded(what: str, source: str, **settings: Any) -> list[Record]:
        return numbered(arrow.load(name, what, source, MAX_DATASET_BYTES, **settings), name)

    if path and suffix == ".parquet":
        return loaded("a Parquet file", "parquet", data_files=escape(str(path)))
    settings = {"split": options.split} | (
        {"encoding": options.encoding} if options.encoding else {}
    )
    if path and path.is_dir():
        return loaded("a folder", str(path), **settings)
    if not path and suffix not in (*_JSON, *_TABLES, *_TEXTS) and (hub := _HUB_ID.fullmatch(name)):
        return loaded("not a file here", hub[1], name=hub[2], **settings)
    text = read_text(name, MAX_DATASET_BYTES, options.encoding)
    if suffix in (*_JSON, *_TABLES) and (fenced := _CODE_FENCE.fullmatch(text)):
        text = fenced[1]
    # By content too, since people save JSON as .txt and CSV as anything.
    if suffix in _JSON or _JSON_START.match(text):
        return _json_records(name, text, columns)
    if suffix in _TABLES or columns or _is_table(text):
        return _at_lines(name, tables.table_rows(name, text, columns))
    log.info("%s is plain text, with one example per %s. See --sample-by.", name, options.sample_by)
    return _at_lines(name, _text_rows(text, options.sample_by))


def _at_lines(name: str, rows: Iterable[tuple[int, Any]]) -> list[Record]:
    return [Record(f"{name}, line {line}", fields) for line, fields in rows]


def _is_table(text: str) -> bool:
    """For a file whose suffix does not say. Prose and Markdown may name fields too."""
    header = tables.find_header(text, set())
    if header is None or header.line.startswith("|"):
        return False
    if header.is_padded and any("_" in name for name in set(header.names) - CONTENT_FIELDS):
        return False  # Several words between commas.
    if len(header.names) == 1 and header.titles:
        return False
    return not {*ANSWER_FIELDS, *CHAT_FIELDS[:2], "rejected"}.isdisjoint(header.names)


def _json_records(name: str, text: str, columns: set[str]) -> list[Record]:
    records = _at_lines(name, _json_rows(name, text))
    whole = records[0].fields if len(records) == 1 else None
    if isinstance(whole, dict) and (CONTENT_FIELDS | columns).isdisjoint(map(field_name, whole)):
        for key in _WRAPPERS:
            if isinstance(whole.get(key), list):
                return numbered(whole[key], name)
    return records


def _json_rows(name: str, text: str) -> Iterator[tuple[int, Any]]:
    """Values one after another, in an array or not. Each is decoded alone to know its line."""
    decode, line, start, end = json.JSONDecoder().raw_decode, 1, 0, 0
    is_open = False
    while True:
        between = _BETWEEN_ROWS.match(text, end)[0]  # type: ignore[index]
        if "[" in between or "]" in between:
            is_open = between.rfind("[") > between.rfind("]")
        line += text.count("\n", start, start := end + len(between))
        if start == len(text):
            break
        try:
            value, end = decode(text, start)
        except (ValueError, RecursionError) as error:
            raise InputError(f"{name}, line {line}: not valid JSON: {summary(error)}.") from None
        yield line, value
    if is_open:
        raise InputError(f"{name}, line {line}: the file ends before its array does.")


def _text_rows(text: str, sample_by: str) -> Iterator[tuple[int, Any]]:
    line, start = 1, 0
    for piece in re.finditer(_PIECES[sample_by], text):
        line += text.count("\n", start, start := piece.start())
        if piece[0].strip():
            yield line, {"text": piece[0].strip("\n")}
