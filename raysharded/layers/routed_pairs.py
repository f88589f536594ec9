"""The pairs of a token and an expert in one training pass, and the matmuls over them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from itertools import accumulate, pairwise
from typing import cast

import torch
from torch import Tensor

from raysharded.kernels.moe import Activation, MoeKernels
from raysharded.kernels.reference import moe as reference
from raysharded.layers.context import ForwardContext
from raysharded.layers.linear import Linear, concatenate
from raysharded.layers.moe import ExpertLinear, Experts, RowwiseFunction


class Pairs(ABC):
    """Activations have a **row** for each pair, in an order that the subclass chooses."""

    ids: Tensor
    """Each row's expert."""

    def __init__(self, experts: Experts, topk_ids: Tensor, ctx: ForwardContext) -> None:
        self._cached, self._ctx, self.topk_ids = experts.cached, ctx, topk_ids

    @abstractmethod
    def acquire(self, backward: bool) -> None:
        """Bring the experts to the device, unless they are resident."""

    @abstractmethod
    def spread(self, x: Tensor) -> Tensor:
        """What the matmuls take in place of rows, for an `x` with a row per token."""

    @abstractmethod
    def as_rows(self, values: Tensor) -> Tensor:
        """From [tokens, top_k, ...]."""

    @abstractmethod
    def by_token(self, rows: Tensor) -> Tensor:
        """To [tokens, top_k, ...]."""

    @abstractmethod
    def combine(self, rows: Tensor, topk_weights: Tensor) -> Tensor: ...

    @abstractmethod
    def linear(self, linear: ExpertLinear, rows: Tensor, is_first: bool) -> Tensor: ...

    @abstractmethod
    def linear_backward(self, linear: ExpertLinear, gradient: Tensor) -> Tensor: ...

    @abstractmethod
    def product(
        self, rows: Tensor, matrices: Tensor, scale: float, out: Tensor | None = None
    ) -> Tensor:
        """This and the following are those of `MoeTrainingKernels`."""

    @abstractmethod
    def add_outer(self, totals: Tensor, wide: Tensor, narrow: Tensor, scale: float) -> None: ...

    def activate(self, gate_up: Tensor, activation: Activation | RowwiseFunction) -> Tensor:
        if isinstance(activation, Activation):
            return reference.activate(gate_up, activation)
        return activation(gate_up, self.ids).contiguous()

    def activate_backward(
        self,
        gradient: Tensor,
        gate_up: Tensor,
        weights: Tensor,
        activation: Activation | RowwiseFunction,
    ) -> tuple[Tensor, Tensor, Tensor]:
        activated, of_gate_up, of_weights = rowwise_backward(
            lambda rows: self.activate(rows, activation), gate_up, gradient
        )
        return activated, of_gate_up.mul_(weights[:, None]), of_weights


def rowwise_backward(
    function: Callable[[Tensor], Tensor], rows: Tensor, gradient: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The function's result, the gradient of the rows, and that of a factor on each result."""
    with torch.enable_grad():
        result = function(leaf := rows.detach().requires_grad_())
    [of_rows], result = torch.autograd.grad(result, leaf, gradient), result.detach()
    return result, of_rows.contiguous(), (result * gradient).sum(1, dtype=torch.float32)


def pairs_of(experts: Experts, topk_ids: Tensor, ctx: ForwardContext) -> Pairs:
    if (kernels := ctx.kernels.moe) and experts.up_proj.stacks and experts.down_proj.stacks:
        return GroupedPairs(experts, topk_ids, ctx, kernels)
    return LoopedPairs(experts, topk_ids, ctx)


class GroupedPairs(Pairs):
    """Each operation is one launch for all experts, and none waits for the device."""

    def __init__(
        self, experts: Experts, topk_ids: Tensor, ctx: ForwardContext, kernels: MoeKernels
    ) -> None:
        super().__init__(experts, topk_ids, ctx)
        self._kernels, self._training, self.ids = kernels, kernels.training, topk_ids.flatten()
        self._tiles = kernels.sort(topk_ids, experts.grouped_reads)

    def acquire(self, backward: bool) -> None:
        if cached := self._cached:
            self._tiles = cached.cache.acquire(cached.layer, self._tiles, self._ctx, backward)

    def spread(self, x: Tensor) -> Tensor:
        return x.contiguous()

    def as_rows(self, values: Tensor) -> Tensor:
        return values.flatten(0, 1).contiguous()

    def by_token(self, rows: Tensor) -> Tensor:
        return rows.unflatten(0, self.topk_ids.shape)

    def combine(self, rows: Tensor, topk_weights: Tensor) -> Tensor:
        return self._kernels.combine(rows, topk_weights)

    def linear(self, linear: ExpertLinear, rows: Tensor, is_first: bool) -> Tensor:
        multiply = self._kernels.up if is_first else self._kernels.down
        if len(linear.stacks) == 1:
            return multiply(rows, linear.stacks[0], self._tiles, linear.bias)
        out = concatenate([multiply(rows, stack, self._tiles) for stack in linear.stacks], dim=1)
        return out if linear.bias is None else out.add_(linear.bias[self.ids])

    def linear_backward(self, linear: ExpertLinear, gradient: Tensor) -> Tensor:
        widths = [x.shape[1] if isinstance(x, Tensor) else x.outputs for x in linear.stacks]
        first, *others = zip(gradient.split(widths, 1), linear.stacks, strict=True)
        total = self._training.linear_backward(*first, self._tiles)
        for part, stack in others:
            self._training.linear_backward(part, stack, self._tiles, total)
        return total

    def product(
        self, rows: Tensor, matrices: Tensor, scale: float, out: Tensor | None = None
    ) -> Tensor:
        return self._training.product(rows, matrices, self._tiles, scale, out)

    def add_outer(self, totals: Tensor, wide: Tensor, narrow: Tensor, scale: float) -> None:
        self._training.add_outer(totals, wide, narrow, self._tiles, scale)

    def activate(self, gate_up: Tensor, activation: Activation | RowwiseFunction) -> Tensor:
        if isinstance(activation, Activation):
            return self._training.activate(gate_up, activation)
        return super().activate(gate_up, activation)

    def activate_backward(
        self,
        gradient: Tensor,
        gate_up: Tensor,
        weights: Tensor,
        activation: Activation | RowwiseFunction,
    ) -> tuple[Tensor, Tensor, Tensor]:
        if isinstance(activation, Activation):
            return self._training.activate_backward(gradient, gate_up, weights, activation)
        return super().activate_backward(gradient, gate_up, weights, activation)


class LoopedPairs(Pairs):
    """The rows are sorted by expert, and the experts run one by one. It waits for the device."""

    def __init__(self, experts: Experts, topk_ids: Tensor, ctx: ForwardContext) -> None:
        super().__init__(experts, topk_ids, ctx)
        self.ids, self._pairs = topk_ids.flatten().sort(stable=True)
        bounds = pairwise(accumulate(self.ids.bincount().tolist(), initial=0))
        self._spans = {expert: slice(*own) for expert, own in enumerate(bounds) if own[0] < own[1]}

    def acquire(self, backward: bool) -> None:
        if cached := self._cached:
            cached.cache.hold(cached.layer, list(self._spans), self._ctx)

    def spread(self, x: Tensor) -> Tensor:
        return x.index_select(0, self._pairs // self.topk_ids.shape[1])

    def as_rows(self, values: Tensor) -> Tensor:
        return values[torch.unravel_index(self._pairs, self.topk_ids.shape)]

    def by_token(self, rows: Tensor) -> Tensor:
        unsorted = torch.empty_like(rows).index_copy_(0, self._pairs, rows)
        return unsorted.unflatten(0, self.topk_ids.shape)

    def combine(self, rows: Tensor, topk_weights: Tensor) -> Tensor:
        return reference.combine(self.by_token(rows), topk_weights)

    def linear(self, linear: ExpertLinear, rows: Tensor, is_first: bool) -> Tensor:
        out = rows.new_empty(len(rows), linear.spec.outputs)
        for member, span in self._members(linear):
            out[span] = member.base_output(rows[span], self._ctx.kernels)
        return out

    def linear_backward(self, linear: ExpertLinear, gradient: Tensor) -> Tensor:
        out = gradient.new_empty(len(gradient), linear.spec.inputs)
        for member, span in self._members(linear):
            out[span] = member.backward(gradient[span], self._ctx.kernels)
        return out

    def product(
        self, rows: Tensor, matrices: Tensor, scale: float, out: Tensor | None = None
    ) -> Tensor:
        result = rows.new_empty(len(rows), matrices.shape[2]) if out is None else out
        for expert, span in self._spans.items():
            result[span].addmm_(rows[span], matrices[expert], beta=out is not None, alpha=scale)
        return result

    def add_outer(self, totals: Tensor, wide: Tensor, narrow: Tensor, scale: float) -> None:
        for expert, span in self._spans.items():
            totals[expert].add_(wide[span].T.mm(narrow[span]), alpha=scale)

    def _members(self, linear: ExpertLinear) -> Iterator[tuple[Linear, slice]]:
        return ((cast(Linear, linear.members[e]), span) for e, span in self._spans.items())
