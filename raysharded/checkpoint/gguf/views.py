"""A GGUF tensor, and the ways to undo what llama.cpp's converter did to it. Nothing is read here:
each way gives an entry that does its work while a stage loads."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from operator import mul
from typing import NamedTuple

import torch
from gguf import GGMLQuantizationType, quants
from torch import Tensor

from raysharded.checkpoint.containers import Computed, Entry, Joined, Reordered
from raysharded.checkpoint.formats.ggml import BLOCKS, ENCODINGS
from raysharded.checkpoint.gguf.header import Header
from raysharded.errors import InputError
from raysharded.layers.row_orders import RowOrder

_DENSE = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


class ShapeError(Exception):
    """Tensors do not fit each other, or their place in the model."""


@dataclass(frozen=True)
class Swapped:
    """A row order. After the first `skip` rows, runs of `unit` rows that the file has as
    [..., outer, inner] are wanted as [..., inner, outer]."""

    outer: int
    inner: int
    unit: int = 1
    skip: int = 0

    def places(self, rows: int) -> Tensor:
        kept, moved = torch.arange(rows).tensor_split([self.skip])
        return torch.cat(
            (kept, moved.view(-1, self.outer, self.inner, self.unit).transpose(1, 2).flatten())
        )


class View(NamedTuple):
    type: str
    entry: Entry
    """If the type is packed, of uint8, with a row's bytes in the last dimension."""
    input_order: Entry | None = None

    @classmethod
    def of(cls, header: Header, name: str) -> View:
        file, kind, (*outer, width), offset = header.tensors[name]
        if kind not in _DENSE and kind not in ENCODINGS:
            raise InputError(
                f"{header.path} stores {name} as {kind}, which is not supported. Use a file with "
                f"only these types: {', '.join((*_DENSE, *ENCODINGS))}."
            )
        values, nbytes = (1, 1) if kind in _DENSE else BLOCKS[kind]
        shape = (*outer, width // values * nbytes)
        strides = tuple(accumulate(shape[:0:-1], mul, initial=1))[::-1]
        return cls(kind, Entry(file, _DENSE.get(kind, torch.uint8), shape, strides, offset))

    @classmethod
    def constant(cls, values: Sequence[float], dtype: torch.dtype, file: str) -> View:
        make = partial(torch.tensor, values, dtype=dtype)
        return cls("F32", Computed.of(make, file=file, dtype=dtype, shape=(len(values),)))

    @property
    def is_packed(self) -> bool:
        return self.type not in _DENSE

    @property
    def shape(self) -> tuple[int, ...]:
        """In values."""
        values, nbytes = BLOCKS[self.type] if self.is_packed else (1, 1)
        return (*self.entry.shape[:-1], self.entry.shape[-1] // nbytes * values)

    def rows(self, start: int, stop: int) -> View:
        view = self._in_rows()
        return view._replace(entry=view.entry.slice(start, stop))

    def expert(self, index: int) -> View:
        return View(self.type, self.entry.row(index))

    def reordered(self, order: RowOrder) -> View:
        view = self._in_rows()
        return view._replace(entry=Reordered.of(view.entry, order))

    def columns_reordered(self, order: Swapped) -> View:
        """Whole blocks are moved. If runs cut through blocks, the input is reordered instead."""
        entry, width = self.entry, self.shape[-1]
        if self.is_packed and order.unit % BLOCKS[self.type][0]:
            make = partial(_inverse, order, width)
            inputs = Computed.of(make, file=entry.file, dtype=torch.int32, shape=(width,))
            return self._replace(input_order=inputs)
        move = partial(_take_columns, replace(order, unit=order.unit * entry.shape[-1] // width))
        moved = Computed.of(move, entry, file=entry.file, dtype=entry.dtype, shape=entry.shape)
        return self._replace(entry=moved)

    def dense(self) -> View:
        if not self.is_packed:
            return self
        shape = self.shape
        entry = (self if len(shape) > 1 else self._as_one_row()).entry
        unpack = partial(_dequantize, self.type)
        dense = Computed.of(unpack, entry, file=entry.file, dtype=torch.float32, shape=shape)
        return self._replace(type="F32", entry=dense)

    def reshaped(self, shape: tuple[int, ...]) -> View:
        """The converter drops dimensions of size 1."""
        if shape == self.shape:
            return self
        if tuple(size for size in shape if size > 1) != self.shape:
            raise ShapeError
        return computed(torch.clone, self if shape[0] > 1 else self._as_one_row(), shape=shape)

    def _in_rows(self) -> View:
        """A packed vector has no rows to take, only blocks."""
        return self if len(self.shape) > 1 else self.dense()

    def _as_one_row(self) -> View:
        if type(entry := self.entry) is not Entry:
            raise ShapeError
        return View(self.type, entry.repeated(1))


def computed(
    function: Callable[..., Tensor], *views: View, shape: tuple[int, ...] | None = None
) -> View:
    """`function` takes the same rows of each view, as float32."""
    entries = [view.dense().entry for view in views]
    entry = Computed.of(
        partial(_in_float32, function),
        *entries,
        file=entries[0].file,
        dtype=torch.float32,
        shape=shape or entries[0].shape,
    )
    return View("F32", entry)


def joined(*views: View) -> View:
    """Row after row. A matrix has one type, so those of different types are dequantized."""
    if len({view.shape[1:] for view in views}) > 1:
        raise ShapeError
    if len({view.type for view in views}) > 1:
        views = tuple(computed(torch.clone, view) for view in views)
    return View(views[0].type, Joined.of([view.entry for view in views], 0))


def _inverse(order: RowOrder, width: int) -> Tensor:
    return order.places(width).argsort().int()


def _take_columns(order: RowOrder, rows: Tensor) -> Tensor:
    return rows[:, order.places(rows.shape[1])]


def _dequantize(kind: str, blocks: Tensor) -> Tensor:
    return torch.from_numpy(quants.dequantize(blocks.numpy(), GGMLQuantizationType[kind]))


def _in_float32(function: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
    return function(*(tensor.float() for tensor in tensors))
