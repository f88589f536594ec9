"""Lay weights out in plain bytes, for those that stay in host memory.

An expert's **record** has all tables of its matrices end to end, so that one copy moves it. Its
bias and its act-order are small, and stay on the device.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from raysharded.checkpoint.storage import Storage
from raysharded.kernels.encoding import Encoding, Tables
from raysharded.layers.weights import LinearSpec, TensorSpec, Weight
from raysharded.models.spec import ModelSpec

_ALIGNMENT = 128
"""Of every table: a GPU reads host memory in lines of this size."""


class Mixture(NamedTuple):
    """One layer's routed experts."""

    up_proj: LinearSpec
    down_proj: LinearSpec

    @property
    def num_experts(self) -> int:
        return self.up_proj.num_experts

    def part_bytes(self, storage: Storage, dtype: torch.dtype) -> list[int]:
        """Of each linear in a record. Where experts differ, the largest counts."""

        def size(linear: LinearSpec) -> int:
            runs = storage.runs(linear)
            return sum(_bytes(run.encoding, (run.outputs, linear.inputs), dtype) for run in runs)

        return [
            size(linear) if storage.stackable(linear) else max(map(size, linear.members()))
            for linear in self
        ]

    def record_bytes(self, storage: Storage, dtype: torch.dtype) -> int:
        return sum(self.part_bytes(storage, dtype))


def mixtures(spec: ModelSpec, layers: range) -> list[Mixture]:
    """In the order in which they run."""
    stacks = [linear for linear in spec.linears(layers) if linear.num_experts]
    return [Mixture(*pair) for pair in zip(stacks[::2], stacks[1::2], strict=True)]


def table_bytes(table: TensorSpec, storage: Storage, dtype: torch.dtype) -> int:
    """Of a table that `may_be_packed`."""
    return _bytes(storage.table_format(table).encoding, table.shape, table.dtype or dtype)


def placed(weights: Iterable[Weight], memory: Tensor) -> Iterator[Weight]:
    """Views of bytes with the shapes of weights on the meta device. For stacks, `memory` has a row
    per expert."""
    stacked, offset = memory.dim() - 1, 0

    def take(like: Tensor) -> Tensor:
        nonlocal offset
        shape = like.shape[stacked:]
        start, size = offset, math.prod(shape) * like.itemsize
        offset += _aligned(size)
        return memory[..., start : start + size].view(like.dtype).unflatten(-1, shape)

    for weight in weights:
        if isinstance(weight, Tensor):
            yield take(weight)
        else:
            tables = Tables._make(None if each is None else take(each) for each in weight.tables)
            order = weight.order
            order = None if order is None else torch.empty_like(order, device=memory.device)
            yield replace(weight, tables=tables, order=order)


def _bytes(encoding: Encoding | None, shape: tuple[int, ...], dtype: torch.dtype) -> int:
    if encoding is None:
        return _aligned(math.prod(shape) * dtype.itemsize)
    outputs, inputs = shape
    tables = filter(None, encoding.shapes(inputs))
    return sum(_aligned(outputs * each.elements * each.dtype.itemsize) for each in tables)


def _aligned(size: int) -> int:
    return size + -size % _ALIGNMENT
