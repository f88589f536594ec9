"""Qwen3-MoE: Qwen3 with a mixture of experts in some or all layers."""

from __future__ import annotations

from typing import Any

from torch import nn

from raysharded.layers.moe import FusedMoE
from raysharded.layers.router import Router, RoutingRule
from raysharded.models.qwen3 import Qwen3Model


class Qwen3MoeModel(Qwen3Model):
    model_types = ("qwen3_moe",)

    def make_mlp(self, config: Any, layer: str, index: int) -> nn.Module:
        is_sparse = config.num_experts > 0 and (index + 1) % config.decoder_sparse_step == 0
        if not is_sparse or index in config.mlp_only_layers:
            return super().make_mlp(config, layer, index)
        rule = RoutingRule(
            config.num_experts, config.num_experts_per_tok, renormalize=config.norm_topk_prob
        )
        router = Router(f"{layer}.mlp.gate", config.hidden_size, rule)
        return FusedMoE(f"{layer}.mlp", router, config.moe_intermediate_size)
