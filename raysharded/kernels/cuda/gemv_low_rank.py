"""Adapters' updates at the cost of one more launch: the GEMV multiplies by B as it stores its sums.

With a few rows, a launch takes longer than an update's arithmetic.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from raysharded.kernels.cuda import elementwise, gemv
from raysharded.kernels.cuda.low_rank import find_update
from raysharded.kernels.cuda.overlap import OVERLAP, await_predecessor
from raysharded.kernels.interface import RANK_BLOCK, LowRank
from raysharded.kernels.quantized import QuantizedWeight

_MOST_ROWS, _MOST_INPUTS = 8, 2**15


@triton.jit(do_not_specialize=["table_stride"], do_not_specialize_on_alignment=["adapters"])
def _shrink_by_element(
    x: tl.tensor,
    shrunk: tl.tensor,
    adapters: tl.tensor,
    values: tl.tensor,
    table: tl.tensor,
    table_stride: int,
    width: int,
    inputs: int,
    BLOCK: tl.constexpr,
) -> None:
    rank, part, row = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    slot, column = tl.load(adapters + row), tl.arange(0, BLOCK)
    start, own_rank = find_update(table, table_stride, slot, slot > 0)
    stored = column < tl.where(rank < own_rank, inputs, 0)
    lora_a = tl.load(values + start + rank * width + part * inputs + column, stored, 0.0)
    await_predecessor()
    total = tl.sum(tl.load(x + row * inputs + column, stored, 0.0).to(tl.float32) * lora_a)
    tl.store(shrunk + (row * tl.num_programs(1) + part) * tl.num_programs(0) + rank, total)


def takes(x: Tensor) -> bool:
    rows, inputs = x.shape
    return rows <= _MOST_ROWS and inputs <= _MOST_INPUTS and x.is_cuda and x.data_ptr() % 16 == 0


def variant(
    tiling: gemv.Tiling, weight: QuantizedWeight, dtype: torch.dtype, update: LowRank
) -> gemv.Variant:
    parts = update.parts
    shape = {"parts": len(parts), "first": parts[0], "later": parts[-1], "width": update.width}
    return gemv.Variant.of("gemv_low_rank", tiling, weight, dtype, rank_block=RANK_BLOCK, **shape)


def multiply(
    x: Tensor, weight: QuantizedWeight, tiling: gemv.Tiling, update: LowRank, adapters: Tensor
) -> Tensor | None:
    """`x` is contiguous. None if there is no compiler."""
    if not (kernel := gemv.kernel_for(variant(tiling, weight, x.dtype, update), x.device)):
        return None
    (rows, inputs), parts, ranks = x.shape, len(update.parts), update.max_rank
    shrunk = x.new_empty(rows, parts, ranks, dtype=torch.float32)
    slots = (adapters, update.values, update.table, update.table.stride(0))
    block = triton.next_power_of_2(inputs)
    _shrink_by_element[(ranks, parts, rows)](
        *(x, shrunk, *slots, update.width, inputs, block),
        num_warps=min(max(block // 1024, 4), 16),
        launch_pdl=OVERLAP,
    )
    out = x.new_empty(rows, weight.outputs)
    kernel(
        (weight.outputs // (16 * tiling.tiles), 1),
        *(gemv.TableAddresses.of(weight), gemv.grid_of(weight)),
        *(elementwise.reorder(x, weight.order), out, rows, shrunk, ranks, *slots),
    )
    return out
