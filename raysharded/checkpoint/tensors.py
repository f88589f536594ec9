"""The tensors of a checkpoint or an adapter, by name, over all of its files."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from raysharded.checkpoint.containers import Entry, read_entries, read_tensor
from raysharded.checkpoint.locate import Source, locate
from raysharded.errors import InputError

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


@dataclass(frozen=True)
class TensorFiles:
    source: Source
    entries: dict[str, Entry]

    @classmethod
    def open(cls, source: Source, files: list[str]) -> TensorFiles:
        """Download what is not here yet, and read the headers."""
        paths = [source.fetch(file) for file in files]
        return cls(source, {name: e for path in paths for name, e in read_entries(path).items()})

    def on_this_node(self) -> TensorFiles:
        """A hub model that another machine opened is fetched into this one's cache."""
        if self.source.on_hub and not self.source.folder.is_dir():
            return replace(self, source=locate(self.source.name, self.source.folder.name))
        return self

    def __contains__(self, name: str) -> bool:
        return name in self.entries

    def path(self, name: str) -> Path:
        return self.source.folder / self.entries[name].file

    def read(self, name: str, rows: slice | None = None) -> Tensor:
        entry = self.entries[name]
        part = entry if rows is None else entry.slice(rows.start, rows.stop)
        return read_tensor(self.source.fetch(entry.file), part)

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
