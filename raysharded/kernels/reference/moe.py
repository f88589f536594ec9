"""The steps of a mixture of experts around its matmuls. Autograd can differentiate them."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import gelu, linear, silu

from raysharded.kernels.moe import Activation, RoutingRule


def router_logits(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return linear(x.float(), weight.float(), None if bias is None else bias.float())


def route(
    logits: Tensor, rule: RoutingRule, correction_bias: Tensor | None, expert_scales: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The experts and their weights, each [tokens, top_k]."""
    logits = logits.float()
    scores = logits.softmax(-1) if rule.scoring == "softmax" else logits.sigmoid()
    merits = scores if correction_bias is None else scores + correction_bias
    if rule.top_groups < rule.num_groups:
        groups = merits.view(len(logits), rule.num_groups, -1)
        ranked = groups.topk(2).values.sum(-1).argsort(descending=True)
        dropped = ranked[:, rule.top_groups :, None].expand(-1, -1, groups.shape[2])
        merits = groups.scatter(1, dropped, -torch.inf).flatten(1)
    topk_ids = merits.topk(rule.top_k).indices
    weights = scores.gather(1, topk_ids)
    if rule.renormalize:
        weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
    if expert_scales is not None:
        weights = weights * expert_scales[topk_ids]
    return topk_ids, weights * rule.scale


def activate(gate_up: Tensor, activation: Activation) -> Tensor:
    gate, up = gate_up.chunk(2, dim=-1)
    kind, alpha, limit = activation
    if kind == "clamped_swiglu":
        gate = gate.clamp(max=limit)
        gate = gate * gate.mul(alpha).sigmoid_()
        return gate * up.clamp(-limit, limit).add_(1)
    return (silu(gate) if kind == "silu" else gelu(gate, approximate="tanh")) * up


def combine(rows: Tensor, topk_weights: Tensor) -> Tensor:
    """It overwrites `rows`."""
    return rows.view(*topk_weights.shape, -1).mul_(topk_weights[:, :, None]).sum(1)
