"""`llama`, which is also Mistral's and Mixtral's, and `mistral3`. No file has a sliding window."""

from __future__ import annotations

from typing import Any, ClassVar

from raysharded.checkpoint.gguf.architecture import Architecture, Permuted, Sources, mlp
from raysharded.checkpoint.gguf.views import Swapped

ATTENTION_BIASES = tuple(f"attn_{x}.bias" for x in ("q", "k", "v", "qkv", "output"))


class Llama(Architecture):
    names: ClassVar[tuple[str, ...]] = ("llama",)
    model_types: ClassVar[tuple[str, ...]] = ("llama", "mistral", "mixtral")

    def config(self) -> dict[str, Any]:
        if self.meta.size("expert_count", 0, least=0):
            experts = self.experts_config("num_local_experts", "intermediate_size")
            return self.llama_config() | experts | {"model_type": "mixtral", "sliding_window": None}
        return self.llama_config() | {
            "model_type": "llama",
            "intermediate_size": self.meta.size("feed_forward_length"),
            "attention_bias": self.has(*ATTENTION_BIASES),
            "mlp_bias": self.has("ffn_gate.bias", "ffn_up.bias", "ffn_down.bias"),
        }

    def sources(self) -> Sources:
        # The channels that rotate together are neighbours.
        in_halves = Swapped(self.head_dim // 2, 2)
        return super().sources() | {
            "self_attn.q_proj": Permuted("attn_q", rows=in_halves),
            "self_attn.k_proj": Permuted("attn_k", rows=in_halves),
            "block_sparse_moe.gate": "ffn_gate_inp",
            **mlp("block_sparse_moe.experts.{}", "_exps", ("w1", "w3", "w2")),
        }


class Mistral3(Llama):
    """The text model of Mistral Small 3.1 and 3.2, which earlier converters wrote as `llama`."""

    names = ("mistral3",)
    model_types = ("mistral3", "ministral3")

    def config(self) -> dict[str, Any]:
        for key in ("attention.temperature_scale", "rope.scaling.yarn_log_multiplier"):
            if self.meta.number(key, 0):
                why = "Ministral 3 and Devstral 2, which have it, run only from their safetensors"
                raise self.meta.refusal(key, why)
        return super().config()
