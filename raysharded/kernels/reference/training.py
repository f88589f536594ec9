"""What training needs besides the matmul, in plain PyTorch."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention, silu

from raysharded.kernels.interface import Norm, Packing

WINDOW_TILE = 512
"""Queries that share one mask, past a sliding window's length."""

# cuDNN would build a new graph for each length.
_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def add_norm_backward(
    gradient: Tensor, bypassing: Tensor | None, total: Tensor, norm: Norm
) -> Tensor:
    x, scaled = total.to(torch.float32, copy=True), gradient.float() * norm.weight
    if norm.bias is not None:
        x.sub_(x.mean(1, keepdim=True))
        scaled.sub_(scaled.mean(1, keepdim=True))
    shrink = x.square().mean(1, keepdim=True).add_(norm.eps).rsqrt_()
    along = (x.mul_(shrink) * scaled).mean(1, keepdim=True)
    result = scaled.addcmul_(x, along, value=-1).mul_(shrink)
    return (result if bypassing is None else result.add_(bypassing)).to(total.dtype)


def gated_silu_backward(gradient: Tensor, gate_up: Tensor) -> Tensor:
    result = torch.empty_like(gate_up)
    (gate, up), (of_gate, of_up) = gate_up.chunk(2, dim=1), result.chunk(2, dim=1)
    torch.mul(gradient, up, out=of_gate)
    torch.ops.aten.silu_backward(of_gate, gate, grad_input=of_gate)
    silu(of_up.copy_(gate), inplace=True).mul_(gradient)
    return result


def rotate(qkv: Tensor, angles: tuple[Tensor, Tensor], heads: int) -> Tensor:
    result = qkv.clone(memory_format=torch.contiguous_format)
    first, second = qkv[:, :heads].chunk(2, dim=-1)
    new_first, new_second = result[:, :heads].chunk(2, dim=-1)
    cos, sin = (values[:, None] for values in angles)
    new_first.copy_((first * cos).addcmul_(second, sin, value=-1))
    new_second.copy_((second * cos).addcmul_(first, sin))
    return result


def packed_attention(
    queries: Tensor, keys: Tensor, values: Tensor, packing: Packing, window: int | None
) -> Tensor:
    if queries.is_cuda:  # With fewer KV heads, PyTorch would hold all scores on an older GPU.
        repeats = queries.shape[1] // keys.shape[1]
        keys, values = (x.repeat_interleave(repeats, dim=1) for x in (keys, values))
    by_example = (
        x[None].transpose(1, 2).split(packing.lengths, 2) for x in (queries, keys, values)
    )
    with sdpa_kernel(_BACKENDS):
        outputs = [_attend(q, k, v, window) for q, k, v in zip(*by_example, strict=True)]
    return torch.cat([tile[0].transpose(0, 1) for tiles in outputs for tile in tiles])


def _attend(q: Tensor, k: Tensor, v: Tensor, window: int | None) -> list[Tensor]:
    """One example's [1, heads, tokens, head size], in consecutive tiles."""
    length, grouped = q.shape[2], q.shape[1] != k.shape[1]
    if window is None or length <= window:
        return [scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=grouped)]
    tiles = _attend(q[:, :, :window], k[:, :, :window], v[:, :, :window], None)
    rows = min(WINDOW_TILE, length - window)
    hidden = q.new_ones(rows, rows + window - 1, dtype=torch.bool).triu_().tril_(window - 1)
    mask = q.new_zeros(hidden.shape).masked_fill_(hidden.logical_not_(), -torch.inf)
    for start in range(window, length, rows):
        stop = min(start + rows, length)
        seen, own = (
            slice(start - window + 1, stop),
            mask[: stop - start, : stop - start + window - 1],
        )
        tiles.append(
            scaled_dot_product_attention(
                q[:, :, start:stop], k[:, :, seen], v[:, :, seen], own, enable_gqa=grouped
            )
        )
    return tiles
