"""Latent attention in its absorbed form.

A head's key is `W_k @ latent` and its value `W_v @ latent`. So a query times `W_k` can meet the
latents themselves, and `W_v` is applied once, to their weighted sum. No key or value is ever made.
"""

from __future__ import annotations

from collections.abc import Iterator

from torch import Tensor
from torch.nn.functional import rms_norm

from raysharded.kernels.interface import Kernels, LatentCache, Norm, UpProjection
from raysharded.kernels.reference.attention import rotate_in_place
from raysharded.kernels.reference.low_rank import updates_in_use


def rotate_and_store_latent(
    queries: Tensor,
    compressed: Tensor,
    angles: tuple[Tensor, Tensor],
    cache: LatentCache,
    slots: Tensor,
    norm: Norm,
) -> None:
    latents, keys = compressed.split([cache.rank, cache.rope_dim], 1)
    rotate_in_place(queries[..., -cache.rope_dim :], *(values[:, None] for values in angles))
    rotate_in_place(keys, *angles)
    latents, slots = rms_norm(latents, [cache.rank], norm.weight, norm.eps), slots.long()
    if cache.scales is not None:
        scale = latents.abs().amax(-1).float().div_(127).add_(1e-30)
        cache.scales.index_copy_(0, slots, scale)
        latents = (latents / scale[:, None]).round_().to(cache.latents.dtype)
    cache.latents.index_copy_(0, slots, latents)
    cache.rotary_keys.index_copy_(0, slots, keys)


def absorb(kernels: Kernels, queries: Tensor, up: UpProjection, out: Tensor) -> None:
    """From the queries' channels that do not rotate to `out` [tokens, heads, rank]."""
    heads, rows = queries.shape[1], up.nope_dim + up.value_dim
    for head, start in enumerate(range(0, heads * rows, rows)):
        own, stop = queries[:, head, : up.nope_dim], start + up.nope_dim
        if isinstance(up.weight, Tensor):
            out[:, head] = own @ up.weight[start:stop]
        else:
            out[:, head] = kernels.linear_backward(own, up.weight.rows(start, stop))
    add_key_updates(out, queries, up)


def project_values(kernels: Kernels, mixed: Tensor, up: UpProjection) -> Tensor:
    """From each head's weighted sum of latents."""
    (tokens, heads, _), rows = mixed.shape, up.nope_dim + up.value_dim
    out = mixed.new_empty(tokens, heads, up.value_dim)
    for head, start in enumerate(range(up.nope_dim, heads * rows, rows)):
        own, stop = mixed[:, head], start + up.value_dim
        if isinstance(up.weight, Tensor):
            out[:, head] = kernels.dense_linear(own, up.weight[start:stop])
        else:
            out[:, head] = kernels.linear(own, up.weight.rows(start, stop))
    add_value_updates(out, mixed, up)
    return out


def add_key_updates(absorbed: Tensor, queries: Tensor, up: UpProjection) -> None:
    """An adapter is absorbed like the weight, since a query and its keys have the same one."""
    for lora_a, lora_b, foreign in _factors(up, queries):
        shrunk = queries[..., : up.nope_dim].transpose(0, 1) @ lora_b[..., : up.nope_dim].mT
        shrunk.masked_fill_(foreign, 0)
        absorbed.transpose(0, 1).baddbmm_(shrunk, lora_a.expand(len(shrunk), -1, -1))


def add_value_updates(out: Tensor, mixed: Tensor, up: UpProjection) -> None:
    for lora_a, lora_b, foreign in _factors(up, mixed):
        shrunk = (mixed @ lora_a.T).transpose(0, 1).masked_fill_(foreign, 0)
        out.transpose(0, 1).baddbmm_(shrunk, lora_b[..., up.nope_dim :])


def _factors(up: UpProjection, x: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Each adapter's A [rank, latent] and B [heads, rank, head's rows], and others' tokens."""
    if up.lora is not None and up.adapters is not None:
        for lora_a, lora_b, foreign in updates_in_use(up.lora, up.adapters[: len(x)]):
            yield lora_a[:, 0], lora_b.unflatten(1, (x.shape[1], -1)).transpose(0, 1), foreign
