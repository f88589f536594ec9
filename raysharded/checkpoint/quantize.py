"""Quantize dense weights while they load."""

from __future__ import annotations

import logging
import re
import sys
from dataclasses import dataclass, field
from importlib import import_module
from types import ModuleType
from typing import get_args

import torch
from torch import Tensor

from raysharded.checkpoint.formats import bitsandbytes
from raysharded.checkpoint.formats.base import Format, Unpacked
from raysharded.config import Method
from raysharded.errors import InputError
from raysharded.kernels.encoding import Encoding, whole_row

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
    packs_rest: bool = False
    """Whether `--quantize-rest int8` packs what the method leaves dense."""

    def __str__(self) -> str:
        groups = f" in groups of {self.group_size}" if self.method == "int4" else ""
        label = "unquantized" if self.method == "none" else self.method + groups
        return label_with_rest(label) if self.packs_rest else label

    @classmethod
    def from_label(cls, label: str) -> Quantization | None:
        """The inverse of `str`."""
        size = int(found[1]) if (found := re.search(r"groups of (\d+)", label)) else 128
        forms = (cls(method, size, rest) for method in get_args(Method) for rest in (False, True))
        return next((form for form in forms if str(form) == label), None)

    @property
    def flags(self) -> str:
        return f"--quantize {self.method}" + " --quantize-rest int8" * self.packs_rest

    def encoding_for(self, inputs: int) -> Encoding | None:
        if self.method in CODEBOOKS:
            codebook = CODEBOOKS[self.method]
            return bitsandbytes.four_bit_encoding(inputs, BITSANDBYTES_BLOCK, codebook)
        if self.method == "int4":
            return Encoding(4, min(self.group_size, whole_row(inputs)), torch.bfloat16, torch.uint8)
        return bitsandbytes.int8_encoding(inputs) if self.method == "int8" else None

    def unpacked(self, rows: Tensor) -> Unpacked:
        """Quantize rows of a matrix that start at a multiple of `BITSANDBYTES_BLOCK`."""
        encoding = self.encoding_for(rows.shape[1])
        assert encoding is not None
        if self.method == "int4":
            return _round_groups(rows.float(), encoding)
        if self.method == "int8":
            return _round_rows(rows.float())
        return _through_bitsandbytes(rows.float(), self.method)


@dataclass(frozen=True)
class GroupedInt8:
    """Symmetric, with a scale for each group."""

    group_size: int

    def encoding_for(self, inputs: int) -> Encoding:
        return Encoding(8, min(self.group_size, whole_row(inputs)), torch.bfloat16, zero=128)

    def unpacked(self, rows: Tensor) -> Unpacked:
        encoding = self.encoding_for(inputs := rows.shape[1])
        groups = _in_groups(rows.float(), encoding.group_size)
        scales = (groups.abs().amax(dim=-1) / 127).clamp_(min=1e-30).to(encoding.scale_dtype)
        codes = (groups / scales[..., None]).round_().add_(128).clamp_(0, 255)
        return Unpacked(codes.flatten(1)[:, :inputs].byte(), scales)


REST = GroupedInt8(128)
"""What `--quantize-rest int8` applies."""


def label_with_rest(label: str) -> str:
    return "int8 throughout" if label == "unquantized" else f"{label}, the rest in int8"


@dataclass(frozen=True)
class Rounded(Format):
    """A matrix that is stored dense, and held packed."""

    quantizer: Quantization | GroupedInt8 = field(kw_only=True)

    @classmethod
    def by(cls, quantizer: Quantization | GroupedInt8, inputs: int) -> Rounded:
        return cls(quantizer.encoding_for(inputs), quantizer=quantizer)


def _in_groups(rows: Tensor, size: int) -> Tensor:
    return torch.nn.functional.pad(rows, (0, -rows.shape[1] % size)).view(len(rows), -1, size)


def _round_groups(rows: Tensor, encoding: Encoding) -> Unpacked:
    """Round to the nearest of 16 even steps that span each group and include zero."""
    inputs, groups = rows.shape[1], _in_groups(rows, encoding.group_size)
    low, high = groups.amin(dim=-1).clamp_(max=0), groups.amax(dim=-1).clamp_(min=0)
    scales = ((high - low) / 15).clamp_(min=1e-30).to(encoding.scale_dtype).float()
    zeros = (-low / scales).round_().clamp_(0, 15)
    codes = (groups / scales[..., None]).round_().add_(zeros[..., None]).clamp_(0, 15)
    return Unpacked(codes.flatten(1)[:, :inputs].byte(), scales, zeros)


def _round_rows(rows: Tensor) -> Unpacked:
    """bitsandbytes' int8 weights, without its detour through float16 on a GPU."""
    largest = rows.abs().amax(dim=1, keepdim=True).clamp_(min=1e-30)
    codes = (rows * (127 / largest)).round_().add_(128).byte()
    return Unpacked(codes, largest / 127, torch.full_like(largest, 128))


def import_bitsandbytes() -> ModuleType:
    """With the `kernels` package hidden from it.

    On a CPU with AVX-512 BF16, the import would use that to download a matmul from the hub and load
    it. Quantizing needs no matmul.
    """
    if "bitsandbytes" in sys.modules:
        return import_module("bitsandbytes")
    log, kernels = logging.getLogger("bitsandbytes.backends.cpu.ops"), sys.modules.get("kernels")
    sys.modules["kernels"], log.disabled = None, True  # type: ignore[assignment]
    try:
        return import_module("bitsandbytes")
    finally:
        sys.modules.pop("kernels", None)
        sys.modules.update({"kernels": kernels} if kernels else {})
        log.disabled = False


def _through_bitsandbytes(rows: Tensor, method: str) -> Unpacked:
    try:
        quantize_4bit = import_bitsandbytes().functional.quantize_4bit
    except ImportError:
        raise InputError(
            f"--quantize {method} needs bitsandbytes. Install it, or use --quantize int4."
        ) from None
    packed, state = quantize_4bit(rows, blocksize=BITSANDBYTES_BLOCK, quant_type=method)
    every = slice(0, len(rows))
    return bitsandbytes.unpack_blocks(
        packed, state.absmax, BITSANDBYTES_BLOCK, every, rows.shape[1]
    )
