"""Adapters' updates to latent attention in its absorbed form; see `reference/mla.py`."""

import triton
import triton.language as tl
from torch import Tensor

from raysharded.kernels.cuda.low_rank import find_update
from raysharded.kernels.cuda.overlap import OVERLAP, await_predecessor
from raysharded.kernels.interface import RANK_BLOCK, UpProjection

_RANKS = tl.constexpr(RANK_BLOCK)


@triton.jit(do_not_specialize=["table_stride"], do_not_specialize_on_alignment=["adapters"])
def _update_heads(
    x: tl.tensor,
    out: tl.tensor,
    adapters: tl.tensor,
    values: tl.tensor,
    table: tl.tensor,
    table_stride: int,
    ABSORB: tl.constexpr,
    WIDTH: tl.constexpr,
    X_SIZE: tl.constexpr,
    NOPE: tl.constexpr,
    VALUE: tl.constexpr,
    LATENT: tl.constexpr,
    BLOCK_INPUTS: tl.constexpr,
    BLOCK_OUTPUTS: tl.constexpr,
) -> None:
    INPUTS: tl.constexpr = NOPE if ABSORB else LATENT
    OUTPUTS: tl.constexpr = LATENT if ABSORB else VALUE
    token, head = tl.program_id(0), tl.program_id(1)
    slot, place = tl.load(adapters + token), token.to(tl.int64) * tl.num_programs(1) + head
    start, own_rank = find_update(table, table_stride, slot, slot > 0)
    await_predecessor()
    if own_rank > 0:
        column, output = tl.arange(0, BLOCK_INPUTS)[None, :], tl.arange(0, BLOCK_OUTPUTS)[None, :]
        # A rank has its row of A, and then B's entries for each head's key and value.
        key = LATENT + head * (NOPE + VALUE)
        left = values + start + (key if ABSORB else 0) + column
        right = values + start + (0 if ABSORB else key + NOPE) + output
        inputs = tl.load(x + place * X_SIZE + column, column < INPUTS, 0.0).to(tl.float32)
        target = out + place * OUTPUTS + output
        total = tl.load(target, output < OUTPUTS, 0.0).to(tl.float32)
        for first in range(0, own_rank, _RANKS):
            rank = (first + tl.arange(0, _RANKS))[:, None]
            down = tl.load(left + rank * WIDTH, (rank < own_rank) & (column < INPUTS), 0.0)
            up = tl.load(right + rank * WIDTH, (rank < own_rank) & (output < OUTPUTS), 0.0)
            total += tl.sum(tl.sum(inputs * down, 1, keep_dims=True) * up, 0, keep_dims=True)
        tl.store(target, total, output < OUTPUTS)


def add_head_updates(x: Tensor, out: Tensor, up: UpProjection, absorb: bool) -> None:
    """From queries to latents if `absorb`, and else from latents to values. Both tensors are
    contiguous [tokens, heads, size]."""
    if (lora := up.lora) is None or up.adapters is None:
        return
    sizes = (up.nope_dim if absorb else lora.inputs, out.shape[2])
    _update_heads[x.shape[:2]](
        *(x, out, up.adapters, lora.values, lora.table, lora.table.stride(0)),
        *(absorb, lora.width, x.shape[2], up.nope_dim, up.value_dim, lora.inputs),
        *map(triton.next_power_of_2, sizes),
        launch_pdl=OVERLAP,
    )
