"""The decoder. A stage is this model with only some layers, and perhaps no embedding or head."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from raysharded.kernels.interface import AttentionMetadata, Cache, Kernels, Norm
from raysharded.models.linear import Linear, Lora
from raysharded.models.mlp import Mixture, Mlp
from raysharded.models.rotary import Rotary
from raysharded.models.spec import ModelSpec
from raysharded.models.weights import Weight, Weights


class Inputs(NamedTuple):
    """All but `batch` are int32, with an entry per token."""

    token_ids: Tensor
    positions: Tensor
    rotary_lengths: Tensor
    adapters: Tensor | None
    """0 stands for the base model; None means that every token is for it."""
    batch: AttentionMetadata


def _norm(spec: ModelSpec, name: str, weights: Weights) -> Norm:
    weight, *bias = (weights.tensor(tensor, spec.hidden) for tensor in spec.norm_tensors(name))
    return Norm(weight, bias[0] if bias else None, spec.norm_eps)


class Layer(nn.Module):
    def __init__(self, spec: ModelSpec, index: int, weights: Weights, kernels: Kernels) -> None:
        super().__init__()
        layer, family = spec.layer_specs[index], spec.family
        self._spec, self._kernels, self.window = spec, kernels, spec.windows[index]
        self.norms = [_norm(spec, f"{layer.prefix}.{name}", weights) for name in family.norms]
        names = (f"{layer.prefix}.{name}.weight" for name in family.head_norms)
        gains = [weights.tensor(name, spec.head_dim) for name in names]
        self.head_norm = Norm(torch.stack(gains), None, spec.norm_eps) if gains else None
        self.qkv = Linear(layer.qkv, weights, kernels)
        self.out = Linear(layer.out, weights, kernels)
        self.mlp = (
            Mixture(layer, spec.mixture, weights, kernels)
            if layer.router and spec.mixture
            else Mlp.of(layer, weights, kernels)
        )

    def forward(
        self,
        x: Tensor,
        residual: Tensor | None,
        angles: tuple[Tensor, Tensor],
        cache: Cache,
        inputs: Inputs,
    ) -> tuple[Tensor, Tensor]:
        """The hidden state is `x + residual`; the next norm does the adding."""
        kernels, norms = self._kernels, self.norms
        x, residual = kernels.add_norm(x, residual, norms[0])
        if not self._spec.family.parallel:
            x = self._attend(x, angles, cache, inputs)
            x, residual = kernels.add_norm(x, residual, norms[1])
            return self.mlp(x, inputs.adapters), residual
        attended = self._attend(x, angles, cache, inputs)
        if len(norms) > 1:
            x, _ = kernels.add_norm(residual, None, norms[1])
        return self.mlp(x, inputs.adapters).add_(attended), residual

    def key_channels(self) -> tuple[Tensor, Tensor]:
        """The offsets and gains that even out its keys for an int8 cache; see `PreRope`."""
        spec = self._spec
        if self.head_norm is not None:  # It bounds what a bias before it adds.
            gains = self.head_norm.weight[1].float().abs()
            # A channel may have a small weight because its values are large.
            gains = gains.clamp(min=gains.median().clamp(min=1e-6))
            return gains.new_zeros(spec.kv_heads, spec.head_dim), gains
        assert self.qkv.bias is not None
        offsets = self.qkv.bias.view(-1, spec.head_dim)[spec.heads : -spec.kv_heads].float()
        return offsets, offsets.new_ones(spec.head_dim)

    def _attend(
        self, x: Tensor, angles: tuple[Tensor, Tensor], cache: Cache, inputs: Inputs
    ) -> Tensor:
        kernels, batch = self._kernels, inputs.batch
        x = self.qkv(x, inputs.adapters).view(len(x), -1, self._spec.head_dim)
        x = kernels.rotate_and_store(x, angles, cache, batch.slots, self.head_norm)
        x = kernels.attention(x, cache, batch, self.window)
        return self.out(x.flatten(1), inputs.adapters)


class Decoder(nn.Module):
    """Empty until `load` has run."""

    def __init__(self, spec: ModelSpec, kernels: Kernels, device: torch.device) -> None:
        super().__init__()
        self._spec, self.kernels = spec, kernels
        self.rotary = Rotary(spec.rotary, device)
        self.layers = nn.ModuleDict()
        self.embedding: Tensor | None = None
        self.final_norm: Norm | None = None
        self.head: Linear | None = None

    def load(self, layers: range, weights: Weights) -> Iterator[None]:
        """Yields after each layer."""
        spec = self._spec
        if layers.start == 0:
            self.embedding = weights.tensor(spec.embedding, spec.vocabulary, spec.hidden)
        if layers.stop == spec.layers:
            self.final_norm = _norm(spec, spec.family.final_norm, weights)
            shared: list[Weight] = (
                [self.embedding] if spec.tied and self.embedding is not None else []
            )
            self.head = Linear(spec.head, weights, self.kernels, shared)
        for index in layers:
            self.layers[str(index)] = Layer(spec, index, weights, self.kernels)
            yield

    def forward(self, hidden: Tensor | None, inputs: Inputs, caches: list[Cache]) -> Tensor:
        """From token ids (first stage) or hidden states, to hidden states."""
        x = hidden if self.embedding is None else self.embedding.index_select(0, inputs.token_ids)
        angles, residual = self.rotary(inputs.positions, inputs.rotary_lengths), None
        for layer, cache in zip(self.layers.values(), caches, strict=True):
            x, residual = layer(x, residual, angles, cache, inputs)
        assert x is not None and residual is not None
        return x.add_(residual)

    def logits(self, hidden: Tensor, adapters: Tensor | None) -> Tensor:
        assert self.final_norm is not None and self.head is not None
        normed, _ = self.kernels.add_norm(hidden, None, self.final_norm)
        return self.head(normed, adapters)

    def key_channels(self) -> list[tuple[Tensor, Tensor]]:
        return [layer.key_channels() for layer in self.layers.values() if isinstance(layer, Layer)]

    def set_adapter(self, adapter: int, loras: Mapping[str, Lora]) -> None:
        """Without any `loras` the adapter is removed."""
        for linear in linears_of(self):
            linear.remove_adapter(adapter)
            linear.add_adapter(adapter, loras)
        for mixture in self._mixtures():
            mixture.adapted = any(linear.update for linear in linears_of(mixture.experts))

    @property
    def experts_adapted(self) -> bool:
        return any(mixture.adapted for mixture in self._mixtures())

    def _mixtures(self) -> list[Mixture]:
        return [layer.mlp for layer in self.layers.values() if isinstance(layer.mlp, Mixture)]


def linears_of(module: nn.Module) -> Iterator[Linear]:
    return (child for child in module.modules() if isinstance(child, Linear))
