"""Mixtral: Mistral with a mixture of experts in every layer."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import nn

from raysharded.layers.moe import FusedMoE
from raysharded.models.mistral import MistralModel


class MixtralModel(MistralModel):
    def make_mlp(self, config: Any, layer: str, index: int) -> nn.Module:
        return FusedMoE(
            f"{layer}.block_sparse_moe",
            config.hidden_size,
            config.intermediate_size,
            num_experts=config.num_local_experts,
            top_k=config.num_experts_per_tok,
            renormalize=True,
            names=("w1", "w3", "w2"),
            stacked_prefix=f"{layer}.mlp",
        )

    def aliases(self) -> Mapping[str, str]:
        """transformers 5 calls the block `mlp`."""
        layers = (f"model.layers.{index}" for index in range(self.info.num_layers))
        return {f"{x}.block_sparse_moe.gate.weight": f"{x}.mlp.gate.weight" for x in layers}
