"""AWQ's GEMM layout: `qweight` is [inputs, words], packed along the outputs like `qzeros`."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from raysharded.checkpoint.formats import base
from raysharded.checkpoint.formats.base import SCALES, WORDS, Format, Matrix, Reader, Unpacked
from raysharded.checkpoint.formats.settings import Settings
from raysharded.kernels.quantized import Encoding


@dataclass(frozen=True)
class Awq(Format):
    method, title = "awq", "AWQ"
    suffixes = ("qweight", "qzeros", "scales")

    @classmethod
    def inspect(cls, matrix: Matrix, settings: Settings) -> Awq:
        groups, words = matrix.shape("scales")[0], matrix.outputs // 8
        scale_dtype = matrix.expect("scales", (groups, matrix.outputs), SCALES)
        matrix.expect("qweight", (matrix.inputs, words), WORDS)
        matrix.expect("qzeros", (groups, words), WORDS)
        size = base.group_size(matrix, "scales", groups, settings.group_size)
        return cls(Encoding(4, size, scale_dtype, torch.uint8))

    def reader(self, matrix: Matrix, device: torch.device) -> Reader:
        words, scales = matrix.read("qweight"), matrix.read("scales").to(device).T
        zeros = _by_output(matrix.read("qzeros").to(device))

        def read(rows: slice) -> Unpacked:
            codes = _by_output(words[:, rows.start // 8 : rows.stop // 8].to(device))
            return Unpacked(codes, scales[rows], zeros[rows])

        return read


def _by_output(words: Tensor) -> Tensor:
    """A word's nibbles are its even outputs, then its odd ones."""
    nibbles = base.fields(words, 4, 8 * words.shape[1])
    return nibbles.view(len(words), -1, 2, 4).permute(1, 3, 2, 0).flatten(0, 2).contiguous()
