"""How the codes of a packed matrix map to values. Every format is one `Encoding`."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

import torch

STRIP = 32
"""Inputs of one output row that are stored together."""


def _minifloats(exponent_bits: int, mantissa_bits: int) -> tuple[float, ...]:
    bias, steps = 2 ** (exponent_bits - 1) - 1, 2**mantissa_bits
    magnitudes = [
        (bool(exponent) + mantissa / steps) * 2.0 ** (max(exponent, 1) - bias)
        for exponent in range(2**exponent_bits)
        for mantissa in range(steps)
    ]
    return (*magnitudes, *(-value for value in magnitudes))


E2M1, E4M3 = _minifloats(2, 1), _minifloats(4, 3)
"""The codebooks of 4-bit and 8-bit floats. E4M3's two NaNs are ±480 here: readers refuse them."""

UINT4: torch.dtype = torch.uint4  # type: ignore[attr-defined]

T = TypeVar("T")


class Tables(NamedTuple, Generic[T]):
    """What a packed matrix consists of. `QuantizedWeight` gives the layout."""

    codes: T
    scales: T
    zeros: T | None = None
    mins: T | None = None
    super_scales: T | None = None
    super_mins: T | None = None
    high_codes: T | None = None
    high_indices: T | None = None


class TableShape(NamedTuple):
    dtype: torch.dtype
    length: int
    """Along the inputs."""
    words: tuple[int, ...] = ()
    """The last dimension, of a plane of codes."""

    @property
    def elements(self) -> int:
        """For each output."""
        return self.length * max(self.words, default=1)


@dataclass(frozen=True)
class Grid:
    """Vector quantization: an index stands for the magnitudes of neighbouring inputs."""

    size: int
    """Inputs per index: 4 or 8."""
    magnitudes: bytes = field(repr=False)
    """[indices, size], each below 128."""
    scale_step: float
    """A stored scale `s` stands for `(s + 0.5) * scale_step`."""

    @property
    def high_bits(self) -> int:
        """Of an index, beyond its first byte."""
        return (len(self.magnitudes) // self.size).bit_length() - 9


@dataclass(frozen=True)
class Encoding:
    """`value = (codebook[code] - zero) * scale - min`, per group of inputs."""

    bits: int
    """2 to 6, or 8. With a grid: those of the sign and of the index's first byte, per input."""
    group_size: int
    scale_dtype: torch.dtype
    """A float dtype, int8 or uint4. uint8 holds exponents: `s` stands for 2^(s - 127)."""
    zero_dtype: torch.dtype | None = None
    """uint8; or float32, only where a row is one group. None means that every zero is `zero`."""
    codebook: tuple[float, ...] | None = field(default=None, repr=False)
    """Any 16 values, or E4M3. None means that a code stands for itself."""
    zero: int = 0
    has_mins: bool = False
    """They are stored like the scales."""
    super_size: int = 0
    """With two levels of scales: the inputs that share one more factor on scales, and on mins."""
    super_dtype: torch.dtype = torch.float16
    grid: Grid | None = None

    @property
    def planes(self) -> tuple[int, int]:
        """The bits per input in `codes` and in `high_codes`."""
        low = self.bits - 1 if self.grid else 2 if self.bits < 4 else 4
        return low, self.bits - low

    @property
    def has_table(self) -> bool:
        """Whether its codebook must be looked up, unlike those of the small floats."""
        return self.bits == 4 and self.codebook not in (None, E2M1)

    def shapes(self, inputs: int) -> Tables[TableShape]:
        def plane(bits: int) -> TableShape:
            return TableShape(torch.int16, -(-inputs // STRIP), (2 * bits,))

        def table(dtype: torch.dtype, size: int) -> TableShape:
            return TableShape(dtype, -(-inputs // size))

        if self.scale_dtype == UINT4:
            scales = table(torch.uint8, 2 * self.group_size)
        else:  # PyTorch cannot index 8-bit floats on every device.
            is_fp8 = self.scale_dtype == torch.float8_e4m3fn
            scales = table(torch.uint8 if is_fp8 else self.scale_dtype, self.group_size)
        supers = table(self.super_dtype, self.super_size) if self.super_size else None
        (low, high), grid = self.planes, self.grid
        return Tables(
            codes=plane(low),
            scales=scales,
            zeros=table(self.zero_dtype, self.group_size) if self.zero_dtype else None,
            mins=scales if self.has_mins else None,
            super_scales=supers,
            super_mins=supers if self.has_mins else None,
            high_codes=plane(high) if high else None,
            high_indices=table(torch.uint8, 8 // grid.high_bits * grid.size)
            if grid and grid.high_bits
            else None,
        )

    def nbytes(self, outputs: int, inputs: int) -> int:
        shapes = filter(None, self.shapes(inputs))
        return outputs * sum(x.dtype.itemsize * x.elements for x in shapes)

    def tiles_evenly(self, outputs: int, inputs: int) -> bool:
        """Whether a matrix has the alignment that the fused matmuls need."""
        is_even = self.group_size % STRIP == 0 or self.group_size == STRIP // 2
        return is_even and inputs % STRIP == 0 and outputs % 4 == 0


def whole_row(inputs: int) -> int:
    """The group size at which a row is one group."""
    return -(-inputs // STRIP) * STRIP


MXFP4 = Encoding(4, 32, torch.uint8, codebook=E2M1)


def nvfp4(inputs: int) -> Encoding:
    """The tensor's own scale is kept for each row, so that unlike tensors can be joined."""
    row = whole_row(inputs)
    return Encoding(
        4, 16, torch.float8_e4m3fn, codebook=E2M1, super_size=row, super_dtype=torch.float32
    )


def fp8(group_size: int) -> Encoding:
    """A scale for a block, or for the whole tensor, is repeated in each of its rows."""
    return Encoding(8, group_size, torch.float32, codebook=E4M3)
