"""AWQ's GEMM layout: `qweight` is [inputs, words], packed along the outputs like `qzeros`."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from raysharded.checkpoint.formats import base
from raysharded.checkpoint.formats.base import SCALES, WORDS, Format, Matrix, Reader, Unpacked
from raysharded.checkpoint.formats.schemes import integers
from raysharded.checkpoint.formats.settings import Settings


@dataclass(frozen=True)
class Awq(Format):
    bits: int = 4
    """AutoRound also writes 5 to 7."""

    method, title = "awq", "AWQ"
    suffixes = ("qweight", "qzeros", "scales")

    @classmethod
    def inspect(cls, matrix: Matrix, settings: Settings) -> Awq:
        groups, words = matrix.shape("scales")[0], matrix.shape("qweight")[1]
        bits, rest = divmod(32 * words, matrix.outputs)
        stated = {scheme.bits for scheme in settings.schemes if scheme.method == "awq"}
        if rest or matrix.outputs % 8 or bits not in {4, *stated} & {4, 5, 6, 7}:
            raise matrix.misfit("qweight")
        scale_dtype = matrix.expect("scales", (groups, matrix.outputs), SCALES)
        matrix.expect("qweight", (matrix.inputs, words), WORDS)
        matrix.expect("qzeros", (groups, words), WORDS)
        size = base.group_size(matrix, "scales", groups, settings)
        return cls(integers(bits, size, scale_dtype), bits=bits)

    @property
    def is_by_row(self) -> bool:
        return False

    def reader(self, matrix: Matrix, device: torch.device) -> Reader:
        words, scales = matrix.read("qweight"), matrix.read("scales").to(device).T
        zeros = _by_output(matrix.read("qzeros").to(device), self.bits)

        def read(rows: slice) -> Unpacked:
            some = words[:, rows.start * self.bits // 32 : rows.stop * self.bits // 32]
            return Unpacked(_by_output(some.to(device), self.bits), scales[rows], zeros[rows])

        return read


def _by_output(words: Tensor, bits: int) -> Tensor:
    """Of each eight outputs, the even ones come first."""
    codes = base.fields(words, bits, 32 * words.shape[1] // bits)
    return codes.view(len(words), -1, 2, 4).permute(1, 3, 2, 0).flatten(0, 2).contiguous()
