"""Mixtral: Mistral with a mixture of experts in every layer."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import nn

from raysharded.layers.moe import FusedMoE
from raysharded.layers.router import Router, RoutingRule
from raysharded.models.mistral import MistralModel


class MixtralModel(MistralModel):
    model_types = ("mixtral",)

    def make_mlp(self, config: Any, layer: str, index: int) -> nn.Module:
        prefix = f"{layer}.block_sparse_moe"
        rule = RoutingRule(config.num_local_experts, config.num_experts_per_tok)
        return FusedMoE(
            prefix,
            Router(f"{prefix}.gate", config.hidden_size, rule),
            config.intermediate_size,
            names=("w1", "w3", "w2"),
            stacked_prefix=f"{layer}.mlp",
        )

    def aliases(self) -> Mapping[str, str]:
        """transformers 5 calls the block `mlp`."""
        layers = (f"model.layers.{index}" for index in range(self.info.num_layers))
        return {f"{x}.block_sparse_moe.gate.weight": f"{x}.mlp.gate.weight" for x in layers}
