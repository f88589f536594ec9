"""The one quantized weight type that every format becomes and every kernel reads."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cache

import torch
from torch import Tensor

STRIP = 32
"""Inputs of one output row that are stored together."""


@dataclass(frozen=True)
class Encoding:
    """How codes map to values: `value = (codebook[code] - zero) * scale`, per group of inputs."""

    bits: int
    group_size: int
    scale_dtype: torch.dtype
    has_zeros: bool = False
    codebook: tuple[float, ...] | None = None
    """None means that a code stands for itself."""

    def nbytes(self, outputs: int, inputs: int) -> int:
        strips, groups = -(-inputs // STRIP), -(-inputs // self.group_size)
        group_bytes = self.scale_dtype.itemsize + self.has_zeros
        return outputs * (strips * STRIP * self.bits // 8 + groups * group_bytes)

    def tiles_evenly(self, outputs: int, inputs: int) -> bool:
        """Whether a matrix has the alignment that the fused matmul needs."""
        return inputs % STRIP == 0 and self.group_size % STRIP == 0 and outputs % 4 == 0


@dataclass(frozen=True)
class QuantizedWeight:
    """A packed [outputs, inputs] matrix.

    `codes` is int16 [strips, outputs, 2 * bits]. Word `i` of a 4-bit strip holds inputs `i`,
    `8 + i`, `16 + i` and `24 + i`, lowest nibble first, which is the order in which a tensor-core
    thread needs them. 8-bit strips are bytes in natural order. Strips come first so that a tile of
    outputs is contiguous. `scales` and `zeros` (uint8) are [groups, outputs].
    """

    encoding: Encoding
    inputs: int
    codes: Tensor
    scales: Tensor
    zeros: Tensor | None

    @classmethod
    def empty(
        cls, encoding: Encoding, outputs: int, inputs: int, device: torch.device
    ) -> QuantizedWeight:
        codes = (-(-inputs // STRIP), outputs, 2 * encoding.bits)
        groups = (-(-inputs // encoding.group_size), outputs)
        return cls(
            encoding,
            inputs,
            torch.empty(codes, dtype=torch.int16, device=device),
            torch.empty(groups, dtype=encoding.scale_dtype, device=device),
            torch.empty(groups, dtype=torch.uint8, device=device) if encoding.has_zeros else None,
        )

    @classmethod
    def pack(
        cls, encoding: Encoding, codes: Tensor, scales: Tensor, zeros: Tensor | None = None
    ) -> QuantizedWeight:
        """Build from uint8 `codes` [outputs, inputs] and `scales`, `zeros` [outputs, groups]."""
        outputs, inputs = codes.shape
        strips = torch.nn.functional.pad(codes, (0, -inputs % STRIP)).view(outputs, -1, STRIP)
        if encoding.bits == 4:
            nibbles = strips.view(outputs, -1, 2, 2, 8)
            strips = (nibbles[:, :, :, 0] | nibbles[:, :, :, 1] << 4).transpose(2, 3).flatten(2)
        return cls(
            encoding,
            inputs,
            strips.transpose(0, 1).contiguous().view(torch.int16),
            scales.T.to(encoding.scale_dtype).contiguous(),
            None if zeros is None else zeros.T.to(torch.uint8).contiguous(),
        )

    @property
    def outputs(self) -> int:
        return self.codes.shape[1]

    def tensors(self) -> list[Tensor]:
        return [self.codes, self.scales, *([] if self.zeros is None else [self.zeros])]

    def rows(self, start: int, stop: int) -> QuantizedWeight:
        """A view of some outputs."""
        if start == 0 and stop >= self.outputs:
            return self
        zeros = None if self.zeros is None else self.zeros[:, start:stop]
        return replace(
            self, codes=self.codes[:, start:stop], scales=self.scales[:, start:stop], zeros=zeros
        )

    def copy_(self, source: QuantizedWeight) -> None:
        for ours, theirs in zip(self.tensors(), source.tensors(), strict=True):
            ours.copy_(theirs)

    def unpack(self) -> Tensor:
        """The codes as uint8 [outputs, inputs]."""
        strips = self.codes.view(torch.uint8).transpose(0, 1)
        if self.encoding.bits == 4:
            pairs = strips.unflatten(2, (8, 2)).transpose(2, 3)
            strips = torch.stack((pairs & 15, pairs >> 4), dim=3)
        return strips.flatten(1)[:, : self.inputs]

    def dequantize(self) -> Tensor:
        """The float32 matrix. This is the definition that the kernels are tested against."""
        values = self.unpack().float()
        if self.encoding.codebook is not None:
            values = values.new_tensor(self.encoding.codebook)[values.long()]
        group = torch.arange(self.inputs, device=values.device) // self.encoding.group_size
        if self.zeros is not None:
            values -= self.zeros[group].T
        return values * self.scales[group].T


@cache
def codebook_on(codebook: tuple[float, ...] | None, device: torch.device) -> Tensor | None:
    return None if codebook is None else torch.tensor(codebook, dtype=torch.float32, device=device)
