"""Quantized matmul for many rows: dequantize a slab of outputs, then call cuBLAS."""

from collections.abc import Iterator

import torch
import triton
import triton.language as tl
from torch import Tensor

from raysharded.kernels.cuda.unpack import float_scales, load_nibble_words
from raysharded.kernels.quantized import STRIP, QuantizedWeight, codebook_on

_BLOCK_OUTPUTS = 32
_BLOCK_STRIPS = 4


@triton.jit(do_not_specialize=["first_output", "slab_outputs"])
def _dequantize(
    codes: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    codebook: tl.tensor,
    slab: tl.tensor,
    first_output: int,
    slab_outputs: int,
    outputs: int,
    inputs: int,
    GROUP: tl.constexpr,
    BITS: tl.constexpr,
    BLOCK_OUTPUTS: tl.constexpr,
    BLOCK_STRIPS: tl.constexpr,
) -> None:
    """A thread makes eight neighbouring values, and so reads and writes 16 bytes at a time."""
    row = (tl.program_id(1) * BLOCK_OUTPUTS + tl.arange(0, BLOCK_OUTPUTS))[:, None, None]
    octet = (tl.program_id(0) * BLOCK_STRIPS * 4 + tl.arange(0, BLOCK_STRIPS * 4))[None, :, None]
    lane = tl.arange(0, 8)[None, None, :]
    column = octet * 8 + lane
    inside = (row < slab_outputs) & (octet * 8 < inputs)
    output = first_output + row
    strip = (octet // 4).to(tl.int64) * outputs + output
    if BITS < 8:
        words = load_nibble_words(codes + strip * (2 * BITS), lane, inside, BITS)
        code = (words >> (octet % 4 * 4)) & 15
    else:
        as_bytes = codes.to(tl.pointer_type(tl.uint8))
        code = tl.load(as_bytes + strip * 32 + octet % 4 * 8 + lane, inside, 0)
    values = code.to(tl.float32) if codebook is None else tl.load(codebook + code)

    first_in_group = octet * 8 if GROUP % 8 == 0 else tl.minimum(column, inputs - 1)
    group = first_in_group // GROUP * outputs + output
    if zeros is not None:
        values -= tl.load(zeros + group, inside, 0).to(tl.float32)
    values *= float_scales(tl.load(scales + group, inside, 0))

    # Stored as plain rows, which has neighbouring threads write neighbouring addresses.
    WIDTH: tl.constexpr = 32 * BLOCK_STRIPS
    to_row = (tl.program_id(1) * BLOCK_OUTPUTS + tl.arange(0, BLOCK_OUTPUTS))[:, None]
    to_column = (tl.program_id(0) * WIDTH + tl.arange(0, WIDTH))[None, :]
    tile = tl.reshape(values.to(slab.dtype.element_ty), (BLOCK_OUTPUTS, WIDTH))
    tl.store(
        slab + to_row * inputs + to_column, tile, (to_row < slab_outputs) & (to_column < inputs)
    )


def dequantized_linear(x: Tensor, weight: QuantizedWeight, slab_bytes: int) -> Tensor:
    out = x.new_empty(len(x), weight.outputs)
    for outputs, slab in _slabs(weight, x, slab_bytes):
        torch.mm(x, slab.T, out=out[:, outputs])
    return out


def dequantized_linear_backward(
    gradient: Tensor, weight: QuantizedWeight, slab_bytes: int
) -> Tensor:
    total = gradient.new_empty(len(gradient), weight.inputs)
    for outputs, slab in _slabs(weight, gradient, slab_bytes):
        total.addmm_(gradient[:, outputs], slab, beta=1 if outputs.start else 0)
    return weight.in_natural_order(total)


def _slabs(
    weight: QuantizedWeight, like: Tensor, slab_bytes: int
) -> Iterator[tuple[slice, Tensor]]:
    """Each overwrites the one before it."""
    outputs, inputs, encoding = weight.outputs, weight.inputs, weight.encoding
    most = max(slab_bytes // (inputs * like.itemsize) // 256, 1) * 256
    slabs = -(-outputs // most)
    # Even slabs, at boundaries that keep cuBLAS on its aligned kernels.
    step = min(outputs, -(-outputs // (slabs * 256)) * 256)
    slab, codebook = like.new_empty(step, inputs), codebook_on(encoding.codebook, like.device)
    for start in range(0, outputs, step):
        count = min(step, outputs - start)
        _dequantize[(-(-inputs // (_BLOCK_STRIPS * STRIP)), -(-count // _BLOCK_OUTPUTS))](
            *(weight.codes, weight.scales, weight.zeros, codebook),
            *(slab, start, count, outputs, inputs),
            *(encoding.group_size, encoding.bits, _BLOCK_OUTPUTS, _BLOCK_STRIPS),
        )
        yield slice(start, start + count), slab[:count]
