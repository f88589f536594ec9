"""`glm4moe`, and the mixture that it shares with DeepSeek-V3."""

from __future__ import annotations

from typing import Any

from gguf import ExpertGatingFuncType

from raysharded.checkpoint.gguf.architecture import Architecture, Sources, mlp
from raysharded.checkpoint.gguf.architectures.llama import ATTENTION_BIASES

CORRECTION_BIAS = "exp_probs_b.bias"


def require_sigmoid(architecture: Architecture) -> None:
    """Some files name no scoring. Only models with sigmoid scores have a correction bias."""
    meta, key = architecture.meta, "expert_gating_func"
    if key in meta:
        is_sigmoid = meta.size(key, least=0) == ExpertGatingFuncType.SIGMOID
    else:
        is_sigmoid = architecture.has(CORRECTION_BIAS)
    if not is_sigmoid:
        raise meta.refusal(key, "only routing by sigmoid scores (2) is supported")


class DeepseekMoe(Architecture):
    def mixture_config(self) -> dict[str, Any]:
        meta = self.meta
        require_sigmoid(self)
        return self.experts_config("n_routed_experts", "moe_intermediate_size") | {
            "intermediate_size": meta.size("feed_forward_length"),
            "first_k_dense_replace": meta.size("leading_dense_block_count", 0, least=0),
            "n_shared_experts": meta.size("expert_shared_count"),
            "n_group": meta.size("expert_group_count", 1, least=0) or 1,
            "topk_group": meta.size("expert_group_used_count", 1, least=0) or 1,
            "norm_topk_prob": meta.flag("expert_weights_norm", False),
            "routed_scaling_factor": meta.number("expert_weights_scale", 1) or 1.0,
        }

    def sources(self) -> Sources:
        return super().sources() | {
            "mlp.gate.e_score_correction_bias": CORRECTION_BIAS,
            **mlp("mlp.shared_experts", "_shexp"),
            **{name: f"nextn.{name}" for name in ("enorm", "hnorm", "eh_proj")},
            "shared_head.norm": "nextn.shared_head_norm",
        }


class Glm4Moe(DeepseekMoe):
    names = ("glm4moe",)
    model_types = ("glm4_moe",)

    def config(self) -> dict[str, Any]:
        return (self.llama_config(partial_rotary=True) | self.mixture_config()) | {
            "model_type": "glm4_moe",
            "attention_bias": self.has(*ATTENTION_BIASES),
            "use_qk_norm": self.has("attn_q_norm.weight"),
        }

    def sources(self) -> Sources:
        return super().sources() | {"post_attention_layernorm": "post_attention_norm"}
