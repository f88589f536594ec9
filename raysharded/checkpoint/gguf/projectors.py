"""Which files may be a GGUF model's projector, judged by their names and places."""

from __future__ import annotations

import re
from pathlib import PurePosixPath
from typing import NamedTuple

from raysharded.checkpoint.gguf.choices import base_name, is_quantization, model_names
from raysharded.checkpoint.locate import Source
from raysharded.config import existing_path
from raysharded.errors import InputError


class Candidate(NamedTuple):
    source: Source
    file: str
    is_meant: bool
    """Whether it was named, is named after the model, or has no other model near it."""


def find_projectors(source: Source, model: str, named: str | None) -> list[Candidate]:
    """The best first. `model` is a file of the model's in `source`."""
    if named:
        return [_named(source, named)]
    if not source.on_hub and is_quantization(source.folder.name):
        # Publishers give a split model a folder of its own, below the projectors.
        above = source.folder.parent
        source, model = Source(str(above), above), f"{source.folder.name}/{model}"
    sizes, own_name = source.sizes(".gguf"), base_name(model)
    is_alone = model_names(source, sizes) <= {own_name}

    def is_candidate(file: str) -> bool:
        path = PurePosixPath(file)
        is_near = source.on_hub or path.parent in PurePosixPath(model).parents
        return is_near and "mmproj" in path.name.lower() and not path.name.startswith(".")

    def rank(file: str) -> tuple[object, ...]:
        """The most exact of those that are here. To download, 16 bits are enough."""
        is_absent = not (source.folder / file).is_file()
        is_wasteful = is_absent and bool(re.search("fp?32", file.lower()))
        is_apart = PurePosixPath(file).parent != PurePosixPath(model).parent
        return base_name(file) != own_name, is_apart, is_absent, is_wasteful, -sizes[file], file

    files = sorted(filter(is_candidate, sizes), key=rank)
    return [Candidate(source, file, is_alone or base_name(file) == own_name) for file in files]


def _named(source: Source, named: str) -> Candidate:
    if (path := existing_path(named)) and path.is_file():
        return Candidate(Source(named, path.parent.resolve()), path.name, is_meant=True)
    if named not in source.sizes(".gguf"):
        raise InputError(
            f"There is no file {named}. Give --mmproj a path, or the name of a file in the model's "
            "folder or repository."
        )
    return Candidate(source, named, is_meant=True)
