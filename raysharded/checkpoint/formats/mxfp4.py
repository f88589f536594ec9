"""MXFP4: 4-bit floats in blocks of 32, each block with a power of two."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from raysharded.checkpoint.formats import base
from raysharded.checkpoint.formats.base import Format, Matrix, Reader, Unpacked
from raysharded.checkpoint.formats.scales import EXPONENTS, read_exponents
from raysharded.checkpoint.formats.settings import Settings
from raysharded.kernels.encoding import MXFP4

_CODES = ("weight", "weight_packed", "blocks")
MX_SCALES = ("weight_scale", "weight_scale_inv", "scale", "scales")


@dataclass(frozen=True)
class Mxfp4(Format):
    method, title = "mxfp4", "MXFP4"
    suffixes = (*_CODES, *MX_SCALES)

    @classmethod
    def inspect(cls, matrix: Matrix, settings: Settings) -> Mxfp4:
        codes, blocks = matrix.one_of(_CODES), -(-matrix.inputs // MXFP4.group_size)
        row = (blocks, MXFP4.group_size // 2) if codes == "blocks" else (-(-matrix.inputs // 2),)
        matrix.expect(codes, (matrix.outputs, *row), (torch.uint8, torch.int8))
        scales = "scales" if codes == "blocks" else matrix.one_of(MX_SCALES)
        matrix.expect(scales, (matrix.outputs, blocks), EXPONENTS)
        return cls(MXFP4)

    def reader(self, matrix: Matrix, device: torch.device) -> Reader:
        codes, scales = matrix.one_of(_CODES), matrix.one_of(MX_SCALES)
        return lambda rows: Unpacked(
            base.fields(matrix.read(codes, rows).to(device), 4, matrix.inputs),
            read_exponents(matrix, scales, rows).to(device),
        )
