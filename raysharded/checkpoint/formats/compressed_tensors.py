"""compressed-tensors' `pack-quantized`: each row of `weight_packed` is a stream of bits."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from raysharded.checkpoint.formats import base
from raysharded.checkpoint.formats.base import SCALES, WORDS, Format, Matrix, Reader, Unpacked
from raysharded.checkpoint.formats.settings import Settings
from raysharded.kernels.quantized import Encoding

_ZEROS, _GROUPS = "weight_zero_point", "weight_g_idx"


@dataclass(frozen=True)
class CompressedTensors(Format):
    """Codes and zero points are signed, and stored with half of their range added."""

    method = title = "compressed-tensors"
    suffixes = ("weight_packed", "weight_scale", "weight_shape", _ZEROS, _GROUPS)
    inspected = ("weight_shape", _GROUPS)
    groups_suffix = _GROUPS

    @classmethod
    def inspect(cls, matrix: Matrix, settings: Settings) -> CompressedTensors:
        outputs, words = matrix.outputs, matrix.shape("weight_packed")[1]
        matrix.expect("weight_packed", (outputs, words), WORDS)
        bits = base.bits_of(matrix, "weight_packed", matrix.inputs, words)
        # Narrower weights of a wider model would have as many words.
        if matrix.has("weight_shape"):
            stored = matrix.read("weight_shape").flatten().tolist()
            if stored != [outputs, matrix.inputs]:
                raise matrix.misfit("weight_packed")

        groups = matrix.shape("weight_scale")[1]
        scale_dtype = matrix.expect("weight_scale", (outputs, groups), SCALES)
        if matrix.has(_ZEROS) and matrix.shape(_ZEROS)[0] == outputs:
            matrix.expect(_ZEROS, (outputs, groups), (torch.int8,))  # Before they were packed.
        elif matrix.has(_ZEROS) or settings.asymmetric:
            matrix.expect(_ZEROS, (base.words_for(outputs, bits), groups), WORDS)
        # A `g_idx` that was never filled in holds -1.
        if matrix.has(_GROUPS) and matrix.read(_GROUPS).ne(-1).any():
            size, order = base.grouping(matrix, _GROUPS, groups)
        else:
            size, order = base.group_size(matrix, "weight_scale", groups, settings.group_size), None
        return cls(Encoding(bits, size, scale_dtype, torch.uint8), order)

    def reader(self, matrix: Matrix, device: torch.device) -> Reader:
        assert self.encoding is not None
        bits, scales = self.encoding.bits, matrix.read("weight_scale").to(device)
        zeros = _zeros(matrix, bits).to(device).expand_as(scales)

        def read(rows: slice) -> Unpacked:
            codes = base.fields(matrix.read("weight_packed", rows).to(device), bits, matrix.inputs)
            return Unpacked(codes, scales[rows], zeros[rows])

        return read


def _zeros(matrix: Matrix, bits: int) -> Tensor:
    middle = 2 ** (bits - 1)
    if not matrix.has(_ZEROS):
        return torch.full((matrix.outputs, 1), middle, dtype=torch.uint8)
    stored = matrix.read(_ZEROS)
    if stored.dtype == torch.int8:
        return (stored.short() + middle).byte()
    return base.fields(stored.T, bits, matrix.outputs).T
