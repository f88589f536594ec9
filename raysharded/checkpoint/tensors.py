"""The tensors of a checkpoint or an adapter, by name, over all of its files."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch
from torch import Tensor

from raysharded.checkpoint.containers import (
    Entry,
    entries_from_header,
    header_size,
    read_entries,
    read_tensor,
    tensor_from_bytes,
)
from raysharded.checkpoint.locate import Source
from raysharded.checkpoint.node import bring_here
from raysharded.checkpoint.ranges import in_parallel, read_span, read_spans, sizes_on_hub
from raysharded.errors import InputError
from raysharded.models.spec import ModelSpec

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
INTEGERS = (torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
_USUAL_HEADER_BYTES = 2**15


@dataclass(frozen=True)
class TensorFiles:
    source: Source
    entries: dict[str, Entry]
    sizes: dict[str, int]
    """Of each file, in bytes."""
    in_parts: bool = False
    """Whether files that are not in the cache are read where they are, on the hub."""
    prefetched: dict[tuple[str, range], bytes] = field(default_factory=dict, repr=False)

    @classmethod
    def open(cls, source: Source, files: list[str], download: bool = True) -> TensorFiles:
        """Read the headers. Without `download`, only what cannot be read in parts is fetched."""
        in_parts = source.on_hub and not download
        absent = [file for file in files if in_parts and not (source.folder / file).is_file()]
        sizes = sizes_on_hub(source, absent) if absent else {}
        found = in_parallel(lambda file: _remote_header(source, file, sizes[file]), sizes)
        headers = {file: header for file, header in zip(sizes, found, strict=True) if header}
        paths = {file: source.fetch(file) for file in files if file not in headers}
        entries: dict[str, Entry] = {}
        for file in files:
            if file in headers:
                entries |= entries_from_header(source.folder / file, headers[file], sizes[file])
            else:
                entries |= read_entries(paths[file])
                sizes[file] = paths[file].stat().st_size
        return cls(source, entries, sizes, in_parts=bool(headers))

    def fetch_for(self, spec: ModelSpec, layers: range) -> TensorFiles:
        """Have the files that a stage with these layers loads on this node, and no others."""
        tensors = {each.name for each in spec.tensors(layers)}
        linears = {*spec.matrix_shapes(layers)}
        linears |= {each.matrix_name for each in spec.tensors(layers) if len(each.shape) == 2}
        if spec.tied and layers.start == 0:  # The embedding serves as its head.
            linears.discard(spec.lm_head)
        names = (
            name
            for name in self.entries
            if name in tensors or (linear_of(name) in linears and not name.endswith(".bias"))
        )
        return self.fetch_tensors(names)

    def of_matrix(self, matrix: str) -> TensorFiles:
        """With only the tensors that hold it."""
        own = {name: entry for name, entry in self.entries.items() if linear_of(name) == matrix}
        return replace(self, entries=own)

    def fetch_tensors(self, names: Iterable[str]) -> TensorFiles:
        return self._fetch({piece.file for name in names for piece in self.entries[name].stored()})

    def fetch_all(self) -> TensorFiles:
        return self._fetch(self.sizes) if self.in_parts else self

    def _fetch(self, files: Iterable[str]) -> TensorFiles:
        source = bring_here(self.source, {file: self.sizes[file] for file in sorted(files)})
        return replace(self, source=source, in_parts=False)

    def prefetch(self, names: Iterable[str]) -> TensorFiles:
        """A copy that holds those of the tensors that are on the hub, asked for side by side."""
        remote = set(filter(self._is_remote, self.sizes))
        stored = (piece for name in names for piece in self.entries[name].stored())
        spans = [(entry.file, entry.extent) for entry in stored if entry.file in remote]
        return replace(self, prefetched=read_spans(self.source, spans))

    def _is_remote(self, file: str) -> bool:
        return self.in_parts and not (self.source.folder / file).is_file()

    def __contains__(self, name: str) -> bool:
        return name in self.entries

    def path(self, name: str) -> Path:
        return self.source.folder / self.entries[name].file

    def read(self, name: str, rows: slice | None = None) -> Tensor:
        entry = self.entries[name]
        return (entry if rows is None else entry.slice(rows.start, rows.stop)).assemble(self._read)

    def _read(self, entry: Entry) -> Tensor:
        if self._is_remote(entry.file) and (content := self._remote_bytes(entry)) is not None:
            return tensor_from_bytes(entry, content)
        return read_tensor(self.source.fetch(entry.file), entry)

    def _remote_bytes(self, entry: Entry) -> bytes | None:
        if not entry.extent:
            return b""
        place = (entry.file, entry.extent)
        return self.prefetched.get(place) or read_span(self.source, *place)

    def entry(self, name: str) -> Entry:
        if name not in self.entries:
            files = {entry.file for entry in self.entries.values()}
            where = self.source.folder / files.pop() if len(files) == 1 else self.source.name
            raise InputError(
                f"The weights in {where} lack {name}. They must be complete, and for the model "
                "that the config describes."
            )
        return self.entries[name]

    def expect(
        self, name: str, shape: tuple[int, ...], dtypes: Collection[torch.dtype] = FLOATS
    ) -> Entry:
        entry = self.entry(name)
        if entry.dtype not in dtypes:
            kind = str(entry.dtype).removeprefix("torch.")
            raise InputError(f"{self.path(name)} stores {name} as {kind}, which is not supported.")
        if entry.shape != shape:
            raise self.misfit(name, list(shape))
        return entry

    def misfit(self, name: str, implied: object) -> InputError:
        return InputError(
            f"{self.path(name)} stores {name} as {list(self.entries[name].shape)}, but the config "
            f"implies {implied}. The weights belong to another model."
        )


def linear_of(tensor: str) -> str:
    """bitsandbytes names its tables as parts of the weight."""
    module, found, _ = tensor.partition(".weight.")
    return module if found else tensor.rpartition(".")[0]


def _remote_header(source: Source, file: str, file_size: int) -> bytes | None:
    """None for a file that must be downloaded to be read."""
    start = read_span(source, file, range(min(_USUAL_HEADER_BYTES, file_size)))
    if start is None or (size := header_size(start)) is None:
        return None
    size = min(size, file_size)
    return start[:size] if size <= len(start) else read_span(source, file, range(size))
