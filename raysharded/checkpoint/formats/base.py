"""What every format's reader provides, and the arithmetic that they share."""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from raysharded.checkpoint.tensors import TensorFiles
from raysharded.errors import InputError
from raysharded.kernels.quantized import Encoding, whole_row

BITS = (2, 3, 4, 8)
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

    def shape(self, suffix: str, dimensions: int = 2) -> tuple[int, ...]:
        shape = self.files.entry(f"{self.name}.{suffix}").shape
        if len(shape) != dimensions or 0 in shape:
            raise self.misfit(suffix)
        return shape

    def expect(
        self, suffix: str, shape: tuple[int, ...], dtypes: tuple[torch.dtype, ...]
    ) -> torch.dtype:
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

    def reader(self, matrix: Matrix, device: torch.device) -> Reader:
        raise NotImplementedError

    def read_order(self, matrix: Matrix) -> Tensor:
        return matrix.read(self.groups_suffix).long().argsort(stable=True)


def fields(words: Tensor, bits: int, count: int) -> Tensor:
    """The first `count` values of each row, which is a little-endian stream of bits."""
    stream = words.clone(memory_format=torch.contiguous_format).flatten().view(torch.uint8)
    stream = stream.view(len(words), -1)
    if bits == 3:
        threes = torch.nn.functional.pad(stream, (0, -stream.shape[1] % 3)).unflatten(1, (-1, 3))
        stream = threes[..., 0].int() | threes[..., 1].int() << 8 | threes[..., 2].int() << 16
    if bits < 8:
        shifts = range(0, 24 if bits == 3 else 8, bits)
        stream = torch.stack([(stream >> shift & 2**bits - 1).byte() for shift in shifts], dim=-1)
    return stream.flatten(1)[:, :count]


def words_for(count: int, bits: int) -> int:
    return -(-count * bits // 32)


def bits_of(matrix: Matrix, suffix: str, count: int, words: int) -> int:
    """From the number of words that hold `count` values."""
    for bits in BITS:
        if words_for(count, bits) == words:
            return bits
    raise matrix.misfit(suffix)


def group_size(matrix: Matrix, suffix: str, groups: int, hint: int | None) -> int:
    """The last group may be short, so the number of groups alone does not settle their size."""
    if groups == 1:
        return whole_row(matrix.inputs)
    if hint and hint > 0 and -(-matrix.inputs // hint) == groups:
        return hint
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
