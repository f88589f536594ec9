"""Tables with a value for each block of a matrix. A block may be the whole, a row or a group."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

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
        down, across = _grid(matrix, suffix)
        rows = {1: matrix.outputs, matrix.outputs: 1}.get(down) or base.stated_size(
            matrix, settings, down, along="outputs"
        )
        inputs = base.stated_size(matrix, settings, across) if across > 1 else matrix.inputs
        if not (rows and inputs):
            shape = list(matrix.files.entry(f"{matrix.name}.{suffix}").shape)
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


def _grid(matrix: Matrix, suffix: str) -> tuple[int, int]:
    match matrix.files.entry(f"{matrix.name}.{suffix}").shape:
        case ():
            return 1, 1
        case (down,):
            return down, 1
        case (down, across) | (down, 1, across, 1) if across:  # The latter is ModelOpt's.
            return down, across
    raise matrix.misfit(suffix)


def read_exponents(matrix: Matrix, suffix: str, rows: slice | None = None) -> Tensor:
    exponents = matrix.read(suffix, rows).view(torch.uint8)
    if exponents.max() == _NOT_A_NUMBER:
        raise matrix.refusal(suffix, "has scales that are not finite. The file is damaged")
    return exponents


def read_e4m3(matrix: Matrix, suffix: str, rows: slice, device: torch.device) -> Tensor:
    """As bytes. The kernels would take a NaN for 480."""
    codes = matrix.read(suffix, rows).view(torch.uint8).to(device)
    if (codes | 0x80).max() == _NOT_A_NUMBER:
        raise matrix.refusal(suffix, "has FP8 values that are NaN. The file is damaged")
    return codes
