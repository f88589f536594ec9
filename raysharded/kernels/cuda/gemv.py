"""Compile the variants of gemv.cuh, and launch those for one matrix."""

from __future__ import annotations

import math
from bisect import bisect_left
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from raysharded.kernels.cuda import nvrtc, strip
from raysharded.kernels.cuda.strip import TableAddresses
from raysharded.kernels.encoding import Encoding
from raysharded.kernels.quantized import QuantizedWeight, grid_on

STEP, WIDEST_BLOCK = 128, 64
# The winners of a sweep on an H100, by octets of rows and by whether codes have more than 4 bits,
# and so need more registers. Each has one tiling for each limit on the outputs per processor.
_WIDTHS = (32, 64, math.inf)
_TILINGS = {
    (1, False): ((2, 16, 1), (1, 8, 3), (4, 4, 4)),
    (1, True): ((2, 16, 1), (1, 8, 3), (2, 4, 4)),
    (2, False): ((2, 16, 1), (4, 8, 1), (4, 4, 3)),
    (2, True): ((2, 16, 1), (2, 8, 2), (2, 4, 3)),
    (4, False): ((2, 8, 1), (4, 8, 1), (4, 4, 2)),
    (4, True): ((2, 8, 1), (4, 8, 1), (2, 8, 1)),
}


class Tiling(NamedTuple):
    octets: int
    """Rows, in eights."""
    tiles: int
    """A block's outputs, in sixteens: 1, 2 or 4."""
    warps: int
    resident: int
    """Blocks that must fit a processor together."""


def takes(weight: QuantizedWeight) -> bool:
    outputs = weight.outputs
    return outputs % WIDEST_BLOCK == 0 and weight.encoding.tiles_evenly(outputs, weight.inputs)


def choose(rows: int, weight: QuantizedWeight, processors: int) -> Tiling | None:
    """None where the Triton kernel is needed, or is faster."""
    encoding, width = weight.encoding, bisect_left(_WIDTHS, weight.outputs / processors)
    # Triton gains on this kernel with the rows, and the sooner the less there is to decode.
    if encoding.grid or (encoding.bits < 4 and encoding.super_size):
        most_rows = 64
    elif encoding.super_size and not encoding.codebook:
        most_rows = 32
    else:
        most_rows = 8 if width == 2 and encoding.bits == 4 and not encoding.codebook else 16
    if rows > most_rows or not takes(weight):
        return None
    octets = 1 if rows <= 8 else 2 if rows <= 16 else 4
    return Tiling(octets, *_TILINGS[octets, encoding.bits > 4][width])


def multiply(x: Tensor, weight: QuantizedWeight, tiling: Tiling, out: Tensor) -> bool:
    """`x` is contiguous, in the weight's stored order. False if there is no compiler."""
    if kernel := kernel_for(Variant.of("gemv", tiling, weight, x.dtype), x.device):
        kernel(
            (weight.outputs // (16 * tiling.tiles), -(-len(x) // (8 * tiling.octets))),
            *(TableAddresses.of(weight), grid_of(weight), x, out, len(x), out.stride(0)),
        )
    return kernel is not None


def grid_of(weight: QuantizedWeight) -> Tensor | None:
    grid = weight.encoding.grid
    return grid_on(grid, weight.device) if grid else None


class Variant(NamedTuple):
    name: str
    """Of the kernel, and of its file."""
    tiling: Tiling
    encoding: Encoding
    outputs: int
    inputs: int
    dtype: torch.dtype
    options: tuple[tuple[str, object], ...]

    @classmethod
    def of(
        cls,
        name: str,
        tiling: Tiling,
        weight: QuantizedWeight,
        dtype: torch.dtype,
        **options: object,
    ) -> Variant:
        shape = (weight.outputs, weight.inputs)
        return cls(name, tiling, weight.encoding, *shape, dtype, tuple(options.items()))

    def source(self, instructions: tuple[str | Path, ...] = ("ptx.cuh",)) -> str:
        definitions = {
            **{"gated": 0, "outputs": self.outputs, "inputs": self.inputs},
            **self.tiling._asdict(),
            **dict(self.options),
        }
        files = (*instructions, "strip.cuh", "gemv.cuh", f"{self.name}.cu")
        return strip.source(files, self.encoding, self.dtype, definitions)


@cache
def kernel_for(variant: Variant, device: torch.device) -> nvrtc.Kernel | None:
    try:
        binary = nvrtc.compile_for(variant.source(), torch.cuda.get_device_capability(device))
        return nvrtc.Kernel(binary, variant.name, 32 * variant.tiling.warps)
    except (ImportError, RuntimeError) as error:
        nvrtc.warn_of(error)
        return None
