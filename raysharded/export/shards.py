"""Sharded safetensors files that are laid out first, and then filled in any order.

The library's writer needs a whole shard in memory.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from raysharded.checkpoint.containers import Entry, Joined, read_tensor
from raysharded.checkpoint.safetensors_writer import lay_out
from raysharded.folders import write_json

SHARD_BYTES = 5 * 10**9
"""A larger tensor has a shard of its own."""


def whole(name: str, tensor: Tensor) -> Entry:
    """A place for `Shards.write`. Its `file` is the tensor's name, which its views keep."""
    strides = torch.empty(tensor.shape, device="meta").stride()
    return Entry(name, tensor.dtype, tuple(tensor.shape), strides, 0)


class Shards:
    def __init__(self, folder: Path, tensors: Mapping[str, Tensor]) -> None:
        """`tensors` give only the shapes and dtypes."""
        self._folder, self._entries = folder, dict[str, Entry]()
        self.written_bytes, self.total_bytes = 0, sum(each.nbytes for each in tensors.values())
        shards, size = [dict[str, Tensor]()], 0
        for name, tensor in tensors.items():
            if size and size + tensor.nbytes > SHARD_BYTES:
                shards, size = [*shards, {}], 0
            shards[-1][name], size = tensor, size + tensor.nbytes
        if len(shards) == 1:
            self._create("model.safetensors", shards[0])
            return
        for number, shard in enumerate(shards, 1):
            self._create(f"model-{number:05}-of-{len(shards):05}.safetensors", shard)
        files = {name: self._entries[name].file for name in tensors}
        index = {"metadata": {"total_size": self.total_bytes}, "weight_map": files}
        write_json(folder / "model.safetensors.index.json", index)

    def _create(self, file: str, tensors: dict[str, Tensor]) -> None:
        offsets = lay_out(self._folder / file, tensors)
        for name, tensor in tensors.items():
            self._entries[name] = replace(whole(file, tensor), offset=offsets[name])

    def dtype_of(self, place: Entry) -> torch.dtype:
        return self._entries[place.stored()[0].file].dtype

    def write(self, place: Entry, values: Tensor) -> None:
        """`place` is a view of what `whole` gave, for tensors of any dtype."""
        if isinstance(place, Joined):
            parts = values.split([piece.shape[place.dim] for piece in place.pieces], place.dim)
            for piece, part in zip(place.pieces, parts, strict=True):
                self.write(piece, part)
            return
        tensor = self._entries[place.file]
        offset = tensor.offset + place.offset // place.dtype.itemsize * tensor.dtype.itemsize
        path = self._folder / tensor.file
        if place.span == values.numel():
            flat = torch.empty(place.span, dtype=tensor.dtype)
        else:  # Other values lie between these.
            flat = read_tensor(path, Entry(tensor.file, tensor.dtype, (place.span,), (1,), offset))
        flat.as_strided(place.shape, place.strides).copy_(values)
        with path.open("r+b") as stream:
            stream.seek(offset)
            stream.write(flat.view(torch.uint8).numpy().data)
        self.written_bytes += values.numel() * tensor.dtype.itemsize
