"""GPTQ, from GPTQ-for-LLaMa's first files to GPTQModel's.

`qweight` is [words, outputs]: each column is a stream of bits.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from raysharded.checkpoint.formats import base
from raysharded.checkpoint.formats.base import SCALES, WORDS, Format, Matrix, Reader, Unpacked
from raysharded.checkpoint.formats.settings import Settings
from raysharded.kernels.quantized import Encoding, whole_row


def _bits(matrix: Matrix) -> int:
    words = matrix.shape("qweight")[0]
    bits = base.bits_of(matrix, "qweight", matrix.inputs, words)
    matrix.expect("qweight", (words, matrix.outputs), WORDS)
    return bits


@dataclass(frozen=True)
class Gptq(Format):
    version: int = 1
    """Version 1 stores each zero point less one."""

    method, title = "gptq", "GPTQ"
    suffixes, groups_suffix = ("qweight", "qzeros", "scales", "g_idx"), "g_idx"
    inspected = ("g_idx",)

    @classmethod
    def inspect(cls, matrix: Matrix, settings: Settings) -> Gptq:
        bits, groups = _bits(matrix), matrix.shape("scales")[0]
        scale_dtype = matrix.expect("scales", (groups, matrix.outputs), SCALES)
        matrix.expect("qzeros", (groups, base.words_for(matrix.outputs, bits)), WORDS)
        if matrix.has("g_idx"):
            size, order = base.grouping(matrix, "g_idx", groups)
        else:
            size, order = base.group_size(matrix, "scales", groups, settings.group_size), None
        version = settings.gptq_version or 1
        return cls(Encoding(bits, size, scale_dtype, torch.uint8), order, version)

    def reader(self, matrix: Matrix, device: torch.device) -> Reader:
        assert self.encoding is not None
        bits = self.encoding.bits
        words, scales = matrix.read("qweight"), matrix.read("scales").to(device).T
        zeros = self._zeros(matrix.read("qzeros").to(device), bits, matrix.outputs).T
        return lambda rows: Unpacked(
            base.fields(words[:, rows].to(device).T, bits, matrix.inputs), scales[rows], zeros[rows]
        )

    def _zeros(self, words: Tensor, bits: int, outputs: int) -> Tensor:
        if self.version == 2:
            return base.fields(words, bits, outputs)
        if bits == 3:
            return (base.fields(words, bits, outputs) + 1) & 7
        # The ones were subtracted from whole words, where a zero point of 0 borrows from the next.
        ones = 0xFFFFFFFF // (2**bits - 1)
        return base.fields((words.view(torch.int32).long() + ones).int(), bits, outputs)


@dataclass(frozen=True)
class OldestGptq(Format):
    """`value = code * scale - zeros`, with one float of each per output."""

    method, title = "gptq", "early GPTQ"
    suffixes = ("qweight", "zeros", "scales")

    @classmethod
    def inspect(cls, matrix: Matrix, settings: Settings) -> OldestGptq:
        bits = _bits(matrix)
        scale_dtype = matrix.expect("scales", (matrix.outputs, 1), SCALES)
        matrix.expect("zeros", (matrix.outputs, 1), SCALES)
        return cls(Encoding(bits, whole_row(matrix.inputs), scale_dtype, torch.float32))

    def reader(self, matrix: Matrix, device: torch.device) -> Reader:
        assert self.encoding is not None
        bits, words = self.encoding.bits, matrix.read("qweight")
        scales, offsets = (matrix.read(suffix).to(device) for suffix in ("scales", "zeros"))
        # A row without a scale is constant, whatever its codes.
        varies = scales != 0
        scales = torch.where(varies, scales, 1)
        zeros = offsets.float() / scales.float()

        def read(rows: slice) -> Unpacked:
            codes = base.fields(words[:, rows].to(device).T, bits, matrix.inputs)
            return Unpacked(codes * varies[rows], scales[rows], zeros[rows])

        return read


def guess_settings(matrices: Iterable[Matrix], settings: Settings) -> Settings:
    """Fill in what early files leave unsaid."""
    packed = [matrix for matrix in matrices if matrix.has("qzeros") and matrix.has("scales")]
    if not packed:
        return settings
    if settings.gptq_version is None and _all_zeros_are_eight(packed[0]):
        settings = settings._replace(gptq_version=2)
    if settings.gptq_version == 2 and not any(_fits(matrix, settings) for matrix in packed):
        raise packed[0].refusal(
            "qweight",
            f"has other bits or groups than {settings.where} states, so that file's gptq_v2 may "
            "not hold for it either. Correct the settings, or move the weights away from them",
        )
    counts = {(matrix.inputs, matrix.shape("scales")[0]) for matrix in packed}
    usual = (2**power for power in range(3, 14))
    for size in (settings.group_size or 0, *usual, *(inputs // n for inputs, n in counts)):
        if size > 0 and all(-(-inputs // size) == groups for inputs, groups in counts):
            return settings._replace(group_size=size)
    return settings


def _fits(matrix: Matrix, settings: Settings) -> bool:
    size, groups = settings.group_size, matrix.shape("scales")[0]
    same_groups = size is None or groups == (1 if size < 0 else -(-matrix.inputs // size))
    return same_groups and _bits(matrix) == settings.bits


def _all_zeros_are_eight(matrix: Matrix) -> bool:
    """As in symmetric 4-bit version 2. In version 1 they would be 9, which no quantizer chooses."""
    four_bits = matrix.shape("qzeros")[1] * 8 == matrix.outputs
    return four_bits and bool(matrix.read("qzeros").flatten().view(torch.uint8).eq(0x88).all())
