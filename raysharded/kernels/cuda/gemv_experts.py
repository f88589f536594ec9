"""Choose and launch the variants of gemv_experts.cu, for tiles of a few pairs."""

from __future__ import annotations

from functools import cache

import torch
from torch import Tensor

from raysharded.kernels.cuda.gemv import STEP, Tiling, Variant, addresses, kernel_for
from raysharded.kernels.cuda.moe_routing import size_class
from raysharded.kernels.moe import Activation, Stack, Tiles
from raysharded.kernels.quantized import MXFP4, Encoding, QuantizedWeight

_POINTERS, _INTS = 11, 7


def takes(x: Tensor, stack: Stack, tiles: Tiles) -> bool:
    if isinstance(stack, Tensor) or not x.is_cuda or tiles.pairs.shape[1] > 16:
        return False
    encoding = stack.encoding
    is_plain = encoding.is_plain_4_bit and encoding.group_size % STEP == 0
    return (
        (is_plain or (encoding == MXFP4 and x.dtype == torch.bfloat16))
        and stack.outputs % STEP == stack.inputs % STEP == 0
        and _compiles(encoding, x.dtype, x.device)
    )


@cache
def _compiles(encoding: Encoding, dtype: torch.dtype, device: torch.device) -> bool:
    trial = variant(Tiling(1, 4, 4, 1), encoding, dtype, None, first_linear=False)
    return kernel_for(trial, device, _POINTERS, _INTS) is not None


def can_fold(x: Tensor, stack: Stack, shared: Stack, tiles: Tiles) -> bool:
    if isinstance(stack, Tensor) or isinstance(shared, Tensor):
        return False
    forms = {(each.encoding, each.outputs, each.inputs) for each in (stack, shared)}
    return len(forms) == 1 and stack.order is shared.order is None and takes(x, stack, tiles)


def choose(stack: QuantizedWeight, tiles: Tiles, processors: int) -> Tiling:
    """Fitted to a sweep on an H100. With few experts in use, each is cut into more pieces."""
    (tokens, top_k), steps = tiles.topk_ids.shape, stack.inputs // STEP
    if tiles.pairs.shape[1] > 8:
        return Tiling(octets=2, tiles=4, warps=4, resident=4)
    wide_blocks = min(size_class(tokens) * top_k, len(stack.codes)) * stack.outputs // 64
    if wide_blocks > 16 * processors:
        return Tiling(octets=1, tiles=4, warps=4, resident=6)
    warps = 4 if wide_blocks > 2 * processors or steps < 24 else 8 if steps < 128 else 16
    return Tiling(octets=1, tiles=2, warps=warps, resident=32 // warps)


def variant(
    tiling: Tiling,
    encoding: Encoding,
    dtype: torch.dtype,
    activation: Activation | None,
    first_linear: bool,
) -> Variant:
    kind, alpha, limit = activation or Activation("silu")
    definitions = (
        ("FIRST_LINEAR", int(first_linear)),
        ("GATED", int(activation is not None)),
        ("GELU", int(kind == "gelu_tanh")),
        ("CLAMPED", int(kind == "clamped_swiglu")),
        ("ALPHA", f"float({alpha})"),
        ("LIMIT", f"float({limit})"),
    )
    return Variant("gemv_experts", tiling, encoding, dtype, definitions)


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
    own = variant(tiling, stack.encoding, x.dtype, activation, pairs_per_row is not None)
    kernel = kernel_for(own, x.device, _POINTERS, _INTS)
    assert kernel is not None
    shared_tiles = -(-tokens // height) if shared else 0
    width = stack.outputs // 2 if activation else stack.outputs
    out = x.new_empty(tokens * (top_k + bool(shared)), width)
    kernel(
        (stack.outputs // (16 * tiling.tiles), shared_tiles + num_slots),
        *addresses(x, stack.codes, stack.scales, stack.zeros),
        *(addresses(shared.codes, shared.scales, shared.zeros) if shared else (0, 0, 0)),
        *addresses(bias, tiles.slots, tiles.pairs, out),
        *(stack.outputs, stack.inputs // STEP, stack.scales.shape[1]),
        *(tokens, top_k, pairs_per_row or 1, shared_tiles),
    )
    return out
