"""Quantized matmul for many rows: dequantize a slab of outputs, then call cuBLAS."""

from collections.abc import Iterator

import torch
import triton
import triton.language as tl
from torch import Tensor

from raysharded.kernels.cuda.tables import dequantize_tile, operands
from raysharded.kernels.quantized import QuantizedWeight

_BLOCK_OUTPUTS, _BLOCK_INPUTS = 32, 128


@triton.jit(do_not_specialize=["first_output", "rows"])
def _dequantize(
    tables: tl.tuple,
    lookup: tl.tensor,
    W: tl.constexpr,
    out: tl.tensor,
    outputs: tl.tensor,
    first_output: int,
    rows: int,
    BLOCK_OUTPUTS: tl.constexpr,
    BLOCK_INPUTS: tl.constexpr,
) -> None:
    """The listed `outputs`, or else consecutive ones."""
    row = tl.program_id(1) * BLOCK_OUTPUTS + tl.arange(0, BLOCK_OUTPUTS)
    output = first_output + row if outputs is None else tl.load(outputs + row, row < rows, 0)
    first = tl.program_id(0) * BLOCK_INPUTS
    tile = dequantize_tile(tables, lookup, output, row < rows, first, W, BLOCK_INPUTS)
    # Stored as plain rows, which has neighbouring threads write neighbouring addresses.
    row, column = row[:, None], first + tl.arange(0, BLOCK_INPUTS)[None, :]
    tl.store(out + row * W.inputs + column, tile, (row < rows) & (column < W.inputs))


def _fill(out: Tensor, weight: QuantizedWeight, outputs: Tensor | None, first: int) -> Tensor:
    rows, inputs = out.shape
    _dequantize[(-(-inputs // _BLOCK_INPUTS), -(-rows // _BLOCK_OUTPUTS))](
        *operands(weight, out.dtype), out, outputs, first, rows, _BLOCK_OUTPUTS, _BLOCK_INPUTS
    )
    return out


def embedding(table: QuantizedWeight, token_ids: Tensor, dtype: torch.dtype) -> Tensor:
    out = token_ids.new_empty(len(token_ids), table.inputs, dtype=dtype)
    return table.in_natural_order(_fill(out, table, token_ids.contiguous(), 0))


def dequantized_linear(x: Tensor, weight: QuantizedWeight, slab_bytes: int, out: Tensor) -> None:
    # A short prefill is bound by launching, so a lone slab is spared every slice.
    for outputs, slab in _slabs(weight, x, slab_bytes):
        torch.mm(x, slab.T, out=out if slab.shape[0] == out.shape[1] else out[:, outputs])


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
    outputs, inputs = weight.outputs, weight.inputs
    most = max(slab_bytes // (inputs * like.itemsize) // 256, 1) * 256
    slabs = -(-outputs // most)
    # Even slabs, at boundaries that keep cuBLAS on its aligned kernels.
    step = min(outputs, -(-outputs // (slabs * 256)) * 256)
    slab = like.new_empty(step, inputs)
    for start in range(0, outputs, step):
        count = min(step, outputs - start)
        yield (
            slice(start, start + count),
            _fill(slab if count == step else slab[:count], weight, None, start),
        )
