"""Plain PyTorch kernels, which run on any device and in any dtype."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache

import torch
from torch import Tensor
from torch.nn.functional import gelu, layer_norm, linear, rms_norm, silu

from raysharded.kernels.interface import (
    PLAIN_SCORES,
    AttentionMetadata,
    Cache,
    LatentCache,
    LowRank,
    Norm,
    Sandwich,
    ScoreOptions,
    UpProjection,
    unpack_cache,
)
from raysharded.kernels.moe import MoeKernels
from raysharded.kernels.quantized import QuantizedWeight
from raysharded.kernels.reference import (
    adamw,
    causal_conv,
    expert_cache,
    gated_delta,
    hyper_connection,
    indexer,
    low_rank,
    mla,
    norms,
    training,
)
from raysharded.kernels.reference.attention import PagedAttention, rotate_in_place
from raysharded.kernels.reference.matmul import (
    quantized_embedding,
    quantized_linear,
    quantized_linear_backward,
)


class TorchKernels:
    adamw = staticmethod(adamw.adamw)
    add_norm_backward = staticmethod(training.add_norm_backward)
    gated_silu_backward = staticmethod(training.gated_silu_backward)
    gated_gelu_backward = staticmethod(training.gated_gelu_backward)
    accept_conv_drafts = staticmethod(causal_conv.accept_drafts)
    accept_delta_drafts = staticmethod(gated_delta.accept_drafts)
    packed_conv = staticmethod(causal_conv.packed_conv)
    packed_gated_delta = staticmethod(gated_delta.packed_gated_delta)
    causal_conv = staticmethod(causal_conv.causal_conv)
    store_index_keys = staticmethod(indexer.store_index_keys)
    select_groups = staticmethod(indexer.select_groups)
    inject_and_norm = staticmethod(hyper_connection.inject_and_norm)
    mix_streams = staticmethod(hyper_connection.mix_streams)
    gated_delta = staticmethod(gated_delta.gated_delta)
    rotate_and_store_latent = staticmethod(mla.rotate_and_store_latent)
    rotate = staticmethod(training.rotate)
    norm_heads = staticmethod(training.norm_heads)
    packed_attention = staticmethod(training.packed_attention)

    moe: MoeKernels | None = None
    look_up_experts = staticmethod(expert_cache.look_up)
    fetch_experts = staticmethod(expert_cache.fetch)

    def __init__(self) -> None:
        # Every layer of a step shares one tiling for each of the two pools.
        self._tiled = lru_cache(maxsize=2)(PagedAttention)

    def linear(self, x: Tensor, weight: QuantizedWeight) -> Tensor:
        return quantized_linear(x, weight)

    def dense_linear(self, x: Tensor, weight: Tensor) -> Tensor:
        return linear(x, weight)

    def joined_linear(self, x: Tensor, weights: Sequence[Tensor | QuantizedWeight]) -> Tensor:
        products = [
            self.dense_linear(x, weight) if isinstance(weight, Tensor) else self.linear(x, weight)
            for weight in weights
        ]
        return torch.cat(products, dim=1)

    def embedding(self, table: QuantizedWeight, token_ids: Tensor, dtype: torch.dtype) -> Tensor:
        return quantized_embedding(table, token_ids, dtype)

    def linear_backward(self, gradient: Tensor, weight: QuantizedWeight) -> Tensor:
        return quantized_linear_backward(gradient, weight)

    def add_low_rank(self, out: Tensor, x: Tensor, update: LowRank, adapters: Tensor) -> None:
        low_rank.add_low_rank(out, x, update, adapters)

    def adapted_linear(
        self, x: Tensor, weight: QuantizedWeight, update: LowRank, adapters: Tensor
    ) -> Tensor:
        self.add_low_rank(out := self.linear(x, weight), x, update, adapters)
        return out

    def add_norm(self, x: Tensor, residual: Tensor | None, norm: Norm) -> tuple[Tensor, Tensor]:
        total = x if residual is None else x + residual
        if norm.bias is None:
            wide = total.to(norm.weight.dtype)  # The weight may be float32.
            return rms_norm(wide, norm.weight.shape, norm.weight, norm.eps).to(x.dtype), total
        return layer_norm(total, norm.weight.shape, *norm), total

    def sandwich_norm(
        self, branches: Sequence[Tensor], residual: Tensor, sandwich: Sandwich
    ) -> tuple[Sequence[Tensor], Tensor]:
        return norms.sandwich_norm(self.add_norm, branches, residual, sandwich)

    def norm_across_heads(self, qkv: Tensor, q_norm: Norm, k_norm: Norm) -> Tensor:
        return norms.norm_across_heads(self.add_norm, qkv, q_norm, k_norm)

    def gated_gelu(self, gate_up: Tensor) -> Tensor:
        gate, up = gate_up.chunk(2, dim=-1)
        return gelu(gate, approximate="tanh").mul_(up)

    def gated_silu(self, gate_up: Tensor) -> Tensor:
        gate, up = gate_up.chunk(2, dim=-1)
        return silu(gate).mul_(up)

    def rotate_and_store(
        self,
        qkv: Tensor,
        angles: tuple[Tensor, Tensor],
        cache: Cache,
        slots: Tensor,
        norm: Norm | None = None,
    ) -> Tensor:
        codes, _, pre_rope = unpack_cache(cache)
        kv_heads = codes.shape[1]
        heads = qkv.shape[1] - 2 * kv_heads
        turning = qkv[:, : heads + kv_heads]
        if norm is not None:
            for part, gain in zip(turning.split([heads, kv_heads], 1), norm.weight, strict=True):
                part.copy_(rms_norm(part.to(gain.dtype), gain.shape, gain, norm.eps))
        stored, slots = qkv[:, heads:].transpose(0, 1), slots.long()
        if pre_rope is not None:
            turning, stored = qkv[:, :heads], stored.float()
            stored[:kv_heads].sub_(pre_rope.offsets[:, None]).div_(pre_rope.gains)
            pre_rope.angles.index_copy_(0, slots, torch.cat(angles, 1).to(pre_rope.angles.dtype))
        rotate_in_place(turning, *(values[:, None] for values in angles))
        _store(stored, cache, slots)
        return qkv[:, :heads]

    def norm_rotate_and_store(
        self,
        x: Tensor,
        heads: int,
        angles: tuple[Tensor, Tensor],
        cache: Cache,
        slots: Tensor,
        norm: Norm,
    ) -> Tensor:
        x = norms.with_values(x, heads, unpack_cache(cache)[0].shape[1])
        x = self.norm_heads(x, heads, norm, norm_values=True)
        if x.shape[1] == heads:
            return self.rotate(x, angles, heads)
        return self.rotate_and_store(x, angles, cache, slots)

    def rotate_heads(self, queries: Tensor, keys: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        x = torch.cat((queries, keys), 1)
        first, second = x.chunk(2, dim=-1)
        return (x * cos[:, None]).addcmul_(torch.cat((-second, first), -1), sin[:, None])

    def store_kv(self, keys: Tensor, values: Tensor, cache: Cache, slots: Tensor) -> None:
        _store(torch.cat((keys, values), 1).transpose(0, 1), cache, slots.long())

    def attention(
        self,
        queries: Tensor,
        cache: Cache,
        batch: AttentionMetadata,
        window: int | None = None,
        options: ScoreOptions = PLAIN_SCORES,
    ) -> Tensor:
        return self._tiled(batch)(queries, cache, window, options)

    def latent_attention(
        self,
        queries: Tensor,
        cache: LatentCache,
        batch: AttentionMetadata,
        up: UpProjection,
        scale: float,
    ) -> Tensor:
        whole = queries.new_empty(*queries.shape[:2], cache.rank + cache.rope_dim)
        absorbed, rotating = whole.split([cache.rank, cache.rope_dim], 2)
        mla.absorb(self, queries, up, absorbed)
        rotating.copy_(queries[..., up.nope_dim :])
        self._tiled(batch)(whole, cache, None, ScoreOptions(scale), out=absorbed)
        return mla.project_values(self, absorbed, up)


def _store(heads: Tensor, cache: Cache, slots: Tensor) -> None:
    """`heads` is [2 * KV heads, tokens, head size]."""
    codes, scales, _ = unpack_cache(cache)
    if scales is not None:
        scale = heads.abs().amax(-1).float().div_(127).add_(1e-30)
        scales.flatten(0, 1).index_copy_(1, slots, scale)
        heads = (heads / scale[..., None]).round_().to(codes.dtype)
    codes.flatten(0, 1).index_copy_(1, slots, heads)
