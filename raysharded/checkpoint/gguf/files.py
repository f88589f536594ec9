"""A GGUF model in one file or a split set, on this machine or on the hub."""

from __future__ import annotations

import logging
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

from raysharded.checkpoint.containers import Entry
from raysharded.checkpoint.discovery import with_sibling_shards
from raysharded.checkpoint.gguf.choices import base_name, find_gguf
from raysharded.checkpoint.gguf.header import Header, parse_header, read_header
from raysharded.checkpoint.gguf.model import config_of, entries_of
from raysharded.checkpoint.gguf.projectors import find_projectors
from raysharded.checkpoint.gguf.towers import TOWERS
from raysharded.checkpoint.locate import Source
from raysharded.checkpoint.ranges import in_parallel, read_span, sizes_on_hub
from raysharded.checkpoint.tensors import TensorFiles
from raysharded.errors import InputError
from raysharded.models.spec import ModelSpec

log = logging.getLogger(__name__)

_NOT_MODELS = {
    "mmproj": "a projector for images or sound, not a language model. Name the file beside it",
    "adapter": "a LoRA adapter, not a model. Name its base model; --adapter takes PEFT's format",
    "imatrix": "an importance matrix for llama.cpp's quantizer, not a model",
}


@dataclass(frozen=True)
class GgufFiles:
    source: Source
    header: Header
    """With the tensors of every part."""
    sizes: dict[str, int]
    """Of each part, in bytes."""

    @classmethod
    def open(cls, source: Source) -> Self | None:
        """None for a checkpoint of another kind. Files stay on the hub, if it serves ranges."""
        files = find_gguf(source)
        return cls._read(source, files) if files else None

    @classmethod
    def _read(cls, source: Source, files: list[str]) -> Self:
        absent = [file for file in files if not (source.folder / file).is_file()]
        if absent and not source.on_hub:
            raise InputError(
                f"{source.folder / absent[0]} is missing. The model is split into {len(files)} "
                "files, which must all be in that folder."
            )
        remote = sizes_on_hub(source, absent) if absent else {}
        if absent and not remote:
            log.info("The server gives only whole files, so %s is downloaded now.", absent[0])
        found = in_parallel(lambda file: _remote_header(source, file, remote[file]), remote)
        headers, sizes = dict(zip(remote, found, strict=True)), dict(remote)
        for file in files:
            if file not in remote:
                path = source.fetch(file)
                headers[file], sizes[file] = read_header(path, file), path.stat().st_size
        return cls(source, _merge([headers[file] for file in files]), sizes)

    def config(self) -> dict[str, Any]:
        """For transformers."""
        header = self.header
        is_projector = header.metadata.get("general.architecture") == "clip"
        kind = "mmproj" if is_projector else header.get("general.type", str, "model")
        if kind in _NOT_MODELS:
            raise InputError(f"{header.path} is {_NOT_MODELS[kind]}.")
        if not header.tensors:
            raise InputError(f"{header.path} has no tensors, so it is not a model.")
        return config_of(header)

    def tensor_files(self, spec: ModelSpec) -> TensorFiles:
        return self._with_entries(entries_of(self.header, spec))

    def projector(
        self, config: dict[str, Any], named: str | None = None
    ) -> tuple[dict[str, Any], TensorFiles] | None:
        """The config of this model with its vision tower, and the tower's tensors.

        None if it has no projector file. `named` is `--mmproj`.
        """
        kind = TOWERS[self.header.metadata["general.architecture"]]
        problems = []
        for source, file, is_meant in find_projectors(self.source, next(iter(self.sizes)), named):
            try:
                files = self._read(source, with_sibling_shards(file))
                tower = kind(files.header, self.header, config)
                found = tower.config(), files._with_entries(tower.entries())
            except InputError as error:
                problems.append(error)
                continue
            if is_meant or _name(files.header) == _name(self.header):
                log.info("The projector for images is %s.", files.header.path)
                return found
            doubt = f"{files.header.path} may be another model's projector: its name is different."
            problems.insert(0, InputError(f"{doubt} If it is this one's, name it in --mmproj."))
        if problems:
            raise problems[0]
        return None

    def _with_entries(self, entries: dict[str, Entry]) -> TensorFiles:
        in_parts = not all((self.source.folder / file).is_file() for file in self.sizes)
        return TensorFiles(self.source, entries, self.sizes, in_parts)


def _name(header: Header) -> str:
    return base_name(header.get("general.name", str, ""))


def _remote_header(source: Source, file: str, size: int) -> Header:
    return parse_header(source.folder / file, file, size, partial(_read_remote, source, file))


def _read_remote(source: Source, file: str, span: range) -> bytes:
    if (content := read_span(source, file, span)) is None:
        raise source.download_error(file, "the server sent other bytes than were asked for")
    return content


def _merge(parts: list[Header]) -> Header:
    """The first part has the model's metadata."""
    first = parts[0]
    for index, part in enumerate(parts):
        number, count = part.get("split.no", int, 0), part.get("split.count", int, 0) or 1
        if (number, count) != (index, len(parts)):
            raise InputError(
                f"{part.path} is part {number + 1} of {count}, which its name does not say. The "
                f"parts must keep their names, as in model-{number + 1:05}-of-{count:05}.gguf."
            )
    tensors = {name: info for part in parts for name, info in part.tensors.items()}
    listed = sum(len(part.tensors) for part in parts)
    if len(parts) > 1 and not len(tensors) == listed == first.get("split.tensors.count", int, 0):
        raise InputError(
            f"{first.path} and the parts beside it are not of one set: their tensors do not add "
            "up. Download or copy them again."
        )
    readers = {file: read for part in parts for file, read in part.readers.items()}
    return replace(first, tensors=tensors, readers=readers)
