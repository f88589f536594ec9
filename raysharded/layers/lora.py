"""The adapter in training: its float32 matrices, their gradients and AdamW's moments."""

from __future__ import annotations

import math
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import accumulate
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from raysharded.kernels.adamw import AdamWBuffers, AdamWStep
from raysharded.kernels.interface import Kernels
from raysharded.layers.linear import Lora
from raysharded.layers.weights import LinearSpec

Kind = Literal["weights", "first_moment", "second_moment", "reference"]
Matrices = dict[str, tuple[np.ndarray, np.ndarray]]
"""By the name of a linear: PEFT's A and B, or their moments. Those of a stack of experts go by its
`stacked_name`, and have the experts as their first dimension."""

_SUMMED_AT_ONCE = 2**16


class Target(NamedTuple):
    """How one of the checkpoint's linears, or a stack of experts, is adapted."""

    rank: int
    scale: float


def ranks_of(targets: Mapping[str, Target]) -> dict[str, int]:
    return {name: target.rank for name, target in targets.items()}


def bytes_per_value(dtype: torch.dtype) -> int:
    return 16 + (dtype != torch.float32) * dtype.itemsize


def count_values(linear: LinearSpec, targets: Mapping[str, Target]) -> int:
    parts = zip(linear.lora_names, linear.lora_parts, strict=True)
    each = sum(targets[n].rank * (linear.inputs + width) for n, width in parts if n in targets)
    return each * (linear.num_experts or 1)


class _Entry(NamedTuple):
    """One target's views of a buffer."""

    name: str
    lora_a: Tensor
    lora_b: Tensor
    scale: float
    places: Tensor
    """For each stored row of `lora_b`, where it is here."""


class Update:
    """The adapter's share of one linear. Its parts' `lora_a` matrices run as one. For a stack of
    experts it only holds the matrices, which `trained_experts` applies."""

    def __init__(
        self, linear: LinearSpec, targets: Mapping[str, Target], values: Tensor, gradients: Tensor
    ) -> None:
        self.linear, outputs = linear, dict(zip(linear.lora_names, linear.lora_parts, strict=True))
        self.parts = [index for index, name in enumerate(outputs) if name in targets]
        """Those that are adapted."""
        self.names = [name for name in outputs if name in targets]
        self.ranks = [targets[name].rank for name in self.names]
        self.scales = [targets[name].scale for name in self.names]
        self._widths = [outputs[name] for name in self.names]
        self.lora_a, *self.lora_bs = self.split(values)
        self.lora_a_gradient, *self.lora_b_gradients = self.split(gradients)
        # Launching takes as long as computing, so no view is made twice.
        self.lora_a_t, self.lora_bs_t = self.lora_a.mT, [lora_b.mT for lora_b in self.lora_bs]
        chance = np.random.RandomState(zlib.crc32(linear.names[0].encode()))
        noise = chance.randint(-(2**31), 2**31, linear.inputs, np.int32) | 1
        self.input_noise = torch.from_numpy(noise).to(values.device)

    def split(self, flat: Tensor) -> list[Tensor]:
        """`lora_a` [ranks, inputs], then each adapted part's `lora_b` [outputs, rank]."""
        stack = [self.linear.num_experts] if self.linear.num_experts else []
        sides = [(sum(self.ranks), self.linear.inputs), *zip(self._widths, self.ranks, strict=True)]
        shapes = [(*stack, *each) for each in sides]
        pieces = flat.split([math.prod(shape) for shape in shapes])
        return [piece.view(shape) for piece, shape in zip(pieces, shapes, strict=True)]

    def entries(self, flat: Tensor) -> Iterator[_Entry]:
        linear, (lora_a, *lora_bs) = self.linear, self.split(flat)
        if linear.num_experts:
            starts = enumerate(accumulate(linear.parts[:-1], initial=0))
            places = [torch.cat([start + linear.places(part) for part, start in starts])]
        else:
            places = [linear.places(part) for part in self.parts]
        return map(_Entry, self.names, lora_a.split(self.ranks, -2), lora_bs, self.scales, places)

    def shrink(self, x: Tensor, dropout: Dropout | None) -> Tensor:
        if dropout is None:
            return x.mm(self.lora_a_t)
        return x.masked_fill(dropout.dropped(self), 0).mm(self.lora_a_t).mul_(dropout.gain)

    def expand_into(self, out: Tensor, shrunk: Tensor) -> None:
        outs, shrunks = _columns(out, self.linear.parts), _columns(shrunk, self.ranks)
        for own, part in enumerate(self.parts):
            outs[part].addmm_(shrunks[own], self.lora_bs_t[own], alpha=self.scales[own])

    def backward_into(
        self, of_x: Tensor, gradient: Tensor, x: Tensor, shrunk: Tensor, dropout: Dropout | None
    ) -> None:
        """Adds to the input's gradient, and to those of the adapter's own matrices."""
        of_shrunk, gain = torch.empty_like(shrunk), dropout.gain if dropout else 1
        shrunks, of_shrunks = _columns(shrunk, self.ranks), _columns(of_shrunk, self.ranks)
        gradients = _columns(gradient, self.linear.parts)
        for own, (part, scale) in enumerate(zip(self.parts, self.scales, strict=True)):
            self.lora_b_gradients[own].add_(gradients[part].t().mm(shrunks[own]), alpha=scale)
            of_shrunks[own].addmm_(gradients[part], self.lora_bs[own], beta=0, alpha=scale * gain)
        if dropout is None:
            self.lora_a_gradient.add_(of_shrunk.t().mm(x))
            of_x.addmm_(of_shrunk, self.lora_a)
        else:
            dropped = dropout.dropped(self)
            self.lora_a_gradient.add_(of_shrunk.t().mm(x.masked_fill(dropped, 0)))
            of_x.add_(of_shrunk.mm(self.lora_a).masked_fill_(dropped, 0))


def _columns(matrix: Tensor, widths: Sequence[int]) -> Sequence[Tensor]:
    return [matrix] if len(widths) == 1 else matrix.split_with_sizes(widths, 1)


class Dropout(NamedTuple):
    """A token's noise times an input's decides, so no mask is stored, and none depends on how
    the examples are packed or the layers split."""

    share: float
    token_noise: Tensor

    @property
    def gain(self) -> float:
        return 1 / (1 - self.share)

    def dropped(self, update: Update) -> Tensor:
        return self.token_noise[:, None] * update.input_noise < int(self.share * 2**32) - 2**31


class TrainableAdapter:
    """Each kind of value lies in one buffer, so an optimizer step is a few launches."""

    def __init__(
        self,
        linears: Iterable[LinearSpec],
        targets: Mapping[str, Target],
        device: torch.device,
        dtype: torch.dtype,
        keeps_reference: bool = False,
    ) -> None:
        sizes = {linear: size for linear in linears if (size := count_values(linear, targets))}
        self._sizes = list(sizes.values())
        weights, self._gradients, first, second = torch.zeros(4, sum(self._sizes), device=device)
        self._kinds = {"weights": weights, "first_moment": first, "second_moment": second}
        self._rounded = weights.to(dtype)
        self._buffers = AdamWBuffers(weights, self._gradients, first, second, self._rounded)
        self._reference = torch.zeros_like(self._rounded) if keeps_reference else None

        def updates(flat: Tensor) -> dict[LinearSpec, Update]:
            pieces = (each.split(self._sizes) for each in (flat, self._gradients))
            return {x: Update(x, targets, *own) for x, *own in zip(sizes, *pieces, strict=True)}

        self.updates = updates(self._rounded)
        self.reference_updates = {} if self._reference is None else updates(self._reference)

    def squared_norm(self) -> float:
        """Of the gradient. In pieces, since one long float32 sum loses digits on a CPU."""
        count = len(self._gradients)
        whole, rest = self._gradients.tensor_split([count - count % _SUMMED_AT_ONCE])
        pieces = (whole.view(-1, _SUMMED_AT_ONCE), rest[None])
        norms = torch.cat([torch.linalg.vector_norm(each, dim=1) for each in pieces])
        return norms.double().square().sum().item()

    def step(
        self, count: int, lr: float, weight_decay: float, factor: float, kernels: Kernels
    ) -> None:
        """AdamW's step number `count`, on the gradient times `factor`, which it then clears."""
        kernels.adamw(self._buffers, AdamWStep.of(count, lr, weight_decay, factor))

    def clear_gradients(self) -> None:
        self._gradients.zero_()

    def read(self, kind: Kind, names: Collection[str] | None = None) -> Matrices:
        """Those of the `names` that are here, or all. They are rearranged in host memory, so that
        saving takes none on the device."""
        return {
            entry.name: (
                entry.lora_a.to("cpu", copy=True).float().numpy(),
                entry.lora_b.cpu().index_select(-2, entry.places).float().numpy(),
            )
            for entry in self._entries(self._buffer(kind), names)
        }

    def write(self, kind: Kind, matrices: Matrices) -> None:
        """Targets that `matrices` lacks stay as they are."""
        buffer = self._buffer(kind)
        for entry in self._entries(buffer, matrices):
            lora_a, lora_b = (torch.tensor(m, dtype=buffer.dtype) for m in matrices[entry.name])
            entry.lora_a.copy_(lora_a)
            entry.lora_b.copy_(lora_b.index_select(-2, entry.places.argsort()))
        if kind == "weights":
            written = (self._entries(each, matrices) for each in (buffer, self._rounded))
            for exact, rounded in zip(*written, strict=True):
                rounded.lora_a.copy_(exact.lora_a)
                rounded.lora_b.copy_(exact.lora_b)

    def loras(self) -> Iterator[tuple[str, Lora]]:
        """The weights on the device, with the values that serving would read from their file."""
        exact, rounded = self._entries(self._kinds["weights"]), self._entries(self._rounded)
        for entry, (name, lora_a, like, scale, places) in zip(exact, rounded, strict=True):
            lora_b = torch.mul(entry.lora_b, scale, out=torch.empty_like(like))
            if not places.equal(torch.arange(len(places))):
                lora_b = lora_b.index_select(-2, places.to(lora_b.device))
            yield name, Lora(lora_a, lora_b)

    def _buffer(self, kind: Kind) -> Tensor:
        buffer = self._reference if kind == "reference" else self._kinds[kind]
        assert buffer is not None
        return buffer

    def _entries(self, flat: Tensor, names: Collection[str] | None = None) -> Iterator[_Entry]:
        for update, piece in zip(self.updates.values(), flat.split(self._sizes), strict=True):
            if wanted := [name for name in update.names if names is None or name in names]:
                yield from (entry for entry in update.entries(piece) if entry.name in wanted)
