"""Read hub datasets, folders and Parquet through `datasets`, which stores them in Arrow."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator
from typing import Any

from raysharded.errors import InputError, summary
from raysharded.terminal import format_bytes


def load(given: str, what: str, path: str, most_bytes: int, **settings: Any) -> Iterable[Any]:
    """`given` is the user's name for the dataset, and `what` says why it needs `datasets`."""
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
        cause = error.__cause__ or error  # It wraps what its readers raise.
        advice = ". Name its encoding with --encoding." * isinstance(cause, UnicodeDecodeError)
        raise InputError(
            f"{given} is {what}, and `datasets` cannot load it: {summary(cause)}{advice}"
        ) from None
    if dataset.data.nbytes > most_bytes:
        raise InputError(
            f"{given} is larger than {format_bytes(most_bytes)}. Take a part, as in --split "
            "'train[:5%]'."
        )
    return without_padding(dataset)


def without_padding(rows: Iterable[Any]) -> Iterable[Any]:
    """The rows of a `datasets` object as they were before Arrow. Any others stay as they are.

    Arrow gives each object in a column the keys of all the others, with null. A template would
    write those into tool calls and schemas.
    """
    datasets = sys.modules.get("datasets")
    kinds = tuple(getattr(datasets, name, ()) for name in ("Dataset", "IterableDataset"))
    if not isinstance(rows, kinds):
        return rows
    return _unpadded_rows(rows)


def _unpadded_rows(dataset: Any) -> Iterator[dict[str, Any]]:
    features = dataset.features or {}
    for batch in dataset.iter(batch_size=1024):  # Several times faster than row by row.
        columns = [
            [_unpadded(value, features.get(name)) for value in values]
            for name, values in batch.items()
        ]
        yield from (dict(zip(batch, row, strict=True)) for row in zip(*columns, strict=True))


def _unpadded(value: Any, feature: Any) -> Any:
    """`feature` is the value's type in `datasets`, or None where a dataset does not know it."""
    if type(feature).__name__ == "Json":  # Stored as text, so its nulls are the author's.
        return value
    if isinstance(value, dict):
        inner = feature if isinstance(feature, dict) else {}
        return {
            key: _unpadded(item, inner.get(key)) for key, item in value.items() if item is not None
        }
    if isinstance(value, list) and not set(map(type, value)).isdisjoint((dict, list)):
        return [_unpadded(item, getattr(feature, "feature", None)) for item in value]
    return value
