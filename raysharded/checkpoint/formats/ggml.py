"""GGUF's block types. A matrix is a tensor `ggml_TYPE` of bytes, with a row for each output.

Each function below takes blocks, as uint8 [blocks, bytes], and returns their fields.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from gguf import GGML_QUANT_SIZES, quants
from torch import Tensor

from raysharded.checkpoint.formats.base import Format, Matrix, Reader, Unpacked
from raysharded.checkpoint.formats.scales import check_exponents
from raysharded.checkpoint.formats.settings import Settings
from raysharded.kernels.encoding import MXFP4, UINT4, Encoding, Grid

_ORDER = "input_order"


def _cut(blocks: Tensor, *sizes: int) -> tuple[Tensor, ...]:
    """The last piece is the rest."""
    return blocks.split([*sizes, blocks.shape[1] - sum(sizes)], dim=1)


def _view(field: Tensor, dtype: torch.dtype) -> Tensor:
    return field.flatten().clone().view(dtype).view(len(field), -1)


def _half(field: Tensor) -> Tensor:
    return _view(field, torch.float16)


def _bits(field: Tensor, bits: int, run: int = 1) -> Tensor:
    """Each run of bytes gives its lowest bits first, then its next ones, and so on."""
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=field.device)
    return (field.unflatten(1, (-1, 1, run)) >> shifts[:, None] & 2**bits - 1).flatten(1)


def _q4_0(blocks: Tensor) -> Unpacked:
    scale, codes = _cut(blocks, 2)
    return Unpacked(_bits(codes, 4, 16), _half(scale))


def _q4_1(blocks: Tensor) -> Unpacked:
    scale, offset, codes = _cut(blocks, 2, 2)
    return Unpacked(_bits(codes, 4, 16), _half(scale), mins=-_half(offset))


def _q5_0(blocks: Tensor) -> Unpacked:
    scale, high, low = _cut(blocks, 2, 4)
    return Unpacked(_bits(low, 4, 16) | _bits(high, 1) << 4, _half(scale))


def _q5_1(blocks: Tensor) -> Unpacked:
    scale, offset, high, low = _cut(blocks, 2, 2, 4)
    return Unpacked(_bits(low, 4, 16) | _bits(high, 1) << 4, _half(scale), mins=-_half(offset))


def _q8_0(blocks: Tensor) -> Unpacked:
    scale, codes = _cut(blocks, 2)
    return Unpacked(codes ^ 128, _half(scale))


def _mxfp4(blocks: Tensor) -> Unpacked:
    exponent, codes = _cut(blocks, 1)
    return Unpacked(_bits(codes, 4, 16), exponent)


def _q2_k(blocks: Tensor) -> Unpacked:
    both, codes, d, dmin = _cut(blocks, 16, 64, 2)
    return Unpacked(_bits(codes, 2, 32), both & 15, None, both >> 4, _half(d), _half(dmin))


def _q3_k(blocks: Tensor) -> Unpacked:
    high, low, low_scales, high_scales, d = _cut(blocks, 32, 64, 8, 4)
    scales = (_bits(low_scales, 4, 8) | _bits(high_scales, 2, 4) << 4).char() - 32
    return Unpacked(_bits(low, 2, 32) | _bits(high, 1, 32) << 2, scales, super_scales=_half(d))


def _q4_k(blocks: Tensor) -> Unpacked:
    # The first four scales and mins have six bits of a byte. The others have its top two bits,
    # and a nibble of the last four bytes.
    d, dmin, scales, mins, last, codes = _cut(blocks, 2, 2, 4, 4, 4)
    scales = torch.cat((scales & 63, last & 15 | scales >> 6 << 4), dim=1)
    mins = torch.cat((mins & 63, last >> 4 | mins >> 6 << 4), dim=1)
    return Unpacked(_bits(codes, 4, 32), scales, None, mins, _half(d), _half(dmin))


def _q5_k(blocks: Tensor) -> Unpacked:
    head, high, low = _cut(blocks, 16, 32)
    four_bit = _q4_k(torch.cat((head, low), dim=1))
    return four_bit._replace(codes=four_bit.codes | _bits(high, 1, 32) << 4)


def _q6_k(blocks: Tensor) -> Unpacked:
    low, high, scales, d = _cut(blocks, 128, 64, 16)
    codes = _bits(low, 4, 64) | _bits(high, 2, 32) << 4
    return Unpacked(codes, scales.view(torch.int8), super_scales=_half(d))


def _iq4_xs(blocks: Tensor) -> Unpacked:
    d, high, low, codes = _cut(blocks, 2, 2, 4)
    scales = (_bits(low, 4) | _bits(high, 2) << 4).char() - 32
    return Unpacked(_bits(codes, 4, 16), scales, super_scales=_half(d))


def _even_signs(sevens: Tensor) -> Tensor:
    """Seven signs are stored, and the eighth makes the number of negative ones even."""
    signs = _bits(sevens.byte() & 127, 1).unflatten(1, (-1, 8))
    signs[..., 7] = signs.sum(2) & 1
    return signs.flatten(1)


def _xxs(d: Tensor, indices: Tensor, rest: Tensor) -> Unpacked:
    """`rest` has a word for each 32 inputs, with four times seven signs and a scale."""
    words = _view(rest, torch.int32)
    sevens = torch.stack([words >> shift for shift in range(0, 28, 7)], dim=2).flatten(1)
    return Unpacked(indices, words >> 28 & 15, super_scales=_half(d), signs=_even_signs(sevens))


def _iq2_xxs(blocks: Tensor) -> Unpacked:
    d, rest = _cut(blocks, 2)
    indices, words = rest.unflatten(1, (8, 2, 4)).unbind(2)
    return _xxs(d, indices.flatten(1), words.flatten(1))


def _iq3_xxs(blocks: Tensor) -> Unpacked:
    return _xxs(*_cut(blocks, 2, 64))


def _iq2_xs(blocks: Tensor) -> Unpacked:
    d, both, scales = _cut(blocks, 2, 64)
    words = _view(both, torch.int16)
    signs = _even_signs(words >> 9)
    return Unpacked(words & 511, _bits(scales, 4), super_scales=_half(d), signs=signs)


def _iq2_s(blocks: Tensor) -> Unpacked:
    d, low, signs, high, scales = _cut(blocks, 2, 32, 32, 8)
    indices = low | _bits(high, 2).short() << 8
    return Unpacked(indices, _bits(scales, 4), super_scales=_half(d), signs=_bits(signs, 1))


def _iq3_s(blocks: Tensor) -> Unpacked:
    d, low, high, signs, scales = _cut(blocks, 2, 64, 8, 32)
    indices = low | _bits(high, 1).short() << 8
    return Unpacked(indices, _bits(scales, 4), super_scales=_half(d), signs=_bits(signs, 1))


def _gridded(name: str, group_size: int, scale_step: float) -> Encoding:
    kind = getattr(quants, name)
    kind.init_grid()
    grid = Grid(kind.grid_shape[1], kind.grid.astype("uint8").tobytes(), scale_step)
    return Encoding(1 + 8 // grid.size, group_size, UINT4, super_size=256, grid=grid)


_flat = partial(Encoding, group_size=32, scale_dtype=torch.float16)
_k_quant = partial(Encoding, scale_dtype=torch.int8, super_size=256)
_NONLINEAR = tuple(map(float, quants.IQ4_NL.kvalues))

_TYPES: dict[str, tuple[Callable[[Tensor], Unpacked], Encoding]] = {
    "Q4_0": (_q4_0, _flat(4, zero=8)),
    "Q4_1": (_q4_1, _flat(4, has_mins=True)),
    "Q5_0": (_q5_0, _flat(5, zero=16)),
    "Q5_1": (_q5_1, _flat(5, has_mins=True)),
    "Q8_0": (_q8_0, _flat(8, zero=128)),
    "Q2_K": (_q2_k, _k_quant(2, 16, scale_dtype=UINT4, has_mins=True)),
    "Q3_K": (_q3_k, _k_quant(3, 16, zero=4)),
    "Q4_K": (_q4_k, _k_quant(4, 32, has_mins=True)),
    "Q5_K": (_q5_k, _k_quant(5, 32, has_mins=True)),
    "Q6_K": (_q6_k, _k_quant(6, 16, zero=32)),
    "IQ4_NL": (_q4_0, _flat(4, codebook=_NONLINEAR)),
    "IQ4_XS": (_iq4_xs, _k_quant(4, 32, codebook=_NONLINEAR)),
    "MXFP4": (_mxfp4, MXFP4),
    "IQ2_XXS": (_iq2_xxs, _gridded("IQ2_XXS", 32, 0.25)),
    "IQ2_XS": (_iq2_xs, _gridded("IQ2_XS", 16, 0.25)),
    "IQ2_S": (_iq2_s, _gridded("IQ2_S", 16, 0.25)),
    "IQ3_XXS": (_iq3_xxs, _gridded("IQ3_XXS", 32, 0.5)),
    "IQ3_S": (_iq3_s, _gridded("IQ3_S", 32, 2.0)),
}
ENCODINGS = {name: encoding for name, (_, encoding) in _TYPES.items()}
"""By the type's name."""
BLOCKS: dict[str, tuple[int, int]] = {kind.name: block for kind, block in GGML_QUANT_SIZES.items()}
"""The values and the bytes in a block of each type, supported or not."""


def unpack(kind: str, rows: Tensor) -> Unpacked:
    """From uint8 [outputs, bytes of a row]."""
    fields = _TYPES[kind][0](rows.reshape(-1, BLOCKS[kind][1]))
    return Unpacked._make(None if x is None else x.reshape(len(rows), -1) for x in fields)


@dataclass(frozen=True)
class Ggml(Format):
    kind: str = ""

    method, title = "gguf", "GGUF"
    suffixes = (*(f"ggml_{kind}" for kind in _TYPES), _ORDER)
    inspected = (_ORDER,)

    @staticmethod
    def kind_of(matrix: Matrix) -> str | None:
        return next((kind for kind in _TYPES if matrix.has(f"ggml_{kind}")), None)

    @classmethod
    def inspect(cls, matrix: Matrix, settings: Settings) -> Ggml:
        kind = cls.kind_of(matrix)
        assert kind is not None
        inputs, size = BLOCKS[kind]
        if matrix.inputs % inputs:
            raise matrix.misfit(f"ggml_{kind}")
        row = matrix.inputs // inputs * size
        matrix.expect(f"ggml_{kind}", (matrix.outputs, row), (torch.uint8,))
        order = matrix.read(_ORDER).numpy().tobytes() if matrix.has(_ORDER) else None
        return cls(ENCODINGS[kind], order, kind)

    def read_order(self, matrix: Matrix) -> Tensor:
        return matrix.read(_ORDER).long()

    def reader(self, matrix: Matrix, device: torch.device) -> Reader:
        suffix = f"ggml_{self.kind}"

        def read(rows: slice) -> Unpacked:
            fields = unpack(self.kind, matrix.read(suffix, rows).to(device))
            if self.encoding == MXFP4:
                check_exponents(matrix, suffix, fields.scales)
            return fields

        return read
