"""Triton kernels for 16-bit activations on Ampere and newer GPUs. None waits for the host, so
a whole step can be captured as a CUDA graph."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from raysharded.kernels.cuda import (
    adamw,
    causal_conv,
    elementwise,
    expert_cache,
    gated_delta,
    gemm,
    gemv,
    gemv_low_rank,
    head_norm,
    hyper_connection,
    indexer,
    low_rank,
    mla,
    norms,
    packed_attention,
    packed_conv,
    packed_delta,
    training,
)
from raysharded.kernels.cuda.attention import paged_attention
from raysharded.kernels.cuda.dequantize import (
    dequantized_linear,
    dequantized_linear_backward,
    embedding,
)
from raysharded.kernels.cuda.matmul import FusedMatmul
from raysharded.kernels.cuda.moe import TritonMoe
from raysharded.kernels.cuda.narrow_matmul import is_narrow, narrow_linear
from raysharded.kernels.interface import (
    FUSED_ROWS,
    PLAIN_SCORES,
    AttentionMetadata,
    Cache,
    GpuTraits,
    LatentCache,
    LowRank,
    Packing,
    ScoreOptions,
    UpProjection,
)
from raysharded.kernels.quantized import QuantizedWeight


class TritonKernels:
    adamw = staticmethod(adamw.adamw)
    add_low_rank = staticmethod(low_rank.add_low_rank)
    look_up_experts = staticmethod(expert_cache.look_up)
    fetch_experts = staticmethod(expert_cache.fetch)
    embedding = staticmethod(embedding)
    add_norm = staticmethod(elementwise.add_norm)
    sandwich_norm = staticmethod(norms.sandwich_norm)
    norm_across_heads = staticmethod(norms.norm_across_heads)
    gated_gelu = staticmethod(elementwise.gated_gelu)
    gated_silu = staticmethod(elementwise.gated_silu)
    rotate_and_store = staticmethod(elementwise.rotate_and_store)
    norm_rotate_and_store = staticmethod(elementwise.norm_rotate_and_store)
    rotate_and_store_latent = staticmethod(mla.rotate_and_store_latent)
    rotate_heads = staticmethod(elementwise.rotate_heads)
    store_kv = staticmethod(elementwise.store_kv)
    add_norm_backward = staticmethod(training.add_norm_backward)
    gated_silu_backward = staticmethod(training.gated_silu_backward)
    gated_gelu_backward = staticmethod(training.gated_gelu_backward)
    accept_conv_drafts = staticmethod(causal_conv.accept_drafts)
    accept_delta_drafts = staticmethod(gated_delta.accept_drafts)
    causal_conv = staticmethod(causal_conv.causal_conv)
    store_index_keys = staticmethod(indexer.store_index_keys)
    select_groups = staticmethod(indexer.select_groups)
    inject_and_norm = staticmethod(hyper_connection.inject_and_norm)
    mix_streams = staticmethod(hyper_connection.mix_streams)
    gated_delta = staticmethod(gated_delta.gated_delta)
    rotate = staticmethod(training.rotate)
    norm_heads = staticmethod(head_norm.norm_heads)
    packed_gated_delta = staticmethod(packed_delta.packed_gated_delta)
    packed_conv = staticmethod(packed_conv.packed_conv)

    def __init__(self, device: torch.device, gpu: GpuTraits, slab_bytes: int) -> None:
        """`slab_bytes` is the most of one matrix to hold dequantized."""
        self._gpu, self._slab_bytes = gpu, slab_bytes
        self._fused = FusedMatmul(device, gpu)
        capability = torch.cuda.get_device_capability(device) if device.type == "cuda" else None
        self._has_wgmma = gpu.is_roomy and capability == gemm.CAPABILITY
        self.moe = TritonMoe(device, gpu)

    def linear(self, x: Tensor, weight: QuantizedWeight, out: Tensor | None = None) -> Tensor:
        x, rows = elementwise.reorder(x.contiguous(), weight.order), x.shape[0]
        out = x.new_empty(rows, weight.outputs) if out is None else out
        is_aligned = x.is_cuda and x.data_ptr() % 16 == 0
        suits_gemm = self._has_wgmma and is_aligned and gemm.takes(weight, out)
        if suits_gemm and gemm.multiply(x, weight, out):
            return out
        if rows > FUSED_ROWS or not weight.encoding.tiles_evenly(weight.outputs, weight.inputs):
            dequantized_linear(x, weight, self._slab_bytes, out)
            return out
        tiling = is_aligned and gemv.choose(rows, weight, self._gpu.processors)
        if not (tiling and gemv.multiply(x, weight, tiling, out)):
            self._fused(x, weight, out)
        return out

    def adapted_linear(
        self, x: Tensor, weight: QuantizedWeight, update: LowRank, adapters: Tensor
    ) -> Tensor:
        x, out = x.contiguous(), None
        if gemv_low_rank.takes(x) and (tiling := gemv.choose(len(x), weight, self._gpu.processors)):
            out = gemv_low_rank.multiply(x, weight, tiling, update, adapters)
        if out is None:
            self.add_low_rank(out := self.linear(x, weight), x, update, adapters)
        return out

    def dense_linear(self, x: Tensor, weight: Tensor) -> Tensor:
        if is_narrow(x, weight):
            return narrow_linear(x, weight, None, x.dtype)
        return torch.nn.functional.linear(x, weight)

    def joined_linear(self, x: Tensor, weights: Sequence[Tensor | QuantizedWeight]) -> Tensor:
        widths = [len(each) if isinstance(each, Tensor) else each.outputs for each in weights]
        out = x.new_empty(len(x), sum(widths))
        for weight, own in zip(weights, out.split(widths, dim=1), strict=True):
            if isinstance(weight, Tensor):
                torch.mm(x, weight.T, out=own)
            else:
                self.linear(x, weight, own)
        return out

    def linear_backward(self, gradient: Tensor, weight: QuantizedWeight) -> Tensor:
        return dequantized_linear_backward(gradient, weight, self._slab_bytes)

    def attention(
        self,
        queries: Tensor,
        cache: Cache,
        batch: AttentionMetadata,
        window: int | None = None,
        options: ScoreOptions = PLAIN_SCORES,
    ) -> Tensor:
        return paged_attention(queries, cache, batch, window, options, self._gpu)

    def latent_attention(
        self,
        queries: Tensor,
        cache: LatentCache,
        batch: AttentionMetadata,
        up: UpProjection,
        scale: float,
    ) -> Tensor:
        return mla.latent_attention(queries, cache, batch, up, scale, self._gpu, self.linear)

    def packed_attention(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        packing: Packing,
        window: int | None,
        options: ScoreOptions = PLAIN_SCORES,
    ) -> Tensor:
        operands = (queries, keys, values, packing, window, options)
        return packed_attention.packed_attention(*operands, self._gpu)
