"""What every format's reader provides, and the arithmetic that they share."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import ClassVar, Literal, NamedTuple

import torch
from torch import Tensor

from raysharded.checkpoint.containers import Entry
from raysharded.checkpoint.formats.schemes import Scheme
from raysharded.checkpoint.formats.settings import Settings
from raysharded.checkpoint.tensors import TensorFiles
from raysharded.errors import InputError
from raysharded.kernels.encoding import Encoding, whole_row
from raysharded.kernels.quantized import QuantizedWeight

_USUAL_BITS = (2, 3, 4, 8)
SCALES = (torch.float16, torch.bfloat16, torch.float32)
WORDS = (torch.int32, torch.uint32)


class Matrix(NamedTuple):
    """One of the checkpoint's linears."""

    files: TensorFiles
    name: str
    outputs: int
    inputs: int

    def has(self, suffix: str) -> bool:
        return f"{self.name}.{suffix}" in self.files

    def one_of(self, suffixes: tuple[str, ...]) -> str:
        """Of the names that writers give to one tensor. The first, if it is absent."""
        found, *others = [*filter(self.has, suffixes)] or suffixes[:1]
        if others:
            raise self.refusal(others[0], f"lies beside {found}, so it is open which one holds")
        return found

    def entry(self, suffix: str) -> Entry:
        return self.files.entry(f"{self.name}.{suffix}")

    def dtype(self, suffix: str) -> torch.dtype:
        return self.entry(suffix).dtype

    def shape(self, suffix: str, dimensions: int = 2) -> tuple[int, ...]:
        shape = self.entry(suffix).shape
        if len(shape) != dimensions or 0 in shape:
            raise self.misfit(suffix)
        return shape

    def expect(
        self, suffix: str, shape: tuple[int, ...] | None, dtypes: tuple[torch.dtype, ...]
    ) -> torch.dtype:
        """A `shape` of None allows any."""
        shape = self.entry(suffix).shape if shape is None else shape
        return self.files.expect(f"{self.name}.{suffix}", shape, dtypes).dtype

    def read(self, suffix: str, rows: slice | None = None) -> Tensor:
        return self.files.read(f"{self.name}.{suffix}", rows)

    def misfit(self, suffix: str) -> InputError:
        implied = f"{self.outputs} outputs and {self.inputs} inputs"
        return self.files.misfit(f"{self.name}.{suffix}", implied)

    def refusal(self, suffix: str, problem: str) -> InputError:
        name = f"{self.name}.{suffix}"
        return InputError(f"{name} in {self.files.path(name)} {problem}.")


class Unpacked(NamedTuple):
    """Some outputs, as `QuantizedWeight.pack` takes them."""

    codes: Tensor
    scales: Tensor
    zeros: Tensor | None = None
    mins: Tensor | None = None
    super_scales: Tensor | None = None
    super_mins: Tensor | None = None
    signs: Tensor | None = None


Reader = Callable[[slice], Unpacked]
"""Takes outputs that start at a multiple of 64."""


@dataclass(frozen=True)
class Format:
    """How one linear is stored. Linears of equal `encoding` and `order` can be joined."""

    encoding: Encoding | None
    """None for a dense matrix."""
    order: bytes | None = None
    """A digest of the order of its inputs, if that is not the natural one."""

    method: ClassVar[str] = "none"
    title: ClassVar[str] = "unquantized"
    suffixes: ClassVar[tuple[str, ...]] = ("weight",)
    """Of the tensors that it may own."""
    inspected: ClassVar[tuple[str, ...]] = ()
    """Of the small ones whose values are read to identify it."""
    groups_suffix: ClassVar[str] = ""
    """Of the tensor that gives each input's group."""

    @property
    def is_by_row(self) -> bool:
        """Whether an output can be read alone, from one row of each of its tensors."""
        return True

    def reader(self, matrix: Matrix, device: torch.device) -> Reader:
        raise NotImplementedError

    def pack(self, fields: Unpacked, order: Tensor | None) -> QuantizedWeight:
        """What its reader has given, with the matrix's act-order."""
        assert self.encoding is not None
        if order is not None and self.groups_suffix:  # Its groups are scattered.
            fields = fields._replace(codes=fields.codes.index_select(1, order))
        return replace(QuantizedWeight.pack(self.encoding, *fields), order=order)

    def read_order(self, matrix: Matrix) -> Tensor:
        return matrix.read(self.groups_suffix).long().argsort(stable=True)


def fields(words: Tensor, bits: int, count: int) -> Tensor:
    """The first `count` values of each row, which is a little-endian stream of bits."""
    stream = words.clone(memory_format=torch.contiguous_format).flatten().view(torch.uint8)
    stream = stream.view(len(words), -1)
    size = math.lcm(bits, 8) // 8  # The fewest bytes that hold whole values.
    if size > 1:
        runs = torch.nn.functional.pad(stream, (0, -stream.shape[1] % size))
        stream, *higher = runs.unflatten(1, (-1, size)).unbind(-1)
        stream = stream.to(torch.int32 if size < 4 else torch.int64)
        for index, byte in enumerate(higher, 1):
            stream |= byte.to(stream.dtype) << 8 * index
    if bits < 8:
        shifts = range(0, 8 * size, bits)
        stream = torch.stack([(stream >> shift & 2**bits - 1).byte() for shift in shifts], dim=-1)
    return stream.flatten(1)[:, :count]


def words_for(count: int, bits: int) -> int:
    return -(-count * bits // 32)


def bits_of(matrix: Matrix, suffix: str, count: int, words: int, settings: Settings) -> int:
    """From the number of words that hold `count` values. Unusual bits must be stated.

    In a very narrow matrix several widths fit, so the settings' comes first.
    """
    for bits in (settings.bits, *_USUAL_BITS, *sorted(x.bits for x in settings.schemes)):
        if words_for(count, bits) == words:
            return bits
    raise matrix.misfit(suffix)


def stated_size(
    matrix: Matrix, settings: Settings, groups: int, along: Literal["inputs", "outputs"] = "inputs"
) -> int | None:
    """The size, of those in the settings, that gives this many groups."""

    def fitting(schemes: Iterable[Scheme]) -> set[int]:
        sizes = (x.group_size if along == "inputs" else x.block_rows for x in schemes)
        return {size for size in sizes if size > 0 and -(-getattr(matrix, along) // size) == groups}

    if len(sizes := fitting(settings.schemes)) > 1:
        sizes = fitting([settings.scheme_for(matrix.name) or settings.usual])
    return min(sizes, default=None)


def group_size(matrix: Matrix, suffix: str, groups: int, settings: Settings) -> int:
    """The last group may be short, so the number of groups alone does not settle their size."""
    if groups == 1:
        return whole_row(matrix.inputs)
    if size := stated_size(matrix, settings, groups):
        return size
    if matrix.inputs % groups == 0:
        return matrix.inputs // groups
    raise matrix.refusal(
        suffix,
        f"has {groups} groups for {matrix.inputs} inputs, which leaves their size open. "
        "If the weights are for this model, give --groupsize",
    )


def grouping(matrix: Matrix, suffix: str, groups: int) -> tuple[int, bytes | None]:
    """The group size and the order's digest, from a tensor that gives each input's group."""
    matrix.expect(suffix, (matrix.inputs,), (torch.int16, torch.int32, torch.int64))
    index = matrix.read(suffix).long()
    size = max(int((index == 0).sum()), 1)
    natural = torch.arange(matrix.inputs) // size
    shuffled = not index.equal(natural)
    if natural[-1] != groups - 1 or (shuffled and not index.sort().values.equal(natural)):
        raise matrix.refusal(suffix, f"does not share the inputs evenly among {groups} groups")
    digest = hashlib.sha256(index.numpy().tobytes()).digest() if shuffled else None
    return whole_row(matrix.inputs) if groups == 1 else size, digest
