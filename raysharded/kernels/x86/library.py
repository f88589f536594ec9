"""The C files beside this are compiled when a stage starts, so installing needs no compiler."""

from __future__ import annotations

import ctypes
import os
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import torch

# Each takes so many pointers, then ints, then floats.
_SIGNATURES = {
    "quantized_linear": (6, 7, 0),
    "wide_linear": (6, 6, 0),
    "dequantize": (5, 6, 0),
    "add_norm": (5, 2, 1),
    "rotate_and_store": (6, 5, 1),
    "attend": (7, 8, 0),
}


def is_wide() -> bool:
    return torch.backends.cpu.get_cpu_capability() == "AVX512"


@cache
def compiled() -> ctypes.CDLL:
    flags = ["-O3", "-mavx2", "-mfma", "-fno-math-errno", "-fopenmp", "-shared", "-fPIC"]
    flags += ["-mavx512f", "-mavx512dq", "-mavx512vl"] * is_wide()
    with tempfile.TemporaryDirectory() as folder:
        library, sources = f"{folder}/x86.so", map(str, Path(__file__).parent.glob("*.c"))
        command = [os.environ.get("CC", "gcc"), *flags, *sources, "-lm", "-o", library]
        subprocess.run(command, check=True, capture_output=True, timeout=60)
        loaded = ctypes.CDLL(library)
    for name, (pointers, ints, floats) in _SIGNATURES.items():
        if function := getattr(loaded, name, None):
            kinds = [ctypes.c_void_p] * pointers + [ctypes.c_int] * ints + [ctypes.c_float] * floats
            function.argtypes, function.restype = kinds, None
    return loaded


@cache
def obstacle() -> str | None:
    """Why these kernels cannot run here, if they cannot."""
    if torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        return "this CPU has no AVX2"
    try:
        compiled()
    except (OSError, subprocess.SubprocessError):
        return "the AVX2 kernels need gcc, or $CC, with OpenMP"
    return None
