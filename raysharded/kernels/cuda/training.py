"""What training needs besides the matmul, each in one launch."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from raysharded.kernels.cuda.elementwise import GELU_CUBIC, GELU_LINEAR, gate_opening
from raysharded.kernels.interface import Norm


@triton.jit
def _add_norm_backward(
    gradient: tl.tensor,
    bypassing: tl.tensor,
    total: tl.tensor,
    weight: tl.tensor,
    result: tl.tensor,
    eps: float,
    CENTRED: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    column = tl.arange(0, BLOCK)
    inside = column < WIDTH
    at = tl.program_id(0).to(tl.int64) * WIDTH + column
    x = tl.load(total + at, inside, 0.0).to(tl.float32)
    scaled = tl.load(gradient + at, inside, 0.0).to(tl.float32)
    scaled *= tl.load(weight + column, inside, 0.0).to(tl.float32)
    if CENTRED:
        x = tl.where(inside, x - tl.sum(x) / WIDTH, 0.0)
        scaled -= tl.sum(scaled) / WIDTH
    shrink = tl.rsqrt(tl.sum(x * x) / WIDTH + eps)
    x *= shrink
    values = (scaled - x * (tl.sum(x * scaled) / WIDTH)) * shrink
    if bypassing is not None:
        values += tl.load(bypassing + at, inside).to(tl.float32)
    tl.store(result + at, values, inside)


def add_norm_backward(
    gradient: Tensor, bypassing: Tensor | None, total: Tensor, norm: Norm
) -> Tensor:
    (rows, width), result = total.shape, total.new_empty(total.shape)
    block = triton.next_power_of_2(width)
    _add_norm_backward[(rows,)](
        *(gradient.contiguous(), None if bypassing is None else bypassing.contiguous()),
        *(total.contiguous(), norm.weight, result, norm.eps, norm.bias is not None, width, block),
        num_warps=min(max(block // 512, 1), 16),
    )
    return result


@triton.jit
def _gated_backward(
    gradient: tl.tensor,
    gate_up: tl.tensor,
    result: tl.tensor,
    GELU: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside, at = column < WIDTH, row * 2 * WIDTH + column
    gate = tl.load(gate_up + at, inside, 0.0).to(tl.float32)
    up = tl.load(gate_up + at + WIDTH, inside, 0.0).to(tl.float32)
    opening = gate_opening(gate, GELU)
    steepness = GELU_LINEAR + 3 * GELU_CUBIC * gate * gate if GELU else 1.0
    passed = tl.load(gradient + row * WIDTH + column, inside, 0.0).to(tl.float32) * opening
    tl.store(result + at, passed * up * (1 + gate * (1 - opening) * steepness), inside)
    tl.store(result + at + WIDTH, passed * gate, inside)


def gated_silu_backward(gradient: Tensor, gate_up: Tensor) -> Tensor:
    return _activate_backward(gradient, gate_up, gelu=False)


def gated_gelu_backward(gradient: Tensor, gate_up: Tensor) -> Tensor:
    return _activate_backward(gradient, gate_up, gelu=True)


def _activate_backward(gradient: Tensor, gate_up: Tensor, gelu: bool) -> Tensor:
    (rows, width), result, block = gradient.shape, torch.empty_like(gate_up), 1024
    grid = (rows, -(-width // block))
    _gated_backward[grid](gradient.contiguous(), gate_up, result, gelu, width, block)
    return result


@triton.jit
def _rotate(
    qkv: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    result: tl.tensor,
    TURNING: tl.constexpr,
    HEADS: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    head = (tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS))[:, None]
    lane = tl.arange(0, BLOCK_HALF)[None, :]
    inside, at = (head < HEADS) & (lane < HALF), (token * HEADS + head) * 2 * HALF + lane
    first = tl.load(qkv + at, inside, 0.0).to(tl.float32)
    second = tl.load(qkv + at + HALF, inside, 0.0).to(tl.float32)
    c = tl.where(head < TURNING, tl.load(cos + token * HALF + lane, lane < HALF, 0.0), 1.0)
    s = tl.where(head < TURNING, tl.load(sin + token * HALF + lane, lane < HALF, 0.0), 0.0)
    tl.store(result + at, first * c - second * s, inside)
    tl.store(result + at + HALF, second * c + first * s, inside)


def rotate(qkv: Tensor, angles: tuple[Tensor, Tensor], heads: int) -> Tensor:
    (tokens, all_heads, size), block_heads = qkv.shape, 16
    result = qkv.new_empty(qkv.shape)
    _rotate[(tokens, -(-all_heads // block_heads))](
        *(qkv.contiguous(), *angles, result, heads, all_heads),
        *(size // 2, block_heads, triton.next_power_of_2(size // 2)),
    )
    return result
