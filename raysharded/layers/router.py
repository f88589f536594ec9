"""Choose each token's experts, and their weights."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from raysharded.kernels.moe import MoeKernels, RoutingRule, Tiles
from raysharded.kernels.moe_training import MoeTrainingKernels
from raysharded.kernels.reference import moe as reference
from raysharded.layers.context import ForwardContext, PagedContext
from raysharded.layers.linear import Linear
from raysharded.layers.weights import (
    LinearSpec,
    TensorSpec,
    WeightedModule,
    WeightLoader,
    WeightSpec,
)

__all__ = ["Router", "RoutingRule"]


class _Choose(Function):
    """`reference.route` in one launch each way."""

    @staticmethod
    def forward(
        saved: Any,
        logits: Tensor,
        rule: RoutingRule,
        correction_bias: Tensor | None,
        expert_scales: Tensor | None,
        kernels: MoeTrainingKernels,
    ) -> tuple[Tensor, Tensor]:
        topk_ids, topk_weights = kernels.choose(logits, rule, correction_bias, expert_scales)
        saved.operands = (rule, expert_scales, kernels)
        saved.set_materialize_grads(False)
        saved.save_for_backward(logits, topk_ids)
        return topk_ids, topk_weights

    @staticmethod
    def backward(saved: Any, _: None, gradient: Tensor) -> Any:
        rule, expert_scales, kernels = saved.operands
        of_logits = kernels.choose_backward(gradient, *saved.saved_tensors, rule, expert_scales)
        return of_logits, *[None] * 4


class Router(WeightedModule):
    def __init__(
        self,
        name: str,
        hidden_size: int,
        rule: RoutingRule,
        *,
        bias: bool = False,
        correction_bias: str | None = None,
        expert_scales: str | None = None,
    ) -> None:
        """`correction_bias` names a tensor that is added to the scores for choosing experts, but
        not for weighting them. `expert_scales` names one that multiplies each expert's weight."""
        super().__init__()
        self.rule, shape = rule, (rule.num_experts,)
        self.gate = Linear(
            LinearSpec((name,), shape, hidden_size, bias, quantizable=False, lora="serve")
        )
        self._specs = [
            TensorSpec(each, shape, torch.float32) if each else None
            for each in (correction_bias, expert_scales)
        ]

    def weights(self) -> list[WeightSpec]:
        return [spec for spec in self._specs if spec]

    def load(self, loader: WeightLoader) -> None:
        self.correction_bias, self._scales = (loader.tensor(s) if s else None for s in self._specs)

    def forward(self, x: Tensor, ctx: ForwardContext) -> tuple[Tensor, Tensor]:
        """The experts and their weights, each [tokens, top_k]."""
        weight = self.gate.plain_weight
        # Models with sigmoid scores were trained with float32 logits.
        if self.rule.scoring == "sigmoid" and weight is not None:
            logits = ctx.add_lora(self.gate, x, reference.router_logits(x, weight, self.gate.bias))
        else:
            logits = self.gate(x, ctx)
        settings = (self.rule, self.correction_bias, self._scales)
        if ctx.kernels.moe is None or isinstance(ctx, PagedContext):
            return reference.route(logits, *settings)
        return _Choose.apply(logits.float(), *settings, ctx.kernels.moe.training)

    def tiles(
        self, x: Tensor, ctx: ForwardContext, kernels: MoeKernels, reads: Tensor
    ) -> tuple[Tiles, Tensor]:
        """The same for the grouped kernels."""
        if (weight := self.gate.plain_weight) is None:
            logits = self.gate(x, ctx).float()
        else:
            logits = ctx.add_lora(self.gate, x, kernels.router_logits(x, weight, self.gate.bias))
        return kernels.route(
            logits, self.rule, self.correction_bias, self._scales, reads, ctx.rotary_lengths
        )
