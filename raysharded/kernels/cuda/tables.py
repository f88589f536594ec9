"""Read a packed matrix in Triton, in any encoding. quantized.py describes the layout."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from raysharded.kernels.encoding import Encoding
from raysharded.kernels.quantized import QuantizedWeight, codebook_on, grid_on


@dataclass(frozen=True)
class Layout:
    """A matrix's shape and encoding, as one constant of a kernel."""

    outputs: int
    inputs: int
    low_bits: int
    high_bits: int
    group_size: int
    scale_dtype: str
    zero_dtype: str
    zero: int
    has_mins: bool
    has_supers: bool
    super_size: int
    grid_size: int
    index_high_bits: int
    scale_step: float
    strides: tuple[int, ...]
    """In a stack: the elements from one matrix to the next, in each table."""


@cache
def _layout(encoding: Encoding, outputs: int, inputs: int, strides: tuple[int, ...]) -> Layout:
    grid = encoding.grid
    return Layout(
        outputs=outputs,
        inputs=inputs,
        low_bits=encoding.planes[0],
        high_bits=encoding.planes[1],
        group_size=encoding.group_size,
        scale_dtype=str(encoding.scale_dtype).removeprefix("torch."),
        zero_dtype=str(encoding.zero_dtype).removeprefix("torch."),
        zero=encoding.zero,
        has_mins=encoding.has_mins,
        has_supers=bool(encoding.super_size),
        super_size=encoding.super_size or inputs,
        grid_size=grid.size if grid else 0,
        index_high_bits=grid.high_bits if grid else 0,
        scale_step=grid.scale_step if grid else 0.0,
        strides=strides,
    )


def operands(
    weight: QuantizedWeight, dtype: torch.dtype
) -> tuple[tuple[Tensor, ...], Tensor | None, Layout]:
    """A kernel's `tables`, `lookup` and `W`. The lookup is the codebook, or the grid."""
    encoding, device = weight.encoding, weight.device
    grid = encoding.grid
    lookup = grid_on(grid, device, dtype) if grid else codebook_on(encoding.codebook, device)
    # Triton's tuples cannot hold None.
    tables = tuple(weight.tables.codes if table is None else table for table in weight.tables)
    strides = tuple(table.stride(0) for table in tables) if weight.is_stack else ()
    return tables, lookup, _layout(encoding, weight.outputs, weight.inputs, strides)


@triton.jit
def select(stack: tl.tuple, index: tl.tensor, W: tl.constexpr) -> tl.tuple:
    """The tables of one matrix."""
    tables = (stack[0] + index * W.strides[0],)
    for i in tl.static_range(1, len(stack)):
        tables += (stack[i] + index * W.strides[i],)  # type: ignore[assignment]
    return tables


@triton.jit
def load_entry(
    table: tl.tensor, row: tl.tensor, output: tl.tensor, mask: tl.tensor, W: tl.constexpr
) -> tl.tensor:
    """Without a mask it reads whole 32-bit words, since Triton prefetches nothing narrower."""
    bits: tl.constexpr = table.dtype.element_ty.primitive_bitwidth
    if mask is not None:
        entry = tl.load(table + row * W.outputs + output, mask, 0)
    else:
        per_word: tl.constexpr = 32 // bits
        words = table.to(tl.pointer_type(tl.int32)) + row * (W.outputs // per_word)
        field = tl.load(words + output // per_word) >> (output % per_word * bits)
        if bits == 16:
            field = field.to(tl.int16)
        elif bits == 8:
            field = field.to(tl.int8)
        entry = field.to(table.dtype.element_ty, bitcast=True)
    return entry


@triton.jit
def small_int_to_float(values: tl.tensor) -> tl.tensor:
    """Several times faster than a conversion."""
    return (values.to(tl.int32) + 0x4B400000).to(tl.float32, bitcast=True) - 12582912.0


@triton.jit
def load_factor(
    table: tl.tensor,
    supers: tl.tensor,
    group: tl.tensor,
    super_group: tl.tensor,
    output: tl.tensor,
    mask: tl.tensor,
    W: tl.constexpr,
) -> tl.tensor:
    """Scales or mins, as `QuantizedWeight.float_scales` gives them."""
    if W.scale_dtype == "uint4":
        stored = load_entry(table, group // 2, output, mask, W) >> (group % 2 * 4) & 15
    else:
        stored = load_entry(table, group, output, mask, W)
    if W.scale_dtype == "uint8":
        values = (stored.to(tl.int32) << 23).to(tl.float32, bitcast=True)
    elif W.scale_dtype == "float8_e4m3fn":  # Ampere cannot convert these.
        bits = (stored.to(tl.int16) + (stored & 128).to(tl.int16)) << 7
        values = bits.to(tl.float16, bitcast=True).to(tl.float32) * 256
    elif stored.dtype.is_int():
        values = small_int_to_float(stored)
    else:
        values = stored.to(tl.float32)
    if W.grid_size:
        values = (values + 0.5) * W.scale_step
    if W.has_supers:
        values *= load_entry(supers, super_group, output, mask, W).to(tl.float32)
    return values


@triton.jit
def load_plane(
    plane: tl.tensor, strip: tl.tensor, lane: tl.tensor, mask: tl.tensor, BITS: tl.constexpr
) -> tl.tensor:
    """The stored word that holds word `lane` (0 to 7), of `strip * outputs + output`."""
    return tl.load(plane + strip * (2 * BITS) + (lane if BITS == 4 else lane % (2 * BITS)), mask)


@triton.jit
def unfold(words: tl.tensor, lane: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """Puts word `lane` of a narrow plane into the low bits of each nibble."""
    return words if BITS == 4 else words >> (lane // (2 * BITS) * BITS).to(tl.int16)


@triton.jit
def load_magnitudes(
    tables: tl.tuple,
    grid: tl.tensor,
    octet: tl.tensor,
    output: tl.tensor,
    mask: tl.tensor,
    W: tl.constexpr,
) -> tl.tensor:
    """Of the inputs from `8 * octet`, along the third dimension."""
    lane = tl.arange(0, 8)[None, None, :]
    byte = octet % 4 if W.grid_size == 8 else octet % 4 * 2 + lane // 4
    words = tables[0].to(tl.pointer_type(tl.int32)) + (octet // 4 * W.outputs + output) * W.low_bits
    index = tl.load(words + octet % 4 * W.low_bits // 4, mask) >> byte % 4 * 8 & 255
    if W.index_high_bits:
        first_bit = octet // 4 * (4 * W.low_bits * W.index_high_bits)
        high = load_entry(tables[7], first_bit // 8, output, mask, W).to(tl.int32)
        index |= (
            high >> first_bit % 8 + byte * W.index_high_bits & (2**W.index_high_bits - 1)
        ) << 8
    return tl.load(grid + index * W.grid_size + lane % W.grid_size)


@triton.jit
def _octets(
    plane: tl.tensor, strip: tl.tensor, octet: tl.tensor, mask: tl.tensor, BITS: tl.constexpr
) -> tl.tensor:
    lane = tl.arange(0, 8)[None, None, :]
    words = load_plane(plane, strip, lane, mask, BITS)
    return words >> (octet % 4 * 4 + lane // (2 * BITS) * BITS) & (2**BITS - 1)


@triton.jit
def dequantize_tile(
    tables: tl.tuple,
    lookup: tl.tensor,
    output: tl.tensor,
    exists: tl.tensor,
    first_input: tl.tensor,
    W: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """float32 [outputs, WIDTH], with 0 outside the matrix. A thread makes eight neighbours."""
    codes, scales, zeros, mins, super_scales, super_mins, high_codes, _ = tables
    row, lane = output[:, None, None], tl.arange(0, 8)[None, None, :]
    octet = (first_input // 8 + tl.arange(0, WIDTH // 8))[None, :, None]
    inside = exists[:, None, None] & (octet * 8 < W.inputs)
    strip = octet // 4 * W.outputs + row
    if W.grid_size:
        values = load_magnitudes(tables, lookup, octet, row, inside, W).to(tl.float32)
        values = tl.where(_octets(high_codes, strip, octet, inside, 1) != 0, -values, values)
    else:
        code = _octets(codes, strip, octet, inside, W.low_bits)
        if W.high_bits:
            code |= _octets(high_codes, strip, octet, inside, W.high_bits) << W.low_bits
        values = small_int_to_float(code) if lookup is None else tl.load(lookup + code)

    column = octet * 8 if W.group_size % 8 == 0 else tl.minimum(octet * 8 + lane, W.inputs - 1)
    group, super_group = column // W.group_size, column // W.super_size
    if W.zero_dtype != "None":
        values -= load_entry(zeros, group, row, inside, W).to(tl.float32)
    elif W.zero:
        values -= W.zero
    values *= load_factor(scales, super_scales, group, super_group, row, inside, W)
    if W.has_mins:
        values -= load_factor(mins, super_mins, group, super_group, row, inside, W)
    return tl.reshape(values, (output.shape[0], WIDTH))
