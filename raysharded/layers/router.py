"""Choose each token's experts, and their weights."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from raysharded.layers.context import ForwardContext
from raysharded.layers.linear import Linear
from raysharded.layers.weights import (
    LinearSpec,
    TensorSpec,
    WeightedModule,
    WeightLoader,
    WeightSpec,
)


@dataclass(frozen=True)
class RoutingRule:
    num_experts: int
    top_k: int
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    renormalize: bool = True
    """Whether a token's weights are made to sum to 1."""
    scale: float = 1.0
    num_groups: int = 1
    top_groups: int = 1
    """Experts are chosen within this many groups, which are ranked by their best two."""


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
        self._correction, self._scales = (loader.tensor(s) if s else None for s in self._specs)

    def forward(self, x: Tensor, ctx: ForwardContext) -> tuple[Tensor, Tensor]:
        """The experts and their weights, each [tokens, top_k]."""
        rule, logits = self.rule, self.gate(x, ctx).float()
        scores = logits.softmax(-1) if rule.scoring == "softmax" else logits.sigmoid()
        merits = scores if self._correction is None else scores + self._correction
        if rule.top_groups < rule.num_groups:
            groups = merits.view(len(x), rule.num_groups, -1)
            ranked = groups.topk(2).values.sum(-1).argsort(descending=True)
            dropped = ranked[:, rule.top_groups :, None].expand(-1, -1, groups.shape[2])
            merits = groups.scatter(1, dropped, -torch.inf).flatten(1)
        topk_ids = merits.topk(rule.top_k).indices
        weights = scores.gather(1, topk_ids)
        if rule.renormalize:
            weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
        if self._scales is not None:
            weights = weights * self._scales[topk_ids]
        return topk_ids, weights * rule.scale
