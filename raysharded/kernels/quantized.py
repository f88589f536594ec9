"""The one quantized weight type that every format becomes and every kernel reads."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache

import torch
from torch import Tensor
from torch.nn.functional import pad

from raysharded.kernels.encoding import E4M3, STRIP, UINT4, Encoding, Grid, Tables


@dataclass(frozen=True)
class QuantizedWeight:
    """A packed [outputs, inputs] matrix or, with one more leading dimension, a stack of them.

    Every table runs along the inputs first, so that a tile of outputs is contiguous.

    A code is split into a low and a high **plane**, of 1, 2 or 4 bits each. A plane is int16
    [strips, outputs, 2 * bits]. At 4 bits, word `i` of a strip holds inputs `i`, `8 + i`, `16 + i`
    and `24 + i`, lowest nibble first, which is the order in which a tensor-core thread needs them.
    A narrower plane folds those eight words: word `i` lies in word `i % (2 * bits)`, moved up by
    `i // (2 * bits) * bits`. With a grid, the low plane is the first byte of each index, in natural
    order, and the high plane has the signs.

    The other tables are [groups, outputs]. Where an entry is narrower than a byte, consecutive
    groups share one, lowest bits first.
    """

    encoding: Encoding
    inputs: int
    tables: Tables[Tensor]
    order: Tensor | None = None
    """int32: the input that each stored column takes. It makes act-order groups consecutive."""

    @classmethod
    def empty(
        cls, encoding: Encoding, shape: tuple[int, ...], device: torch.device, ordered: bool = False
    ) -> QuantizedWeight:
        *stack, outputs, inputs = shape
        tables: Tables[Tensor] = Tables._make(
            torch.empty(*stack, x.length, outputs, *x.words, dtype=x.dtype, device=device)
            if x
            else None
            for x in encoding.shapes(inputs)
        )
        order = torch.empty(*stack, inputs, dtype=torch.int32, device=device) if ordered else None
        return cls(encoding, inputs, tables, order)

    @classmethod
    def pack(
        cls,
        encoding: Encoding,
        codes: Tensor,
        scales: Tensor,
        zeros: Tensor | None = None,
        mins: Tensor | None = None,
        super_scales: Tensor | None = None,
        super_mins: Tensor | None = None,
        signs: Tensor | None = None,
    ) -> QuantizedWeight:
        """Build from uint8 `codes` [outputs, inputs] and tables [outputs, groups]. With a grid,
        `codes` has the indices, and uint8 `signs` [outputs, inputs] is 1 where negative."""

        def table(values: Tensor | None, dtype: torch.dtype | None) -> Tensor | None:
            if values is None or dtype is None:
                return None
            if dtype == UINT4:
                return _join_fields(values, 4)
            values = values.to(dtype)
            values = values.view(torch.uint8) if dtype == torch.float8_e4m3fn else values
            return values.T.contiguous()

        (low, high), high_indices = encoding.planes, None
        high_codes: Tensor | None
        if (grid := encoding.grid) and signs is not None:
            inputs, high_codes = signs.shape[1], _to_plane(signs, 1)
            first_bytes = codes.byte().view(len(codes), -1, STRIP // grid.size)
            low_codes = first_bytes.transpose(0, 1).contiguous().view(torch.int16)
            high_indices = _join_fields(codes >> 8, grid.high_bits) if grid.high_bits else None
        else:
            inputs = codes.shape[1]
            low_codes = _to_plane(codes & 2**low - 1 if high else codes, low)
            high_codes = _to_plane(codes >> low, high) if high else None
        tables = (
            table(scales, encoding.scale_dtype),
            table(zeros, encoding.zero_dtype),
            table(mins, encoding.scale_dtype),
            table(super_scales, encoding.super_dtype),
            table(super_mins, encoding.super_dtype),
        )
        return cls(encoding, inputs, Tables._make((low_codes, *tables, high_codes, high_indices)))

    @property
    def outputs(self) -> int:
        return self.tables.codes.shape[-2]

    @property
    def is_stack(self) -> bool:
        return self.tables.codes.dim() == 4

    @property
    def device(self) -> torch.device:
        return self.tables.codes.device

    def tensors(self) -> list[Tensor]:
        """The tables that it has."""
        return [table for table in self.tables if table is not None]

    def map_tables(self, change: Callable[[Tensor], Tensor]) -> Tables[Tensor]:
        return Tables._make(None if table is None else change(table) for table in self.tables)

    def __getitem__(self, index: int) -> QuantizedWeight:
        """A view of one matrix of a stack."""
        order = None if self.order is None else self.order[index]
        return replace(self, tables=self.map_tables(lambda table: table[index]), order=order)

    def rows(self, start: int, stop: int) -> QuantizedWeight:
        """A view of some outputs."""
        if start == 0 and stop >= self.outputs:
            return self
        return replace(self, tables=self.map_tables(lambda table: table[:, start:stop]))

    def take_rows(self, outputs: Tensor) -> QuantizedWeight:
        """A copy of these outputs."""
        return replace(self, tables=self.map_tables(lambda table: table.index_select(1, outputs)))

    def float_scales(self) -> Tensor:
        """[groups, outputs], with both levels applied."""
        return self._float_table(self.tables.scales, self.tables.super_scales)

    def float_mins(self) -> Tensor | None:
        mins = self.tables.mins
        return None if mins is None else self._float_table(mins, self.tables.super_mins)

    def _float_table(self, stored: Tensor, supers: Tensor | None) -> Tensor:
        encoding, dtype = self.encoding, self.encoding.scale_dtype
        groups = -(-self.inputs // encoding.group_size)
        if dtype == torch.uint8:
            values = (stored.int() << 23).clamp_(min=2**22).view(torch.float32)
        elif dtype == torch.float8_e4m3fn:
            values = stored.view(dtype).float()
        else:
            values = (_split_fields(stored, 4)[:groups] if dtype == UINT4 else stored).float()
        if encoding.grid:
            values = (values + 0.5) * encoding.grid.scale_step
        if supers is not None:
            share = encoding.super_size // encoding.group_size
            values = values * supers.float().repeat_interleave(share, dim=0)[:groups]
        return values

    def unpack(self) -> Tensor:
        """The codes as [outputs, inputs] in their stored order or, with a grid, the indices."""
        tables, (low, _) = self.tables, self.encoding.planes
        if grid := self.encoding.grid:
            indices = tables.codes.view(torch.uint8).transpose(0, 1).flatten(1).int()
            if tables.high_indices is not None:
                indices |= _split_fields(tables.high_indices, grid.high_bits).T.int() << 8
            return indices
        codes = _from_plane(tables.codes)
        if tables.high_codes is not None:
            codes |= _from_plane(tables.high_codes) << low
        return codes[:, : self.inputs]

    def dequantize(self) -> Tensor:
        """The float32 matrix. This is the definition that the kernels are tested against."""
        encoding, tables, codes = self.encoding, self.tables, self.unpack()
        if encoding.grid and tables.high_codes is not None:
            magnitudes = grid_on(encoding.grid, self.device)[codes].flatten(1)
            values = magnitudes * (1.0 - 2.0 * _from_plane(tables.high_codes))
        elif (codebook := codebook_on(encoding.codebook, self.device)) is not None:
            values = codebook[codes.int()]
        else:
            values = codes.float()

        def by_input(table: Tensor) -> Tensor:
            return table.T.repeat_interleave(encoding.group_size, dim=1)[:, : self.inputs]

        values -= encoding.zero if tables.zeros is None else by_input(tables.zeros)
        values *= by_input(self.float_scales())
        if (mins := self.float_mins()) is not None:
            values -= by_input(mins)
        return self.in_natural_order(values)

    def in_stored_order(self, x: Tensor) -> Tensor:
        return x if self.order is None else x.index_select(1, self.order)

    def in_natural_order(self, x: Tensor) -> Tensor:
        return x if self.order is None else torch.empty_like(x).index_copy_(1, self.order.long(), x)

    def random(self, std: float, generator: torch.Generator | None = None) -> QuantizedWeight:
        """Fill it with values of mean 0 and about that standard deviation."""
        encoding, tables = self.encoding, self.tables
        for table in self.tensors():
            if not table.is_floating_point():
                info = torch.iinfo(table.dtype)
                table.random_(info.min, info.max + 1, generator=generator)
        middle, scale = 2**encoding.bits / 2, std / _spread(encoding)
        if tables.zeros is not None:
            tables.zeros.random_(int(middle) - 1, int(middle) + 1, generator=generator)
        if encoding.scale_dtype == torch.uint8:
            exponent = 127 + math.floor(math.log2(scale))
            tables.scales.random_(exponent, exponent + 2, generator=generator)
        else:
            if encoding.scale_dtype == torch.float8_e4m3fn:
                tables.scales.random_(E4M3.index(1.0), E4M3.index(2.0), generator=generator)
            if tables.super_scales is not None:
                scale /= _SUBSCALE_SPREADS[encoding.scale_dtype]
            outer = tables.scales if tables.super_scales is None else tables.super_scales
            outer.uniform_(0.5 * scale, 1.5 * scale, generator=generator)
            if tables.zeros is None:  # The codes' mean would turn all tokens in one direction.
                outer.copysign_(torch.empty_like(outer).normal_(generator=generator))
            if tables.mins is not None:
                tables.mins.copy_(tables.scales)
                outer_mins = tables.mins if tables.super_mins is None else tables.super_mins
                torch.mul(outer, middle - 0.5, out=outer_mins)
        if self.order is not None:
            noise = torch.rand(self.order.shape, generator=generator, device=self.device)
            self.order.copy_(noise.argsort())
        return self


_SUBSCALE_SPREADS = {UINT4: 9.0, torch.int8: 74.0, torch.float8_e4m3fn: 1.5}


def _spread(encoding: Encoding) -> float:
    """The root mean square of random codes' values."""
    if grid := encoding.grid:
        return math.hypot(*grid.magnitudes) / len(grid.magnitudes) ** 0.5 * grid.scale_step
    if codebook := encoding.codebook:
        return math.hypot(*codebook) / len(codebook) ** 0.5
    return 2**encoding.bits / 12**0.5


def _to_plane(codes: Tensor, bits: int) -> Tensor:
    nibbles = pad(codes, (0, -codes.shape[1] % STRIP)).view(len(codes), -1, 2, 2, 8)
    pairs = (nibbles[:, :, :, 0] | nibbles[:, :, :, 1] << 4).permute(1, 0, 3, 2)
    folded, *others = pairs.flatten(2).contiguous().view(torch.int16).split(2 * bits, dim=2)
    for index, words in enumerate(others, 1):
        folded = folded | words << index * bits
    return folded


def _nibble_words(plane: Tensor) -> Tensor:
    """Any plane in the layout of a 4-bit one."""
    if (bits := plane.shape[-1] // 2) == 4:
        return plane
    words = torch.cat([plane >> shift for shift in range(0, 4, bits)], dim=-1)
    return words.bitwise_and_(0x1111 * (2**bits - 1))


def _from_plane(plane: Tensor) -> Tensor:
    pairs = _nibble_words(plane).view(torch.uint8).unflatten(2, (8, 2)).permute(1, 0, 3, 2)
    return torch.stack((pairs & 15, pairs >> 4), dim=3).flatten(1)


def _join_fields(values: Tensor, bits: int) -> Tensor:
    """From [outputs, groups] to bytes [groups * bits / 8, outputs]."""
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=values.device)
    fields = pad(values.byte(), (0, -values.shape[1] % len(shifts))).unflatten(1, (-1, len(shifts)))
    return (fields << shifts).sum(2, dtype=torch.uint8).T.contiguous()


def _split_fields(table: Tensor, bits: int) -> Tensor:
    """From bytes to [groups, outputs]."""
    fields = [table >> shift & 2**bits - 1 for shift in range(0, 8, bits)]
    return torch.stack(fields, dim=1).flatten(0, 1)


@cache
def codebook_on(
    codebook: tuple[float, ...] | None, device: torch.device, dtype: torch.dtype = torch.float32
) -> Tensor | None:
    return None if codebook is None else torch.tensor(codebook, dtype=dtype, device=device)


@cache
def grid_on(grid: Grid, device: torch.device, dtype: torch.dtype = torch.uint8) -> Tensor:
    """[indices, size]"""
    return torch.tensor(list(grid.magnitudes), dtype=dtype, device=device).view(-1, grid.size)
