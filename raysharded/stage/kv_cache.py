"""Allocate a stage's paged KV cache."""

from __future__ import annotations

import torch
from torch import Tensor

from raysharded.kernels.interface import BLOCK_TOKENS, Int8Cache, LatentCache, PreRope
from raysharded.models.interface import StageModel
from raysharded.stage.limits import Pools


def bind_kv_caches(
    model: StageModel, pools: Pools, device: torch.device, dtype: torch.dtype, int8: bool
) -> None:
    """Give each layer an empty cache. The old ones go first, since both may not fit."""
    layers, indexers = model.attention_layers(), model.key_caches()
    for indexer in indexers:
        vars(indexer).pop("cache", None)
    for layer in layers:
        vars(layer).pop("latent_cache" if layer.spec.latent_dim else "kv_cache", None)
    if device.type == "cuda":
        torch.cuda.empty_cache()
    for indexer in indexers:
        groups = pools.full * BLOCK_TOKENS // indexer.spec.group_size
        indexer.cache = torch.empty(groups, indexer.spec.head_dim, dtype=dtype, device=device)
    angles: dict[bool, Tensor] = {}
    for layer in layers:
        spec, windowed = layer.spec, layer.spec.window is not None
        slots = (pools.window if windowed else pools.full) * BLOCK_TOKENS
        if rank := spec.latent_dim:
            layer.latent_cache = LatentCache(
                torch.empty(slots, rank, dtype=torch.int8 if int8 else dtype, device=device),
                torch.empty(slots, spec.head_dim - rank, dtype=dtype, device=device),
                torch.empty(slots, dtype=torch.float32, device=device) if int8 else None,
            )
            continue
        shape = (2, spec.num_kv_heads, slots, spec.head_dim)
        codes = torch.empty(shape, dtype=torch.int8 if int8 else dtype, device=device)
        if not int8:
            layer.kv_cache = codes
            continue
        pre_rope = None
        if spec.uneven_keys:
            if windowed not in angles:
                angles[windowed] = codes.new_empty(shape[2:], dtype=PreRope.angle_dtype(dtype))
            pre_rope = PreRope(*layer.key_channels(), angles[windowed])
        layer.kv_cache = Int8Cache(codes, codes.new_empty(shape[:3], dtype=torch.float32), pre_rope)
