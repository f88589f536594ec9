"""Self-attention, and the KV cache that a stage binds to it."""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor, nn

from raysharded.kernels.interface import PLAIN_SCORES, Cache, LatentCache, Norm, ScoreOptions
from raysharded.layers.caches import Paged
from raysharded.layers.context import Angles, ForwardContext
from raysharded.layers.linear import Linear
from raysharded.layers.row_orders import RowOrder
from raysharded.layers.weights import TensorSpec, WeightedModule, WeightLoader, WeightSpec


class Attention(nn.Module):
    """One layer's use of the paged KV cache."""

    kv_cache: Cache
    latent_cache: LatentCache
    """In its place, where the spec has a `latent_dim`."""

    def __init__(self, spec: Paged) -> None:
        super().__init__()
        if spec.num_kv_heads < 1 or spec.num_heads % spec.num_kv_heads:
            raise ValueError(
                f"{spec.num_heads} attention heads cannot share {spec.num_kv_heads} key-value heads"
            )
        if spec.window is not None and spec.window < 1:
            raise ValueError(f"sliding_window must be positive, not {spec.window}")
        self.spec = spec

    def key_channels(self) -> tuple[Tensor, Tensor]:
        """With `uneven_keys`: the offsets and gains that even them out; see `PreRope`."""
        raise NotImplementedError


def even_out(k_norm_weight: Tensor, spec: Paged) -> tuple[Tensor, Tensor]:
    """The `key_channels` of normed keys."""
    gains = k_norm_weight.float().abs().view(-1, spec.head_dim).amax(0)
    # A channel may have a small weight because its values are large.
    gains = gains.clamp(min=gains.median().clamp(min=1e-6))
    return gains.new_zeros(spec.num_kv_heads, spec.head_dim), gains


class QKNorm(WeightedModule):
    """An RMS norm of each query head and each key head. The rotation's kernel applies it."""

    def __init__(
        self,
        q_name: str,
        k_name: str,
        head_dim: int,
        eps: float,
        order: RowOrder | None = None,
        zero_centered: bool = False,
    ) -> None:
        """`order` is that of a head's channels. A `zero_centered` norm multiplies by 1 + weight."""
        super().__init__()
        dtype = torch.float32 if zero_centered else None
        self._specs = [TensorSpec(f"{x}.weight", (head_dim,), dtype) for x in (q_name, k_name)]
        self._eps, self._order, self._zero_centered = eps, order, zero_centered

    def weights(self) -> list[WeightSpec]:
        return [*self._specs]

    def load(self, loader: WeightLoader) -> None:
        gains = torch.stack([*map(loader.tensor, self._specs)]) + int(self._zero_centered)
        if self._order:
            gains = gains[:, self._order.places(gains.shape[1]).argsort()]
        self.norm = Norm(gains, None, self._eps)


class RotaryAttention(Attention):
    """Grouped-query attention with rotary embeddings, from its input to its output projection."""

    def __init__(
        self,
        spec: Paged,
        qkv_proj: Linear,
        o_proj: Linear,
        qk_norm: QKNorm | None = None,
        options: ScoreOptions = PLAIN_SCORES,
    ) -> None:
        """Sinks are weights, so their owner sets `options` anew once it has loaded them."""
        super().__init__(replace(spec, uneven_keys=qkv_proj.spec.bias or qk_norm is not None))
        self.qkv_proj, self.o_proj, self.qk_norm = qkv_proj, o_proj, qk_norm
        self.options = options

    def forward(self, x: Tensor, angles: Angles, ctx: ForwardContext) -> Tensor:
        x = self.qkv_proj(x, ctx).view(len(x), -1, self.spec.head_dim)
        qk_norm = self.qk_norm.norm if self.qk_norm else None
        x = ctx.rotary_attention(self, x, angles, qk_norm, self.options)
        return self.o_proj(x.flatten(1), ctx)

    def key_channels(self) -> tuple[Tensor, Tensor]:
        spec = self.spec
        if self.qk_norm:  # It bounds what a bias before it adds.
            return even_out(self.qk_norm.norm.weight[1], spec)
        assert self.qkv_proj.bias is not None
        by_head = self.qkv_proj.bias.view(-1, spec.head_dim)
        offsets = by_head[spec.num_heads : -spec.num_kv_heads].float()
        return offsets, offsets.new_ones(spec.head_dim)
