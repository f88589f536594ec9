"""Choose and launch the variants of gemv_experts.cu, for tiles of a few pairs."""

from __future__ import annotations

import ctypes
from functools import cache

import torch
from torch import Tensor

from raysharded.kernels.cuda import gemv
from raysharded.kernels.cuda.gemv import STEP, Tiling, Variant
from raysharded.kernels.cuda.moe_routing import size_class
from raysharded.kernels.cuda.strip import TableAddresses
from raysharded.kernels.encoding import MXFP4, Tables
from raysharded.kernels.moe import Activation, Stack, Tiles
from raysharded.kernels.quantized import QuantizedWeight

# The winners of a sweep on an H100: for few experts, for more, and for many with short rows or
# long ones. Wide codes need more registers, and a block must fill a codebook's table first.
_TILINGS = {
    "plain": ((2, 8, 2), (2, 4, 6), (4, 2, 6), (4, 4, 4)),
    "wide": ((2, 8, 2), (1, 2, 12), (2, 1, 16), (2, 4, 4)),
    "codebook": ((2, 8, 2), (4, 4, 4), (4, 4, 4), (4, 4, 4)),
}


class _Strides(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_uint32) for name in Tables._fields)

    @classmethod
    def of(cls, stack: QuantizedWeight) -> _Strides:
        return cls(*[0 if x is None else x.stride(0) * x.itemsize for x in stack.tables])


def takes(x: Tensor, stack: Stack, tiles: Tiles) -> bool:
    if isinstance(stack, Tensor) or not x.is_cuda or tiles.pairs.shape[1] > 16:
        return False
    return gemv.takes(stack) and _has_compiler(x.device)


@cache
def _has_compiler(device: torch.device) -> bool:
    trial = Variant("gemv", Tiling(1, 1, 1, 1), MXFP4, 16, STEP, torch.bfloat16, ())
    return gemv.kernel_for(trial, device) is not None


def can_fold(x: Tensor, stack: Stack, shared: Stack, tiles: Tiles) -> bool:
    if isinstance(stack, Tensor) or isinstance(shared, Tensor):
        return False
    forms = {(each.encoding, each.outputs, each.inputs) for each in (stack, shared)}
    return len(forms) == 1 and stack.order is shared.order is None and takes(x, stack, tiles)


def choose(stack: QuantizedWeight, tiles: Tiles, processors: int) -> Tiling:
    """With few experts in use, each is cut into more pieces."""
    (tokens, top_k), encoding = tiles.topk_ids.shape, stack.encoding
    is_wide, has_table = encoding.bits > 4, encoding.has_table
    if tiles.pairs.shape[1] > 8:
        return Tiling(octets=2, tiles=2 if is_wide else 4, warps=4, resident=3)
    few, more, short, long = _TILINGS["wide" if is_wide else "codebook" if has_table else "plain"]
    outputs = min(size_class(tokens) * top_k, tiles.num_experts) * stack.outputs
    if outputs > 512 * processors:
        return Tiling(1, *(short if stack.inputs < 8 * STEP else long))
    return Tiling(1, *(few if outputs <= 64 * processors and stack.inputs >= 8 * STEP else more))


def variant(
    tiling: Tiling,
    stack: QuantizedWeight,
    dtype: torch.dtype,
    activation: Activation | None,
    first_linear: bool,
) -> Variant:
    kind, alpha, limit = activation or Activation("silu")
    return Variant.of(
        *("gemv_experts", tiling, stack, dtype),
        first_linear=int(first_linear),
        gated=int(activation is not None),
        gelu=int(kind == "gelu_tanh"),
        clamped=int(kind == "clamped_swiglu"),
        alpha=f"float({alpha})",
        limit=f"float({limit})",
    )


def multiply(
    x: Tensor,
    stack: Stack,
    tiles: Tiles,
    bias: Tensor | None,
    activation: Activation | None,
    shared: Stack | None,
    pairs_per_row: int | None,
    processors: int,
) -> Tensor:
    """Only for what it `takes`. `pairs_per_row` is None for the second linear."""
    assert isinstance(stack, QuantizedWeight) and not isinstance(shared, Tensor)
    (tokens, top_k), (num_slots, height) = tiles.topk_ids.shape, tiles.pairs.shape
    tiling = choose(stack, tiles, processors)
    own = variant(tiling, stack, x.dtype, activation, pairs_per_row is not None)
    kernel = gemv.kernel_for(own, x.device)
    assert kernel is not None
    shared_tiles = -(-tokens // height) if shared else 0
    width = stack.outputs // 2 if activation else stack.outputs
    out = x.new_empty(tokens * (top_k + bool(shared)), width)
    kernel(
        (stack.outputs // (16 * tiling.tiles), shared_tiles + num_slots),
        *(TableAddresses.of(stack), _Strides.of(stack), TableAddresses.of(shared or stack)),
        *(gemv.grid_of(stack), x, bias, tiles.slots, tiles.pairs, tiles.matrices, out),
        *(tokens, top_k, pairs_per_row or 1, shared_tiles),
    )
    return out
