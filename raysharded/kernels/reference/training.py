"""What training needs besides the matmul, in plain PyTorch."""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import gelu, pad, rms_norm, scaled_dot_product_attention, silu

from raysharded.kernels.interface import PLAIN_SCORES, Norm, Packing, ScoreOptions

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


def gated_gelu_backward(gradient: Tensor, gate_up: Tensor) -> Tensor:
    result = torch.empty_like(gate_up)
    (gate, up), (of_gate, of_up) = gate_up.chunk(2, dim=1), result.chunk(2, dim=1)
    of_gate.copy_(torch.ops.aten.gelu_backward(gradient * up, gate, approximate="tanh"))
    torch.mul(gelu(gate, approximate="tanh"), gradient, out=of_up)
    return result


def rotate(qkv: Tensor, angles: tuple[Tensor, Tensor], heads: int) -> Tensor:
    result = qkv.clone(memory_format=torch.contiguous_format)
    first, second = qkv[:, :heads].chunk(2, dim=-1)
    new_first, new_second = result[:, :heads].chunk(2, dim=-1)
    cos, sin = (values[:, None] for values in angles)
    new_first.copy_((first * cos).addcmul_(second, sin, value=-1))
    new_second.copy_((second * cos).addcmul_(first, sin))
    return result


def norm_heads(qkv: Tensor, heads: int, norm: Norm, norm_values: bool) -> Tensor:
    def normed(x: Tensor, gain: Tensor | None) -> Tensor:
        return rms_norm(x.to(norm.weight.dtype), x.shape[2:], gain, norm.eps).to(x.dtype)

    if not (kv_heads := (qkv.shape[1] - heads) // 2):
        return normed(qkv, norm.weight[0])
    queries, keys, values = qkv.split([heads, kv_heads, kv_heads], 1)
    values = normed(values, None) if norm_values else values
    return torch.cat((normed(queries, norm.weight[0]), normed(keys, norm.weight[1]), values), 1)


def is_fusable(options: ScoreOptions) -> bool:
    """Whether PyTorch's fused attention has these options. If not, all scores are held."""
    return options.softcap is None and options.sinks is None


def packed_attention(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    packing: Packing,
    window: int | None,
    options: ScoreOptions = PLAIN_SCORES,
) -> Tensor:
    if (size := queries.shape[2]) != (value_size := values.shape[2]):
        # PyTorch's fused attention needs one head size for all three.
        padded = (
            pad(x, (0, missing)) if (missing := max(size, value_size) - x.shape[2]) else x
            for x in (queries, keys, values)
        )
        queries, keys, values = padded
        options = options._replace(scale=options.scale or size**-0.5)
    if queries.is_cuda:  # With fewer KV heads, PyTorch would hold all scores on an older GPU.
        repeats = queries.shape[1] // keys.shape[1]
        keys, values = (x.repeat_interleave(repeats, dim=1) for x in (keys, values))
    lengths = [*filter(None, packing.lengths)]
    by_example = (x[None].transpose(1, 2).split(lengths, 2) for x in (queries, keys, values))
    attend = _attend if is_fusable(options) else _attend_unfused
    with sdpa_kernel(_BACKENDS):
        if packing.chosen is None:
            outputs = [
                attend(q, k, v, window, options) for q, k, v in zip(*by_example, strict=True)
            ]
        else:
            assert window is None and is_fusable(options)
            masked = partial(
                scaled_dot_product_attention,
                scale=options.scale,
                enable_gqa=keys.shape[1] < queries.shape[1],
            )
            masks = (_mask(own, packing.chosen.size) for own in packing.chosen.table.split(lengths))
            outputs = [[masked(*each)] for each in zip(*by_example, masks, strict=True)]
    return torch.cat(
        [tile[0, ..., :value_size].transpose(0, 1) for tiles in outputs for tile in tiles]
    )


def _mask(chosen: Tensor, group_size: int) -> Tensor:
    """One example's [tokens, tokens]."""
    return chosen[:, torch.arange(len(chosen), device=chosen.device) // group_size].tril_()


def _attend(
    q: Tensor, k: Tensor, v: Tensor, window: int | None, options: ScoreOptions
) -> list[Tensor]:
    """One example's [1, heads, tokens, head size], in consecutive tiles."""
    length, grouped = q.shape[2], q.shape[1] != k.shape[1]
    fused = partial(scaled_dot_product_attention, scale=options.scale, enable_gqa=grouped)
    if window is None or length <= window:
        return [fused(q, k, v, is_causal=True)]
    tiles = _attend(q[:, :, :window], k[:, :, :window], v[:, :, :window], None, options)
    rows = min(WINDOW_TILE, length - window)
    hidden = q.new_ones(rows, rows + window - 1, dtype=torch.bool).triu_().tril_(window - 1)
    mask = q.new_zeros(hidden.shape).masked_fill_(hidden.logical_not_(), -torch.inf)
    for start in range(window, length, rows):
        stop = min(start + rows, length)
        seen, own = (
            slice(start - window + 1, stop),
            mask[: stop - start, : stop - start + window - 1],
        )
        tiles.append(fused(q[:, :, start:stop], k[:, :, seen], v[:, :, seen], own))
    return tiles


def _attend_unfused(
    q: Tensor, k: Tensor, v: Tensor, window: int | None, options: ScoreOptions
) -> list[Tensor]:
    _, heads, length, size = q.shape
    k, v = (x.repeat_interleave(heads // x.shape[1], dim=1) for x in (k, v))
    scores = (q @ k.mT).float() * (options.scale or size**-0.5)
    if options.softcap:
        scores = (scores / options.softcap).tanh() * options.softcap
    visible = q.new_ones(length, length, dtype=torch.bool).tril_().triu_(1 - (window or length))
    scores = scores.masked_fill(~visible, -torch.inf)
    total = scores.logsumexp(-1, keepdim=True)
    if options.sinks is not None:
        total = total.logaddexp(options.sinks.float().view(heads, 1, 1))
    return [(scores - total).exp().to(v.dtype) @ v]
