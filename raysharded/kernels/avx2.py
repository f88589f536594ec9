"""The PyTorch kernels, with unpacking in C: PyTorch has no fast lookup in a small table.

The C file is compiled when a stage starts, so installing needs no compiler.
"""

from __future__ import annotations

import ctypes
import os
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from raysharded.kernels.fallback import TorchKernels, matmul
from raysharded.kernels.quantized import STRIP, QuantizedWeight, codebook_on

_MAX_ROWS = 32  # As in the C file.


@cache
def _compiled() -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        library, source = Path(folder, "avx2.so"), Path(__file__).with_suffix(".c")
        flags = ("-O3", "-mavx2", "-mfma", "-fopenmp", "-shared", "-fPIC")
        command = [os.environ.get("CC", "gcc"), *flags, str(source), "-o", str(library)]
        subprocess.run(command, check=True, capture_output=True, timeout=60)
        loaded = ctypes.CDLL(str(library))
    loaded.quantized_linear.argtypes = [ctypes.c_void_p] * 6 + [ctypes.c_int] * 7
    loaded.dequantize.argtypes = [ctypes.c_void_p] * 5 + [ctypes.c_int] * 6
    return loaded


@cache
def obstacle() -> str | None:
    """Why these kernels cannot run here, if they cannot."""
    if torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        return "this CPU has no AVX2"
    try:
        _compiled()
    except (OSError, subprocess.SubprocessError):
        return "the AVX2 kernel needs gcc, or $CC, with OpenMP"
    return None


class Avx2Kernels(TorchKernels):
    def linear(self, x: Tensor, weight: QuantizedWeight) -> Tensor:
        if not _is_aligned(weight):
            return super().linear(x, weight)
        x = weight.in_stored_order(x)
        if len(x) > _MAX_ROWS:
            return matmul.multiply(x, _tiles(weight, x.dtype), weight.outputs)
        out = torch.empty(len(x), weight.outputs, dtype=torch.float32)
        tensors = [x.float().contiguous(), *_tables(weight), out]
        _compiled().quantized_linear(*_addresses(tensors), len(x), *_sizes(weight))
        return out.to(x.dtype)

    def linear_backward(self, gradient: Tensor, weight: QuantizedWeight) -> Tensor:
        if not _is_aligned(weight):
            return super().linear_backward(gradient, weight)
        tiles = _tiles(weight, gradient.dtype)
        return weight.in_natural_order(matmul.multiply_back(gradient, tiles, weight.inputs))


def _tiles(weight: QuantizedWeight, dtype: torch.dtype) -> matmul.Tiles:
    """Each overwrites the one before it."""
    step = min(matmul.tile_outputs(weight), weight.outputs)
    dense = torch.empty(step, weight.inputs, dtype=torch.float32)
    for first in range(0, weight.outputs, step):
        tile = weight.rows(first, first + step)
        tensors = [*_tables(tile), dense]
        _compiled().dequantize(*_addresses(tensors), *_sizes(tile))
        yield slice(first, first + step), dense[: tile.outputs].to(dtype)


def _is_aligned(weight: QuantizedWeight) -> bool:
    return weight.inputs % STRIP == 0 and weight.encoding.group_size % STRIP == 0


def _tables(weight: QuantizedWeight) -> list[Tensor | None]:
    codebook = codebook_on(weight.encoding.codebook, weight.codes.device)
    tables = (weight.codes, weight.scales.float(), weight.zeros, codebook)
    return [None if table is None else table.contiguous() for table in tables]


def _sizes(weight: QuantizedWeight) -> tuple[int, ...]:
    encoding = weight.encoding
    strips = (weight.inputs // STRIP, encoding.group_size // STRIP)
    float_zeros = encoding.zero_dtype == torch.float32
    return (weight.outputs, *strips, encoding.bits, float_zeros, torch.get_num_threads())


def _addresses(tensors: list[Tensor | None]) -> list[int | None]:
    return [None if tensor is None else tensor.data_ptr() for tensor in tensors]
