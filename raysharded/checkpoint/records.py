"""Lay weights out in plain bytes, for those that stay in host memory.

An expert's **record** has all tables of its matrices end to end, so that one copy moves it. Its
bias and its act-order are small, and stay on the device.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from raysharded.checkpoint.storage import Storage
from raysharded.kernels.encoding import Encoding
from raysharded.kernels.quantized import QuantizedWeight
from raysharded.layers.weights import LinearSpec, TensorSpec, Weight
from raysharded.models.spec import ModelSpec

_ALIGNMENT = 128
"""Of every table: a GPU reads host memory in lines of this size."""


class Form(NamedTuple):
    """How a tensor, a matrix or a stack is held."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    """If it is dense."""
    encoding: Encoding | None = None
    ordered: bool = False

    def empty(self, device: torch.device) -> Weight:
        if self.encoding is None:
            return torch.empty(self.shape, dtype=self.dtype, device=device)
        return QuantizedWeight.empty(self.encoding, self.shape, device, self.ordered)

    @property
    def placed_bytes(self) -> int:
        """Of one matrix."""
        outputs, inputs = self.shape[-2:]
        if self.encoding is None:
            return _aligned(outputs * inputs * self.dtype.itemsize)
        tables = filter(None, self.encoding.shapes(inputs))
        return sum(_aligned(outputs * each.elements * each.dtype.itemsize) for each in tables)


def forms_of(linear: LinearSpec, storage: Storage, dtype: torch.dtype) -> list[Form]:
    """One for each run. Those of experts are stacks."""
    stack = (linear.num_experts,) if linear.num_experts else ()
    return [
        Form((*stack, run.outputs, linear.inputs), dtype, run.encoding, run.ordered)
        for run in storage.runs(linear)
    ]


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
            return sum(form.placed_bytes for form in forms_of(linear, storage, dtype))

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
    return Form(
        table.shape, table.dtype or dtype, storage.table_format(table).encoding
    ).placed_bytes


def placed(forms: list[Form], memory: Tensor) -> list[Weight]:
    """Weights that lie in these bytes in turn. For stacks, the bytes have a row per expert."""
    stacked, offset = memory.dim() - 1, 0

    def take(like: Tensor) -> Tensor:
        nonlocal offset
        shape = like.shape[stacked:]
        start, size = offset, math.prod(shape) * like.itemsize
        offset += _aligned(size)
        return memory[..., start : start + size].view(like.dtype).unflatten(-1, shape)

    def place(form: Form) -> Weight:
        like = form.empty(torch.device("meta"))
        if isinstance(like, Tensor):
            return take(like)
        order = None if like.order is None else torch.empty_like(like.order, device=memory.device)
        return replace(like, tables=like.map_tables(take), order=order)

    return [place(form) for form in forms]


def _aligned(size: int) -> int:
    return size + -size % _ALIGNMENT
