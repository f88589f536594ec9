"""Compile and launch CUDA source with the libraries that PyTorch's CUDA builds bring."""

from __future__ import annotations

import ctypes
from typing import Any

import torch

from raysharded.kernels.cuda.overlap import OVERLAP


def compile_for(source: str, definitions: dict[str, object], capability: tuple[int, int]) -> bytes:
    """Raises `ImportError` or `RuntimeError` if NVRTC is missing or cannot do it."""
    from cuda.bindings import nvrtc

    text = "".join(f"#define {name} {value}\n" for name, value in definitions.items()) + source
    [program] = _checked(nvrtc.nvrtcCreateProgram(text.encode(), b"kernel.cu", 0, [], []))
    try:
        options = [b"--gpu-architecture=sm_%d%d" % capability, b"--std=c++17"]
        if nvrtc.nvrtcCompileProgram(program, len(options), options)[0]:
            log = bytearray(*_checked(nvrtc.nvrtcGetProgramLogSize(program)))
            nvrtc.nvrtcGetProgramLog(program, log)
            raise RuntimeError(log.decode(errors="replace").rstrip("\0"))
        binary = bytearray(*_checked(nvrtc.nvrtcGetCUBINSize(program)))
        _checked(nvrtc.nvrtcGetCUBIN(program, binary))
        return bytes(binary)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


class Kernel:
    """On the current device. It must wait for the kernel before it, as overlap.py describes."""

    def __init__(self, binary: bytes, name: str, threads: int, pointers: int, ints: int) -> None:
        """Its parameters are that many pointers, and then that many ints."""
        from cuda.bindings import driver

        self._driver = driver
        self._types = (ctypes.c_void_p,) * pointers + (ctypes.c_int,) * ints
        torch.cuda.current_stream().query()  # Gives this thread the device's context.
        [module] = _checked(driver.cuModuleLoadData(binary))
        [self._function] = _checked(driver.cuModuleGetFunction(module, name.encode()))
        self._config = config = driver.CUlaunchConfig()
        config.blockDimX = threads
        config.blockDimY = config.blockDimZ = config.gridDimZ = 1
        if OVERLAP:
            early = driver.CUlaunchAttribute()
            early.id = (
                driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            )
            early.value.programmaticStreamSerializationAllowed = 1
            config.attrs, config.numAttrs = [early], 1

    def __call__(self, grid: tuple[int, int], *arguments: int) -> None:
        config = self._config
        config.gridDimX, config.gridDimY = grid
        config.hStream = torch.cuda.current_stream().cuda_stream
        _checked(self._driver.cuLaunchKernelEx(config, self._function, (arguments, self._types), 0))


def _checked(answer: tuple[Any, ...]) -> tuple[Any, ...]:
    if answer[0]:
        raise RuntimeError(f"CUDA answered {answer[0].name}")
    return answer[1:]
