"""A linear layer, dense or quantized, with the updates of any number of LoRA adapters."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor, nn

from raysharded.kernels.interface import Kernels, LowRank, rank_width
from raysharded.layers.context import ForwardContext
from raysharded.layers.weights import LinearSpec, Weight, WeightedModule, WeightLoader, WeightSpec


class Lora(NamedTuple):
    """One adapter's update to one of the checkpoint's linears: `lora_b @ lora_a`. For a stack, both
    have a matrix per expert."""

    lora_a: Tensor
    lora_b: Tensor


def lora_ranks(linears: Iterable[LinearSpec], ranks: Mapping[str, int]) -> dict[LinearSpec, int]:
    """Of those that an adapter changes, or of their `single` experts. The parts of a linear are
    padded to their largest rank."""
    found = {}
    for linear in linears:
        if rank := max(ranks.get(name, 0) for name in linear.lora_names):
            found[linear] = rank
        for expert in range(linear.num_experts):
            if rank := ranks.get(linear.single_name(expert), 0):
                found[linear.single(expert)] = rank
    return found


def lora_width(linear: LinearSpec) -> int:
    """Values per rank, of one expert in a stack."""
    return rank_width(linear.inputs, linear.lora_parts)


def lora_size(linear: LinearSpec) -> int:
    """Values per rank, of all experts in a stack."""
    return lora_width(linear) * (linear.num_experts or 1)


def has_slots(linear: LinearSpec, lm_head: str) -> bool:
    """Whether room is kept on it for adapters that are loaded later."""
    return linear.lora != "none" and not linear.num_experts and lm_head not in linear.names


class Linear(WeightedModule):
    def __init__(self, spec: LinearSpec) -> None:
        super().__init__()
        self.spec = spec
        self.matrices: list[Weight] = []
        self.bias: Tensor | None = None
        self.lora: LowRank | None = None

    def weights(self) -> list[WeightSpec]:
        return [self.spec]

    def load(self, loader: WeightLoader, matrices: list[Weight] | None = None) -> None:
        """`matrices` are given where they are views of a stack of experts."""
        spec, self._device = self.spec, loader.device
        self.matrices = matrices or loader.matrices(spec)
        if biases := list(enumerate(spec.biases())):
            self.bias = torch.cat([loader.tensor(b)[spec.places(i).argsort()] for i, b in biases])

    @property
    def plain_weight(self) -> Tensor | None:
        """Its matrix, if that is dense, so that another kernel may apply it. Adapters are extra."""
        matrix, *others = self.matrices
        return matrix if isinstance(matrix, Tensor) and not others else None

    def forward(self, x: Tensor, ctx: ForwardContext, ends_layer: bool = False) -> Tensor:
        """With `ends_layer`, the result is only added to the layer's output, so that training
        need not compute it again for the backward pass."""
        return ctx.linear(self, x, ends_layer)

    def base_output(self, x: Tensor, kernels: Kernels) -> Tensor:
        """Without any adapter."""
        matrix, *others = self.matrices
        if others:
            out = kernels.joined_linear(x, self.matrices)
        elif isinstance(matrix, Tensor):
            out = kernels.dense_linear(x, matrix)
        else:
            out = kernels.linear(x, matrix)
        return out if self.bias is None else out.add_(self.bias)

    def adapted_output(
        self, x: Tensor, kernels: Kernels, update: LowRank, adapters: Tensor
    ) -> Tensor:
        matrix, *others = self.matrices
        if others or isinstance(matrix, Tensor):
            kernels.add_low_rank(out := self.base_output(x, kernels), x, update, adapters)
            return out
        out = kernels.adapted_linear(x, matrix, update, adapters)
        return out if self.bias is None else out.add_(self.bias)

    def backward(self, gradient: Tensor, kernels: Kernels) -> Tensor:
        """The input's gradient, without any adapter's share."""
        widths = [len(m) if isinstance(m, Tensor) else m.outputs for m in self.matrices]
        shares = (
            part @ matrix if isinstance(matrix, Tensor) else kernels.linear_backward(part, matrix)
            for part, matrix in zip(gradient.split(widths, 1), self.matrices, strict=True)
        )
        return reduce(Tensor.add_, shares)


def linear(name: str, outputs: int, inputs: int, bias: bool = False) -> Linear:
    return Linear(LinearSpec((name,), (outputs,), inputs, bias))


def linears_of(module: nn.Module) -> Iterator[Linear]:
    return (child for child in module.modules() if isinstance(child, Linear))


def concatenate(tensors: list[Tensor], dim: int) -> Tensor:
    """Without a copy if there is only one."""
    return tensors[0] if len(tensors) == 1 else torch.cat(tensors, dim)
