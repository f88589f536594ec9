"""NVFP4: 4-bit floats, with an E4M3 scale for each 16 and one more scale for the tensor."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from raysharded.checkpoint.formats import base
from raysharded.checkpoint.formats.base import SCALES, Format, Matrix, Reader, Unpacked
from raysharded.checkpoint.formats.scales import read_e4m3
from raysharded.checkpoint.formats.settings import Settings
from raysharded.kernels.encoding import nvfp4

_CODES = ("weight", "weight_packed")
# ModelOpt's multiplies, and that of compressed-tensors divides.
_FACTOR = "weight_scale_2"
_GLOBAL_SCALES = (_FACTOR, "weight_global_scale")
_GROUP = 16


@dataclass(frozen=True)
class Nvfp4(Format):
    repeats: int = 1
    """The groups of 16 that one stored scale serves."""

    method, title = "nvfp4", "NVFP4"
    suffixes = ("weight_scale", *_CODES, *_GLOBAL_SCALES)

    @classmethod
    def inspect(cls, matrix: Matrix, settings: Settings) -> Nvfp4:
        outputs, inputs = matrix.outputs, matrix.inputs
        matrix.expect(matrix.one_of(_CODES), (outputs, -(-inputs // 2)), (torch.uint8,))
        groups = matrix.shape("weight_scale")[1]
        matrix.expect("weight_scale", (outputs, groups), (torch.float8_e4m3fn,))
        size = base.stated_size(matrix, settings, groups) or _GROUP
        if size % _GROUP or groups != -(-inputs // size):
            raise matrix.misfit("weight_scale")
        matrix.expect(suffix := matrix.one_of(_GLOBAL_SCALES), None, SCALES)
        # Linears that were joined have one for each row.
        if matrix.entry(suffix).shape not in ((), (1,), (1, 1), (outputs, 1)):
            raise matrix.refusal(suffix, "is not a single number")
        return cls(nvfp4(inputs), repeats=size // _GROUP)

    def reader(self, matrix: Matrix, device: torch.device) -> Reader:
        suffix, groups = matrix.one_of(_CODES), -(-matrix.inputs // _GROUP)
        stored = matrix.read(matrix.one_of(_GLOBAL_SCALES)).float().view(-1, 1).to(device)
        factors = (stored if matrix.has(_FACTOR) else 1 / stored).expand(matrix.outputs, 1)

        def read(rows: slice) -> Unpacked:
            codes = base.fields(matrix.read(suffix, rows).to(device), 4, matrix.inputs)
            scales = read_e4m3(matrix, "weight_scale", rows, device)
            scales = scales.repeat_interleave(self.repeats, dim=1)[:, :groups]
            return Unpacked(codes, scales.view(torch.float8_e4m3fn), super_scales=factors[rows])

        return read
