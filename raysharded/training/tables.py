"""Read CSV and TSV. The header, which may follow a title, tells the separator."""

from __future__ import annotations

import csv
import io
import logging
import re
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from raysharded.errors import InputError, summary
from raysharded.training.fields import (
    CHAT_FIELDS,
    CONTENT_FIELDS,
    PREFERENCE_FIELDS,
    SHAPES,
    field_name,
)

log = logging.getLogger(__name__)

MAX_TITLE_LINES = 20

_SEPARATORS = ",;\t|"
_ONE_COLUMN = "\0"
"""The separator of a table that has none. No text file holds it."""
_BLANK = f' {_SEPARATORS}"\ufeff'
_FILLED_LINE = re.compile(rf"(?m)^[{_BLANK}]*[^{_BLANK}\n].*")
_LONGEST_HEADER = 2**16


class Header(NamedTuple):
    names: list[str]
    separator: str
    start: int
    """Its offset in the text."""
    line: str
    titles: list[str]
    """The lines above it that are not blank."""

    @property
    def is_padded(self) -> bool:
        """Whether the spaces after a separator belong to it, and not to the next cell."""
        return self.separator != "\t" and f"{self.separator} " in self.line


def find_header(text: str, columns: set[str]) -> Header | None:
    """The first line that names enough fields, or one of the `columns` that hold them."""
    found = list(islice(_FILLED_LINE.finditer(text), MAX_TITLE_LINES + 1))
    lines = [match[0][:_LONGEST_HEADER] for match in found]
    known, enough = CONTENT_FIELDS.union(PREFERENCE_FIELDS), {"text", "input_ids", *CHAT_FIELDS}

    def header_at(index: int) -> Header | None:
        headers = []
        for separator in (_ONE_COLUMN, *_SEPARATORS):
            names = _names(lines[index], separator)
            fields = (known | columns).intersection(names)
            # One name alone may be a cell under a header that we do not know, which is as wide.
            alone = not fields.isdisjoint(enough | columns) and not any(
                _width(_names(title, separator)) >= max(_width(names), 2)
                for title in lines[:index]
                if not title.startswith("#")
            )
            if len(fields) > 1 or alone:
                start = found[index].start()
                headers.append(Header(names, separator, start, lines[index], lines[:index]))
        return max(headers, key=lambda header: len(header.names), default=None)

    for index in range(len(lines)):
        if header := header_at(index):
            # A title such as "Conversations" would pass for the header of a single column.
            below = header_at(index + 1) if index + 1 < len(lines) else None
            return below if below and _width(header.names) == 1 < _width(below.names) else header
    return None


def _names(line: str, separator: str) -> list[str]:
    cells = csv.reader([line], delimiter=separator, skipinitialspace=True)
    return [field_name(cell) for cell in next(cells)]


def _width(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def table_rows(name: str, text: str, columns: set[str]) -> Iterator[tuple[int, dict[str, str]]]:
    """Each row, with the line on which it begins."""
    if (header := find_header(text, columns)) is None:
        if top := _FILLED_LINE.search(text):
            line = text.count("\n", 0, top.start()) + 1
            needs = f"those of --columns: {', '.join(sorted(columns))}" if columns else SHAPES
            raise InputError(
                f"{name}, line {line}: the header must name the columns, and {top[0]!r:.200} does "
                f"not. It needs {needs}."
            )
        return
    names, first = header.names, text.count("\n", 0, header.start) + 1
    for twice in sorted(n for n in CONTENT_FIELDS | columns if names.count(n) > 1):
        raise InputError(f"{name}, line {first}: two columns are called {twice}.")
    if header.titles:
        log.info("The header of %s is on line %d. The lines above it are left out.", name, first)
    named = max(place for place, column in enumerate(names, 1) if column)
    for line, cells in islice(_cells(name, text[header.start :], first, header), 1, None):
        if _is_blank(cells) or _repeats_header(cells, names):
            continue
        if len(cells) > len(names) and "".join(cells[named:]).strip():
            raise InputError(
                f"{name}, line {line}: {len(cells)} cells under {len(names)} columns. Put a cell "
                f"that holds {header.separator!r} in quotes."
            )
        yield line, dict(zip(names, cells, strict=False))


def _is_blank(cells: list[str]) -> bool:
    if len(cells) == 1:
        return not cells[0].strip(_BLANK)
    return not "".join(cells).strip(" \t\ufeff")


def _repeats_header(cells: list[str], names: list[str]) -> bool:
    """As where files were joined, each with its header and perhaps a byte-order mark."""
    if field_name(cells[0].strip('\ufeff"')) != names[0]:
        return False
    return list(map(field_name, cells[1:])) == names[1:]


def _cells(name: str, text: str, first: int, header: Header) -> Iterator[tuple[int, list[str]]]:
    # Tabs and single columns are often written with no quoting, unless the header shows some.
    if header.separator in ("\t", _ONE_COLUMN) and '"' not in header.line:
        text = _escape_stray_quotes(name, text, first, header)
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    reader = csv.reader(
        io.StringIO(text),
        delimiter=header.separator,
        skipinitialspace=header.is_padded,
        strict=True,
    )
    line = first
    try:
        for cells in reader:
            yield line, cells
            line = first + reader.line_num
    except csv.Error as error:
        raise InputError(
            f"{name}, line {line}: not valid CSV: {summary(error).replace(_ONE_COLUMN, ',')}. A "
            'cell that begins with " must end with one, and double those inside it.'
        ) from None


def _escape_stray_quotes(name: str, text: str, first: int, header: Header) -> str:
    """Quote the cells whose opening quote is text, so that `csv` joins no rows at it.

    `csv` alone cannot tell: it either takes every opening quote for quoting, or none.
    """
    inside, tabs = rf"[^{header.separator}\n]", len(header.names) - 1
    opening, to_the_end = rf'"(?<!{inside}")', rf'[^"]*(?:""[^"]*)*"(?!{inside})'
    # A writer that quotes cells leaves no quote outside them, and doubles those inside.
    has_strays = '"' in re.sub(opening + to_the_end, "", text)
    if not has_strays and re.search(rf'(?<={inside})""', text):
        return text
    needs_quotes = re.compile(r'["\n\t]' if tabs else r'["\n,]')

    def as_text(cells: str) -> str:
        return re.sub(f"{opening}{inside}*", lambda cell: _quoted(cell[0]), cells)

    def escape(cell: re.Match[str]) -> str:
        if not cell["quoted"] or (has_strays and not needs_quotes.search(cell[0][1:-1])):
            return _quoted(cell[0])
        if not (_may_be_rows(text, cell, tabs) if tabs else has_strays and "\n" in cell[0]):
            return cell[0]
        if tabs and has_strays:
            return as_text(cell[0])
        line = first + text.count("\n", 0, cell.start())
        last = line + cell[0].count("\n")
        raise InputError(
            f"{name}, line {line}: a quote here and one on line {last} may enclose one cell, or be "
            "text in separate cells. If they are text, quote those cells and double the quotes in "
            "them. If not, put the header's names in quotes to say so."
        )

    return re.sub(f"{opening}(?:(?P<quoted>{to_the_end})|{inside}*)", escape, text)


def _quoted(cell: str) -> str:
    return '"' + cell.replace('"', '""') + '"'


def _may_be_rows(text: str, cell: re.Match[str], tabs: int) -> bool:
    """Whether the lines of a quoted cell would be whole rows if its quotes were text."""
    if "\t" not in cell[0] and "\n" not in cell[0]:
        return False
    start, end = text.rfind("\n", 0, cell.start()) + 1, text.find("\n", cell.end())
    lines = [line for line in text[start : None if end < 0 else end].split("\n") if line.strip()]
    if len(lines) == 1:
        return lines[0].count("\t") == tabs
    # A line that is only indented by tabs, as in code, is no row.
    return all(line.count("\t") >= tabs for line in lines) and _width(lines[-1].split("\t")) > 1
