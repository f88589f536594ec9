"""How a checkpoint's settings say that each of its linears is quantized."""

from __future__ import annotations

import fnmatch
import re
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import torch

from raysharded.kernels.encoding import MXFP4, Encoding, fp8, nvfp4, whole_row

# Settings name modules as their writer did, which need not be as the model does here.
_TEXT_PREFIXES = ("model.language_model.", "language_model.model.", "model.", "backbone.")
_NUMBERED = {"gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}


class Scheme(NamedTuple):
    method: str
    """That of the format which reads it."""
    bits: int
    group_size: int = -1
    """The inputs that share a scale. -1 means a whole row."""
    block_rows: int = 1
    """The outputs that share a scale."""

    def encoding(self, inputs: int) -> Encoding:
        """With 16-bit scales for integers, as most checkpoints have."""
        if self.method == "mxfp4":
            return MXFP4
        if self.method == "nvfp4":
            return nvfp4(inputs)
        grouped = 0 < self.group_size < inputs
        size = self.group_size if grouped else whole_row(inputs)
        if self.method == "fp8":
            return fp8(size)
        if self.method == "early gptq":
            return integers(self.bits, size, torch.float32, torch.uint8 if grouped else torch.float)
        return integers(self.bits, size, torch.float16)


MXFP4_SCHEME, MXFP8_SCHEME = Scheme("mxfp4", 4, 32), Scheme("fp8", 8, 32)
NVFP4_SCHEME = Scheme("nvfp4", 4, 16)


def integers(
    bits: int, group_size: int, scale_dtype: torch.dtype, zero_dtype: torch.dtype = torch.uint8
) -> Encoding:
    """No encoding has 7 bits, so those are held in 8."""
    return Encoding(8 if bits == 7 else bits, group_size, scale_dtype, zero_dtype)


@dataclass
class Rules:
    """Schemes by the name of a linear, where None means dense. Names come before patterns."""

    names: dict[str, Scheme | None] = field(default_factory=dict)
    """One that ends in a dot stands for all that is inside that module."""
    patterns: list[tuple[re.Pattern[str], Scheme | None]] = field(default_factory=list)
    """Matched from the start of a name. The first holds."""

    def add_module(self, name: str, scheme: Scheme | None) -> None:
        self.names[name] = self.names[f"{name}."] = scheme

    def add_pattern(self, pattern: str, scheme: Scheme | None) -> None:
        """One that is no regular expression is read as a glob, since publishers mix the two."""
        try:
            self.patterns.append((re.compile(pattern), scheme))
        except re.error:
            self.patterns.append((re.compile(fnmatch.translate(pattern)), scheme))

    @cached_property
    def schemes(self) -> frozenset[Scheme]:
        return frozenset(filter(None, (*self.names.values(), *(x for _, x in self.patterns))))

    def find(self, linear: str, default: Scheme | None) -> Scheme | None:
        spellings = _spellings(linear)
        for name in spellings:
            parents = (name[: dot.end()] for dot in re.finditer(r"\.", name))
            for key in reversed((*parents, name)):
                if key in self.names:
                    return self.names[key]
        matches = (x for pattern, x in self.patterns if any(map(pattern.match, spellings)))
        return next(matches, default)


def _spellings(linear: str) -> list[str]:
    """Its own comes first."""
    if linear == "lm_head":
        return [linear, "language_model.lm_head"]
    if not (own := next(filter(linear.startswith, _TEXT_PREFIXES), None)):
        return [linear]
    inner = linear.removeprefix(own)
    names = [linear, *(prefix + inner for prefix in _TEXT_PREFIXES if prefix != own)]
    if ".mlp." in inner:
        module, _, last = inner.replace(".mlp.", ".block_sparse_moe.").rpartition(".")
        last = _NUMBERED.get(last, last) if ".experts." in module else last
        names += (f"{prefix}{module}.{last}" for prefix in _TEXT_PREFIXES)  # MiniMax, Mixtral
        names.append(inner.replace(".mlp.", ".ffn."))  # DeepSeek-V4
    return names
