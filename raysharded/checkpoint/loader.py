"""Give a model its weights, from files or at random, a few rows at a time."""

from __future__ import annotations

import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import replace

import torch
from torch import Tensor

from raysharded.checkpoint.formats import DENSE
from raysharded.checkpoint.formats.base import Format, Matrix, Reader
from raysharded.checkpoint.mapped_table import MappedTable
from raysharded.checkpoint.quantize import BITSANDBYTES_BLOCK, Quantization, Rounded
from raysharded.checkpoint.records import Form, forms_of, placed
from raysharded.checkpoint.storage import Run, Storage
from raysharded.checkpoint.tensors import TensorFiles
from raysharded.errors import InputError
from raysharded.kernels.quantized import QuantizedWeight
from raysharded.kernels.reference.matmul import quantized_embedding
from raysharded.layers.weights import LinearSpec, Lookup, TensorSpec, Weight, WeightLoader
from raysharded.models.spec import ModelSpec

_CHUNK_WEIGHTS = 2**22
_BYTES_PER_CHUNK_WEIGHT = 32
# Random attention averages a prompt's tokens. Within a few layers their hidden states would be
# alike, and all would take the same experts, unless the embedding outweighs what the layers add.
_ROUTED_EMBEDDING_STD = 8.0


def scratch_bytes(largest_matrix: int) -> int:
    return min(largest_matrix, _CHUNK_WEIGHTS) * _BYTES_PER_CHUNK_WEIGHT


def weight_loader(
    files: TensorFiles | None,
    spec: ModelSpec,
    storage: Storage,
    device: torch.device,
    dtype: torch.dtype,
    places: Mapping[str, Tensor] | None = None,
    maps_tables: bool = False,
) -> WeightLoader:
    """Without files the weights are random. `places` has the bytes in which to lay some weights
    out: a table by its name, and experts, with a row for each, by their linear's first name."""
    common = (spec, storage, device, dtype)
    loader = RandomWeights(*common) if files is None else FileWeights(files, *common)
    loader.places, loader.maps_tables = places or {}, maps_tables
    return loader


def _empty(forms: list[Form], device: torch.device, memory: Tensor | None) -> list[Weight]:
    return [form.empty(device) for form in forms] if memory is None else placed(forms, memory)


def packed_copy(matrix: Tensor, quantization: Quantization) -> QuantizedWeight:
    encoding = quantization.encoding_for(matrix.shape[1])
    assert encoding is not None
    target = QuantizedWeight.empty(encoding, matrix.shape, matrix.device)
    for rows in row_chunks(len(matrix), matrix.shape[1], BITSANDBYTES_BLOCK):
        packed = QuantizedWeight.pack(encoding, *quantization.unpacked(matrix[rows]))
        for ours, theirs in zip(target.tensors(), packed.tensors(), strict=True):
            ours[:, rows] = theirs
    return target


class _Allocator(ABC):
    """Allocates each weight as the storage says, and has a subclass fill it."""

    maps_tables = False

    def __init__(
        self, spec: ModelSpec, storage: Storage, device: torch.device, dtype: torch.dtype
    ) -> None:
        self._spec, self._storage, self.device, self.dtype = spec, storage, device, dtype
        self._tied_embedding: Weight | None = None
        self.places: Mapping[str, Tensor] = {}

    def tensor(self, spec: TensorSpec) -> Tensor:
        target = self._empty_table(spec, DENSE)
        assert isinstance(target, Tensor)
        if (stored := self._storage.table_format(spec)).encoding:
            self._fill_dequantized(spec.matrix_name, stored, target)
        elif target.numel():
            self._fill_dense(spec.name, target, None)
        self._share_with_head(spec, target)
        return target

    def table(self, spec: TensorSpec) -> Weight:
        stored = self._storage.table_format(spec)
        if stored.encoding is None:
            return self.tensor(spec)
        target = self._empty_table(spec, stored)
        assert isinstance(target, QuantizedWeight)
        self._fill_quantized(spec.matrix_name, stored, target, None)
        self._share_with_head(spec, target)
        return target

    def _empty_table(self, spec: TensorSpec, held: Format) -> Weight:
        device = torch.device("cpu") if spec.on_host else self.device
        form = Form(spec.shape, spec.dtype or self.dtype, held.encoding, bool(held.order))
        return _empty([form], device, self.places.get(spec.name))[0]

    def _share_with_head(self, spec: TensorSpec, table: Weight) -> None:
        if spec.name == self._spec.embedding and self._storage.head_is_embedding(self._spec):
            self._tied_embedding = table

    def matrices(self, linear: LinearSpec) -> list[Weight]:
        if self._tied_embedding is not None and linear.names == (self._spec.lm_head,):
            return [self._tied_embedding]
        matrices = self._empty_runs(linear)
        for matrix, run in zip(matrices, self._storage.runs(linear), strict=True):
            self._fill(matrix, linear, run)
        return matrices

    def stacks(self, linear: LinearSpec) -> list[Weight] | None:
        if not self._storage.stackable(linear):
            return None
        stacks = self._empty_runs(linear)
        for stack, run in zip(stacks, self._storage.runs(linear), strict=True):
            for index, expert in enumerate(linear.members()):
                self._fill(stack[index], expert, run)
        return stacks

    def _empty_runs(self, linear: LinearSpec) -> list[Weight]:
        memory = self.places.get((linear.stack or linear).names[0])
        if memory is not None and linear.stack:
            memory = memory[linear.index]
        return _empty(forms_of(linear, self._storage, self.dtype), self.device, memory)

    def _fill(self, target: Weight, linear: LinearSpec, run: Run) -> None:
        start = 0
        for part in run.parts:
            name, stop = linear.names[part], start + linear.parts[part]
            places = linear.places(part).to(self.device) if linear.row_orders else None
            if isinstance(target, Tensor):
                self._fill_dense(f"{name}.weight", target[start:stop], places)
            else:
                stored = self._storage.format(linear, part)
                self._fill_quantized(name, stored, target.rows(start, stop), places)
            start = stop

    @abstractmethod
    def _fill_dense(self, name: str, target: Tensor, places: Tensor | None) -> None: ...

    @abstractmethod
    def _fill_quantized(
        self, name: str, stored: Format, target: QuantizedWeight, places: Tensor | None
    ) -> None:
        """`places` has the target's row for each stored row, unless they are the same."""

    @abstractmethod
    def _fill_dequantized(self, name: str, stored: Format, target: Tensor) -> None: ...


class FileWeights(_Allocator):
    def __init__(
        self,
        files: TensorFiles,
        spec: ModelSpec,
        storage: Storage,
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        super().__init__(spec, storage, device, dtype)
        self._files = files

    def has(self, name: str) -> bool:
        return name in self._files

    def mapped_table(self, spec: TensorSpec) -> Lookup:
        return MappedTable(self._files, spec, self._storage.table_format(spec), self.dtype)

    def _fill_dense(self, name: str, target: Tensor, places: Tensor | None) -> None:
        if not target.dim():
            target.copy_(self._files.read(name))
            return
        for rows in row_chunks(len(target), target[0].numel()):
            values = self._files.read(name, rows).to(target.device).to(target.dtype)
            target[rows if places is None else places[rows]] = _finite(self._files, name, values)

    def _fill_quantized(
        self, name: str, stored: Format, target: QuantizedWeight, places: Tensor | None
    ) -> None:
        matrix = Matrix(self._files, name, target.outputs, target.inputs)
        if target.order is not None:
            natural = torch.arange(target.inputs)
            target.order.copy_(stored.read_order(matrix) if stored.order else natural)
        for rows, packed in read_packed(matrix, stored, target.device):
            for ours, theirs in zip(target.tensors(), packed.tensors(), strict=True):
                ours[:, rows if places is None else places[rows]] = theirs

    def _fill_dequantized(self, name: str, stored: Format, target: Tensor) -> None:
        matrix = Matrix(self._files, name, len(target), target.shape[1])
        for rows, packed in read_packed(matrix, stored, target.device):
            values = packed.dequantize().to(target.dtype)
            target[rows] = _finite(self._files, _first_tensor(matrix, stored), values)


def read_packed(
    matrix: Matrix, stored: Format, device: torch.device
) -> Iterator[tuple[slice, QuantizedWeight]]:
    """Some outputs at a time."""
    order = stored.read_order(matrix).to(device, torch.int32) if stored.order else None
    read = _reader(matrix, stored, device)
    for rows in row_chunks(matrix.outputs, matrix.inputs, BITSANDBYTES_BLOCK):
        packed = stored.pack(read(rows), order)
        for table in filter(Tensor.is_floating_point, packed.tensors()):
            _finite(matrix.files, _first_tensor(matrix, stored), table, "scales")
        yield rows, packed


def _reader(matrix: Matrix, stored: Format, device: torch.device) -> Reader:
    if not isinstance(stored, Rounded):
        return stored.reader(matrix, device)
    files, name = matrix.files, f"{matrix.name}.weight"
    return lambda rows: stored.quantizer.unpacked(
        _finite(files, name, files.read(name, rows).to(device))
    )


def _first_tensor(matrix: Matrix, stored: Format) -> str:
    return f"{matrix.name}.{next(filter(matrix.has, stored.suffixes))}"


def _finite(files: TensorFiles, name: str, values: Tensor, what: str = "values") -> Tensor:
    if not torch.stack(values.aminmax()).isfinite().all():
        raise InputError(
            f"{name} in {files.path(name)} has {what} that are not finite in {values.dtype}. "
            "The file is damaged, or needs a wider --dtype."
        )
    return values


def row_chunks(rows: int, width: int, multiple: int = 1) -> Iterator[slice]:
    step = max(1, _CHUNK_WEIGHTS // width // multiple) * multiple
    return (slice(start, min(start + step, rows)) for start in range(0, rows, step))


class RandomWeights(_Allocator):
    """Seeded by name, so that every split holds the same model; scaled to keep values near 1."""

    def __init__(
        self, spec: ModelSpec, storage: Storage, device: torch.device, dtype: torch.dtype
    ) -> None:
        super().__init__(spec, storage, device, dtype)
        tied = (spec.head_weight, spec.lm_head, spec.embedding_matrix)
        self._aliases = dict.fromkeys(tied, spec.embedding) if spec.tied else {}
        self._host_tables = {each.name for each in spec.tensors() if each.on_host}
        self._routes = any(linear.num_experts for linear in spec.linears())

    def has(self, name: str) -> bool:
        return False

    def mapped_table(self, spec: TensorSpec) -> Lookup:
        """It holds only the first chunk, which the whole table would repeat."""
        length = next(row_chunks(*spec.shape)).stop
        first = self.table(replace(spec, shape=(length, spec.shape[1])))
        if isinstance(first, Tensor):
            return lambda rows: first.index_select(0, rows % length)
        return lambda rows: quantized_embedding(first, rows % length, self.dtype)

    def _generator(self, name: str, device: torch.device) -> torch.Generator:
        seed = zlib.crc32(self._aliases.get(name, name).encode())
        return torch.Generator(device).manual_seed(seed)

    def _outweighs_layers(self, name: str) -> bool:
        return name == self._spec.embedding and self._routes and not self._spec.tied

    def _fill_dense(self, name: str, target: Tensor, places: Tensor | None) -> None:
        generator = self._generator(name, target.device)
        if not target.is_floating_point():
            target.fill_(1)
        elif self._outweighs_layers(name):
            target.normal_(std=_ROUTED_EMBEDDING_STD, generator=generator)
        elif name in self._host_tables:  # A CPU would take minutes to draw every value.
            first, *others = (target[rows] for rows in row_chunks(*target.shape))
            first.normal_(generator=generator)
            for chunk in others:
                chunk.copy_(first[: len(chunk)])
        elif target.dim() > 1:
            target.normal_(std=target.shape[-1] ** -0.5, generator=generator)
        else:
            target.normal_(0.0 if name.endswith("bias") else 1.0, 0.02, generator=generator)

    def _fill_quantized(
        self, name: str, stored: Format, target: QuantizedWeight, places: Tensor | None
    ) -> None:
        generator, weight = self._generator(name, target.device), f"{name}.weight"
        if weight in self._host_tables:
            chunks = row_chunks(target.outputs, target.inputs)
            first, *others = (target.rows(rows.start, rows.stop) for rows in chunks)
            first.random(1.0, generator)
            for chunk in others:
                for ours, theirs in zip(chunk.tensors(), first.tensors(), strict=True):
                    ours.copy_(theirs[:, : chunk.outputs])
        else:
            std = _ROUTED_EMBEDDING_STD if self._outweighs_layers(weight) else target.inputs**-0.5
            target.random(std, generator)

    def _fill_dequantized(self, name: str, stored: Format, target: Tensor) -> None:
        self._fill_dense(f"{name}.weight", target, None)
