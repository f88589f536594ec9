"""FP8: `weight` is E4M3, with a scale for the tensor, for each row or for each block."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from raysharded.checkpoint.formats.base import SCALES, Format, Matrix, Reader, Unpacked
from raysharded.checkpoint.formats.scales import EXPONENTS, Blocks, read_e4m3, read_exponents
from raysharded.checkpoint.formats.settings import Settings
from raysharded.kernels.encoding import fp8

# Each of them multiplies, whatever its name.
_SCALES = ("weight_scale", "weight_scale_inv", "scale")
_ZEROS = "weight_zero_point"


@dataclass(frozen=True)
class Fp8(Format):
    block_rows: int = 1

    method, title = "fp8", "FP8"
    suffixes = ("weight", *_SCALES, _ZEROS)

    @classmethod
    def inspect(cls, matrix: Matrix, settings: Settings) -> Fp8:
        if matrix.dtype("weight") == torch.float8_e5m2:
            raise matrix.refusal("weight", "is FP8 of the kind E5M2; only E4M3 is supported")
        matrix.expect("weight", (matrix.outputs, matrix.inputs), (torch.float8_e4m3fn,))
        suffix = matrix.one_of(_SCALES)
        matrix.expect(suffix, None, (*SCALES, *EXPONENTS))
        blocks = Blocks.inspect(matrix, suffix, settings)
        return cls(fp8(blocks.inputs), block_rows=blocks.rows)

    def reader(self, matrix: Matrix, device: torch.device) -> Reader:
        assert self.encoding is not None
        if matrix.has(_ZEROS) and matrix.read(_ZEROS).float().any():
            raise matrix.refusal(_ZEROS, "is not 0; only symmetric FP8 is supported")
        if matrix.dtype(suffix := matrix.one_of(_SCALES)) in EXPONENTS:
            table = read_exponents(matrix, suffix).view(torch.float8_e8m0fnu)
        else:
            table = matrix.read(suffix)
        blocks = Blocks(self.block_rows, self.encoding.group_size)
        scales = blocks.by_row(matrix, table.float())
        return lambda rows: Unpacked(
            read_e4m3(matrix, "weight", rows, device), scales(rows).to(device)
        )
