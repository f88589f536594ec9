"""Training's RMS norm of each head's queries and keys, and its backward pass."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor
from torch.autograd import Function

from raysharded.kernels.interface import Norm

_VALUES_AT_ONCE = 1024


@triton.jit
def _norm_heads(
    qkv: tl.tensor,
    gains: tl.tensor,
    gradient: tl.tensor,
    out: tl.tensor,
    eps: float,
    TOKEN_STRIDE: tl.constexpr,
    ALL_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    NORM_VALUES: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """Given the output's `gradient`, it stores that of `qkv` instead."""
    token, lane = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_SIZE)[None, :]
    head = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    live, at = (head < ALL_HEADS) & (lane < SIZE), (token * ALL_HEADS + head) * SIZE + lane
    has_gain = head < (ALL_HEADS + HEADS) // 2
    gain = tl.load(gains + tl.where(head < HEADS, 0, SIZE) + lane, live & has_gain, 1.0)
    x = tl.load(qkv + token * TOKEN_STRIDE + head * SIZE + lane, live, 0.0).to(tl.float32)
    is_normed = head < (ALL_HEADS if NORM_VALUES else (ALL_HEADS + HEADS) // 2)
    shrink = tl.where(is_normed, tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / SIZE + eps), 1.0)
    x *= shrink
    if gradient is None:
        tl.store(out + at, x * gain.to(tl.float32), live)
    else:
        scaled = tl.load(gradient + at, live, 0.0).to(tl.float32) * gain.to(tl.float32)
        along = tl.where(is_normed, tl.sum(x * scaled, 1, keep_dims=True) / SIZE, 0.0)
        tl.store(out + at, (scaled - x * along) * shrink, live)


def _launch(
    qkv: Tensor, gradient: Tensor | None, heads: int, norm: Norm, norm_values: bool
) -> Tensor:
    (tokens, all_heads, size), out = qkv.shape, qkv.new_empty(qkv.shape)
    block_size = triton.next_power_of_2(size)
    block_heads = max(_VALUES_AT_ONCE // block_size, 1)
    _norm_heads[(tokens, triton.cdiv(all_heads, block_heads))](
        *(qkv, norm.weight, gradient, out, norm.eps, qkv.stride(0), all_heads, heads, size),
        *(norm_values, block_heads, block_size),
        num_warps=2,
    )
    return out


class _NormHeads(Function):
    @staticmethod
    def forward(saved: Any, qkv: Tensor, heads: int, norm: Norm, norm_values: bool) -> Tensor:
        saved.settings = (heads, norm, norm_values)
        saved.save_for_backward(qkv)
        return _launch(qkv, None, heads, norm, norm_values)

    @staticmethod
    def backward(saved: Any, gradient: Tensor) -> Any:
        [qkv] = saved.saved_tensors
        return _launch(qkv, gradient.contiguous(), *saved.settings), None, None, None


def norm_heads(qkv: Tensor, heads: int, norm: Norm, norm_values: bool) -> Tensor:
    return _NormHeads.apply(qkv, heads, norm, norm_values)
