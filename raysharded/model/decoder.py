"""The decoder. A stage is this model with only some layers, and perhaps no embedding or head."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from raysharded.kernels.interface import Batch, Kernels
from raysharded.kernels.quantized import Encoding, QuantizedWeight
from raysharded.model.rotary import Rotary
from raysharded.model.spec import LinearShape, ModelSpec


@dataclass(frozen=True)
class Backend:
    """Where and how a part of the model is stored and run."""

    device: torch.device
    dtype: torch.dtype
    kernels: Kernels
    encoding_for: Callable[[int], Encoding | None]
    """From a linear's input width; None keeps it dense."""

    def empty(self, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=self.dtype, device=self.device)


class Linear(nn.Module):
    def __init__(self, shape: LinearShape, backend: Backend) -> None:
        super().__init__()
        self._kernels = backend.kernels
        encoding = backend.encoding_for(shape.inputs)
        self.weight: Tensor | QuantizedWeight = (
            backend.empty(shape.outputs, shape.inputs)
            if encoding is None
            else QuantizedWeight.empty(encoding, shape.outputs, shape.inputs, backend.device)
        )
        self.bias = backend.empty(shape.outputs) if shape.bias else None

    def forward(self, x: Tensor) -> Tensor:
        if isinstance(self.weight, Tensor):
            return nn.functional.linear(x, self.weight, self.bias)
        out = self._kernels.linear(x, self.weight)
        return out if self.bias is None else out.add_(self.bias)


class Layer(nn.Module):
    def __init__(self, spec: ModelSpec, backend: Backend) -> None:
        super().__init__()
        self._spec, self._kernels = spec, backend.kernels
        self.attention_norm = backend.empty(spec.hidden)
        self.mlp_norm = backend.empty(spec.hidden)
        self.qkv, self.out, self.gate_up, self.down = (
            Linear(spec.linears[name], backend) for name in ("qkv", "out", "gate_up", "down")
        )

    def forward(
        self,
        x: Tensor,
        residual: Tensor | None,
        angles: tuple[Tensor, Tensor],
        cache: Tensor,
        batch: Batch,
    ) -> tuple[Tensor, Tensor]:
        """The hidden state is `x + residual`; the next norm does the adding."""
        kernels, eps = self._kernels, self._spec.norm_eps
        x, residual = kernels.add_norm(x, residual, self.attention_norm, eps)
        x = self.qkv(x).view(len(x), -1, self._spec.head_size)
        x = kernels.rotate_and_store(x, *angles, cache, batch.slots)
        x = self.out(kernels.attention(x, cache, batch).flatten(1))
        x, residual = kernels.add_norm(x, residual, self.mlp_norm, eps)
        return self.down(kernels.gated_silu(self.gate_up(x))), residual


class Decoder(nn.Module):
    """Built with its weights allocated but not filled."""

    def __init__(self, spec: ModelSpec, layers: range, backend: Backend) -> None:
        super().__init__()
        self.spec, self.backend = spec, backend
        self._rotary = Rotary(spec.rotary, backend.device)
        self.layers = nn.ModuleDict({str(index): Layer(spec, backend) for index in layers})
        self.embedding = backend.empty(spec.vocabulary, spec.hidden) if layers.start == 0 else None
        self.final_norm: Tensor | None = None
        self.head: Tensor | None = None
        if layers.stop == spec.layers:
            self.final_norm = backend.empty(spec.hidden)
            shared = self.embedding if spec.tied else None
            self.head = backend.empty(spec.vocabulary, spec.hidden) if shared is None else shared

    def forward(
        self, x: Tensor, positions: Tensor, lengths: Tensor, caches: list[Tensor], batch: Batch
    ) -> Tensor:
        """From token ids (first stage) or hidden states, to hidden states."""
        if self.embedding is not None:
            x = self.embedding.index_select(0, x)
        angles, residual = self._rotary(positions, lengths), None
        for layer, cache in zip(self.layers.values(), caches, strict=True):
            x, residual = layer(x, residual, angles, cache, batch)
        assert residual is not None
        return x.add_(residual)

    def logits(self, hidden: Tensor) -> Tensor:
        assert self.final_norm is not None and self.head is not None
        normed, _ = self.backend.kernels.add_norm(hidden, None, self.final_norm, self.spec.norm_eps)
        return nn.functional.linear(normed, self.head)
