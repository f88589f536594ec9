"""A dense matmul with few outputs, such as a router's. cuBLAS leaves most of the GPU idle there."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from raysharded.kernels.cuda.overlap import OVERLAP, await_predecessor
from raysharded.kernels.interface import FUSED_ROWS

_MOST_ELEMENTS, _MOST_INPUTS = 1024, 2**14


@triton.jit
def _by_element(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    INPUTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    output, token, column = tl.program_id(0), tl.program_id(1), tl.arange(0, BLOCK)
    own = tl.load(weight + output * INPUTS + column, column < INPUTS, 0.0).to(tl.float32)
    offset = 0.0 if bias is None else tl.load(bias + output).to(tl.float32)
    await_predecessor()
    inputs = tl.load(x + token * INPUTS + column, column < INPUTS, 0.0).to(tl.float32)
    tl.store(out + token * tl.num_programs(0) + output, tl.sum(own * inputs) + offset)


@triton.jit(do_not_specialize=["tokens"])
def _by_tile(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    tokens: int,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK_OUTPUTS: tl.constexpr,
    BLOCK_INPUTS: tl.constexpr,
) -> None:
    output = (tl.program_id(0) * BLOCK_OUTPUTS + tl.arange(0, BLOCK_OUTPUTS))[None, :]
    token = (tl.program_id(1) * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS))[:, None]
    total = tl.zeros((BLOCK_TOKENS, BLOCK_OUTPUTS), tl.float32)
    await_predecessor()
    for start in range(0, INPUTS, BLOCK_INPUTS):
        column = start + tl.arange(0, BLOCK_INPUTS)
        across, down = column[None, :], column[:, None]
        inputs = tl.load(x + token * INPUTS + across, (token < tokens) & (across < INPUTS), 0.0)
        own = tl.load(weight + output * INPUTS + down, (output < OUTPUTS) & (down < INPUTS), 0.0)
        total = tl.dot(inputs, own, total)
    if bias is not None:
        total += tl.load(bias + output, output < OUTPUTS, 0.0).to(tl.float32)
    tl.store(out + token * OUTPUTS + output, total, (token < tokens) & (output < OUTPUTS))


def is_narrow(x: Tensor, weight: Tensor) -> bool:
    """Whether a program for each element of the product beats cuBLAS."""
    outputs, inputs = weight.shape
    return len(x) * outputs <= _MOST_ELEMENTS and inputs <= _MOST_INPUTS and weight.is_contiguous()


def narrow_linear(x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    x, (outputs, inputs) = x.contiguous(), weight.shape
    out = x.new_empty(len(x), outputs, dtype=dtype)
    if len(x) <= 8 or is_narrow(x, weight):
        block = triton.next_power_of_2(inputs)
        _by_element[(outputs, len(x))](x, weight, bias, out, inputs, block, launch_pdl=OVERLAP)
        return out
    tile = (16, 16, 256) if len(x) <= FUSED_ROWS else (64, 32, 64)
    _by_tile[(-(-outputs // tile[1]), -(-len(x) // tile[0]))](
        x, weight, bias, out, len(x), outputs, inputs, *tile, num_stages=4, launch_pdl=OVERLAP
    )
    return out
