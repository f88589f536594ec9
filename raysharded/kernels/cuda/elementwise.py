"""The small operations between matmuls, each fused into one launch."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from raysharded.kernels.cuda.overlap import OVERLAP, await_predecessor
from raysharded.kernels.interface import Cache, Norm, unpack_cache

# GELU's tanh approximation is x * sigmoid(GELU_LINEAR * x + GELU_CUBIC * x**3).
GELU_LINEAR = tl.constexpr(2 * math.sqrt(2 / math.pi))
GELU_CUBIC = tl.constexpr(2 * math.sqrt(2 / math.pi) * 0.044715)


@triton.jit
def _add_norm(
    x: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    normed: tl.tensor,
    total: tl.tensor,
    eps: float,
    X_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    column = tl.arange(0, BLOCK)
    inside = column < WIDTH
    at = tl.program_id(0) * WIDTH + column
    gain = tl.load(weight + column, inside, 0.0).to(tl.float32)
    await_predecessor()
    values = tl.load(x + tl.program_id(0) * X_STRIDE + column, inside, 0.0)
    if residual is not None:
        # Rounded before the norm, as it would be at a cut between stages.
        values += tl.load(residual + at, inside, 0.0)
        tl.store(total + at, values, inside)
    wide = values.to(tl.float32)
    if bias is not None:
        wide = tl.where(inside, wide - tl.sum(wide) / WIDTH, 0.0)
    wide = wide * tl.rsqrt(tl.sum(wide * wide) / WIDTH + eps) * gain
    if bias is not None:
        wide += tl.load(bias + column, inside).to(tl.float32)
    tl.store(normed + at, wide, inside)


def add_norm(x: Tensor, residual: Tensor | None, norm: Norm) -> tuple[Tensor, Tensor]:
    rows, width = x.shape
    normed = x.new_empty(rows, width)
    total = x if residual is None else torch.empty_like(normed)
    block = triton.next_power_of_2(width)
    warps = min(max(block // 512, 1), 16)
    _add_norm[(rows,)](
        x,
        residual,
        norm.weight,
        norm.bias,
        normed,
        total,
        norm.eps,
        x.stride(0),
        width,
        block,
        num_warps=warps,
        launch_pdl=OVERLAP,
    )
    return normed, total


@triton.jit
def gate_opening(gate: tl.tensor, GELU: tl.constexpr) -> tl.tensor:
    """The activation over its input."""
    if GELU:
        gate *= GELU_LINEAR + GELU_CUBIC * gate * gate
    return tl.sigmoid(gate)


@triton.jit
def _gated(
    gate_up: tl.tensor, out: tl.tensor, GELU: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = column < WIDTH
    await_predecessor()
    gate = tl.load(gate_up + row * 2 * WIDTH + column, inside).to(tl.float32)
    up = tl.load(gate_up + (row * 2 + 1) * WIDTH + column, inside).to(tl.float32)
    tl.store(out + row * WIDTH + column, gate * gate_opening(gate, GELU) * up, inside)


def gated_silu(gate_up: Tensor) -> Tensor:
    return _activate(gate_up, gelu=False)


def gated_gelu(gate_up: Tensor) -> Tensor:
    return _activate(gate_up, gelu=True)


def _activate(gate_up: Tensor, gelu: bool) -> Tensor:
    rows, width, block = len(gate_up), gate_up.shape[1] // 2, 1024
    out = gate_up.new_empty(rows, width)
    _gated[(rows, -(-width // block))](gate_up, out, gelu, width, block, launch_pdl=OVERLAP)
    return out


@triton.jit(do_not_specialize=["pool_slots"])
def _rotate_and_store(
    qkv: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    cache: tl.tensor,
    scales: tl.tensor,
    key_offsets: tl.tensor,
    key_gains: tl.tensor,
    key_angles: tl.tensor,
    slots: tl.tensor,
    gains: tl.tensor,
    eps: float,
    pool_slots: int,
    TOKEN_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HALF: tl.constexpr,
    NORM_VALUES: tl.constexpr,
    KEYS_AS_VALUES: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
) -> None:
    await_predecessor()
    token = tl.program_id(0)
    head = (tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS))[:, None]
    lane = tl.arange(0, BLOCK_HALF)[None, :]
    inside = (head < HEADS + 2 * KV_HEADS) & (lane < HALF)
    is_value = head >= HEADS + KV_HEADS
    source_head = tl.where(is_value, head - KV_HEADS, head) if KEYS_AS_VALUES else head
    source = qkv + token * TOKEN_STRIDE + source_head * 2 * HALF + lane
    first = tl.load(source, inside, 0.0).to(tl.float32)
    second = tl.load(source + HALF, inside, 0.0).to(tl.float32)
    slot = tl.load(slots + token)

    if gains is not None:
        gain = gains + tl.where(head < HEADS, 0, 2 * HALF) + lane
        shrink = tl.rsqrt(tl.sum(first * first + second * second, 1) / (2 * HALF) + eps)[:, None]
        of_values = shrink if NORM_VALUES else 1.0
        first *= tl.where(is_value, of_values, shrink * tl.load(gain, inside, 0.0))
        second *= tl.where(is_value, of_values, shrink * tl.load(gain + HALF, inside, 0.0))
    c = tl.load(cos + token * HALF + lane, lane < HALF, 0.0)
    s = tl.load(sin + token * HALF + lane, lane < HALF, 0.0)
    unrotated = is_value
    if key_angles is not None:
        unrotated = head >= HEADS
        is_key = unrotated & (head < HEADS + KV_HEADS) & (lane < HALF)
        offset, gain = key_offsets + (head - HEADS) * 2 * HALF + lane, key_gains + 0 * head + lane
        first = (first - tl.load(offset, is_key, 0.0)) / tl.load(gain, is_key, 1.0)
        second = (second - tl.load(offset + HALF, is_key, 0.0)) / tl.load(gain + HALF, is_key, 1.0)
        if tl.program_id(1) == 0 and slot >= 0:
            angle = key_angles + slot.to(tl.int64) * 2 * HALF + lane
            tl.store(angle, c, lane < HALF)
            tl.store(angle + HALF, s, lane < HALF)
    c, s = tl.where(unrotated, 1.0, c), tl.where(unrotated, 0.0, s)
    first, second = first * c - second * s, second * c + first * s

    tl.store(source, first, inside & (head < HEADS))
    tl.store(source + HALF, second, inside & (head < HEADS))
    place = (head - HEADS).to(tl.int64) * pool_slots + slot
    is_cached = (head < HEADS + 2 * KV_HEADS) & (tl.where(head >= HEADS, slot, -1) >= 0)
    if scales is not None:
        scale = tl.max(tl.maximum(tl.abs(first), tl.abs(second)), 1)[:, None] / 127 + 1e-30
        tl.store(scales + place, scale, is_cached)
        first, second = tl.floor(first / scale + 0.5), tl.floor(second / scale + 0.5)
    target, cached = cache + place * 2 * HALF + lane, is_cached & (lane < HALF)
    tl.store(target, first, cached)
    tl.store(target + HALF, second, cached)


def rotate_and_store(
    qkv: Tensor,
    angles: tuple[Tensor, Tensor],
    cache: Cache,
    slots: Tensor,
    norm: Norm | None = None,
) -> Tensor:
    heads = qkv.shape[1] - 2 * unpack_cache(cache)[0].shape[1]
    return _launch_rotation(qkv, heads, angles, cache, slots, norm, norm_values=False)


def norm_rotate_and_store(
    x: Tensor, heads: int, angles: tuple[Tensor, Tensor], cache: Cache, slots: Tensor, norm: Norm
) -> Tensor:
    return _launch_rotation(x, heads, angles, cache, slots, norm, norm_values=True)


def _launch_rotation(
    x: Tensor,
    heads: int,
    angles: tuple[Tensor, Tensor],
    cache: Cache,
    slots: Tensor,
    norm: Norm | None,
    norm_values: bool,
) -> Tensor:
    tokens, given_heads, size = x.shape
    codes, scales, pre_rope = unpack_cache(cache)
    _, kv_heads, pool_slots, _ = codes.shape
    if given_heads == heads:
        kv_heads, scales, pre_rope = 0, None, None
    all_heads, block_half = heads + 2 * kv_heads, triton.next_power_of_2(size // 2)
    block_heads = min(16, max(1024 // block_half, 1))
    _rotate_and_store[(tokens, -(-all_heads // block_heads))](
        *(x, *angles, codes, scales, *(pre_rope or (None, None, None)), slots),
        *((norm.weight, norm.eps) if norm else (None, 0.0)),
        *(pool_slots, x.stride(0), heads, kv_heads, size // 2),
        *(norm_values, given_heads < all_heads, block_heads, block_half),
        launch_pdl=OVERLAP,
    )
    return x[:, :heads]


@triton.jit
def _rotate_heads(
    queries: tl.tensor,
    keys: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    out: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    await_predecessor()
    token, head, lane = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, BLOCK)
    if head < HEADS:
        source = queries + (token * HEADS + head) * SIZE
    else:
        source = keys + (token * KV_HEADS + head - HEADS) * SIZE
    inside = lane < SIZE
    x = tl.load(source + lane, inside).to(tl.float32)
    partner = tl.load(source + (lane + SIZE // 2) % SIZE, inside).to(tl.float32)
    x *= tl.load(cos + token * SIZE + lane, inside)
    x += tl.where(lane < SIZE // 2, -partner, partner) * tl.load(sin + token * SIZE + lane, inside)
    tl.store(out + (token * (HEADS + KV_HEADS) + head) * SIZE + lane, x, inside)


def rotate_heads(queries: Tensor, keys: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    (tokens, heads, size), kv_heads = queries.shape, keys.shape[1]
    out = queries.new_empty(tokens, heads + kv_heads, size)
    _rotate_heads[(tokens, heads + kv_heads)](
        *(each.contiguous() for each in (queries, keys, cos, sin)),
        *(out, heads, kv_heads, size, triton.next_power_of_2(size)),
        num_warps=1,
        launch_pdl=OVERLAP,
    )
    return out


@triton.jit(do_not_specialize=["pool_slots", "key_token", "key_head", "value_token", "value_head"])
def _store_kv(
    keys: tl.tensor,
    values: tl.tensor,
    cache: tl.tensor,
    scales: tl.tensor,
    slots: tl.tensor,
    pool_slots: int,
    key_token: int,
    key_head: int,
    value_token: int,
    value_head: int,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """The four integers before the constants are strides."""
    await_predecessor()
    token, head, lane = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, BLOCK)
    slot = tl.load(slots + token)
    if slot < 0:  # Padding.
        return
    if head < KV_HEADS:
        x = tl.load(keys + token * key_token + head * key_head + lane, lane < SIZE, 0.0)
    else:
        at = token * value_token + (head - KV_HEADS) * value_head
        x = tl.load(values + at + lane, lane < SIZE, 0.0)
    wide, place = x.to(tl.float32), head.to(tl.int64) * pool_slots + slot
    if scales is not None:
        scale = tl.max(tl.abs(wide)) / 127 + 1e-30
        tl.store(scales + place, scale)
        wide = tl.floor(wide / scale + 0.5)
    tl.store(cache + place * SIZE + lane, wide, lane < SIZE)


def store_kv(keys: Tensor, values: Tensor, cache: Cache, slots: Tensor) -> None:
    (tokens, kv_heads, size), (codes, scales, _) = keys.shape, unpack_cache(cache)
    keys, values = (x if x.stride(2) == 1 else x.contiguous() for x in (keys, values))
    _store_kv[(tokens, 2 * kv_heads)](
        *(keys, values, codes, scales, slots, codes.shape[2]),
        *(*keys.stride()[:2], *values.stride()[:2]),
        *(kv_heads, size, triton.next_power_of_2(size)),
        num_warps=1,
        launch_pdl=OVERLAP,
    )


@triton.jit
def _reorder(
    x: tl.tensor,
    order: tl.tensor,
    experts: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = column < WIDTH
    await_predecessor()
    if experts is not None:
        order += tl.load(experts + row) * WIDTH
    source = tl.load(order + column, inside, 0)
    tl.store(out + row * WIDTH + column, tl.load(x + row * WIDTH + source), inside)


def reorder(x: Tensor, order: Tensor | None, experts: Tensor | None = None) -> Tensor:
    """Put each row in the stored order of a weight, or of its expert's in a stack."""
    if order is None:
        return x
    (rows, width), block = x.shape, 512
    out = torch.empty_like(x)
    _reorder[(rows, -(-width // block))](x, order, experts, out, width, block, launch_pdl=OVERLAP)
    return out
