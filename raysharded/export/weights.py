"""A checkpoint's weights as dense values, a few rows at a time, with an adapter added."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from raysharded.checkpoint.adapter import Adapter
from raysharded.checkpoint.formats.base import Format, Matrix
from raysharded.checkpoint.loader import read_packed, row_chunks
from raysharded.checkpoint.storage import Storage
from raysharded.checkpoint.tensors import TensorFiles
from raysharded.layers.linear import Lora
from raysharded.layers.mlp import GeluMLP
from raysharded.layers.weights import LinearSpec, TensorSpec
from raysharded.models.spec import ModelSpec

Rows = Iterator[tuple[slice | None, Tensor]]
"""Values with their place along the first dimension, which a scalar does not have."""


@dataclass(frozen=True)
class Weight:
    name: str
    shape: tuple[int, ...]
    read: Callable[[], Rows]
    dtype: torch.dtype | None = None
    """If it keeps its own, and does not take the export's."""


def stored_weight(files: TensorFiles, name: str, needs_float32: bool = False) -> Weight:
    """Vectors in float32 stay so: they are small, and some hold biases that decide a routing."""
    entry = files.entry(name)
    stays_wide = entry.dtype == torch.float32 and (needs_float32 or len(entry.shape) < 2)
    dtype = entry.dtype if stays_wide or not entry.dtype.is_floating_point else None
    return Weight(name, entry.shape, partial(_stored_rows, files, name), dtype)


def matrix_weight(matrix: Matrix, stored: Format) -> Weight:
    name, shape = f"{matrix.name}.weight", (matrix.outputs, matrix.inputs)
    if stored.encoding is None:
        return Weight(name, shape, partial(_stored_rows, matrix.files, name))
    return Weight(name, shape, partial(_dequantized_rows, matrix, stored))


def _stored_rows(files: TensorFiles, name: str) -> Rows:
    shape = torch.Size(files.entry(name).shape)
    if not shape:
        yield None, files.read(name)
    elif shape.numel():
        yield from (
            (rows, files.read(name, rows)) for rows in row_chunks(shape[0], shape[1:].numel())
        )


def _dequantized_rows(matrix: Matrix, stored: Format) -> Rows:
    for rows, packed in read_packed(matrix, stored, torch.device("cpu")):
        yield rows, packed.dequantize()


class Loras:
    """An adapter's matrices in float32. Only those of one linear or stack are held."""

    def __init__(self, adapter: Adapter) -> None:
        self._adapter, self._held = adapter, dict[str, Lora]()

    def of(self, linear: LinearSpec, part: int) -> Lora | None:
        """For an ordinary linear, a stack of experts, or one of them."""
        name = linear.stacked_name or linear.names[part]
        if name not in self._adapter.targets:
            return None
        if name not in self._held:
            self._held = self._adapter.read([name], torch.float32)
        lora_a, lora_b = self._held[name]
        if linear.stacked_name:
            lora_b = lora_b.split(list(linear.parts), dim=1)[part]
        if linear.stack:
            return Lora(lora_a[linear.index], lora_b[linear.index])
        return Lora(lora_a, lora_b)


def declared_weights(
    spec: ModelSpec, files: TensorFiles, storage: Storage, loras: Loras | None = None
) -> Iterator[Weight]:
    """With the values that a stage would compute with."""
    for tensor in spec.tensors():
        if (stored := storage.table_format(tensor)).encoding:
            yield matrix_weight(Matrix(files, tensor.matrix_name, *tensor.shape), stored)
        elif not tensor.optional:
            yield stored_weight(files, tensor.name, tensor.dtype == torch.float32)
    divisors = _input_divisors(spec, files)
    for linear in (member for each in spec.linears() for member in each.members()):
        for part, (name, outputs) in enumerate(zip(linear.names, linear.parts, strict=True)):
            matrix = Matrix(files, name, outputs, linear.inputs)
            base = matrix_weight(matrix, storage.format(linear, part))
            lora = partial(loras.of, linear, part) if loras else lambda: None
            yield Weight(base.name, base.shape, partial(_merged, base, lora, divisors.get(name)))


def _merged(base: Weight, read_lora: Callable[[], Lora | None], divisors: Tensor | None) -> Rows:
    lora = read_lora()
    for rows, values in base.read():
        if lora:
            lora_a, lora_b = lora
            values = values.float().addmm_(lora_b[rows], lora_a)
        yield rows, values if divisors is None else values.float() / divisors


def _input_divisors(spec: ModelSpec, files: TensorFiles) -> dict[str, Tensor]:
    """AWQ divides a GELU's output by scales, for which a dense model has no place."""
    mlps = (module for module in spec.model.modules() if isinstance(module, GeluMLP))
    scales = {mlp.down_proj.spec.names[0]: mlp.weights()[0] for mlp in mlps}
    names = {linear: x.name for linear, x in scales.items() if isinstance(x, TensorSpec)}
    return {linear: files.read(name) for linear, name in names.items() if name in files}
