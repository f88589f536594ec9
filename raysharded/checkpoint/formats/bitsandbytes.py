"""What transformers saves of a model that bitsandbytes quantized. Reading it needs neither."""

from __future__ import annotations

import json
import math
from dataclasses import dataclass
from typing import Any

import torch

from raysharded.checkpoint.formats.base import SCALES, Format, Matrix, Reader, Unpacked
from raysharded.checkpoint.formats.settings import Settings
from raysharded.kernels.encoding import Encoding, whole_row

STATES = tuple(f"weight.quant_state.bitsandbytes__{kind}" for kind in ("nf4", "fp4"))
_TABLES = ("absmax", "quant_map", "nested_absmax", "nested_quant_map")


def four_bit_encoding(inputs: int, block: int, codebook: tuple[float, ...]) -> Encoding:
    """Blocks run on across rows. Where they do, each is cut into groups that stay inside a row."""
    return Encoding(4, math.gcd(inputs, block), torch.float32, codebook=codebook)


def int8_encoding(inputs: int) -> Encoding:
    return Encoding(8, whole_row(inputs), torch.float32, torch.uint8)


def unpack_blocks(
    packed: torch.Tensor, absmax: torch.Tensor, block: int, rows: slice, inputs: int
) -> Unpacked:
    """`packed` holds just those rows, high nibble first; `absmax` is the whole matrix's."""
    first, count = rows.start * inputs, rows.stop - rows.start
    codes = torch.stack((packed >> 4, packed & 15), dim=-1).flatten()[: count * inputs]
    starts = torch.arange(first, rows.stop * inputs, math.gcd(inputs, block), device=packed.device)
    return Unpacked(codes.view(count, inputs), absmax[starts // block].view(count, -1))


@dataclass(frozen=True)
class FourBit(Format):
    method, title = "bitsandbytes", "bitsandbytes"
    suffixes = ("weight", *STATES, *(f"weight.{table}" for table in _TABLES))
    inspected = (*STATES, "weight.quant_map")

    @classmethod
    def inspect(cls, matrix: Matrix, settings: Settings) -> FourBit:
        state, values = _state(matrix), matrix.outputs * matrix.inputs
        weight = matrix.files.entry(f"{matrix.name}.weight")
        # `bnb_4bit_quant_storage` may have dressed the bytes up as any dtype.
        if math.prod(weight.shape) * weight.dtype.itemsize != -(-values // 2):
            raise matrix.misfit("weight")
        blocks = -(-values // state["blocksize"])
        if "nested_blocksize" in state:
            matrix.expect("weight.absmax", (blocks,), (torch.uint8,))
            matrix.expect("weight.nested_quant_map", (256,), SCALES)
            nested_blocks = -(-blocks // state["nested_blocksize"])
            matrix.expect("weight.nested_absmax", (nested_blocks,), SCALES)
        else:
            matrix.expect("weight.absmax", (blocks,), SCALES)
        matrix.expect("weight.quant_map", (16,), SCALES)
        codebook = tuple(matrix.read("weight.quant_map").tolist())
        if not all(abs(value) <= 1 for value in codebook):
            raise matrix.refusal("weight.quant_map", "has values beyond 1. The file is damaged")
        return cls(four_bit_encoding(matrix.inputs, state["blocksize"], codebook))

    @property
    def is_by_row(self) -> bool:
        return False

    def reader(self, matrix: Matrix, device: torch.device) -> Reader:
        state, inputs = _state(matrix), matrix.inputs
        packed, absmax = matrix.read("weight").flatten(), matrix.read("weight.absmax")
        if "nested_blocksize" in state:
            absmax = matrix.read("weight.nested_quant_map").float()[absmax.long()]
            outer = torch.arange(len(absmax)) // state["nested_blocksize"]
            absmax = absmax * matrix.read("weight.nested_absmax")[outer] + state["nested_offset"]
        absmax = absmax.to(device)

        def read(rows: slice) -> Unpacked:
            some = packed.view(torch.uint8)[rows.start * inputs // 2 : -(-rows.stop * inputs // 2)]
            return unpack_blocks(some.to(device), absmax, state["blocksize"], rows, inputs)

        return read


def _state(matrix: Matrix) -> dict[str, Any]:
    suffix = next(filter(matrix.has, STATES))
    try:
        state = json.loads(matrix.read(suffix).numpy().tobytes())
        shape, sizes = state["shape"], (state["blocksize"], state.get("nested_blocksize", 1))
        sound = all(isinstance(size, int) and size > 0 for size in sizes) and (
            "nested_blocksize" not in state or math.isfinite(state["nested_offset"])
        )
    except (ValueError, KeyError, TypeError):
        sound = False
    if not sound:
        raise matrix.refusal(suffix, "is not a bitsandbytes state. The file is damaged")
    if shape != [matrix.outputs, matrix.inputs]:
        raise matrix.refusal(
            suffix,
            f"has the shape {shape}, but the config implies {[matrix.outputs, matrix.inputs]}. "
            "The weights belong to another model",
        )
    return state


@dataclass(frozen=True)
class Int8(Format):
    """`value = weight * SCB / 127`"""

    method, title = "bitsandbytes", "bitsandbytes"
    suffixes = ("weight", "SCB", "weight_format")
    inspected = ("weight_format",)

    @classmethod
    def inspect(cls, matrix: Matrix, settings: Settings) -> Int8:
        matrix.expect("weight", (matrix.outputs, matrix.inputs), (torch.int8,))
        matrix.expect("SCB", (matrix.outputs,), SCALES)
        if matrix.has("weight_format") and matrix.read("weight_format").any():
            raise matrix.refusal("weight_format", "is one GPU's tiling; only rows are supported")
        return cls(int8_encoding(matrix.inputs))

    def reader(self, matrix: Matrix, device: torch.device) -> Reader:
        scales = matrix.read("SCB").to(device).float()[:, None] / 127

        def read(rows: slice) -> Unpacked:
            codes = matrix.read("weight", rows).to(device).view(torch.uint8) ^ 128
            return Unpacked(codes, scales[rows], torch.full_like(scales[rows], 128))

        return read
