"""Choose and launch the variants of gemv_experts.cu, for tiles of a few pairs."""

from __future__ import annotations

from functools import cache

import torch
from torch import Tensor

from raysharded.kernels.cuda import gemv
from raysharded.kernels.cuda.gemv import STEP, TableAddresses, Tiling, Variant
from raysharded.kernels.cuda.moe_routing import size_class
from raysharded.kernels.encoding import MXFP4
from raysharded.kernels.moe import Activation, Stack, Tiles
from raysharded.kernels.quantized import QuantizedWeight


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
    """Fitted to a sweep on an H100. With few experts in use, each is cut into more pieces."""
    (tokens, top_k), steps = tiles.topk_ids.shape, stack.inputs // STEP
    is_wide = stack.encoding.bits > 4  # Such codes need more registers.
    if tiles.pairs.shape[1] > 8:
        return Tiling(octets=2, tiles=2, warps=4, resident=3 if is_wide else 4)
    experts = min(size_class(tokens) * top_k, len(stack.tables.codes))
    if experts * stack.outputs > 1024 * processors:
        return Tiling(octets=1, tiles=2, warps=4, resident=4 if is_wide else 6)
    warps = 4 if steps < 12 else 8
    return Tiling(octets=1, tiles=1, warps=warps, resident=(24 if is_wide else 32) // warps)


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
        *(TableAddresses.of(stack), TableAddresses.of(shared or stack), gemv.grid_of(stack)),
        *(x, bias, tiles.slots, tiles.pairs, out),
        *(tokens, top_k, pairs_per_row or 1, shared_tiles),
    )
    return out
