"""GLM-4.5 and its successors: Llama's attention with partial rotary, and DeepSeek's mixture."""

from __future__ import annotations

from typing import Any

from torch import nn

from raysharded.layers.attention import QKNorm
from raysharded.layers.rotary import RotarySpec
from raysharded.models.config import partial_rotary
from raysharded.models.deepseek_v3 import DeepseekMoeModel
from raysharded.models.llama import llama_attention


class Glm4MoeModel(DeepseekMoeModel):
    model_types = ("glm4_moe",)

    def make_rotary(self, config: Any) -> RotarySpec:
        return partial_rotary(config)[0]

    def make_attention(self, config: Any, prefix: str, index: int) -> nn.Module:
        order, qk_norm = partial_rotary(config)[1], None
        if config.use_qk_norm:
            names = f"{prefix}.q_norm", f"{prefix}.k_norm"
            qk_norm = QKNorm(*names, order.head_dim, config.rms_norm_eps, order)
        bias = config.attention_bias
        return llama_attention(config, prefix, qkv_bias=bias, qk_norm=qk_norm, order=order)
