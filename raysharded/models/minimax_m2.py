"""MiniMax-M2: Mixtral with sigmoid routing, partial rotary, and queries and keys that are normed
across all heads."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from raysharded.kernels.interface import Norm
from raysharded.layers.attention import RotaryAttention, even_out
from raysharded.layers.context import Angles, ForwardContext
from raysharded.layers.moe import FusedMoE
from raysharded.layers.rotary import RotarySpec
from raysharded.layers.router import Router, RoutingRule
from raysharded.layers.weights import TensorSpec, WeightedModule, WeightLoader, WeightSpec
from raysharded.models.config import partial_rotary
from raysharded.models.interface import Scratch
from raysharded.models.llama import LlamaModel, llama_attention


class MiniMaxM2Attention(RotaryAttention, WeightedModule):
    def __init__(self, config: Any, prefix: str) -> None:
        plain = llama_attention(config, prefix, order=partial_rotary(config)[1])
        super().__init__(plain.spec, plain.qkv_proj, plain.o_proj)
        self.spec, self._eps = replace(self.spec, uneven_keys=True), config.rms_norm_eps
        widths = zip("qk", self.qkv_proj.spec.parts, strict=False)
        self._specs = [TensorSpec(f"{prefix}.{x}_norm.weight", (width,)) for x, width in widths]

    def weights(self) -> list[WeightSpec]:
        return [*self._specs]

    def load(self, loader: WeightLoader) -> None:
        self._q_norm, self._k_norm = (
            Norm(loader.tensor(spec)[self.qkv_proj.spec.places(part).argsort()], None, self._eps)
            for part, spec in enumerate(self._specs)
        )

    def forward(self, x: Tensor, angles: Angles, ctx: ForwardContext) -> Tensor:
        x = ctx.norm_across_heads(self.qkv_proj(x, ctx), self._q_norm, self._k_norm)
        x = ctx.rotary_attention(self, x.view(len(x), -1, self.spec.head_dim), angles, None)
        return self.o_proj(x.flatten(1), ctx)

    def key_channels(self) -> tuple[Tensor, Tensor]:
        return even_out(self._k_norm.weight, self.spec)


class MiniMaxM2Model(LlamaModel):
    model_types = ("minimax_m2",)

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.num_mtp_layers = getattr(config, "num_mtp_modules", 0) or 0

    def make_rotary(self, config: Any) -> RotarySpec:
        return partial_rotary(config)[0]

    def make_attention(self, config: Any, prefix: str, index: int) -> nn.Module:
        return MiniMaxM2Attention(config, prefix)

    def make_mlp(self, config: Any, layer: str, index: int) -> nn.Module:
        prefix = f"{layer}.block_sparse_moe"
        router = Router(
            f"{prefix}.gate",
            config.hidden_size,
            RoutingRule(config.num_local_experts, config.num_experts_per_tok, "sigmoid"),
            correction_bias=f"{prefix}.e_score_correction_bias",
        )
        return FusedMoE(
            prefix,
            router,
            config.intermediate_size,
            names=("w1", "w3", "w2"),
            stacked_prefix=f"{layer}.mlp",
        )

    def aliases(self) -> Mapping[str, str]:
        """transformers 5 calls the block `mlp`."""
        return {
            f"model.layers.{index}.block_sparse_moe.{name}": f"model.layers.{index}.mlp.{name}"
            for index in range(self.info.num_layers)
            for name in ("gate.weight", "e_score_correction_bias")
        }

    def scratch(self) -> Scratch:
        # Training keeps the projection as it was before the norm.
        spec = self.attention_layers()[0].spec
        return Scratch(
            per_trained_token=8 * (spec.num_heads + 2 * spec.num_kv_heads) * spec.head_dim
        )
