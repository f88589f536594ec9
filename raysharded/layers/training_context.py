"""The layers' operations over whole examples, without a KV cache and with a backward pass."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from raysharded.kernels.interface import PLAIN_SCORES, Norm, Packing, Sandwich, ScoreOptions
from raysharded.kernels.moe import Activation
from raysharded.kernels.reference import norms
from raysharded.layers.attention import Attention
from raysharded.layers.autograd import (
    SLICED_ROWS,
    AdaptedLinear,
    AddNorm,
    GatedGelu,
    GatedSilu,
    InSlices,
    Rotate,
    SoftCap,
)
from raysharded.layers.context import Angles, FeedForward, ForwardContext
from raysharded.layers.linear import Linear
from raysharded.layers.lora import Dropout, Update
from raysharded.layers.mla import LatentAttention
from raysharded.layers.moe import Experts, RowwiseFunction
from raysharded.layers.trained_experts import trained_experts
from raysharded.layers.weights import LinearSpec


@dataclass
class TrainingContext(ForwardContext):
    """For one micro-batch. Backward passes add to the gradients in `updates`."""

    packing: Packing
    updates: dict[LinearSpec, Update]
    dropout: Dropout | None
    anchor: Tensor
    """An input of every linear. Asking for its gradient makes autograd visit them all, even those
    that only read the embedding."""
    recomputing: bool = False
    """Whether one layer runs again for its backward pass, so that nothing reads its output."""

    def needing_outputs(self) -> Self:
        return replace(self, recomputing=False)

    def feed_forward(self, block: FeedForward, x: Tensor) -> Tensor:
        if len(x) <= SLICED_ROWS:
            return block(x, self)
        ctx = replace(self, recomputing=False)
        return InSlices.apply(x, self.anchor, block, ctx, not self.recomputing)

    def select(self, rows: Tensor | slice) -> Self:
        selected = super().select(rows)
        if self.dropout:
            selected.dropout = self.dropout._replace(token_noise=self.dropout.token_noise[rows])
        return selected

    def linear(self, linear: Linear, x: Tensor, ends_layer: bool) -> Tensor:
        update, wanted = self.updates.get(linear.spec), not (ends_layer and self.recomputing)
        return AdaptedLinear.apply(
            x, self.anchor, linear, self.kernels, update, self.dropout, wanted
        )

    def routed_experts(
        self,
        experts: Experts,
        x: Tensor,
        topk_ids: Tensor,
        topk_weights: Tensor,
        activation: Activation | RowwiseFunction,
        finish: RowwiseFunction | None,
    ) -> Tensor:
        return trained_experts(experts, x, topk_ids, topk_weights, self, activation, finish)

    def add_norm(self, x: Tensor, residual: Tensor | None, norm: Norm) -> tuple[Tensor, Tensor]:
        return AddNorm.apply(x, residual, norm, self.kernels)

    def sandwich_norm(
        self, branches: Sequence[Tensor], residual: Tensor, sandwich: Sandwich
    ) -> tuple[Sequence[Tensor], Tensor]:
        return norms.sandwich_norm(self.add_norm, branches, residual, sandwich)

    def norm_across_heads(self, qkv: Tensor, q_norm: Norm, k_norm: Norm) -> Tensor:
        return norms.norm_across_heads(self.add_norm, qkv, q_norm, k_norm)

    def soft_cap(self, x: Tensor, cap: float) -> Tensor:
        return SoftCap.apply(x, cap)

    def gated_gelu(self, gate_up: Tensor) -> Tensor:
        return GatedGelu.apply(gate_up, self.kernels)

    def gated_silu(self, gate_up: Tensor) -> Tensor:
        return GatedSilu.apply(gate_up, self.kernels)

    def rotary_attention(
        self,
        layer: Attention,
        qkv: Tensor,
        angles: Angles,
        qk_norm: Norm | None,
        options: ScoreOptions = PLAIN_SCORES,
    ) -> Tensor:
        heads = [layer.spec.num_heads, layer.spec.num_kv_heads, layer.spec.num_kv_heads]
        if qk_norm:
            qkv = self.kernels.norm_heads(qkv, heads[0], qk_norm, norm_values=False)
        qkv = Rotate.apply(qkv, angles, sum(heads[:2]), self.kernels)
        queries, keys, values = qkv.split(heads, 1)
        return self.attention(layer, queries, keys, values, options)

    def attention(
        self, layer: Attention, queries: Tensor, keys: Tensor, values: Tensor, options: ScoreOptions
    ) -> Tensor:
        window = layer.spec.window
        return self.kernels.packed_attention(queries, keys, values, self.packing, window, options)

    def norm_and_rotate(
        self, layer: Attention, x: Tensor, angles: Angles, norm: Norm
    ) -> tuple[Tensor, Tensor | None]:
        heads, kv_heads = layer.spec.num_heads, layer.spec.num_kv_heads
        x = norms.with_values(x, heads, kv_heads)
        x = self.kernels.norm_heads(x, heads, norm, norm_values=True)
        x = Rotate.apply(x, angles, min(heads + kv_heads, x.shape[1]), self.kernels)
        return x[:, :heads], x[:, heads:]

    def attend(
        self, layer: Attention, queries: Tensor, kv: Tensor | None, options: ScoreOptions
    ) -> Tensor:
        assert kv is not None
        keys, values = kv.chunk(2, dim=1)
        return self.attention(layer, queries, keys, values, options)

    def latent_attention(
        self, layer: LatentAttention, queries: Tensor, compressed: Tensor, angles: Angles
    ) -> Tensor:
        """Expanded, so that `kv_b_proj` trains like any linear."""
        heads, _, kv_rank, nope_dim, rope_dim, value_dim = layer.shape
        latents, k_rope = compressed.split([kv_rank, rope_dim], 1)
        q_nope, q_rope = queries.split([nope_dim, rope_dim], 2)
        expanded = layer.kv_b_proj(layer.kv_a_layernorm(latents, None, self)[0], self)
        k_nope, values = expanded.view(len(latents), heads, -1).split([nope_dim, value_dim], 2)
        rotating = torch.cat((q_rope, k_rope[:, None]), 1)
        q_rope, k_rope = Rotate.apply(rotating, angles, heads + 1, self.kernels).split(
            [heads, 1], 1
        )
        queries = torch.cat((q_nope, q_rope), 2)
        keys = torch.cat((k_nope, k_rope.expand(-1, heads, -1)), 2)
        return self.attention(layer, queries, keys, values, ScoreOptions(layer.scale))
