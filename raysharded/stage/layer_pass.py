"""A micro-batch's way through a stage's layers, forwards and then backwards."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from raysharded.layers.training_context import TrainingContext
from raysharded.models.interface import StageModel


@contextmanager
def recording() -> Iterator[None]:
    # On a thread of its own, the backward pass would take another cuBLAS workspace.
    with torch.enable_grad(), torch.autograd.set_multithreading_enabled(False):
        yield


class LayerPass(Protocol):
    """It goes a segment at a time; see `ModelSpec.segments`. Layer 0 has no input, and so no
    gradient to give."""

    ctx: TrainingContext

    def forward(self, segment: int, hidden: Tensor | None) -> Tensor: ...

    def backward(self, segment: int, gradient: Tensor) -> Tensor | None: ...


class _Saved(NamedTuple):
    hidden: Tensor | None
    output: Tensor | None = None
    """With its autograd graph, unless the segment is to be recomputed."""


class EagerPass:
    def __init__(
        self,
        model: StageModel,
        segments: list[range],
        ctx: TrainingContext,
        kept_layers: int | None,
        on_host: Tensor | None = None,
    ) -> None:
        """The last `kept_layers` keep their activations, and the others only their inputs, which
        may wait `on_host` in a row for each segment. None means that no backward pass follows."""
        self._model, self._segments, self.ctx = model, segments, ctx
        self._kept_layers, self._on_host = kept_layers, on_host
        self._saved: list[_Saved] = []

    def forward(self, segment: int, hidden: Tensor | None) -> Tensor:
        layers = self._segments[segment]
        if self._segments[-1].stop - layers.start <= (self._kept_layers or 0):
            self._saved.append(saved := self._record(layers, hidden, self.ctx))
            assert saved.output is not None
            return saved.output.detach()
        if self._kept_layers is not None:
            self._saved.append(_Saved(self._stored(segment, hidden)))
        with torch.no_grad():
            return self._model(layers, hidden, self.ctx)

    def backward(self, segment: int, gradient: Tensor) -> Tensor | None:
        layers, (hidden, output) = self._segments[segment], self._saved.pop()
        if output is None:
            if hidden is not None and self._on_host is not None:
                hidden = hidden.clone()
            ctx = replace(self.ctx, recomputing=len(layers) == 1)
            hidden, output = self._record(layers, hidden, ctx)
        assert output is not None
        leaves = [self.ctx.anchor] if hidden is None else [hidden, self.ctx.anchor]
        with recording():
            return torch.autograd.grad(output, leaves, gradient, allow_unused=True)[0]

    def _record(self, layers: range, hidden: Tensor | None, ctx: TrainingContext) -> _Saved:
        with recording():
            leaf = None if hidden is None else hidden.detach().requires_grad_()
            return _Saved(leaf, self._model(layers, leaf, ctx))

    def _stored(self, segment: int, hidden: Tensor | None) -> Tensor | None:
        if hidden is None or self._on_host is None:
            return hidden
        return self._on_host[segment, : hidden.numel()].view_as(hidden).copy_(hidden)
