"""The mixture of experts on a GPU. kernels/moe.py says what each launch does."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from raysharded.kernels.cuda import elementwise, gemv_experts, moe_low_rank, moe_routing
from raysharded.kernels.cuda.moe_matmul import grouped_matmul
from raysharded.kernels.cuda.moe_training import TritonMoeTraining
from raysharded.kernels.cuda.narrow_matmul import narrow_linear
from raysharded.kernels.cuda.overlap import OVERLAP, await_predecessor
from raysharded.kernels.interface import GpuTraits, LowRank
from raysharded.kernels.moe import Activation, Stack, Tiles

_COMBINED_COLUMNS = 1024


@triton.jit
def _combine(
    rows: tl.tensor,
    topk_weights: tl.tensor,
    shared: tl.tensor,
    gate_input: tl.tensor,
    gate_weight: tl.tensor,
    out: tl.tensor,
    TOP_K: tl.constexpr,
    WIDTH: tl.constexpr,
    WHOLE_ROW: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = column < WIDTH
    if gate_weight is not None:
        every = tl.arange(0, WHOLE_ROW)
        gate = tl.load(gate_weight + every, every < WIDTH, 0.0).to(tl.float32)
    await_predecessor()
    total = tl.zeros((BLOCK,), tl.float32)
    for rank in tl.static_range(TOP_K):
        pair = token * TOP_K + rank
        row = tl.load(rows + pair * WIDTH + column, inside, 0.0).to(tl.float32)
        total += row * tl.load(topk_weights + pair).to(tl.float32)
    if shared is not None:
        own = tl.load(shared + token * WIDTH + column, inside, 0.0).to(tl.float32)
        if gate_weight is not None:
            inputs = tl.load(gate_input + token * WIDTH + every, every < WIDTH, 0.0)
            own *= tl.sigmoid(tl.sum(gate * inputs.to(tl.float32), 0, keep_dims=True))
        total += own
    tl.store(out + token * WIDTH + column, total, inside)


class TritonMoe:
    route = staticmethod(moe_routing.route)
    sort = staticmethod(moe_routing.sort)
    training = TritonMoeTraining()

    def __init__(self, device: torch.device, gpu: GpuTraits) -> None:
        self._processors = gpu.processors

    def router_logits(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return narrow_linear(x, weight, bias, torch.float32)

    def can_fold(self, x: Tensor, stack: Stack, shared: Stack, tiles: Tiles) -> bool:
        return gemv_experts.can_fold(x, stack, shared, tiles)

    def up(
        self,
        x: Tensor,
        stack: Stack,
        tiles: Tiles,
        bias: Tensor | None = None,
        activation: Activation | None = None,
        shared: Stack | None = None,
    ) -> Tensor:
        top_k = tiles.topk_ids.shape[1]
        if not isinstance(stack, Tensor) and stack.order is not None:
            # Each expert has an order of its own, so pairs cannot share their token's row.
            x, top_k = x[:, None].expand(-1, top_k, -1).flatten(0, 1), 1
        return self._multiply(x, stack, tiles, bias, activation, shared, top_k)

    def down(
        self,
        rows: Tensor,
        stack: Stack,
        tiles: Tiles,
        bias: Tensor | None = None,
        shared: Stack | None = None,
    ) -> Tensor:
        return self._multiply(rows, stack, tiles, bias, None, shared, None)

    def add_low_rank(
        self,
        out: Tensor,
        x: Tensor,
        update: LowRank,
        adapters: Tensor,
        tiles: Tiles,
        activation: Activation | None = None,
    ) -> Tensor:
        return moe_low_rank.add_low_rank(
            out, x.contiguous(), update, adapters, tiles, activation, self._processors
        )

    def _multiply(
        self,
        x: Tensor,
        stack: Stack,
        tiles: Tiles,
        bias: Tensor | None,
        activation: Activation | None,
        shared: Stack | None,
        pairs_per_row: int | None,
    ) -> Tensor:
        """`pairs_per_row` is None for the second linear."""
        order = None if isinstance(stack, Tensor) else stack.order
        operands = (elementwise.reorder(x.contiguous(), order, tiles.topk_ids), stack, tiles, bias)
        if gemv_experts.takes(x, stack, tiles):
            return gemv_experts.multiply(
                *operands, activation, shared, pairs_per_row, self._processors
            )
        return grouped_matmul(*operands, activation)

    def combine(
        self,
        rows: Tensor,
        topk_weights: Tensor,
        shared: Tensor | None = None,
        shared_gate: tuple[Tensor, Tensor] | None = None,
    ) -> Tensor:
        (tokens, top_k), width = topk_weights.shape, rows.shape[1]
        gate_input, gate_weight = (
            (t.contiguous() for t in shared_gate) if shared_gate else [None] * 2
        )
        out = rows.new_empty(tokens, width)
        _combine[(tokens, -(-width // _COMBINED_COLUMNS))](
            rows.contiguous(),
            topk_weights.contiguous(),
            shared,
            gate_input,
            gate_weight,
            out,
            top_k,
            width,
            triton.next_power_of_2(width),
            _COMBINED_COLUMNS,
            launch_pdl=OVERLAP,
        )
        return out
