"""A packed matrix as the structs of unpack.h. They point to its tables as they are stored."""

from __future__ import annotations

import struct
from ctypes import Structure, addressof, c_char_p, c_float, c_int
from functools import cache

import torch

from raysharded.kernels.encoding import E4M3, STRIP, UINT4, Encoding, Tables
from raysharded.kernels.quantized import QuantizedWeight

LANES = 16
"""The most outputs in a vector, and so the fewest that a matrix may have."""

_INTEGERS, _CODEBOOK, _FLOAT8S, _GRID = range(4)
_COMPILED_BITS = {_INTEGERS: (2, 3, 4, 5, 6, 8), _CODEBOOK: (4,), _FLOAT8S: (8,), _GRID: (2, 3)}
_TYPES = {
    torch.float32: 0,
    torch.bfloat16: 1,
    torch.float16: 2,
    torch.uint8: 3,  # As exponents.
    torch.float8_e4m3fn: 4,
    torch.int8: 5,
    UINT4: 6,
}
_UINT8 = 7
_WEIGHT = struct.Struct("PNN" + "PN" * len(Tables._fields))


class _Encoding(Structure):
    _fields_ = (
        ("grid", c_char_p),
        ("codebook", c_float * 16),
        *((name, c_float) for name in ("zero", "scale_step")),
        *((name, c_int) for name in ("codes", "bits", "high_index_bits", "group_size")),
        *((name, c_int) for name in ("super_size", "scale_type", "zero_type", "super_type")),
    )


def as_struct(weight: QuantizedWeight) -> bytes | None:
    """None if the C kernels cannot read it."""
    encoding, outputs = _encoding_struct(weight.encoding), weight.outputs
    if encoding is None or weight.inputs % STRIP or outputs < LANES:
        return None
    fields = [addressof(encoding), outputs, weight.inputs]
    for table in weight.tables:
        if table is None:
            fields += (0, 0)
        elif (strides := table.stride())[-1] == 1:
            fields += (table.data_ptr(), strides[0])
        else:
            return None
    return _WEIGHT.pack(*fields)


@cache
def _encoding_struct(encoding: Encoding) -> _Encoding | None:
    if encoding.group_size % STRIP and encoding.group_size != STRIP // 2:
        return None
    made = _Encoding(
        codes=_INTEGERS,
        codebook=tuple(range(16)),
        zero=encoding.zero,
        bits=encoding.bits,
        group_size=encoding.group_size,
        super_size=encoding.super_size,
        scale_type=_TYPES[encoding.scale_dtype],
        zero_type=_TYPES[torch.float32] if encoding.zero_dtype == torch.float32 else _UINT8,
        super_type=_TYPES[encoding.super_dtype],
    )
    if grid := encoding.grid:
        made.codes, made.grid = _GRID, grid.magnitudes
        made.high_index_bits, made.scale_step = grid.high_bits, grid.scale_step
    elif encoding.codebook == E4M3:
        made.codes = _FLOAT8S
    elif encoding.codebook:
        made.codes, made.codebook = _CODEBOOK, encoding.codebook
    return made if encoding.bits in _COMPILED_BITS[made.codes] else None
