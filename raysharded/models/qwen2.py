"""Qwen2: Llama with biases on queries, keys and values, and a window in some layers."""

from __future__ import annotations

from typing import Any

from torch import nn

from raysharded.models.config import window_of
from raysharded.models.llama import LlamaModel, llama_attention


class Qwen2Model(LlamaModel):
    model_types = ("qwen2",)

    def make_attention(self, config: Any, prefix: str, index: int) -> nn.Module:
        return llama_attention(config, prefix, qkv_bias=True, window=window_of(config, index))
