"""The adapter in training: its float32 matrices, their gradients and AdamW's moments."""

from __future__ import annotations

import math
import zlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from raysharded.layers.weights import LinearSpec

Kind = Literal["weights", "first_moment", "second_moment", "reference"]
Matrices = dict[str, tuple[np.ndarray, np.ndarray]]
"""By the name of a linear: PEFT's A and B, or their moments."""

_BETAS, _EPSILON = (0.9, 0.999), 1e-8


class Target(NamedTuple):
    """How one of the checkpoint's linears is adapted."""

    rank: int
    scale: float


def bytes_per_value(dtype: torch.dtype) -> int:
    return 16 + (dtype != torch.float32) * dtype.itemsize


def count_values(linear: LinearSpec, targets: Mapping[str, Target]) -> int:
    parts = zip(linear.names, linear.parts, strict=True)
    return sum(targets[n].rank * (linear.inputs + width) for n, width in parts if n in targets)


class Update:
    """The adapter's share of one linear. Its parts' `lora_a` matrices run as one."""

    def __init__(
        self, linear: LinearSpec, targets: Mapping[str, Target], values: Tensor, gradients: Tensor
    ) -> None:
        self.linear = linear
        self.parts = [index for index, name in enumerate(linear.names) if name in targets]
        """Those that are adapted."""
        self.ranks = [targets[linear.names[part]].rank for part in self.parts]
        self._scales = [targets[linear.names[part]].scale for part in self.parts]
        self._lora_a, *self._lora_bs = self.split(values)
        self._lora_a_gradient, *self._lora_b_gradients = self.split(gradients)
        # Launching takes as long as computing, so no view is made twice.
        self._lora_a_t, self._lora_bs_t = self._lora_a.T, [lora_b.T for lora_b in self._lora_bs]
        chance = np.random.RandomState(zlib.crc32(linear.names[0].encode()))
        noise = chance.randint(-(2**31), 2**31, linear.inputs, np.int32) | 1
        self.input_noise = torch.from_numpy(noise).to(values.device)

    def split(self, flat: Tensor) -> list[Tensor]:
        """`lora_a` [ranks, inputs], then each adapted part's `lora_b` [outputs, rank]."""
        widths = (self.linear.parts[part] for part in self.parts)
        shapes = [(sum(self.ranks), self.linear.inputs), *zip(widths, self.ranks, strict=True)]
        pieces = flat.split([math.prod(shape) for shape in shapes])
        return [piece.view(shape) for piece, shape in zip(pieces, shapes, strict=True)]

    def shrink(self, x: Tensor, dropout: Dropout | None) -> Tensor:
        if dropout is None:
            return x.mm(self._lora_a_t)
        return x.masked_fill(dropout.dropped(self), 0).mm(self._lora_a_t).mul_(dropout.gain)

    def expand_into(self, out: Tensor, shrunk: Tensor) -> None:
        outs, shrunks = _columns(out, self.linear.parts), _columns(shrunk, self.ranks)
        for own, part in enumerate(self.parts):
            outs[part].addmm_(shrunks[own], self._lora_bs_t[own], alpha=self._scales[own])

    def backward_into(
        self, of_x: Tensor, gradient: Tensor, x: Tensor, shrunk: Tensor, dropout: Dropout | None
    ) -> None:
        """Adds to the input's gradient, and to those of the adapter's own matrices."""
        of_shrunk, gain = torch.empty_like(shrunk), dropout.gain if dropout else 1
        shrunks, of_shrunks = _columns(shrunk, self.ranks), _columns(of_shrunk, self.ranks)
        gradients = _columns(gradient, self.linear.parts)
        for own, (part, scale) in enumerate(zip(self.parts, self._scales, strict=True)):
            self._lora_b_gradients[own].add_(gradients[part].t().mm(shrunks[own]), alpha=scale)
            of_shrunks[own].addmm_(gradients[part], self._lora_bs[own], beta=0, alpha=scale * gain)
        if dropout is None:
            self._lora_a_gradient.add_(of_shrunk.t().mm(x))
            of_x.addmm_(of_shrunk, self._lora_a)
        else:
            dropped = dropout.dropped(self)
            self._lora_a_gradient.add_(of_shrunk.t().mm(x.masked_fill(dropped, 0)))
            of_x.add_(of_shrunk.mm(self._lora_a).masked_fill_(dropped, 0))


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
        self._reference = torch.zeros_like(self._rounded) if keeps_reference else None

        def updates(flat: Tensor) -> dict[LinearSpec, Update]:
            pieces = (each.split(self._sizes) for each in (flat, self._gradients))
            return {x: Update(x, targets, *own) for x, *own in zip(sizes, *pieces, strict=True)}

        self.updates = updates(self._rounded)
        self.reference_updates = {} if self._reference is None else updates(self._reference)

    def squared_norm(self) -> float:
        """Of the gradient. In pieces, since one long float32 sum loses digits on a CPU."""
        norms = [torch.linalg.vector_norm(piece) for piece in self._gradients.split(2**22)]
        return torch.stack(norms).double().square().sum().item()

    def step(self, count: int, lr: float, weight_decay: float, factor: float) -> None:
        """AdamW's step number `count`, on the gradient times `factor`. Unlike PyTorch's, it
        takes no memory: the gradient serves as scratch."""
        (weights, first, second), gradients = self._kinds.values(), self._gradients.mul_(factor)
        first.lerp_(gradients, 1 - _BETAS[0])
        second.mul_(_BETAS[1]).addcmul_(gradients, gradients, value=1 - _BETAS[1])
        first_bias, second_bias = (1 - beta**count for beta in _BETAS)
        spread = torch.sqrt(second, out=gradients).div_(math.sqrt(second_bias)).add_(_EPSILON)
        weights.mul_(1 - lr * weight_decay).addcdiv_(first, spread, value=-lr / first_bias)
        self._rounded.copy_(weights)
        self.clear_gradients()

    def clear_gradients(self) -> None:
        self._gradients.zero_()

    def read(self, kind: Kind) -> Matrices:
        """Rearranged in host memory, so that saving takes none on the device."""
        copied = self._kinds[kind].to("cpu", copy=True)
        return {
            name: (lora_a.numpy(), lora_b[places].numpy())
            for name, lora_a, lora_b, places in self._views(copied)
        }

    def write(self, kind: Kind, matrices: Matrices) -> None:
        staged = torch.empty(sum(self._sizes))
        for name, lora_a, lora_b, places in self._views(staged):
            lora_a.numpy()[:], lora_b.numpy()[places.numpy()] = matrices[name]
        if kind == "reference":
            assert self._reference is not None
            self._reference.copy_(staged)
            return
        self._kinds[kind].copy_(staged)
        self._rounded.copy_(self._kinds["weights"])

    def _views(self, flat: Tensor) -> Iterable[tuple[str, Tensor, Tensor, Tensor]]:
        for update, piece in zip(self.updates.values(), flat.split(self._sizes), strict=True):
            lora_a, *lora_bs = update.split(piece)
            for part, own, lora_b in zip(
                update.parts, lora_a.split(update.ranks), lora_bs, strict=True
            ):
                yield update.linear.names[part], own, lora_b, update.linear.places(part)
