"""Give a model its weights, from files or at random, a few rows at a time."""

from __future__ import annotations

import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterator

import torch
from torch import Tensor

from raysharded.checkpoint.formats.base import Format, Matrix, Reader
from raysharded.checkpoint.quantize import BITSANDBYTES_BLOCK
from raysharded.checkpoint.storage import Run, Storage
from raysharded.checkpoint.tensors import TensorFiles
from raysharded.errors import InputError
from raysharded.kernels.quantized import QuantizedWeight
from raysharded.layers.weights import LinearSpec, TensorSpec, Weight
from raysharded.models.spec import ModelSpec

_CHUNK_WEIGHTS = 2**22
_BYTES_PER_CHUNK_WEIGHT = 32
# Random attention averages a prompt's tokens. Within a few layers their hidden states would be
# alike, and all would take the same experts, unless the embedding outweighs what the layers add.
_ROUTED_EMBEDDING_STD = 8.0


def scratch_bytes(largest_matrix: int) -> int:
    return min(largest_matrix, _CHUNK_WEIGHTS) * _BYTES_PER_CHUNK_WEIGHT


class _Allocator(ABC):
    """Allocates each weight as the storage says, and has a subclass fill it."""

    def __init__(
        self, spec: ModelSpec, storage: Storage, device: torch.device, dtype: torch.dtype
    ) -> None:
        self._spec, self._storage, self.device, self.dtype = spec, storage, device, dtype
        self._tied_embedding: Tensor | None = None

    def tensor(self, spec: TensorSpec) -> Tensor:
        device = "cpu" if spec.on_host else self.device
        target = torch.empty(spec.shape, dtype=spec.dtype or self.dtype, device=device)
        if target.numel():
            self._fill_dense(spec.name, target, None)
        if self._spec.tied and spec.name == self._spec.embedding:
            self._tied_embedding = target
        return target

    def matrices(self, linear: LinearSpec) -> list[Weight]:
        if self._tied_embedding is not None and linear.names == (self._spec.lm_head,):
            return [self._tied_embedding]
        matrices = []
        for run in self._storage.runs(linear):
            matrices.append(self._allocate(run, (run.outputs, linear.inputs)))
            self._fill(matrices[-1], linear, run)
        return matrices

    def stacks(self, linear: LinearSpec) -> list[Weight] | None:
        if not self._storage.stackable(linear):
            return None
        stacks = []
        for run in self._storage.runs(linear):
            stacks.append(self._allocate(run, (linear.num_experts, run.outputs, linear.inputs)))
            for index, expert in enumerate(linear.members()):
                self._fill(stacks[-1][index], expert, run)
        return stacks

    def _allocate(self, run: Run, shape: tuple[int, ...]) -> Weight:
        if run.encoding is None:
            return torch.empty(shape, dtype=self.dtype, device=self.device)
        return QuantizedWeight.empty(run.encoding, shape, self.device, run.ordered)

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

    def _fill_dense(self, name: str, target: Tensor, places: Tensor | None) -> None:
        if not target.dim():
            target.copy_(self._files.read(name))
            return
        for rows in _chunks(len(target), target[0].numel()):
            values = self._files.read(name, rows).to(target.device).to(target.dtype)
            target[rows if places is None else places[rows]] = self._finite(name, values)

    def _fill_quantized(
        self, name: str, stored: Format, target: QuantizedWeight, places: Tensor | None
    ) -> None:
        matrix = Matrix(self._files, name, target.outputs, target.inputs)
        order = stored.read_order(matrix).to(self.device) if stored.order else None
        if target.order is not None:
            target.order.copy_(torch.arange(target.inputs) if order is None else order)
        read = self._reader(matrix, stored)
        for rows in _chunks(target.outputs, target.inputs, BITSANDBYTES_BLOCK):
            codes, *tables = read(rows)
            if order is not None and stored.groups_suffix:  # Its groups are scattered.
                codes = codes.index_select(1, order)
            packed = QuantizedWeight.pack(target.encoding, codes, *tables)
            for ours, theirs in zip(target.tensors(), packed.tensors(), strict=True):
                ours[:, rows if places is None else places[rows]] = theirs
        for table in target.tensors():
            if table.is_floating_point():
                self._finite(f"{name}.{stored.suffixes[0]}", table, "scales")

    def _reader(self, matrix: Matrix, stored: Format) -> Reader:
        if (quantization := self._storage.quantization) is None:
            return stored.reader(matrix, self.device)
        name = f"{matrix.name}.weight"
        return lambda rows: quantization.unpacked(
            self._finite(name, self._files.read(name, rows).to(self.device))
        )

    def _finite(self, name: str, values: Tensor, what: str = "values") -> Tensor:
        if not torch.stack(values.aminmax()).isfinite().all():
            raise InputError(
                f"{name} in {self._files.path(name)} has {what} that are not finite in "
                f"{values.dtype}. The file is damaged, or needs a wider --dtype."
            )
        return values


def _chunks(rows: int, width: int, multiple: int = 1) -> Iterator[slice]:
    step = max(1, _CHUNK_WEIGHTS // width // multiple) * multiple
    return (slice(start, min(start + step, rows)) for start in range(0, rows, step))


class RandomWeights(_Allocator):
    """Seeded by name, so that every split holds the same model; scaled to keep values near 1."""

    def __init__(
        self, spec: ModelSpec, storage: Storage, device: torch.device, dtype: torch.dtype
    ) -> None:
        super().__init__(spec, storage, device, dtype)
        self._aliases = {spec.head_weight: spec.embedding} if spec.tied else {}
        self._host_tables = {each.name for each in spec.tensors() if each.on_host}
        self._routes = any(linear.num_experts for linear in spec.linears())

    def has(self, name: str) -> bool:
        return False

    def _generator(self, name: str, device: torch.device) -> torch.Generator:
        seed = zlib.crc32(self._aliases.get(name, name).encode())
        return torch.Generator(device).manual_seed(seed)

    def _fill_dense(self, name: str, target: Tensor, places: Tensor | None) -> None:
        generator = self._generator(name, target.device)
        if not target.is_floating_point():
            target.fill_(1)
        elif name == self._spec.embedding and self._routes and not self._spec.tied:
            target.normal_(std=_ROUTED_EMBEDDING_STD, generator=generator)
        elif name in self._host_tables:  # A CPU would take minutes to draw every value.
            first, *others = (target[rows] for rows in _chunks(*target.shape))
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
        target.random(target.inputs**-0.5, self._generator(name, self.device))
