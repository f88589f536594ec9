"""Routed experts in training."""

from __future__ import annotations

from typing import TYPE_CHECKING

from torch import Tensor

from raysharded.kernels.moe import Activation
from raysharded.layers.moe import Experts, RowwiseFunction

if TYPE_CHECKING:
    from raysharded.layers.training_context import TrainingContext


def trained_experts(
    experts: Experts,
    x: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    ctx: TrainingContext,
    activation: Activation | RowwiseFunction,
    finish: RowwiseFunction | None,
) -> Tensor:
    return experts.one_by_one(x, topk_ids, topk_weights, ctx, activation, finish)
