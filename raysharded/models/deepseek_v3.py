"""DeepSeek-V3: latent attention, and after a few dense layers a mixture with a shared expert."""

from __future__ import annotations

from functools import partial
from typing import Any, ClassVar

from torch import nn

from raysharded.kernels.interface import EXPANDED_KEYS
from raysharded.layers.mla import LatentAttention, LatentShape
from raysharded.layers.mlp import GatedMLP
from raysharded.layers.moe import FusedMoE
from raysharded.layers.norm import RMSNorm
from raysharded.layers.rotary import RotarySpec
from raysharded.layers.router import Router, RoutingRule
from raysharded.models.config import rotary_spec
from raysharded.models.interface import Scratch
from raysharded.models.llama import LlamaModel
from raysharded.models.mtp import MtpInput, MtpModel


class DeepseekMoeModel(LlamaModel):
    """The feed-forward half, which GLM has too."""

    @classmethod
    def supports(cls, raw: dict[str, Any]) -> bool:
        return (
            super().supports(raw)
            and bool(raw.get("n_shared_experts", 1))
            and raw.get("scoring_func", "sigmoid") == "sigmoid"
            and raw.get("topk_method", "noaux_tc") == "noaux_tc"
            and raw.get("moe_layer_freq", 1) == 1
        )

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        # Configs that turn MTP off may still come with its layer.
        self.num_mtp_layers = getattr(config, "num_nextn_predict_layers", 1) or 1

    def make_mtp(self, config: Any) -> MtpModel:
        index = config.num_hidden_layers
        prefix = f"model.layers.{index}"
        norm = partial(RMSNorm, size=config.hidden_size, eps=config.rms_norm_eps)
        inputs = MtpInput(
            norm,
            config.hidden_size,
            embedding_norm=f"{prefix}.enorm",
            hidden_norm=f"{prefix}.hnorm",
            projection=f"{prefix}.eh_proj",
        )
        layer = self.make_layer(config, index)
        return MtpModel(self, inputs, layer, norm(f"{prefix}.shared_head.norm"))

    def is_sparse(self, config: Any, index: int) -> bool:
        return bool(index >= config.first_k_dense_replace)

    def make_mlp(self, config: Any, layer: str, index: int) -> nn.Module:
        if index < config.num_hidden_layers and not self.is_sparse(config, index):
            return super().make_mlp(config, layer, index)
        experts, groups, top_groups = config.n_routed_experts, config.n_group, config.topk_group
        if not 1 <= top_groups <= groups or experts % groups or experts < 2 * groups:
            raise ValueError(
                f"{experts} experts cannot be routed in {top_groups} of {groups} groups"
            )
        rule = RoutingRule(
            experts,
            config.num_experts_per_tok,
            scoring="sigmoid",
            renormalize=bool(config.norm_topk_prob),
            scale=config.routed_scaling_factor,
            num_groups=groups,
            top_groups=top_groups,
        )
        prefix, size, width = f"{layer}.mlp", config.hidden_size, config.moe_intermediate_size
        bias = f"{prefix}.gate.e_score_correction_bias"
        return FusedMoE(
            prefix,
            Router(f"{prefix}.gate", size, rule, correction_bias=bias),
            width,
            shared_expert=GatedMLP(
                f"{prefix}.shared_experts", size, config.n_shared_experts * width
            ),
        )


class DeepseekV3Model(DeepseekMoeModel):
    model_types: ClassVar[tuple[str, ...]] = ("deepseek_v3",)

    def make_rotary(self, config: Any) -> RotarySpec:
        rotary = rotary_spec(config, config.qk_rope_head_dim)
        if 2 * len(rotary.frequencies) != config.qk_rope_head_dim:
            raise ValueError("the rotary embedding must cover all of qk_rope_head_dim")
        return rotary

    def make_attention(self, config: Any, prefix: str, index: int) -> nn.Module:
        from transformers.modeling_rope_utils import yarn_apply_mscale

        shape = LatentShape(
            num_heads=config.num_attention_heads,
            q_rank=config.q_lora_rank,
            kv_rank=config.kv_lora_rank,
            nope_dim=config.qk_nope_head_dim,
            rope_dim=config.qk_rope_head_dim,
            value_dim=config.v_head_dim,
        )
        return LatentAttention(
            prefix,
            config.hidden_size,
            shape,
            scale=yarn_apply_mscale(config.rope_parameters, config.qk_head_dim**-0.5),
            bias=config.attention_bias,
            interleaved=bool(config.rope_interleave),
        )

    def scratch(self) -> Scratch:
        layer = self.attention_layers()[0]
        assert isinstance(layer, LatentAttention)
        heads, _, kv_rank, nope_dim, rope_dim, value_dim = layer.shape
        # Absorbed queries, or the float32 sums of a prefill that is expanded piece by piece.
        per_head = max(kv_rank, value_dim) + rope_dim
        expanded = heads * (nope_dim + value_dim) + 4 * (kv_rank + rope_dim)
        return Scratch(
            per_token=4 * heads * per_head,
            per_trained_token=4 * expanded,
            # The gradients of queries, keys and values, before and after they are joined.
            per_backward_token=2 * heads * (4 * (nope_dim + rope_dim) + 3 * value_dim),
            per_stage=2 * EXPANDED_KEYS * expanded,
        )
