"""Scattered rows of one stored tensor, read through the page cache for as long as a stage runs.

The reads are positioned. A mapping would raise SIGBUS where a file has shrunk or its disk fails,
and its page tables, which cannot be reclaimed, would grow to 1/512 of the tensor.
"""

from __future__ import annotations

import math
import os
import weakref
from collections import deque
from itertools import repeat
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from raysharded.checkpoint.containers import Entry, Joined
from raysharded.checkpoint.tensors import TensorFiles
from raysharded.errors import InputError


class RowReader:
    def __init__(self, files: TensorFiles, name: str) -> None:
        entry = files.entry(name)
        pieces = entry.pieces if isinstance(entry, Joined) and entry.dim == 0 else (entry,)
        self._dtype, self._row_shape = entry.dtype, entry.shape[1:]
        self._row_bytes = math.prod(self._row_shape) * entry.dtype.itemsize
        for piece in pieces:
            if not _has_plain_rows(piece):
                raise InputError(
                    f"{files.source.folder / piece.file} is compressed, or does not store {name} "
                    "row by row, so it cannot be read from disk as steps need it. Save the "
                    "checkpoint as safetensors, or give the stage more host memory."
                )
        names = dict.fromkeys(piece.file for piece in pieces)
        opened = {file: _OpenFile(files.source.fetch(file), files.sizes[file]) for file in names}
        # The rest is by piece.
        self._files = np.array([opened[piece.file] for piece in pieces])
        self._descriptors = np.array([file.descriptor for file in self._files])
        self._first_rows = np.cumsum([0, *(piece.shape[0] for piece in pieces[:-1])])
        self._offsets = np.array([piece.offset for piece in pieces])
        self._strides = np.array([piece.strides[0] * piece.dtype.itemsize for piece in pieces])

    def pieces(self, rows: np.ndarray) -> np.ndarray:
        """The index of the piece that holds each."""
        return self._first_rows.searchsorted(rows, side="right") - 1

    def path(self, row: int) -> Path:
        return self._files[self.pieces(np.array(row))].path

    def read(self, rows: np.ndarray) -> Tensor:
        pieces = self.pieces(rows)
        offsets = self._offsets[pieces] + (rows - self._first_rows[pieces]) * self._strides[pieces]
        descriptors, starts = self._descriptors[pieces].tolist(), offsets.tolist()
        size, advice = repeat(self._row_bytes), repeat(os.POSIX_FADV_WILLNEED)
        used: set[_OpenFile] = set(self._files[pieces])
        try:
            # The advice starts every read that the cache cannot serve, and waits for none.
            deque(map(os.posix_fadvise, descriptors, starts, size, advice), maxlen=0)
            content = bytearray().join(map(os.pread, descriptors, size, starts))
        except OSError as error:
            where = os.path.commonpath(file.path for file in used)
            raise InputError(f"Cannot read the weights in {where}: {error.strerror}.") from None
        for file in used:  # Afterwards, so that a change during the reads is seen too.
            file.check_unchanged()
        return torch.frombuffer(content, dtype=self._dtype).view(len(rows), *self._row_shape)


class _OpenFile:
    def __init__(self, path: Path, size: int) -> None:
        self.path = path.absolute()
        try:
            self.descriptor = os.open(path, os.O_RDONLY)
            weakref.finalize(self, os.close, self.descriptor)
            # Read-ahead would fill the cache with rows that no step wants.
            os.posix_fadvise(self.descriptor, 0, 0, os.POSIX_FADV_RANDOM)
            found = os.fstat(self.descriptor)
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror}.") from None
        self._version = (found.st_ino, size, found.st_mtime_ns)
        self.check_unchanged()

    def check_unchanged(self) -> None:
        try:
            found = self.path.stat()
        except OSError as error:
            problem = f"cannot be read any more ({error.strerror})"
        else:
            if (found.st_ino, found.st_size, found.st_mtime_ns) == self._version:
                return
            problem = "has been truncated, replaced or written to"
        raise InputError(
            f"{self.path} {problem}, and the running model reads a table from it. Restore the "
            "file, and load the model again."
        )


def _has_plain_rows(entry: Entry) -> bool:
    """Whether each row is one run of bytes in the file."""
    if type(entry) is not Entry or entry.whole is not None:
        return False
    return torch.empty_strided(entry.shape[1:], entry.strides[1:], device="meta").is_contiguous()
