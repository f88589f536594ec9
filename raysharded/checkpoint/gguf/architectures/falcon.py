"""`falcon`."""

from __future__ import annotations

from typing import Any

from raysharded.checkpoint.gguf.architecture import Architecture, Permuted, Sources
from raysharded.checkpoint.gguf.rotary import read_divisors, rope_parameters
from raysharded.layers.row_orders import InterleavedQKV


class Falcon(Architecture):
    names = ("falcon",)
    model_types = ("falcon",)

    @classmethod
    def metadata_for(cls, config: Any) -> dict[str, int]:
        older = 1 if config.multi_query else config.num_attention_heads
        kv_heads = config.num_kv_heads if config.new_decoder_architecture else older
        return super().metadata_for(config) | {"attention.head_count_kv": kv_heads}

    def config(self) -> dict[str, Any]:
        meta = self.meta
        for key in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
            meta.choice(key, self.hidden_size // self.num_heads)
        return self.decoder_config() | {
            "model_type": "falcon",
            "new_decoder_architecture": True,  # With one norm and one KV head, it is also the old.
            "num_ln_in_parallel_attn": 2 if self.has("attn_norm_2.weight") else 1,
            "num_kv_heads": self._kv_heads,
            "ffn_hidden_size": meta.size("feed_forward_length"),
            "layer_norm_epsilon": meta.number("attention.layer_norm_epsilon"),
            "rope_parameters": rope_parameters(
                meta, read_divisors(self.header, self.head_dim // 2)
            ),
        }

    @property
    def _kv_heads(self) -> int:
        return self.meta.size("attention.head_count_kv", self.num_heads)

    def sources(self) -> Sources:
        by_kv_head = InterleavedQKV(self._kv_heads, self.head_dim)
        return {
            "word_embeddings": "token_embd",
            "ln_f": "output_norm",
            "lm_head": "output",
            "input_layernorm": "attn_norm",
            "ln_mlp": "attn_norm",
            "ln_attn": "attn_norm_2",
            "self_attention.query_key_value": Permuted("attn_qkv", rows=by_kv_head),
            "self_attention.dense": "attn_output",
            "mlp.dense_h_to_4h": "ffn_up",
            "mlp.dense_4h_to_h": "ffn_down",
        }
