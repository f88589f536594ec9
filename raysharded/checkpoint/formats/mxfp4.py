"""MXFP4 as gpt-oss has it: 4-bit floats in blocks of 32, each block with a power of two."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from raysharded.checkpoint.formats import base
from raysharded.checkpoint.formats.base import Format, Matrix, Reader, Unpacked
from raysharded.checkpoint.formats.settings import Settings
from raysharded.kernels.quantized import MXFP4

_NOT_A_NUMBER = 255


def stored_shapes(outputs: int, inputs: int) -> dict[str, tuple[int, ...]]:
    """By suffix."""
    blocks = -(-inputs // MXFP4.group_size)
    return {"blocks": (outputs, blocks, MXFP4.group_size // 2), "scales": (outputs, blocks)}


@dataclass(frozen=True)
class Mxfp4(Format):
    method, title = "mxfp4", "MXFP4"
    suffixes = ("blocks", "scales")

    @classmethod
    def inspect(cls, matrix: Matrix, settings: Settings) -> Mxfp4:
        for suffix, shape in stored_shapes(matrix.outputs, matrix.inputs).items():
            matrix.expect(suffix, shape, (torch.uint8,))
        return cls(MXFP4)

    def reader(self, matrix: Matrix, device: torch.device) -> Reader:
        scales = matrix.read("scales")
        if scales.max() == _NOT_A_NUMBER:
            raise matrix.refusal("scales", "has scales that are not finite. The file is damaged")

        def read(rows: slice) -> Unpacked:
            blocks = matrix.read("blocks", rows).to(device)
            return Unpacked(base.fields(blocks, 4, matrix.inputs), scales[rows].to(device))

        return read
