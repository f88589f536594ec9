"""The decoder's layers over whole examples, without a KV cache and with a backward pass."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import reduce
from typing import cast

import torch
from torch import Tensor
from torch.nn.functional import gelu, rms_norm

from raysharded.kernels.interface import Kernels, Norm, Packing
from raysharded.models.decoder import Layer
from raysharded.models.gradients import AdaptedLinear, AddNorm, GatedSilu, Rotate
from raysharded.models.linear import Linear
from raysharded.models.mlp import Mixture, Mlp
from raysharded.models.spec import LinearSpec, ModelSpec
from raysharded.models.trainable import Dropout, Update


@contextmanager
def _recording() -> Iterator[None]:
    # On a thread of its own, the backward pass would take another cuBLAS workspace.
    with torch.enable_grad(), torch.autograd.set_multithreading_enabled(False):
        yield


@dataclass(frozen=True)
class Differentiable:
    """For one micro-batch. Backward passes add to the gradients in `updates`."""

    spec: ModelSpec
    kernels: Kernels
    updates: dict[LinearSpec, Update]
    packing: Packing
    angles: tuple[Tensor, Tensor]
    dropout: Dropout | None

    @torch.no_grad()
    def forward(self, layer: Layer, hidden: Tensor) -> Tensor:
        return reduce(Tensor.add_, self._terms(layer, hidden, wanted=True))

    def backward(self, layer: Layer, hidden: Tensor, gradient: Tensor) -> Tensor:
        """Runs the layer again from its input, all but the last matmul, which nothing needs."""
        with _recording():
            hidden = hidden.detach().requires_grad_()
            terms = self._terms(layer, hidden, wanted=False)
            return torch.autograd.grad(terms, hidden, [gradient] * len(terms))[0]

    def loss(
        self, norm: Norm, head: Linear, hidden: Tensor, targets: Tensor, weight: float | None
    ) -> tuple[Tensor, Tensor | None]:
        """Each row's cross-entropy and, with a `weight`, the gradient of their weighted sum."""
        with _recording():
            hidden = hidden.detach().requires_grad_(weight is not None)
            logits = self._linear(head, self._norm(hidden, None, norm)[0])
            logprobs, targets = logits.detach().log_softmax(1, torch.float32), targets[:, None]
            losses = -logprobs.gather(1, targets)
            if weight is None:
                return losses, None
            errors = logprobs.exp_().scatter_(1, targets, losses.neg().expm1_()).mul_(weight)
            return losses, torch.autograd.grad(logits, hidden, errors.to(logits.dtype))[0]

    def _terms(self, layer: Layer, hidden: Tensor, wanted: bool) -> list[Tensor]:
        """Their sum is the layer's output."""
        x, residual = self._norm(hidden, None, layer.norms[0])
        attended = self._attend(layer, x)
        if not self.spec.family.parallel:
            x, residual = self._norm(attended, residual, layer.norms[1])
            others = [residual]
        else:
            if len(layer.norms) > 1:
                x, residual = self._norm(residual, None, layer.norms[1])
            others = [attended, residual]
        del attended
        if isinstance(layer.mlp, Mixture):
            return [self._mixture(layer.mlp, x), *others]
        return [self._mlp(layer.mlp, x, wanted), *others]

    def _attend(self, layer: Layer, x: Tensor) -> Tensor:
        spec = self.spec
        heads = [spec.heads, spec.kv_heads, spec.kv_heads]
        x = self._linear(layer.qkv, x).view(len(x), -1, spec.head_dim)
        if norm := layer.head_norm:
            *turning, values = x.split(heads, 1)
            pairs = zip(turning, norm.weight, strict=True)
            x = torch.cat([*(rms_norm(part, g.shape, g, norm.eps) for part, g in pairs), values], 1)
        x = Rotate.apply(x, self.angles, spec.heads + spec.kv_heads, self.kernels)
        queries, keys, values = x.split(heads, 1)
        x = self.kernels.packed_attention(queries, keys, values, self.packing, layer.window)
        return self._linear(layer.out, x.flatten(1))

    def _mlp(self, mlp: Mlp, x: Tensor, wanted: bool = True) -> Tensor:
        x = self._linear(mlp.up, x)
        x = GatedSilu.apply(x, self.kernels) if len(mlp.up.spec.parts) == 2 else gelu(x)
        return self._linear(mlp.down, x if mlp.divisors is None else x / mlp.divisors, wanted)

    def _mixture(self, mixture: Mixture, x: Tensor) -> Tensor:
        shares, _, pairs, starts = mixture.route(self._linear(mixture.router, x))
        rows = x.index_select(0, pairs // shares.shape[1]).split(starts.diff().tolist())
        routed = zip(cast(list[Mlp], mixture.experts), rows, strict=True)
        outputs = torch.cat([self._mlp(expert, own) for expert, own in routed if len(own)])
        by_token = outputs.index_select(0, pairs.argsort()).view(*shares.shape, -1)
        return (by_token * shares.to(x.dtype)[:, :, None]).sum(1)

    def _linear(self, linear: Linear, x: Tensor, wanted: bool = True) -> Tensor:
        return AdaptedLinear.apply(x, linear, self.updates.get(linear.spec), self.dropout, wanted)

    def _norm(self, x: Tensor, residual: Tensor | None, norm: Norm) -> tuple[Tensor, Tensor]:
        return AddNorm.apply(x, residual, norm, self.kernels)
