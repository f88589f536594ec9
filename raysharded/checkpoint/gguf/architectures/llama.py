"""`llama`, which is also Mistral's and Mixtral's. The files keep no sliding window."""

from __future__ import annotations

from functools import partial
from typing import Any

from raysharded.checkpoint.gguf.architecture import Architecture, Source, Sources, mlp
from raysharded.checkpoint.gguf.views import Swapped, View

ATTENTION_BIASES = tuple(f"attn_{x}.bias" for x in ("q", "k", "v", "qkv", "output"))


class Llama(Architecture):
    names = ("llama",)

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
        in_halves = partial(View.reordered, order=Swapped(self.head_dim // 2, 2))
        return super().sources() | {
            "self_attn.q_proj": Source("attn_q", undo=in_halves),
            "self_attn.k_proj": Source("attn_k", undo=in_halves),
            "block_sparse_moe.gate": "ffn_gate_inp",
            **mlp("block_sparse_moe.experts.{}", "_exps", ("w1", "w3", "w2")),
        }
