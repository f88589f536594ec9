"""Have weight files that another machine opened on this one."""

from __future__ import annotations

import os
from dataclasses import replace
from pathlib import Path

from raysharded.checkpoint.locate import Source
from raysharded.errors import InputError

_SAME_PATH = "A local model must be at the same path on every node."


def bring_here(source: Source, sizes: dict[str, int]) -> Source:
    """Where this node has the files. `sizes` names them, with what the other machine saw."""
    if source.on_hub:
        for file, size in sizes.items():
            path = source.download(file)
            _check(path, size, "Delete it, and it will be downloaded again.")
            source = replace(source, folder=path.parents[file.count("/")])
        return source
    for file, size in sizes.items():
        _check(source.folder / file, size, "Copy it again.")
    return source


def _check(path: Path, size: int, remedy: str) -> None:
    try:
        with path.open("rb") as file:
            found = os.fstat(file.fileno()).st_size
    except (FileNotFoundError, NotADirectoryError):
        absent = (
            f"{path} is missing" if path.parent.is_dir() else f"There is no folder {path.parent}"
        )
        raise InputError(f"{absent}. {_SAME_PATH}") from None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    if found != size:
        raise InputError(
            f"{path} has {found:,} bytes, but had {size:,} where the model was opened. {remedy}"
        )
