"""Compile the variants of gemv.cuh, and launch those for one matrix."""

from __future__ import annotations

import logging
import math
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from raysharded.errors import summary
from raysharded.kernels.cuda import nvrtc
from raysharded.kernels.quantized import MXFP4, Encoding, QuantizedWeight

log = logging.getLogger(__name__)

STEP = 64
_UNSIGNED = {1: "unsigned char", 2: "unsigned short", 4: "unsigned int"}
# The winners of a sweep on an H100, by the most outputs per processor that each is for.
_TILINGS = {
    1: {32: (1, 16, 2), 64: (2, 16, 2), 192: (4, 8, 3), 256: (2, 8, 3), math.inf: (4, 8, 3)},
    2: {32: (2, 16, 1), 64: (4, 16, 1), 192: (4, 6, 3), 256: (4, 4, 4), math.inf: (4, 8, 2)},
}


class Tiling(NamedTuple):
    octets: int
    """Rows, in eights."""
    tiles: int
    """A block's outputs, in sixteens: 1, 2 or 4."""
    warps: int
    resident: int
    """Blocks that must fit a processor together."""


def choose(rows: int, weight: QuantizedWeight, processors: int) -> Tiling | None:
    """None where the Triton kernel is needed, or is faster."""
    encoding = weight.encoding
    if (
        (octets := -(-rows // 8)) not in _TILINGS
        or not encoding.is_plain_4_bit
        or any(size % STEP for size in (weight.outputs, weight.inputs, encoding.group_size))
    ):
        return None
    widest = min(width for width in _TILINGS[octets] if weight.outputs <= width * processors)
    return Tiling(octets, *_TILINGS[octets][widest])


def multiply(x: Tensor, weight: QuantizedWeight, tiling: Tiling) -> Tensor | None:
    """`x` is contiguous, in the weight's stored order. None if there is no compiler."""
    if not (
        kernel := kernel_for(Variant("gemv", tiling, weight.encoding, x.dtype), x.device, 5, 3)
    ):
        return None
    out = x.new_empty(len(x), weight.outputs)
    kernel(
        (weight.outputs // (16 * tiling.tiles), 1),
        *addresses(x, weight.codes, weight.scales, weight.zeros, out),
        *(len(x), weight.outputs, weight.inputs // STEP),
    )
    return out


def addresses(*tensors: Tensor | None) -> list[int]:
    return [0 if tensor is None else tensor.data_ptr() for tensor in tensors]


class Variant(NamedTuple):
    name: str
    """Of the kernel, and of its file."""
    tiling: Tiling
    encoding: Encoding
    dtype: torch.dtype
    definitions: tuple[tuple[str, object], ...] = (("GATED", 0),)

    def binary(self, capability: tuple[int, int]) -> bytes:
        encoding = self.encoding
        definitions = dict(self.definitions) | {
            **{name.upper(): count for name, count in self.tiling._asdict().items()},
            "BFLOAT16": int(self.dtype == torch.bfloat16),
            "MXFP4": int(encoding == MXFP4),
            "SCALE": _UNSIGNED[encoding.scale_dtype.itemsize],
            "SCALE_IS_BFLOAT16": int(encoding.scale_dtype == torch.bfloat16),
            "GROUP_STEPS": encoding.group_size // STEP,
        }
        if encoding.codebook and encoding != MXFP4:
            bits = torch.tensor(encoding.codebook, dtype=self.dtype).view(torch.uint64).tolist()
            definitions["CODEBOOK"] = ", ".join(f"{four}ull" for four in bits)
        files = (Path(__file__).with_name(name) for name in ("gemv.cuh", f"{self.name}.cu"))
        return nvrtc.compile_for("".join(map(Path.read_text, files)), definitions, capability)


@cache
def kernel_for(
    variant: Variant, device: torch.device, pointers: int, ints: int
) -> nvrtc.Kernel | None:
    try:
        binary = variant.binary(torch.cuda.get_device_capability(device))
        return nvrtc.Kernel(binary, variant.name, 32 * variant.tiling.warps, pointers, ints)
    except (ImportError, RuntimeError) as error:
        _warn_once(summary(error))
        return None


@cache
def _warn_once(reason: str) -> None:
    log.warning("Decoding uses the slower Triton matmul, since NVRTC failed: %s", reason)
