"""The C files beside this are compiled when first needed, so installing needs no compiler."""

from __future__ import annotations

import ctypes
import hashlib
import os
import platform
import subprocess
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path

import torch

# Each takes so many pointers, then ints, then floats.
_SIGNATURES = {
    "quantized_linear": (4, 2, 0),
    "dense_linear": (3, 4, 0),
    "dequantize": (2, 1, 0),
    "dequantize_rows": (4, 1, 0),
    "add_norm": (5, 2, 1),
    "rotate_and_store": (6, 5, 1),
    "attend": (7, 8, 1),
}


@cache
def compiled() -> ctypes.CDLL:
    command = [os.environ.get("CC", "gcc"), "-O3", "-fno-math-errno", "-fopenmp"]
    command += ["-mavx2", "-mfma", "-mf16c"]
    if torch.backends.cpu.get_cpu_capability() == "AVX512":
        command += ["-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]
    loaded = _load([*command, "-shared", "-fPIC"], sorted(Path(__file__).parent.glob("*.[ch]")))
    for name, (pointers, ints, floats) in _SIGNATURES.items():
        kinds = [ctypes.c_void_p] * pointers + [ctypes.c_int] * ints + [ctypes.c_float] * floats
        function = getattr(loaded, name)
        function.argtypes, function.restype = kinds, None
    return loaded


def _load(command: list[str], sources: list[Path]) -> ctypes.CDLL:
    """Compiling takes as long as importing PyTorch, so the result is kept where it can be."""
    recipe = repr((command, platform.libc_ver(), [source.read_text() for source in sources]))
    root = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))  # noqa: PTH111
    kept = root / "raysharded" / f"x86-{hashlib.sha256(recipe.encode()).hexdigest()[:32]}.so"
    with suppress(OSError):
        if root.is_absolute() and kept.stat().st_uid == os.getuid():
            return ctypes.CDLL(str(kept))
    with tempfile.TemporaryDirectory() as folder:
        built = Path(folder, kept.name)
        units = [str(source) for source in sources if source.suffix == ".c"]
        arguments = [*command, *units, "-lm", "-o", str(built)]
        subprocess.run(arguments, check=True, capture_output=True, timeout=60)
        if root.is_absolute():
            with suppress(OSError):
                _keep(built.read_bytes(), kept)
        return ctypes.CDLL(str(built))


def _keep(binary: bytes, path: Path) -> None:
    """Whole or not at all: loading half a library would crash."""
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        with (draft := Path(folder, path.name)).open("wb") as file:
            file.write(binary)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)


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
