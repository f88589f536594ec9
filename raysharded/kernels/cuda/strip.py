"""Describe a packed matrix to the CUDA kernels, which decode it with strip.cuh."""

from __future__ import annotations

import ctypes
from collections.abc import Iterable, Mapping
from pathlib import Path

import torch

from raysharded.kernels.encoding import UINT4, Encoding, Tables
from raysharded.kernels.quantized import QuantizedWeight

_FOLDER = Path(__file__).parent
_NUMBERS = {
    None: "NONE",
    torch.float32: "FLOAT32",
    torch.float16: "FLOAT16",
    torch.bfloat16: "BRAIN_FLOAT",
    torch.float8_e4m3fn: "FP8",
    torch.int8: "INT8",
    torch.uint8: "UINT8",
    UINT4: "UINT4",
}


class TableAddresses(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_void_p) for name in Tables._fields)

    @classmethod
    def of(cls, weight: QuantizedWeight) -> TableAddresses:
        return cls(*[None if table is None else table.data_ptr() for table in weight.tables])


def source(
    files: Iterable[str | Path],
    encoding: Encoding,
    dtype: torch.dtype,
    definitions: Mapping[str, object],
) -> str:
    """Files of this folder, after macros for the encoding and for `definitions`, in capitals."""
    macros = {**_describe(encoding, dtype), **definitions}
    lines = (f"#define {name.upper()} {value}\n" for name, value in macros.items())
    return "".join((*lines, *((_FOLDER / name).read_text() for name in files)))


def _describe(encoding: Encoding, dtype: torch.dtype) -> dict[str, object]:
    grid, codebook, fours = encoding.grid, encoding.codebook, []
    if encoding.has_table:
        element = "LOOKED_UP"
        fours = torch.tensor(codebook, dtype=dtype).view(torch.uint64).tolist()
    else:
        element = "MINIFLOAT" if codebook else "GRID" if grid else "INTEGER"
    return {
        "BFLOAT16": int(dtype == torch.bfloat16),
        "ELEMENT": element,
        "CODEBOOK": ", ".join(f"{four}ull" for four in fours),
        "LOW_BITS": encoding.planes[0],
        "HIGH_BITS": encoding.planes[1],
        "GROUP": encoding.group_size,
        "SCALES": _NUMBERS[encoding.scale_dtype].replace("UINT8", "EXPONENT"),
        "ZEROS": _NUMBERS[encoding.zero_dtype],
        "ZERO": encoding.zero,
        "HAS_MINS": int(encoding.has_mins),
        "SUPER": encoding.super_size or 128,
        "SUPERS": _NUMBERS[encoding.super_dtype if encoding.super_size else None],
        "GRID_SIZE": grid.size if grid else 0,
        "INDEX_HIGH_BITS": grid.high_bits if grid else 0,
        "SCALE_STEP": f"float({grid.scale_step if grid else 1})",
    }
