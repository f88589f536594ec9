"""Quantize dense weights while they load."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from raysharded.config import Method
from raysharded.errors import InputError
from raysharded.kernels.quantized import STRIP, Encoding, QuantizedWeight

BITSANDBYTES_BLOCK = 64

# Stated here so that planning and random weights need no bitsandbytes; a test compares them.
_FP4_MAGNITUDES = tuple(value / 12 for value in (0, 0.0625, 8, 12, 4, 6, 2, 3))
CODEBOOKS = {
    "nf4": (
        *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
        *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
        *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
        *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
    ),
    "fp4": (*_FP4_MAGNITUDES, *(-value for value in _FP4_MAGNITUDES)),
}


@dataclass(frozen=True)
class Quantization:
    method: Method
    group_size: int

    def __str__(self) -> str:
        if self.method == "int4":
            return f"int4 in groups of {self.group_size}"
        return "unquantized" if self.method == "none" else self.method

    def encoding_for(self, inputs: int) -> Encoding | None:
        whole_row = -(-inputs // STRIP) * STRIP
        if self.method in CODEBOOKS:
            # bitsandbytes' blocks run on across rows. Where they do, each is cut into groups that
            # stay inside a row.
            group = math.gcd(inputs, BITSANDBYTES_BLOCK)
            return Encoding(4, group, torch.float32, codebook=CODEBOOKS[self.method])
        if self.method == "int4":
            return Encoding(4, min(self.group_size, whole_row), torch.bfloat16, has_zeros=True)
        if self.method == "int8":
            return Encoding(8, whole_row, torch.float32, has_zeros=True)
        return None

    def apply(self, rows: Tensor) -> QuantizedWeight:
        """Quantize rows of a matrix that start at a multiple of `BITSANDBYTES_BLOCK`."""
        encoding = self.encoding_for(rows.shape[1])
        assert encoding is not None
        if self.method == "int4":
            return _round_groups(rows.float(), encoding)
        if self.method == "int8":
            return _round_rows(rows.float(), encoding)
        return _through_bitsandbytes(rows.float(), encoding, self.method)


def _round_groups(rows: Tensor, encoding: Encoding) -> QuantizedWeight:
    """Round to the nearest of 16 even steps that span each group and include zero."""
    inputs, size = rows.shape[1], encoding.group_size
    groups = torch.nn.functional.pad(rows, (0, -inputs % size)).view(len(rows), -1, size)
    low, high = groups.amin(dim=-1).clamp_(max=0), groups.amax(dim=-1).clamp_(min=0)
    scales = ((high - low) / 15).clamp_(min=1e-30).to(encoding.scale_dtype).float()
    zeros = (-low / scales).round_().clamp_(0, 15)
    codes = (groups / scales[..., None]).round_().add_(zeros[..., None]).clamp_(0, 15)
    return QuantizedWeight.pack(encoding, codes.flatten(1)[:, :inputs].byte(), scales, zeros)


def _round_rows(rows: Tensor, encoding: Encoding) -> QuantizedWeight:
    """bitsandbytes' int8 weights, without its detour through float16 on a GPU."""
    largest = rows.abs().amax(dim=1, keepdim=True).clamp_(min=1e-30)
    codes = (rows * (127 / largest)).round_().add_(128).byte()
    return QuantizedWeight.pack(encoding, codes, largest / 127, torch.full_like(largest, 128))


def _through_bitsandbytes(rows: Tensor, encoding: Encoding, method: str) -> QuantizedWeight:
    try:
        from bitsandbytes.functional import quantize_4bit
    except ImportError:
        raise InputError(
            f"--quantize {method} needs bitsandbytes. Install it, or use --quantize int4."
        ) from None
    packed, state = quantize_4bit(rows, blocksize=BITSANDBYTES_BLOCK, quant_type=method)
    codes = torch.cat((packed >> 4, packed & 15), dim=1).flatten()[: rows.numel()]
    scales = state.absmax.repeat_interleave(BITSANDBYTES_BLOCK // encoding.group_size)
    scales = scales[: rows.numel() // encoding.group_size]
    return QuantizedWeight.pack(encoding, codes.view(rows.shape), scales.view(len(rows), -1))
