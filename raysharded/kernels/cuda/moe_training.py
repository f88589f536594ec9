"""The steps around the experts' matmuls in training; see kernels/moe_training.py."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from raysharded.kernels.cuda import moe_products, moe_routing
from raysharded.kernels.cuda.elementwise import GELU_CUBIC, GELU_LINEAR, gate_opening
from raysharded.kernels.moe import Activation, RoutingRule

_ACTIVATED_COLUMNS = 1024


@triton.jit
def _choose_backward(
    gradient: tl.tensor,
    logits: tl.tensor,
    topk_ids: tl.tensor,
    expert_scales: tl.tensor,
    result: tl.tensor,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    SOFTMAX: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    SCALE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token, expert = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    exists = expert < EXPERTS
    scores = tl.load(logits + token * EXPERTS + expert, exists, -float("inf"))
    if SOFTMAX:
        scores = tl.exp(scores - tl.max(scores))
        scores /= tl.sum(scores)
    else:
        scores = tl.sigmoid(scores)
    slopes, chosen = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.int1)
    for rank in range(TOP_K):
        is_own = expert == tl.load(topk_ids + token * TOP_K + rank)
        slopes = tl.where(is_own, SCALE * tl.load(gradient + token * TOP_K + rank), slopes)
        chosen |= is_own
    if expert_scales is not None:
        slopes *= tl.load(expert_scales + expert, exists, 0.0)
    if RENORMALIZE:
        total = tl.sum(tl.where(chosen, scores, 0.0)) + 1e-20
        slopes = tl.where(chosen, slopes - tl.sum(slopes * scores) / total, 0.0) / total
    slopes = slopes - tl.sum(slopes * scores) if SOFTMAX else slopes * (1 - scores)
    tl.store(result + token * EXPERTS + expert, slopes * scores, exists)


@triton.jit
def _activate(
    gate_up: tl.tensor,
    out: tl.tensor,
    gradient: tl.tensor,
    weights: tl.tensor,
    of_gate_up: tl.tensor,
    of_weights: tl.tensor,
    KIND: tl.constexpr,
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A program takes one row and, with a `gradient`, its backward pass too."""
    row, products = tl.program_id(0).to(tl.int64), tl.zeros((BLOCK,), tl.float32)
    for start in range(0, WIDTH, BLOCK):
        column = start + tl.arange(0, BLOCK)
        inside, at = column < WIDTH, row * 2 * WIDTH + column
        gate = tl.load(gate_up + at, inside, 0.0).to(tl.float32)
        up = tl.load(gate_up + at + WIDTH, inside, 0.0).to(tl.float32)
        if KIND == "clamped_swiglu":
            # Written so that a NaN stays one.
            gate_is_cut, up_is_cut = gate > LIMIT, tl.abs(up) > LIMIT
            gate = tl.where(gate_is_cut, LIMIT, gate)
            up = tl.where(up > LIMIT, LIMIT, tl.where(up < -LIMIT, -LIMIT, up)) + 1
            opening, steepness = tl.sigmoid(ALPHA * gate), ALPHA
        else:
            opening = gate_opening(gate, KIND == "gelu_tanh")
            steepness = GELU_LINEAR + 3 * GELU_CUBIC * gate * gate if KIND == "gelu_tanh" else 1.0
        activated = gate * opening * up
        tl.store(out + row * WIDTH + column, activated, inside)
        if gradient is not None:
            passed = tl.load(gradient + row * WIDTH + column, inside, 0.0).to(tl.float32)
            products += passed * activated
            passed *= opening * tl.load(weights + row)
            of_gate, of_up = passed * up * (1 + gate * (1 - opening) * steepness), passed * gate
            if KIND == "clamped_swiglu":
                of_gate, of_up = (
                    tl.where(gate_is_cut, 0.0, of_gate),
                    tl.where(up_is_cut, 0.0, of_up),
                )
            tl.store(of_gate_up + at, of_gate, inside)
            tl.store(of_gate_up + at + WIDTH, of_up, inside)
    if gradient is not None:
        tl.store(of_weights + row, tl.sum(products))


def _launch_activate(gate_up: Tensor, activation: Activation, *backward: Tensor | None) -> Tensor:
    out = gate_up.new_empty(len(gate_up), width := gate_up.shape[1] // 2)
    block = min(triton.next_power_of_2(width), _ACTIVATED_COLUMNS)
    _activate[(len(out),)](
        gate_up, out, *backward, *activation, width, block, num_warps=max(block // 256, 1)
    )
    return out


class TritonMoeTraining:
    choose = staticmethod(moe_routing.choose)
    linear_backward = staticmethod(moe_products.linear_backward)
    product = staticmethod(moe_products.product)
    add_outer = staticmethod(moe_products.add_outer)

    def choose_backward(
        self,
        gradient: Tensor,
        logits: Tensor,
        topk_ids: Tensor,
        rule: RoutingRule,
        expert_scales: Tensor | None,
    ) -> Tensor:
        result = torch.empty_like(logits)
        _choose_backward[(len(logits),)](
            *(gradient.contiguous(), logits, topk_ids, expert_scales, result),
            *(rule.num_experts, rule.top_k, rule.scoring == "softmax", rule.renormalize),
            *(float(rule.scale), max(triton.next_power_of_2(rule.num_experts), 32)),
            num_warps=1,
        )
        return result

    def activate(self, gate_up: Tensor, activation: Activation) -> Tensor:
        return _launch_activate(gate_up, activation, None, None, None, None)

    def activate_backward(
        self, gradient: Tensor, gate_up: Tensor, weights: Tensor, activation: Activation
    ) -> tuple[Tensor, Tensor, Tensor]:
        results = torch.empty_like(gate_up), torch.empty_like(weights)
        return _launch_activate(gate_up, activation, gradient, weights, *results), *results
