"""Write a safetensors file header first. The library needs all its tensors in memory at once."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from raysharded.checkpoint.containers import SAFETENSORS_DTYPES

_DTYPE_NAMES = {dtype: name for name, dtype in SAFETENSORS_DTYPES.items()}


def lay_out(path: Path, tensors: Mapping[str, Tensor]) -> dict[str, int]:
    """Make the file, with a hole for tensors of these shapes and dtypes. Returns their offsets."""
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    starts, end = {}, 0
    # The widest come first, so that each is aligned.
    for name, tensor in sorted(tensors.items(), key=lambda item: -item[1].itemsize):
        starts[name], end = end, end + tensor.nbytes
        dtype, offsets = _DTYPE_NAMES[tensor.dtype], (starts[name], end)
        header[name] = {"dtype": dtype, "shape": tensor.shape, "data_offsets": offsets}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        first = file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(first + end)
    return {name: first + start for name, start in starts.items()}


def write_float32(
    path: Path, shapes: Mapping[str, tuple[int, ...]], arrays: Iterable[tuple[str, np.ndarray]]
) -> None:
    """The arrays come one at a time, in any order."""
    empty = {
        name: torch.empty(shape, dtype=torch.float32, device="meta")
        for name, shape in shapes.items()
    }
    offsets = lay_out(path, empty)
    with path.open("r+b") as file:
        for name, array in arrays:
            assert array.shape == shapes[name]
            file.seek(offsets.pop(name))
            file.write(np.ascontiguousarray(array, "<f4").data)
    assert not offsets
