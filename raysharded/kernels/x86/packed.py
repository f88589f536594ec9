"""A packed matrix as the structs of unpack.h. They point to its tables as they are stored."""

from __future__ import annotations

import struct
from ctypes import Structure, addressof, c_char_p, c_float, c_int
from functools import cache

import torch

from raysharded.kernels.encoding import E4M3, STRIP, Encoding, Tables
from raysharded.kernels.quantized import QuantizedWeight

LANES = 16
"""The most outputs in a vector, and so the fewest that a matrix may have."""

_SCALE_TYPES = (
    *(torch.float32, torch.bfloat16, torch.float16),
    *(torch.uint8, torch.float8_e4m3fn, torch.int8, torch.uint4),
)
_UINT8 = len(_SCALE_TYPES)
_WEIGHT = struct.Struct("PNN" + "PN" * len(Tables._fields))


class _Encoding(Structure):
    _fields_ = (
        *((name, c_char_p) for name in ("codebook", "grid")),
        *((name, c_int) for name in ("low_bits", "high_bits", "group_size", "super_size")),
        *((name, c_int) for name in ("scale_type", "zero_type", "super_type")),
        *((name, c_int) for name in ("is_float8", "grid_size", "high_index_bits")),
        *((name, c_float) for name in ("zero", "scale_step")),
    )


def as_struct(weight: QuantizedWeight) -> bytes | None:
    """None if the C kernels cannot read it."""
    encoding, outputs = _encoding_struct(weight.encoding), weight.outputs
    if encoding is None or weight.inputs % STRIP or outputs < LANES:
        return None
    fields = [addressof(encoding), outputs, weight.inputs]
    for table in weight.tables:
        fields += (0, 0) if table is None else (table.data_ptr(), table.stride(0))
    return _WEIGHT.pack(*fields)


@cache
def _encoding_struct(encoding: Encoding) -> _Encoding | None:
    if encoding.group_size % STRIP and encoding.group_size != STRIP // 2:
        return None
    low_bits, high_bits = encoding.planes
    made = _Encoding(
        low_bits=low_bits,
        high_bits=high_bits,
        group_size=encoding.group_size,
        super_size=encoding.super_size,
        scale_type=_SCALE_TYPES.index(encoding.scale_dtype),
        zero_type=_SCALE_TYPES.index(torch.float32)
        if encoding.zero_dtype == torch.float32
        else _UINT8,
        super_type=_SCALE_TYPES.index(encoding.super_dtype),
        is_float8=encoding.codebook == E4M3,
        zero=encoding.zero,
    )
    if codebook := encoding.codebook:
        made.codebook = struct.pack(f"{len(codebook)}f", *codebook)
    if grid := encoding.grid:
        made.grid, made.grid_size = grid.magnitudes, grid.size
        made.high_index_bits, made.scale_step = grid.high_bits, grid.scale_step
    return made
