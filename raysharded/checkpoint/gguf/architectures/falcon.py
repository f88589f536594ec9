"""`falcon`."""

from __future__ import annotations

from functools import partial
from typing import Any

from raysharded.checkpoint.gguf.architecture import Architecture, Converted, Sources
from raysharded.checkpoint.gguf.rotary import read_divisors, rope_parameters
from raysharded.checkpoint.gguf.views import View
from raysharded.layers.row_orders import InterleavedQKV


class Falcon(Architecture):
    names = ("falcon",)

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
        by_kv_head = partial(View.reordered, order=InterleavedQKV(self._kv_heads, self.head_dim))
        return {
            "word_embeddings": "token_embd",
            "ln_f": "output_norm",
            "lm_head": "output",
            "input_layernorm": "attn_norm",
            "ln_mlp": "attn_norm",
            "ln_attn": "attn_norm_2",
            "self_attention.query_key_value": Converted("attn_qkv", undo=by_kv_head),
            "self_attention.dense": "attn_output",
            "mlp.dense_h_to_4h": "ffn_up",
            "mlp.dense_4h_to_h": "ffn_down",
        }
