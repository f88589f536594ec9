"""Compile and launch CUDA source with the libraries that PyTorch's CUDA builds bring."""

from __future__ import annotations

import ctypes
import logging
from functools import cache, lru_cache
from typing import Any

import torch
from torch import Tensor

from raysharded.errors import summary
from raysharded.kernels.cuda.overlap import OVERLAP

log = logging.getLogger(__name__)

Argument = Tensor | int | ctypes.Structure | None
"""None is a null pointer."""


def compile_for(source: str, capability: tuple[int, int], specific: bool = False) -> bytes:
    """Raises `ImportError` or `RuntimeError` if NVRTC is missing or cannot do it. `specific`
    allows the instructions that later GPUs lack."""
    from cuda.bindings import nvrtc

    [program] = _checked(nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], []))
    try:
        options = [b"--gpu-architecture=sm_%d%d" % capability + b"a" * specific, b"--std=c++17"]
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


def warn_of(error: Exception) -> None:
    """That a kernel could not be built. Each reason is logged once."""
    _warn_once(summary(error))


@cache
def _warn_once(reason: str) -> None:
    log.warning("Packed weights use the slower Triton matmul, since NVRTC failed: %s", reason)


class Kernel:
    """On the current device. It must wait for the kernel before it, as overlap.py describes."""

    def __init__(self, binary: bytes, name: str, threads: int, shared_bytes: int = 0) -> None:
        """`shared_bytes` is its dynamic shared memory."""
        from cuda.bindings import driver

        self._driver, self._threads, self._shared_bytes = driver, threads, shared_bytes
        self._configs: dict[int, Any] = {}
        torch.cuda.current_stream().query()  # Gives this thread the device's context.
        [module] = _checked(driver.cuModuleLoadData(binary))
        [self._function] = _checked(driver.cuModuleGetFunction(module, name.encode()))
        limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        _checked(driver.cuFuncSetAttribute(self._function, limit, shared_bytes))

    def __call__(self, grid: tuple[int, int], *arguments: Argument, cluster: int = 1) -> None:
        """`cluster` blocks that follow each other along the grid's first axis run together."""
        config = self._config(grid, cluster)
        config.hStream = torch.cuda.current_stream().cuda_stream
        parameters = tuple(zip(*map(_with_type, arguments), strict=True))
        _checked(self._driver.cuLaunchKernelEx(config, self._function, parameters, 0))

    def resident_clusters(self, cluster: int) -> int:
        """How many of this size, which is at least 2, the GPU runs at once."""
        config = self._config((cluster, 1), cluster)
        return int(*_checked(self._driver.cuOccupancyMaxActiveClusters(self._function, config)))

    def _config(self, grid: tuple[int, int], cluster: int) -> Any:
        if cluster not in self._configs:
            config = self._configs[cluster] = self._driver.CUlaunchConfig()
            config.blockDimX, config.sharedMemBytes = self._threads, self._shared_bytes
            config.blockDimY = config.blockDimZ = config.gridDimZ = 1
            if attributes := self._attributes(cluster):
                config.attrs, config.numAttrs = attributes, len(attributes)
        config = self._configs[cluster]
        config.gridDimX, config.gridDimY = grid
        return config

    def _attributes(self, cluster: int) -> list[Any]:
        ids = self._driver.CUlaunchAttributeID
        early, together = self._driver.CUlaunchAttribute(), self._driver.CUlaunchAttribute()
        early.id = ids.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        early.value.programmaticStreamSerializationAllowed = 1
        together.id = ids.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        size = together.value.clusterDim
        size.x, size.y, size.z = cluster, 1, 1
        return [early] * OVERLAP + [together] * (cluster > 1)


class TensorMap(ctypes.Structure):
    """Tells the copy engine of compute capability 9.0 how to read tiles of a matrix."""

    _fields_ = (("opaque", ctypes.c_uint64 * 16),)


@lru_cache(maxsize=1024)
def tensor_map(address: int, rows: int, columns: int, tile_rows: int) -> TensorMap:
    """For a contiguous matrix of 16-bit values. A tile has 64 columns, is swizzled as wgmma reads
    it, and has zeros past the last row."""
    from cuda.bindings import driver

    wide, narrow = driver.cuuint64_t, driver.cuuint32_t
    answer = driver.cuTensorMapEncodeTiled(
        driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT16,
        2,
        address,
        [wide(columns), wide(rows)],
        [wide(2 * columns)],
        [narrow(64), narrow(tile_rows)],
        [narrow(1), narrow(1)],
        driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
        driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    [encoded] = _checked(answer)
    return TensorMap.from_buffer_copy(TensorMap.from_address(encoded.getPtr()))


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
