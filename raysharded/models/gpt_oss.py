"""gpt-oss: attention with sinks, in alternating windows, and biased experts in every layer."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from raysharded.kernels.interface import ScoreOptions
from raysharded.kernels.moe import Activation
from raysharded.layers.attention import RotaryAttention
from raysharded.layers.moe import Experts, FusedMoE
from raysharded.layers.router import Router, RoutingRule
from raysharded.layers.weights import (
    LinearSpec,
    TensorSpec,
    WeightedModule,
    WeightLoader,
    WeightSpec,
)
from raysharded.models.config import window_of
from raysharded.models.interface import Scratch
from raysharded.models.llama import LlamaModel, llama_attention


@dataclass(frozen=True)
class Alternating:
    """Stored rows are a gate's and its partner's in turn. All gates then come first."""

    def places(self, rows: int) -> Tensor:
        return torch.arange(rows).view(2, -1).T.flatten()


class GptOssAttention(RotaryAttention, WeightedModule):
    def __init__(self, config: Any, prefix: str, index: int) -> None:
        bias, window = config.attention_bias, window_of(config, index)
        plain = llama_attention(config, prefix, qkv_bias=bias, output_bias=bias, window=window)
        super().__init__(plain.spec, plain.qkv_proj, plain.o_proj)
        self._sinks = TensorSpec(f"{prefix}.sinks", (self.spec.num_heads,))

    def weights(self) -> list[WeightSpec]:
        return [self._sinks]

    def load(self, loader: WeightLoader) -> None:
        self.options = ScoreOptions(sinks=loader.tensor(self._sinks))


class GptOssMoE(FusedMoE):
    def make_experts(self, gate_up_proj: LinearSpec, down_proj: LinearSpec) -> Experts:
        name = gate_up_proj.names[0].replace(".gate_proj", ".gate_up_proj")
        joined = replace(
            gate_up_proj, names=(name,), parts=(gate_up_proj.outputs,), row_orders=(Alternating(),)
        )
        return Experts(
            replace(joined, transposed=True), replace(down_proj, transposed=True), bias=True
        )


class GptOssModel(LlamaModel):
    model_types = ("gpt_oss",)
    required_sizes = (
        *LlamaModel.required_sizes,
        *("head_dim", "num_key_value_heads", "num_local_experts", "num_experts_per_tok"),
    )

    @classmethod
    def supports(cls, raw: dict[str, Any]) -> bool:
        """The activation is fixed, whatever `hidden_act` says."""
        return all(
            x in ("sliding_attention", "full_attention") for x in raw.get("layer_types") or ()
        )

    def scratch(self) -> Scratch:
        """PyTorch's fused attention has no sinks, so it holds all scores, several times."""
        return Scratch(plain_per_trained_score=8 * 4 * self.attention_layers()[0].spec.num_heads)

    def make_attention(self, config: Any, prefix: str, index: int) -> nn.Module:
        return GptOssAttention(config, prefix, index)

    def make_mlp(self, config: Any, layer: str, index: int) -> nn.Module:
        rule = RoutingRule(config.num_local_experts, config.num_experts_per_tok)
        router = Router(f"{layer}.mlp.router", config.hidden_size, rule, bias=True)
        # Older releases of transformers have no defaults for these.
        alpha, limit = getattr(config, "swiglu_alpha", 1.702), getattr(config, "swiglu_limit", 7)
        if not limit > 0:
            raise ValueError(f"swiglu_limit must be positive, not {limit}")
        activation = Activation("clamped_swiglu", float(alpha), float(limit))
        return GptOssMoE(f"{layer}.mlp", router, config.intermediate_size, activation=activation)
