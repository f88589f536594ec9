"""Choose, compile and launch the variants of gemv.cu."""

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
from raysharded.kernels.quantized import Encoding, QuantizedWeight

log = logging.getLogger(__name__)

_STEP = 64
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
        or any(size % _STEP for size in (weight.outputs, weight.inputs, encoding.group_size))
    ):
        return None
    widest = min(width for width in _TILINGS[octets] if weight.outputs <= width * processors)
    return Tiling(octets, *_TILINGS[octets][widest])


def multiply(x: Tensor, weight: QuantizedWeight, tiling: Tiling) -> Tensor | None:
    """`x` is contiguous, in the weight's stored order. None if there is no compiler."""
    if not (kernel := _kernel(tiling, weight.encoding, x.dtype, x.device)):
        return None
    out = x.new_empty(len(x), weight.outputs)
    tensors = (x, weight.codes, weight.scales, weight.zeros, out)
    kernel(
        weight.outputs // (16 * tiling.tiles),
        *(0 if tensor is None else tensor.data_ptr() for tensor in tensors),
        *(len(x), weight.outputs, weight.inputs // _STEP),
    )
    return out


def binary_for(
    tiling: Tiling, encoding: Encoding, dtype: torch.dtype, capability: tuple[int, int]
) -> bytes:
    definitions: dict[str, object] = {name.upper(): n for name, n in tiling._asdict().items()}
    definitions |= {
        "BFLOAT16": int(dtype == torch.bfloat16),
        "SCALE": "unsigned int" if encoding.scale_dtype == torch.float32 else "unsigned short",
        "SCALE_IS_BFLOAT16": int(encoding.scale_dtype == torch.bfloat16),
        "GROUP_STEPS": encoding.group_size // _STEP,
    }
    if encoding.codebook:
        bits = torch.tensor(encoding.codebook, dtype=dtype).view(torch.uint64).tolist()
        definitions["CODEBOOK"] = ", ".join(f"{four}ull" for four in bits)
    source = Path(__file__).with_suffix(".cu").read_text()
    return nvrtc.compile_for(source, definitions, capability)


@cache
def _kernel(
    tiling: Tiling, encoding: Encoding, dtype: torch.dtype, device: torch.device
) -> nvrtc.Kernel | None:
    try:
        binary = binary_for(tiling, encoding, dtype, torch.cuda.get_device_capability(device))
        return nvrtc.Kernel(binary, "few_rows", 32 * tiling.warps, pointers=5, ints=3)
    except (ImportError, RuntimeError) as error:
        _warn_once(summary(error))
        return None


@cache
def _warn_once(reason: str) -> None:
    log.warning("Decoding uses the slower Triton matmul, since NVRTC failed: %s", reason)
