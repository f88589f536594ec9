"""Give a dataset's columns the names of the fields that they hold, as `--columns` says."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from typing import Any

from raysharded.errors import InputError
from raysharded.training.fields import (
    ANSWER_FIELDS,
    CHOSEN_FIELDS,
    CONTENT_FIELDS,
    KNOWN_FIELDS,
    LEADING_FIELDS,
    REJECTED_FIELDS,
    SYSTEM_FIELDS,
    field_name,
)


class ColumnMap:
    """From FIELD=COLUMN. A field without a column is left out."""

    def __init__(self, columns: Mapping[str, str]) -> None:
        named = {field_name(field): field_name(column) for field, column in columns.items()}
        for field in sorted(named.keys() - KNOWN_FIELDS):
            raise InputError(
                f"--columns takes FIELD=COLUMN, and {field!r:.40} is not a field, such as "
                "instruction, input, output, system, prompt, completion, messages, text, chosen or "
                "rejected."
            )
        self._sources = {field: column for field, column in named.items() if column}
        self._left_out = named.keys() - self._sources.keys()
        self._rivals = {field: _rivals(field) for field in self._sources}

    @property
    def columns(self) -> set[str]:
        """Those that hold a field."""
        return set(self._sources.values())

    def apply(self, row: Any) -> Any:
        if not isinstance(row, Mapping):
            return row
        values = {field_name(name): value for name, value in row.items()}
        mapped = {field: values[name] for field, name in self._sources.items() if name in values}
        dropped = self._left_out.union(self._sources.values() if mapped else ())
        dropped.update(*(self._rivals[field] for field in mapped))
        return {name: value for name, value in values.items() if name not in dropped} | mapped

    def check(self, rows: Iterable[Any]) -> None:
        """Raises if no row has a column that was named."""
        found: dict[str, None] = {}
        for row in rows:
            if isinstance(row, Mapping):
                found |= dict.fromkeys(map(field_name, row))
            if found.keys() >= self.columns:
                return
        if found:
            raise InputError(
                f"--columns names {min(self.columns - found.keys())!r:.40}, which the dataset "
                f"does not have. It has {', '.join(map(repr, found)):.200}."
            )


def _rivals(field: str) -> Collection[str]:
    """The fields that would be read instead of this one, or would contradict it."""
    if field == "text":
        return CONTENT_FIELDS
    if field in (*LEADING_FIELDS, "question", "query"):
        return LEADING_FIELDS
    synonyms = (ANSWER_FIELDS, SYSTEM_FIELDS, CHOSEN_FIELDS, REJECTED_FIELDS)
    return next((names for names in synonyms if field in names), ())
