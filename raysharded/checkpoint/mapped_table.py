"""A table that stays in the checkpoint's files, of which each step reads the rows that it needs.

Those rows go through their format's own reader as a small matrix, so they have exactly the values
of a table that was loaded.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from raysharded.checkpoint.formats.base import Format, Matrix
from raysharded.checkpoint.formats.compressed_tensors import CompressedTensors
from raysharded.checkpoint.formats.fp8 import Fp8
from raysharded.checkpoint.row_reader import RowReader
from raysharded.checkpoint.tensors import TensorFiles
from raysharded.errors import InputError
from raysharded.layers.weights import TensorSpec

_CHUNK_ROWS = 4096
"""Read at once. It bounds the scratch, and the pages that must stay cached until they are used."""
_CPU = torch.device("cpu")


class MappedTable:
    def __init__(
        self, files: TensorFiles, spec: TensorSpec, stored: Format, dtype: torch.dtype
    ) -> None:
        files, (outputs, inputs) = files.of_matrix(spec.matrix_name), spec.shape
        matrix = Matrix(files, spec.matrix_name, outputs, inputs)
        names = {x: f"{matrix.name}.{x}" for x in stored.suffixes if matrix.has(x)}
        if not stored.is_by_row:
            raise matrix.refusal(
                next(iter(names)),
                f"is in a {stored.title} layout whose rows cannot be read from disk one by one. "
                "Give the stage more host memory, or use another checkpoint",
            )
        shares = {outputs: 1}  # By a tensor's length: the table's rows that share one of its own.
        if isinstance(stored, Fp8 | CompressedTensors) and stored.block_rows < outputs:
            shares[-(-outputs // stored.block_rows)] = stored.block_rows
            stored = replace(stored, block_rows=1)  # Each row is read with its block's scales.
        self._matrix, self._stored, self._dtype = matrix, stored, dtype
        self._order = stored.read_order(matrix).int() if stored.order else None
        self._readers: dict[str, tuple[RowReader, int]] = {}
        self._constants: dict[str, Tensor] = {}
        for suffix, name in names.items():
            shape = files.entries[name].shape
            if shape and shape[0] in shares and suffix not in stored.inspected:
                self._readers[name] = RowReader(files, name), shares[shape[0]]
            else:
                self._constants[name] = files.read(name)
        self._largest = max(self._readers, key=lambda name: _nbytes(files, name))

    def __call__(self, rows: Tensor) -> Tensor:
        distinct, places = np.unique(rows.numpy(), return_inverse=True)
        values = torch.empty(len(distinct), self._matrix.inputs, dtype=self._dtype)
        for start in range(0, len(distinct), _CHUNK_ROWS):
            chunk = distinct[start : start + _CHUNK_ROWS]
            try:
                values[start : start + _CHUNK_ROWS] = self._read(chunk)
            except InputError:
                self._blame_shard(chunk)
                raise
        return values.index_select(0, torch.from_numpy(places))

    def _blame_shard(self, rows: np.ndarray) -> None:
        """An error names the file of the first row, so read them again a shard at a time."""
        pieces = self._readers[self._largest][0].pieces(rows)
        for piece in np.unique(pieces):
            try:
                self._read(rows[pieces == piece])
            except InputError as error:
                raise error from None

    def _read(self, rows: np.ndarray) -> Tensor:
        files = self._matrix.files
        read = {name: reader.read(rows // share) for name, (reader, share) in self._readers.items()}
        taken = _TakenRows(
            files.source,
            files.entries,
            files.sizes,
            tensors=self._constants | read,
            readers=self._readers,
            first_row=rows[0],
        )
        matrix = self._matrix._replace(files=taken, outputs=len(rows))
        values = self._decode(matrix).to(self._dtype)
        if not torch.stack(values.aminmax()).isfinite().all():
            damaged = (name for name, x in taken.tensors.items() if not x.float().isfinite().all())
            name = next(damaged, self._largest)
            raise InputError(
                f"{name} in {taken.path(name)} has values that are not finite in {self._dtype}. "
                "The file is damaged, or needs a wider --dtype."
            )
        return values

    def _decode(self, matrix: Matrix) -> Tensor:
        if self._stored.encoding is None:
            return matrix.read("weight")
        fields = self._stored.reader(matrix, _CPU)(slice(0, matrix.outputs))
        return self._stored.pack(fields, self._order).dequantize()


@dataclass(frozen=True, kw_only=True)
class _TakenRows(TensorFiles):
    """A table's tensors, as if it had only the rows that have been read."""

    tensors: dict[str, Tensor]
    readers: dict[str, tuple[RowReader, int]]
    first_row: int

    def read(self, name: str, rows: slice | None = None) -> Tensor:
        return self.tensors[name] if rows is None else self.tensors[name][rows]

    def path(self, name: str) -> Path:
        if name not in self.readers:
            return super().path(name)
        reader, share = self.readers[name]
        return reader.path(self.first_row // share)


def _nbytes(files: TensorFiles, name: str) -> int:
    return sum(len(piece.extent) for piece in files.entries[name].stored())
