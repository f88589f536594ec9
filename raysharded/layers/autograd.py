"""The kernels as autograd functions. Each keeps as little as its backward kernel needs."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.autograd import Function

from raysharded.kernels.interface import Kernels, Norm
from raysharded.layers.linear import Linear
from raysharded.layers.lora import Dropout, Update

if TYPE_CHECKING:
    from raysharded.layers.context import FeedForward
    from raysharded.layers.training_context import TrainingContext

SLICED_ROWS = 4096


class AdaptedLinear(Function):
    @staticmethod
    def forward(
        saved: Any,
        x: Tensor,
        anchor: Tensor,
        linear: Linear,
        kernels: Kernels,
        update: Update | None,
        dropout: Dropout | None,
        wanted: bool,
    ) -> Tensor:
        """An output that is not `wanted` has only its shape."""
        saved.operands = (linear, kernels, update, dropout)
        if wanted:
            out = linear.base_output(x, kernels)
        else:
            out = x.new_empty(1).expand(len(x), linear.spec.outputs)
        if update is not None:
            saved.save_for_backward(x, shrunk := update.shrink(x, dropout))
            if wanted:
                update.expand_into(out, shrunk)
        return out

    @staticmethod
    def backward(saved: Any, gradient: Tensor) -> Any:
        linear, kernels, update, dropout = saved.operands
        of_x = linear.backward(gradient, kernels)
        if update is not None:
            update.backward_into(of_x, gradient, *saved.saved_tensors, dropout)
        return of_x, *[None] * 6


class InSlices(Function):
    """A feed-forward block over many rows. It keeps only its input, and its backward pass runs it
    again a slice at a time. In a layer that is recomputed anyway, that costs nothing."""

    @staticmethod
    def forward(
        saved: Any,
        x: Tensor,
        anchor: Tensor,
        block: FeedForward,
        ctx: TrainingContext,
        wanted: bool,
    ) -> Tensor:
        saved.operands = (block, replace(ctx, recomputing=True))
        saved.save_for_backward(x)
        if not wanted:
            return x.new_empty(1).expand_as(x)
        out = torch.empty_like(x)
        for rows in _slices(len(x)):
            out[rows] = block(x[rows], ctx.select(rows))
        return out

    @staticmethod
    def backward(saved: Any, gradient: Tensor) -> Any:
        (block, ctx), [x] = saved.operands, saved.saved_tensors
        of_x = torch.empty_like(x)
        for rows in _slices(len(x)):
            with torch.enable_grad():
                out = block(own := x[rows].detach().requires_grad_(), ctx.select(rows))
            [of_x[rows]] = torch.autograd.grad(out, own, gradient[rows])
        return of_x, *[None] * 4


def _slices(rows: int) -> list[slice]:
    """Of about equal size."""
    size = -(-rows // -(-rows // SLICED_ROWS))
    return [slice(start, start + size) for start in range(0, rows, size)]


class AddNorm(Function):
    @staticmethod
    def forward(
        saved: Any, x: Tensor, residual: Tensor | None, norm: Norm, kernels: Kernels
    ) -> tuple[Tensor, Tensor]:
        normed, total = kernels.add_norm(x, residual, norm)
        saved.operands = (norm, kernels, residual is not None)
        saved.set_materialize_grads(False)
        saved.save_for_backward(total)
        return normed, total

    @staticmethod
    def backward(saved: Any, gradient: Tensor, bypassing: Tensor | None) -> Any:
        norm, kernels, added = saved.operands
        of_total = kernels.add_norm_backward(gradient, bypassing, *saved.saved_tensors, norm)
        return of_total, of_total if added else None, None, None


class GatedSilu(Function):
    @staticmethod
    def forward(saved: Any, gate_up: Tensor, kernels: Kernels) -> Tensor:
        saved.kernels = kernels
        saved.save_for_backward(gate_up)
        return kernels.gated_silu(gate_up)

    @staticmethod
    def backward(saved: Any, gradient: Tensor) -> Any:
        return saved.kernels.gated_silu_backward(gradient, *saved.saved_tensors), None


class GatedGelu(Function):
    @staticmethod
    def forward(saved: Any, gate_up: Tensor, kernels: Kernels) -> Tensor:
        saved.kernels = kernels
        saved.save_for_backward(gate_up)
        return kernels.gated_gelu(gate_up)

    @staticmethod
    def backward(saved: Any, gradient: Tensor) -> Any:
        return saved.kernels.gated_gelu_backward(gradient, *saved.saved_tensors), None


class SoftCap(Function):
    @staticmethod
    def forward(saved: Any, x: Tensor, cap: float) -> Tensor:
        saved.cap = cap
        saved.save_for_backward(capped := (x / cap).tanh_().mul_(cap))
        return capped

    @staticmethod
    def backward(saved: Any, gradient: Tensor) -> Any:
        [capped] = saved.saved_tensors
        return (capped / saved.cap).square_().neg_().add_(1).mul_(gradient), None


class Rotate(Function):
    @staticmethod
    def forward(
        saved: Any, qkv: Tensor, angles: tuple[Tensor, Tensor], heads: int, kernels: Kernels
    ) -> Tensor:
        saved.operands = (angles, heads, kernels)
        return kernels.rotate(qkv, angles, heads)

    @staticmethod
    def backward(saved: Any, gradient: Tensor) -> Any:
        (cos, sin), heads, kernels = saved.operands
        return kernels.rotate(gradient, (cos, -sin), heads), None, None, None
