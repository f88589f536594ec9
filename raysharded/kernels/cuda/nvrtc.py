"""Compile and launch CUDA source with the libraries that PyTorch's CUDA builds bring."""

from __future__ import annotations

import ctypes
from typing import Any

import torch
from torch import Tensor

from raysharded.kernels.cuda.overlap import OVERLAP

Argument = Tensor | int | ctypes.Structure | None
"""None is a null pointer."""


def compile_for(source: str, capability: tuple[int, int]) -> bytes:
    """Raises `ImportError` or `RuntimeError` if NVRTC is missing or cannot do it."""
    from cuda.bindings import nvrtc

    [program] = _checked(nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], []))
    try:
        options = [b"--gpu-architecture=sm_%d%d" % capability, b"--std=c++17"]
        options.append(b"--device-as-default-execution-space")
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

    def __init__(self, binary: bytes, name: str, threads: int) -> None:
        from cuda.bindings import driver

        self._driver = driver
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

    def __call__(self, grid: tuple[int, int], *arguments: Argument) -> None:
        config = self._config
        config.gridDimX, config.gridDimY = grid
        config.hStream = torch.cuda.current_stream().cuda_stream
        parameters = tuple(zip(*map(_with_type, arguments), strict=True))
        _checked(self._driver.cuLaunchKernelEx(config, self._function, parameters, 0))


def _with_type(argument: Argument) -> tuple[object, type | None]:
    if isinstance(argument, Tensor):
        return argument.data_ptr(), ctypes.c_void_p
    if argument is None:
        return 0, ctypes.c_void_p
    return argument, ctypes.c_int if isinstance(argument, int) else None


def _checked(answer: tuple[Any, ...]) -> tuple[Any, ...]:
    if answer[0]:
        raise RuntimeError(f"CUDA answered {answer[0].name}")
    return answer[1:]
