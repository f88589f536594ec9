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
from raysharded.checkpoint.formats.schemes import integers
from raysharded.checkpoint.formats.settings import Settings
from raysharded.kernels.encoding import Encoding, whole_row

# GPTQ's version 1 stores each zero point less one. GPTQModel subtracts these from each three whole
# words, so that a zero point of 0 borrows from the next.
_ONES = {bits: (0xFFFFFFFF // (2**bits - 1),) * 3 for bits in (2, 4, 8)}
# Before 7.0 it did so for 3 bits too, with words whose ones are not where the fields begin.
_MISALIGNED_ONES = (0x24924924, 0x92492492, 0x49249249)


def _bits(matrix: Matrix, settings: Settings) -> int:
    words = matrix.shape("qweight")[0]
    bits = base.bits_of(matrix, "qweight", matrix.inputs, words, settings)
    matrix.expect("qweight", (words, matrix.outputs), WORDS)
    return bits


@dataclass(frozen=True)
class Gptq(Format):
    bits: int = 4
    version: int = 1
    subtracted: tuple[int, ...] | None = None
    """In version 1, from each three words of `qzeros`. None: 1 from each zero point."""
    symmetric: bool = False
    """As the settings say."""

    method, title = "gptq", "GPTQ"
    suffixes, groups_suffix = ("qweight", "qzeros", "scales", "g_idx"), "g_idx"
    inspected = ("g_idx",)

    @classmethod
    def inspect(cls, matrix: Matrix, settings: Settings) -> Gptq:
        bits, groups = _bits(matrix, settings), matrix.shape("scales")[0]
        scale_dtype = matrix.expect("scales", (groups, matrix.outputs), SCALES)
        matrix.expect("qzeros", (groups, base.words_for(matrix.outputs, bits)), WORDS)
        if matrix.has("g_idx"):
            size, order = base.grouping(matrix, "g_idx", groups)
        else:
            size, order = base.group_size(matrix, "scales", groups, settings), None
        if bits != settings.bits == 3 and not settings.symmetric and settings.gptq_version != 2:
            _refuse_spoilt_zeros(matrix, settings)
        encoding, version = integers(bits, size, scale_dtype), settings.gptq_version or 1
        return cls(encoding, order, bits, version, _subtracted(bits, settings), settings.symmetric)

    @property
    def is_by_row(self) -> bool:
        return False

    def reader(self, matrix: Matrix, device: torch.device) -> Reader:
        bits = self.bits
        words, scales = matrix.read("qweight"), matrix.read("scales").to(device).T
        zeros = self._zeros(matrix.read("qzeros").to(device), bits, matrix.outputs).T
        return lambda rows: Unpacked(
            base.fields(words[:, rows].to(device).T, bits, matrix.inputs), scales[rows], zeros[rows]
        )

    def _zeros(self, words: Tensor, bits: int, outputs: int) -> Tensor:
        words = words.view(torch.int32)
        if self.symmetric and _is_uniform(words[:, : outputs * bits // 32], bits):
            return words.new_full((len(words), outputs), 2 ** (bits - 1), dtype=torch.uint8)
        if self.version == 2:
            return base.fields(words, bits, outputs)
        if self.subtracted is None:
            return (base.fields(words, bits, outputs) + 1) & 2**bits - 1
        ones = torch.tensor(self.subtracted)[torch.arange(words.shape[1]) % 3].to(words.device)
        return base.fields((words + ones).int(), bits, outputs)


def _subtracted(bits: int, settings: Settings) -> tuple[int, ...] | None:
    if writer := settings.gptqmodel:
        # Before 7.3.2 it went by the model's bits, also in a linear that has its own.
        stated = settings.bits if writer < (7, 3, 2) else bits
        if stated != 3:
            return _ONES[stated]
        if writer < (7,):
            return _MISALIGNED_ONES
    return _ONES.get(bits)


def _refuse_spoilt_zeros(matrix: Matrix, settings: Settings) -> None:
    if (7,) <= (settings.gptqmodel or ()) < (7, 3, 2):
        raise matrix.refusal(
            "qzeros",
            "has other bits than its 3-bit model, and GPTQModel 7.0 to 7.3.1 saved such zero "
            "points wrongly. Quantize the model again with a later release",
        )


def _is_uniform(words: Tensor, bits: int) -> bool:
    """Whether `qzeros` says nothing, as in a symmetric linear, whatever its writer put there.

    `sym` alone is not enough: `dynamic` turns it off for some linears, and one file of settings
    may lie beside several of weights. A pattern repeats after 3 words, or after 5 or 7.
    """
    period = bits if bits in (5, 7) else 3
    return bool((words == words[0, torch.arange(words.shape[1]) % period]).all())


@dataclass(frozen=True)
class OldestGptq(Format):
    """`value = code * scale - zeros`, with one float of each per output."""

    method, title = "gptq", "early GPTQ"
    suffixes = ("qweight", "zeros", "scales")

    @classmethod
    def inspect(cls, matrix: Matrix, settings: Settings) -> OldestGptq:
        bits = _bits(matrix, settings)
        scale_dtype = matrix.expect("scales", (matrix.outputs, 1), SCALES)
        matrix.expect("zeros", (matrix.outputs, 1), SCALES)
        return cls(Encoding(bits, whole_row(matrix.inputs), scale_dtype, torch.float32))

    @property
    def is_by_row(self) -> bool:
        return False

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
    _, bits, size, _ = settings.scheme_for(matrix.name) or settings.usual
    groups = 1 if size < 0 else -(-matrix.inputs // size)
    same_groups = settings.group_size is None or groups == matrix.shape("scales")[0]
    return same_groups and _bits(matrix, settings) == bits


def _all_zeros_are_eight(matrix: Matrix) -> bool:
    """As in symmetric 4-bit version 2. In version 1 they would be 9, which no quantizer chooses."""
    four_bits = matrix.shape("qzeros")[1] * 8 == matrix.outputs
    return four_bits and bool(matrix.read("qzeros").flatten().view(torch.uint8).eq(0x88).all())
