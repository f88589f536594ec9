"""Compile gemm.cu, choose its tiles, and launch it. It needs compute capability 9.0."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from raysharded.kernels.cuda import nvrtc, strip
from raysharded.kernels.cuda.strip import TableAddresses
from raysharded.kernels.encoding import UINT4, Encoding
from raysharded.kernels.interface import HOPPER_FUSED_ROWS
from raysharded.kernels.quantized import QuantizedWeight

CAPABILITY = (9, 0)
TILE_ROWS = (32, 64, 96, 128, 160, 192, 256)
_BLOCK_OUTPUTS, _THREADS, _SHARED_BYTES, _MOST_SPLITS = 128, 384, 227 * 1024, 8


class Variant(NamedTuple):
    """Shapes are arguments of the kernel, so a model's matrices share its variants."""

    encoding: Encoding
    dtype: torch.dtype
    rows: int
    step: int

    def source(self, instructions: tuple[str | Path, ...] = ("ptx.cuh", "hopper.cuh")) -> str:
        count = self.rows // 2
        *sums, a0, a1, a2, a3, b = (f"%{index}" for index in range(count + 5))
        definitions = {
            **{"rows": self.rows, "step": self.step, "block_outputs": _BLOCK_OUTPUTS},
            **{"shared_bytes": _SHARED_BYTES, "most_splits": _MOST_SPLITS},
            "wgmma_shape": f'"m64n{self.rows}k16"',
            "wgmma_operands": f'"{{{", ".join(sums)}}}, {{{a0}, {a1}, {a2}, {a3}}}, {b}"',
            "wgmma_sums": ", ".join(f'"+f"(sums[{index}])' for index in range(count)),
        }
        files = (*instructions, "strip.cuh", "gemm.cu")
        return strip.source(files, self.encoding, self.dtype, definitions)


class Tiling(NamedTuple):
    rows: int
    splits: int
    """The blocks of a cluster, which share out a tile's inputs."""
    clusters: int


class _Compiled(NamedTuple):
    kernels: dict[int, nvrtc.Kernel]
    """By the rows of a tile."""
    resident: tuple[int, ...]
    """How many clusters of one block, of two, and so on the GPU runs at once."""


def takes(weight: QuantizedWeight, out: Tensor) -> bool:
    """Whether it can compute this product, and is the fastest to."""
    encoding = weight.encoding
    # The other kernels keep up for longer with plain integers, and the GEMV with 2 bits.
    is_plain = encoding.bits in (4, 8) and not (encoding.codebook or encoding.super_size)
    return (
        (32 if is_plain or encoding.bits == 2 else 16) < len(out) <= HOPPER_FUSED_ROWS
        and weight.outputs % 16 == 0
        and out.data_ptr() % 8 == out.stride(0) % 4 == 0
        and longest_step(encoding, weight.inputs) is not None
    )


def multiply(x: Tensor, weight: QuantizedWeight, out: Tensor) -> bool:
    """`x` is contiguous, in the weight's stored order. False if there is no compiler."""
    rows, outputs, inputs = len(x), weight.outputs, weight.inputs
    step = longest_step(weight.encoding, inputs)
    if compiled := _compile(weight.encoding, x.dtype, step, x.device):
        tiling = choose(rows, outputs, inputs, compiled.resident)
        compiled.kernels[tiling.rows](
            (tiling.splits, tiling.clusters),
            *(nvrtc.tensor_map(x.data_ptr(), rows, inputs, tiling.rows), TableAddresses.of(weight)),
            *(out, out.stride(0), rows, outputs, inputs),
            cluster=tiling.splits,
        )
    return compiled is not None


@cache
def longest_step(encoding: Encoding, inputs: int) -> int | None:
    """A step must lie within one entry of each table, or hold whole ones."""
    if encoding.grid or encoding.group_size < 16:
        return None
    scale_span = encoding.group_size * (2 if encoding.scale_dtype == UINT4 else 1)
    spans = (encoding.group_size, scale_span, encoding.super_size)
    for step in (128, 64):
        if inputs % step == 0 and all(span % step == 0 or step % span == 0 for span in spans):
            return step
    return None


@lru_cache(maxsize=4096)
def choose(rows: int, outputs: int, inputs: int, resident: tuple[int, ...]) -> Tiling:
    """By an estimate of the time, fitted to a sweep over Llama-3-8B's matrices on an H100. Its unit
    is what one more row adds to 128 inputs of a tile, about 4 ns."""
    steps, times = -(-inputs // 128), {}
    for tile_rows in TILE_ROWS:
        tiles = -(-rows // tile_rows) * -(-outputs // _BLOCK_OUTPUTS)
        per_step, adding_splits = 80 + tile_rows, 500 + 2 * tile_rows
        waves = -(-tiles // resident[0])
        times[Tiling(tile_rows, 1, min(tiles, resident[0]))] = waves * steps * per_step
        for splits, most in enumerate(resident[1:steps], start=2):
            if tiles <= most:
                time = -(-steps // splits) * per_step + adding_splits
                times[Tiling(tile_rows, splits, tiles)] = time
    return min(times, key=times.__getitem__)


@cache
def _compile(
    encoding: Encoding, dtype: torch.dtype, step: int, device: torch.device
) -> _Compiled | None:
    """All tiles at once, so that none is compiled while requests wait."""
    # The tallest tile's stages would be too few with a long step.
    variants = (Variant(encoding, dtype, rows, 64 if rows > 192 else step) for rows in TILE_ROWS)
    compile_one = partial(nvrtc.compile_for, capability=CAPABILITY, specific=True)
    try:
        with ThreadPoolExecutor() as pool:
            binaries = list(pool.map(compile_one, map(Variant.source, variants)))
        kernels = [nvrtc.Kernel(binary, "gemm", _THREADS, _SHARED_BYTES) for binary in binaries]
        # A block fills a processor. Clusters leave some idle, since their blocks must be close.
        processors = torch.cuda.get_device_properties(device).multi_processor_count
        resident = (processors, *map(kernels[0].resident_clusters, range(2, _MOST_SPLITS + 1)))
    except (ImportError, RuntimeError) as error:
        nvrtc.warn_of(error)
        return None
    return _Compiled(dict(zip(TILE_ROWS, kernels, strict=True)), resident)
