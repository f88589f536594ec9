"""Mistral: Llama without biases, and with a sliding window."""

from __future__ import annotations

from typing import Any

from torch import nn

from raysharded.models.config import window_of
from raysharded.models.llama import LlamaModel, llama_attention


class MistralModel(LlamaModel):
    model_types = ("mistral",)

    def make_attention(self, config: Any, prefix: str, index: int) -> nn.Module:
        return llama_attention(config, prefix, window=window_of(config, index))
