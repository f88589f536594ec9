"""Tables with a value for each block of a matrix. A block may be the whole, a row or a group."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from raysharded.checkpoint.containers import Entry, Joined
from raysharded.checkpoint.formats import base
from raysharded.checkpoint.formats.base import Matrix
from raysharded.checkpoint.formats.settings import Settings
from raysharded.kernels.encoding import whole_row

EXPONENTS = (torch.uint8, torch.float8_e8m0fnu)
"""`s` stands for 2^(s - 127)."""
_NOT_A_NUMBER = 255


class Blocks(NamedTuple):
    """The size of a block. The last one of a row or of a column may be short."""

    rows: int
    inputs: int

    @classmethod
    def inspect(cls, matrix: Matrix, suffix: str, settings: Settings) -> Blocks:
        """A size comes from the settings, since a number of blocks does not settle it."""
        down, across = _as_grid(matrix, suffix).shape
        rows = _block_rows(matrix, down, settings)
        inputs = base.stated_size(matrix, settings, across) if across > 1 else matrix.inputs
        if not (rows and inputs):
            shape = list(matrix.entry(suffix).shape)
            raise matrix.refusal(
                suffix,
                f"has the shape {shape}, which fits {matrix.outputs} outputs and {matrix.inputs} "
                f"inputs in no block size that {settings.where or 'the config'} states",
            )
        return cls(rows, inputs if across > 1 else whole_row(inputs))

    def by_row(self, matrix: Matrix, table: Tensor) -> Callable[[slice], Tensor]:
        """From some outputs to their [outputs, groups]."""
        table = table.reshape(-1, -(-matrix.inputs // self.inputs))
        return lambda rows: table[
            torch.arange(rows.start, rows.stop, device=table.device) // self.rows
        ]


def for_each_row(matrix: Matrix, suffix: str, settings: Settings) -> Entry:
    """A view of the table as [outputs, groups], which can be cut and joined as the codes can."""
    grid = _as_grid(matrix, suffix)
    if not (rows := _block_rows(matrix, grid.shape[0], settings)):
        raise matrix.misfit(suffix)
    return repeat_rows(grid, rows).slice(0, matrix.outputs)


def repeat_rows(entry: Entry, times: int) -> Entry:
    if times == 1:
        return entry
    return Joined.of([entry.row(row).repeated(times) for row in range(entry.shape[0])], 0)


def _block_rows(matrix: Matrix, blocks: int, settings: Settings) -> int | None:
    if blocks in (1, matrix.outputs):
        return matrix.outputs // blocks
    return base.stated_size(matrix, settings, blocks, along="outputs")


def _as_grid(matrix: Matrix, suffix: str) -> Entry:
    entry = matrix.entry(suffix)
    match entry.shape:
        case () | (_,):
            return replace(
                entry, shape=(*entry.shape, 1, 1)[:2], strides=(*entry.strides, 1, 1)[:2]
            )
        case (_, across) if across:
            return entry
        case (_, 1, across, 1) if across:  # ModelOpt's.
            return replace(entry, shape=entry.shape[::2], strides=entry.strides[::2])
    raise matrix.misfit(suffix)


def read_exponents(matrix: Matrix, suffix: str, rows: slice | None = None) -> Tensor:
    exponents = matrix.read(suffix, rows).view(torch.uint8)
    check_exponents(matrix, suffix, exponents)
    return exponents


def check_exponents(matrix: Matrix, suffix: str, exponents: Tensor) -> None:
    if exponents.max() == _NOT_A_NUMBER:
        raise matrix.refusal(suffix, "has scales that are not finite. The file is damaged")


def read_e4m3(matrix: Matrix, suffix: str, rows: slice, device: torch.device) -> Tensor:
    """As bytes. The kernels would take a NaN for 480."""
    codes = matrix.read(suffix, rows).view(torch.uint8).to(device)
    if (codes | 0x80).max() == _NOT_A_NUMBER:
        raise matrix.refusal(suffix, "has FP8 values that are NaN. The file is damaged")
    return codes
