"""The one quantized weight type that every format becomes and every kernel reads."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cache

import torch
from torch import Tensor

STRIP = 32
"""Inputs of one output row that are stored together."""

_E2M1_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
E2M1 = (*_E2M1_MAGNITUDES, *(-value for value in _E2M1_MAGNITUDES))
"""The codebook of 4-bit floats."""


@dataclass(frozen=True)
class Encoding:
    """How codes map to values: `value = (codebook[code] - zero) * scale`, per group of inputs."""

    bits: int
    group_size: int
    scale_dtype: torch.dtype
    """uint8 holds exponents: `s` stands for 2^(s - 127), and 0 for 0."""
    zero_dtype: torch.dtype | None = None
    """uint8; or float32, only where a row is one group. None means that every zero is 0."""
    codebook: tuple[float, ...] | None = None
    """None means that a code stands for itself."""

    @property
    def is_plain_4_bit(self) -> bool:
        """With either a codebook or whole zero points, which the fastest kernels need."""
        return self.bits == 4 and self.zero_dtype == (None if self.codebook else torch.uint8)

    def nbytes(self, outputs: int, inputs: int) -> int:
        strips, groups = -(-inputs // STRIP), -(-inputs // self.group_size)
        group_bytes = sum(dtype.itemsize for dtype in (self.scale_dtype, self.zero_dtype) if dtype)
        return outputs * (strips * STRIP * self.bits // 8 + groups * group_bytes)

    def tiles_evenly(self, outputs: int, inputs: int) -> bool:
        """Whether a matrix has the alignment that the fused matmul needs."""
        return inputs % STRIP == 0 and self.group_size % STRIP == 0 and outputs % 4 == 0


MXFP4 = Encoding(4, 32, torch.uint8, codebook=E2M1)


def whole_row(inputs: int) -> int:
    """The group size at which a row is one group."""
    return -(-inputs // STRIP) * STRIP


@dataclass(frozen=True)
class QuantizedWeight:
    """A packed [outputs, inputs] matrix or, with one more leading dimension, a stack of them.

    `codes` is int16 [strips, outputs, 2 * bits]. Strips come first so that a tile of outputs is
    contiguous. `scales` and `zeros` are [groups, outputs].

    Word `i` of a 4-bit strip holds inputs `i`, `8 + i`, `16 + i` and `24 + i`, lowest nibble first,
    which is the order in which a tensor-core thread needs them. Narrower codes fold those eight
    words: see `nibble_words`. 8-bit strips are bytes in natural order.
    """

    encoding: Encoding
    inputs: int
    codes: Tensor
    scales: Tensor
    zeros: Tensor | None
    order: Tensor | None = None
    """int32: the input that each stored column takes. It makes act-order groups consecutive."""

    @classmethod
    def empty(
        cls, encoding: Encoding, shape: tuple[int, ...], device: torch.device, ordered: bool = False
    ) -> QuantizedWeight:
        *stack, outputs, inputs = shape
        codes = (*stack, -(-inputs // STRIP), outputs, 2 * encoding.bits)
        groups = (*stack, -(-inputs // encoding.group_size), outputs)
        zero_dtype = encoding.zero_dtype
        return cls(
            encoding,
            inputs,
            torch.empty(codes, dtype=torch.int16, device=device),
            torch.empty(groups, dtype=encoding.scale_dtype, device=device),
            torch.empty(groups, dtype=zero_dtype, device=device) if zero_dtype else None,
            torch.empty(*stack, inputs, dtype=torch.int32, device=device) if ordered else None,
        )

    @classmethod
    def pack(
        cls, encoding: Encoding, codes: Tensor, scales: Tensor, zeros: Tensor | None = None
    ) -> QuantizedWeight:
        """Build from uint8 `codes` [outputs, inputs] and `scales`, `zeros` [outputs, groups]."""
        outputs, inputs = codes.shape
        strips = torch.nn.functional.pad(codes, (0, -inputs % STRIP)).view(outputs, -1, STRIP)
        if encoding.bits < 8:
            nibbles = strips.view(outputs, -1, 2, 2, 8)
            strips = (nibbles[:, :, :, 0] | nibbles[:, :, :, 1] << 4).transpose(2, 3).flatten(2)
        words = strips.transpose(0, 1).contiguous().view(torch.int16)
        return cls(
            encoding,
            inputs,
            _fold(words, encoding.bits) if encoding.bits < 4 else words,
            scales.T.to(encoding.scale_dtype).contiguous(),
            None if zeros is None else zeros.T.to(encoding.zero_dtype).contiguous(),
        )

    @property
    def outputs(self) -> int:
        return self.codes.shape[-2]

    def tensors(self) -> list[Tensor]:
        """Those that have the outputs as their second dimension."""
        return [self.codes, self.scales, *([] if self.zeros is None else [self.zeros])]

    def __getitem__(self, index: int) -> QuantizedWeight:
        """A view of one matrix of a stack."""
        zeros, order = (None if t is None else t[index] for t in (self.zeros, self.order))
        return replace(
            self, codes=self.codes[index], scales=self.scales[index], zeros=zeros, order=order
        )

    def float_scales(self) -> Tensor:
        if self.scales.dtype == torch.uint8:
            return (self.scales.int() << 23).view(torch.float32)
        return self.scales.float()

    def rows(self, start: int, stop: int) -> QuantizedWeight:
        """A view of some outputs."""
        if start == 0 and stop >= self.outputs:
            return self
        zeros = None if self.zeros is None else self.zeros[:, start:stop]
        return replace(
            self, codes=self.codes[:, start:stop], scales=self.scales[:, start:stop], zeros=zeros
        )

    def nibble_words(self) -> Tensor:
        """Codes of up to 4 bits in the 4-bit layout.

        In a 2-bit strip, word `i` has the nibbles of words `i` and `i + 4` in its nibbles' low and
        high halves. A 3-bit strip adds two words of top bits, for the even and the odd words.
        """
        if self.encoding.bits == 4:
            return self.codes
        low, top = self.codes[..., :4], self.codes[..., 4:]
        words = torch.cat((low, low >> 2), dim=-1).bitwise_and_(0x3333)
        if self.encoding.bits == 3:
            words |= torch.cat((top << 2, top << 1, top, top >> 1), dim=-1).bitwise_and_(0x4444)
        return words

    def unpack(self) -> Tensor:
        """The codes as uint8 [outputs, inputs], in their stored order."""
        if self.encoding.bits == 8:
            strips = self.codes.view(torch.uint8).transpose(0, 1)
        else:
            pairs = self.nibble_words().view(torch.uint8).unflatten(2, (8, 2)).permute(1, 0, 3, 2)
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
        values *= self.float_scales()[group].T
        return values if self.order is None else values[:, self.order.argsort()]

    def in_stored_order(self, x: Tensor) -> Tensor:
        return x if self.order is None else x.index_select(1, self.order)

    def in_natural_order(self, x: Tensor) -> Tensor:
        return x if self.order is None else torch.empty_like(x).index_copy_(1, self.order.long(), x)


def _fold(words: Tensor, bits: int) -> Tensor:
    low, top = words & 0x3333, words & 0x4444
    folded = low[..., :4] | low[..., 4:] << 2
    if bits == 2:
        return folded
    a, b, c, d = top.chunk(4, dim=-1)
    return torch.cat((folded, a >> 2 | b >> 1 | c | d << 1), dim=-1)


@cache
def codebook_on(codebook: tuple[float, ...] | None, device: torch.device) -> Tensor | None:
    return None if codebook is None else torch.tensor(codebook, dtype=torch.float32, device=device)
