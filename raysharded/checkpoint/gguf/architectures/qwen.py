"""`qwen2`, `qwen3` and `qwen3moe`. The files keep no sliding window."""

from __future__ import annotations

from typing import Any

from raysharded.checkpoint.gguf.architecture import Architecture
from raysharded.checkpoint.gguf.architectures.llama import ATTENTION_BIASES


class Qwen2(Architecture):
    names = ("qwen2",)
    model_types = ("qwen2",)

    def config(self) -> dict[str, Any]:
        width = self.meta.size("feed_forward_length")
        return self.llama_config() | {"model_type": "qwen2", "intermediate_size": width}


class Qwen3(Architecture):
    names = ("qwen3",)
    model_types = ("qwen3",)

    def config(self) -> dict[str, Any]:
        return self.llama_config() | {
            "model_type": "qwen3",
            "intermediate_size": self.meta.size("feed_forward_length"),
            "attention_bias": self.has(*ATTENTION_BIASES),
        }


class Qwen3Moe(Architecture):
    names = ("qwen3moe",)
    model_types = ("qwen3_moe",)

    def config(self) -> dict[str, Any]:
        experts = self.experts_config("num_experts", "moe_intermediate_size")
        return (self.llama_config() | experts) | {
            "model_type": "qwen3_moe",
            "intermediate_size": experts["moe_intermediate_size"],  # No layer is dense.
            "attention_bias": self.has(*ATTENTION_BIASES),
            "norm_topk_prob": True,
        }
