"""The PyTorch kernels, with decode's matmul in C: PyTorch has no fast lookup in a small table.

The C file is compiled when a stage starts, so installing needs no compiler.
"""

from __future__ import annotations

import ctypes
import os
import subprocess
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from raysharded.kernels.fallback import TorchKernels
from raysharded.kernels.quantized import STRIP, QuantizedWeight, codebook_on

_MAX_ROWS = 32  # As in the C file.


@cache
def _compiled() -> Callable[..., None]:
    with tempfile.TemporaryDirectory() as folder:
        library, source = Path(folder, "avx2.so"), Path(__file__).with_suffix(".c")
        flags = ("-O3", "-mavx2", "-mfma", "-fopenmp", "-shared", "-fPIC")
        command = [os.environ.get("CC", "gcc"), *flags, str(source), "-o", str(library)]
        subprocess.run(command, check=True, capture_output=True, timeout=60)
        function = ctypes.CDLL(str(library)).quantized_linear
    function.argtypes, function.restype = [ctypes.c_void_p] * 6 + [ctypes.c_int] * 7, None
    return function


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
        encoding = weight.encoding
        if len(x) > _MAX_ROWS or weight.inputs % STRIP or encoding.group_size % STRIP:
            return super().linear(x, weight)
        out = torch.empty(len(x), weight.outputs, dtype=torch.float32)
        operands = (
            weight.in_stored_order(x).float(),
            weight.codes,
            weight.scales.float(),
            weight.zeros,
        )
        tensors = [t if t is None else t.contiguous() for t in operands]
        tensors += [codebook_on(encoding.codebook, x.device), out]
        _compiled()(
            *(None if tensor is None else tensor.data_ptr() for tensor in tensors),
            *(len(x), weight.outputs, weight.inputs // STRIP, encoding.group_size // STRIP),
            *(encoding.bits, encoding.zero_dtype == torch.float32, torch.get_num_threads()),
        )
        return out.to(x.dtype)
