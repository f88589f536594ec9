"""A depthwise causal convolution within each of several packed examples, and its backward pass."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from torch.autograd import Function

from raysharded.kernels.cuda.packing import first_seen, seen_until, token_bounds
from raysharded.kernels.gated_delta import L2_EPSILON
from raysharded.kernels.interface import Packing
from raysharded.kernels.recurrent import Conv

_L2_EPSILON = tl.constexpr(L2_EPSILON)
_BLOCK_TOKENS, _BLOCK_CHANNELS, _WARPS = 8, 128, 1


class UnitHeads(NamedTuple):
    """The leading channels of the output, as heads that are each scaled to unit length."""

    heads: int = 0
    size: int = _BLOCK_CHANNELS


_NO_HEADS = UnitHeads()


@triton.jit(do_not_specialize=["tokens"])
def _convolve(
    x: tl.tensor,
    weight: tl.tensor,
    bounds: tl.tensor,
    gradient: tl.tensor,
    out: tl.tensor,
    tokens: int,
    TOKEN_STRIDE: tl.constexpr,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    DILATION: tl.constexpr,
    SILU: tl.constexpr,
    UNIT_HEADS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
) -> None:
    """Given the output's `gradient`, it stores that of the sums over the taps instead."""
    token = tl.program_id(1).to(tl.int64) * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS)[:, None]
    channel = tl.program_id(0) * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS)[None, :]
    live, first = (token < tokens) & (channel < CHANNELS), first_seen(bounds, token, tokens)
    total = tl.zeros((BLOCK_TOKENS, BLOCK_CHANNELS), tl.float32)
    for tap in tl.static_range(TAPS):
        source = token - (TAPS - 1 - tap) * DILATION
        values = tl.load(x + source * TOKEN_STRIDE + channel, live & (source >= first), 0.0)
        gain = tl.load(weight + tap * CHANNELS + channel, channel < CHANNELS, 0.0)
        total += values.to(tl.float32) * gain.to(tl.float32)
    opening = tl.sigmoid(total) if SILU else 1.0
    result, at = total * opening, token * CHANNELS + channel
    if gradient is not None:
        passed = tl.load(gradient + at, live, 0.0).to(tl.float32)
    if tl.program_id(0) < UNIT_HEADS:
        shrink = tl.rsqrt(tl.sum(result * result, 1, keep_dims=True) + _L2_EPSILON)
        result *= shrink
        if gradient is not None:
            passed = (passed - result * tl.sum(result * passed, 1, keep_dims=True)) * shrink
    if gradient is not None:
        result = passed * opening * (1 + total * (1 - opening))
    tl.store(out + at, result, live)


@triton.jit(do_not_specialize=["tokens"])
def _convolve_transposed(
    of_sums: tl.tensor,
    weight: tl.tensor,
    bounds: tl.tensor,
    out: tl.tensor,
    tokens: int,
    TOKEN_STRIDE: tl.constexpr,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    DILATION: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
) -> None:
    token = tl.program_id(1).to(tl.int64) * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS)[:, None]
    channel = tl.program_id(0) * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS)[None, :]
    inside, stop = channel < CHANNELS, seen_until(bounds, token, tokens)
    total = tl.zeros((BLOCK_TOKENS, BLOCK_CHANNELS), tl.float32)
    for tap in tl.static_range(TAPS):
        reader = token + (TAPS - 1 - tap) * DILATION
        values = tl.load(of_sums + reader * CHANNELS + channel, inside & (reader < stop), 0.0)
        gain = tl.load(weight + tap * CHANNELS + channel, inside, 0.0)
        total += values.to(tl.float32) * gain.to(tl.float32)
    tl.store(out + token * TOKEN_STRIDE + channel, total, inside & (token < tokens))


def _launch(
    x: Tensor, conv: Conv, bounds: Tensor, unit: UnitHeads, gradient: Tensor | None, out: Tensor
) -> None:
    tokens, (taps, channels) = len(x), conv.weight.shape
    _convolve[(triton.cdiv(channels, unit.size), triton.cdiv(tokens, _BLOCK_TOKENS))](
        *(x, conv.weight, bounds, gradient, out, tokens, x.stride(0), channels, taps),
        *(conv.dilation, conv.silu, *unit, _BLOCK_TOKENS),
        num_warps=_WARPS,
    )


def convolve(x: Tensor, conv: Conv, bounds: Tensor, unit: UnitHeads = _NO_HEADS) -> Tensor:
    _launch(x, conv, bounds, unit, None, out := x.new_empty(x.shape))
    return out


def convolve_backward(
    gradient: Tensor,
    x: Tensor,
    conv: Conv,
    bounds: Tensor,
    out: Tensor,
    unit: UnitHeads = _NO_HEADS,
) -> None:
    """It overwrites `gradient`, which is contiguous. `out` gets the gradient of `x`."""
    tokens, (taps, channels) = len(x), conv.weight.shape
    _launch(x, conv, bounds, unit, gradient, gradient)
    grid = (triton.cdiv(channels, _BLOCK_CHANNELS), triton.cdiv(tokens, _BLOCK_TOKENS))
    _convolve_transposed[grid](
        *(gradient, conv.weight, bounds, out, tokens, out.stride(0), channels, taps),
        *(conv.dilation, _BLOCK_CHANNELS, _BLOCK_TOKENS),
        num_warps=_WARPS,
    )


class _PackedConv(Function):
    @staticmethod
    def forward(saved: Any, x: Tensor, conv: Conv, bounds: Tensor) -> Tensor:
        saved.conv = conv
        saved.save_for_backward(x, bounds)
        return convolve(x, conv, bounds)

    @staticmethod
    def backward(saved: Any, gradient: Tensor) -> Any:
        x, bounds = saved.saved_tensors
        own, of_x = x.new_empty(x.shape).copy_(gradient), x.new_empty(x.shape)
        convolve_backward(own, x, saved.conv, bounds, of_x)
        return of_x, None, None


def packed_conv(x: Tensor, conv: Conv, packing: Packing) -> Tensor:
    return _PackedConv.apply(x, conv, token_bounds(packing.starts, len(x)))
