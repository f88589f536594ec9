"""compressed-tensors' integers: `weight` is int8, or each row of `weight_packed` is a stream of
bits."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from raysharded.checkpoint.formats import base
from raysharded.checkpoint.formats.base import SCALES, WORDS, Format, Matrix, Reader, Unpacked
from raysharded.checkpoint.formats.scales import Blocks
from raysharded.checkpoint.formats.schemes import integers
from raysharded.checkpoint.formats.settings import Settings

_SCALES, _ZEROS, _GROUPS = "weight_scale", "weight_zero_point", "weight_g_idx"
_CODES = ("weight_packed", "weight")


@dataclass(frozen=True)
class CompressedTensors(Format):
    """Codes and zero points are signed. Packed ones are stored with half of their range added."""

    bits: int = 8
    block_rows: int = 1
    packs_zeros: bool = False
    """Whether the zero points of several outputs share a word."""

    method = title = "compressed-tensors"
    suffixes = (*_CODES, _SCALES, "weight_shape", _ZEROS, _GROUPS)
    inspected = ("weight_shape", _GROUPS)
    groups_suffix = _GROUPS

    @classmethod
    def inspect(cls, matrix: Matrix, settings: Settings) -> CompressedTensors:
        bits, outputs = _bits(matrix, settings), matrix.outputs
        scale_dtype, shape = matrix.expect(_SCALES, None, SCALES), matrix.entry(_SCALES).shape
        order = None
        if len(shape) == 2 and shape[0] == outputs:
            # A `g_idx` that was never filled in holds -1.
            if matrix.has(_GROUPS) and matrix.read(_GROUPS).ne(-1).any():
                size, order = base.grouping(matrix, _GROUPS, matrix.shape(_SCALES)[1])
            else:
                size = base.group_size(matrix, _SCALES, matrix.shape(_SCALES)[1], settings)
            blocks = Blocks(1, size)
        else:
            blocks = Blocks.inspect(matrix, _SCALES, settings)
        packs_zeros = False
        if matrix.has(_ZEROS) and matrix.dtype(_ZEROS) == torch.int8:
            matrix.expect(_ZEROS, shape, (torch.int8,))
        elif matrix.has(_ZEROS) or settings.asymmetric:
            matrix.expect(_ZEROS, (base.words_for(outputs, bits), *shape[1:]), WORDS)
            packs_zeros = True
        encoding = integers(bits, blocks.inputs, scale_dtype)
        return cls(encoding, order, bits, blocks.rows, packs_zeros)

    @property
    def is_by_row(self) -> bool:
        return not self.packs_zeros

    def reader(self, matrix: Matrix, device: torch.device) -> Reader:
        assert self.encoding is not None
        blocks, table = Blocks(self.block_rows, self.encoding.group_size), matrix.read(_SCALES)
        scales = blocks.by_row(matrix, table.to(device))
        zeros = blocks.by_row(matrix, _zeros(matrix, self.bits).expand_as(table).to(device))

        def read(rows: slice) -> Unpacked:
            if matrix.has("weight"):
                codes = matrix.read("weight", rows).to(device).view(torch.uint8) ^ 128
            else:
                words = matrix.read("weight_packed", rows).to(device)
                codes = base.fields(words, self.bits, matrix.inputs)
            return Unpacked(codes, scales(rows), zeros(rows))

        return read


def _bits(matrix: Matrix, settings: Settings) -> int:
    outputs, inputs = matrix.outputs, matrix.inputs
    if matrix.one_of(_CODES) == "weight":
        matrix.expect("weight", (outputs, inputs), (torch.int8,))
        return 8
    words = matrix.shape("weight_packed")[1]
    matrix.expect("weight_packed", (outputs, words), WORDS)
    # Narrower weights of a wider model would have as many words.
    if matrix.has("weight_shape"):
        stored = matrix.read("weight_shape").flatten().tolist()
        if stored != [outputs, inputs]:
            raise matrix.misfit("weight_packed")
    return base.bits_of(matrix, "weight_packed", inputs, words, settings)


def _zeros(matrix: Matrix, bits: int) -> Tensor:
    middle = 2 ** (bits - 1)
    if not matrix.has(_ZEROS):
        return torch.tensor(middle, dtype=torch.uint8)
    stored = matrix.read(_ZEROS)
    if stored.dtype == torch.int8:
        return (stored.short() + middle).byte()
    return base.fields(stored.T, bits, matrix.outputs).T
