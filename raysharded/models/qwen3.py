"""Qwen3: Llama with a norm on each query and key head, and a window in some layers."""

from __future__ import annotations

from typing import Any

from torch import nn

from raysharded.layers.attention import QKNorm
from raysharded.models.config import head_dim_of, window_of
from raysharded.models.llama import LlamaModel, llama_attention


class Qwen3Model(LlamaModel):
    model_types = ("qwen3",)

    def make_attention(self, config: Any, prefix: str, index: int) -> nn.Module:
        head_dim, eps = head_dim_of(config), config.rms_norm_eps
        return llama_attention(
            config,
            prefix,
            qkv_bias=config.attention_bias,
            output_bias=config.attention_bias,
            window=window_of(config, index),
            qk_norm=QKNorm(f"{prefix}.q_norm", f"{prefix}.k_norm", head_dim, eps),
        )
