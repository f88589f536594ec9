"""`qwen4exp`."""

from __future__ import annotations

from typing import Any

import torch

from raysharded.checkpoint.gguf.architecture import MAX_HEAD_DIM, Permuted, Sources
from raysharded.checkpoint.gguf.architectures.qwen35 import Qwen35, Qwen35Moe, zero_centered
from raysharded.checkpoint.gguf.views import View

_TABLE = "per_layer_token_embd"
_MOST_HEADS, _LONGEST_NGRAM = 64, 16


def _hyper_connection(prefix: str, stored: str) -> Sources:
    return {
        f"{prefix}.hc_norm": zero_centered(f"{stored}_norm"),
        f"{prefix}.input_mix_weight_down": f"{stored}_down",
        f"{prefix}.input_mix_weight_up": f"{stored}_up",
        f"{prefix}.block_inject_weight": f"{stored}_inject",
    }


class Qwen4Exp(Qwen35Moe):
    names = ("qwen4exp",)
    model_types = ("qwen4_exp", "qwen4_exp_text")
    merged_by_default = (*Qwen35.merged_by_default, "hc_attn_down_inject", "hc_ffn_down_inject")

    @classmethod
    def metadata_for(cls, config: Any) -> dict[str, int]:
        own = {"attention.indexer.key_length": config.indexer_head_dim}
        return super().metadata_for(config) | own

    def config(self) -> dict[str, Any]:
        meta, config = self.meta, super().config()
        ratios = meta.sizes("attention.compress_ratios", self.num_layers)
        kinds = zip(ratios, config["layer_types"], strict=True)
        indexed = {ratio for ratio, kind in kinds if kind == "full_attention"}
        if len(indexed) != 1 or 0 in indexed:
            raise meta.refusal("attention.compress_ratios", "attention needs one in all its layers")
        return (config | self._ngram_config()) | {
            "model_type": "qwen4_exp_text",
            "output_gate_type": "sigmoid",
            "hc_count": meta.size("hyper_connection.count", most=_MOST_HEADS),
            "hc_lowrank": meta.size("hyper_connection.low_rank"),
            "indexer_n_heads": meta.size("attention.indexer.head_count"),
            "indexer_kv_heads": 1,
            "indexer_head_dim": meta.size("attention.indexer.key_length", most=MAX_HEAD_DIM),
            "indexer_budget": meta.size("attention.indexer.top_k"),
            "indexer_compress_ratio": indexed.pop(),
        }

    def _ngram_config(self) -> dict[str, Any]:
        meta = self.meta
        if "ple.layers" not in meta:
            return {}
        hashing = self._hashing()
        sizes = hashing["ngram_heads_vocab_sizes"]
        return {
            "ple_layer_ids": [meta.size("ple.layers", least=0, most=self.num_layers - 1) + 1],
            "ple_embed_dim": len(sizes) * meta.size("embedding_length_per_layer_input"),
            "ple_conv_kernel_size": meta.size("ple.conv_kernel"),
            "ngram_size": len(hashing["layer_multipliers"]),
            "heads_per_ngram": meta.size("ple.heads_per_ngram"),
            "eos_token_id": meta.size("ple.eos_token_id", least=0, most=2**31),
            # The sizes are the primes from the base on, and their sum is padded to the table's.
            "ngram_vocab_size_base": sizes[0],
            "make_ngram_vocab_size_divisible_by": self.shape_of(f"{_TABLE}.weight")[0],
        }

    def _hashing(self) -> dict[str, list[int]]:
        """The integer tensors, which the file has among its keys."""
        meta = self.meta
        longest = meta.size("ple.ngram_size", least=2, most=_LONGEST_NGRAM)
        hashes = (longest - 1) * meta.size("ple.heads_per_ngram", most=_MOST_HEADS)
        return {
            "layer_multipliers": meta.sizes("ple.layer_multipliers", longest, most=2**63 - 1),
            "ngram_heads_offsets": meta.sizes("ple.head_offsets", hashes, most=2**31),
            "ngram_heads_vocab_sizes": meta.sizes("ple.head_vocab_sizes", hashes, most=2**31),
        }

    def sources(self) -> Sources:
        hashing = self._hashing() if "ple.layers" in self.meta else {}
        key_rows = self.meta.size("attention.indexer.key_length", most=MAX_HEAD_DIM)
        return super().sources() | {
            **_hyper_connection("attn_hyper_connection", "hc_attn"),
            **_hyper_connection("mlp_hyper_connection", "hc_ffn"),
            **_hyper_connection("hyper_connection_mixer", "output_hc"),
            "self_attn.indexer.index_qk_proj": Permuted(
                "indexer.q_proj", "indexer.k_proj", last_rows=key_rows
            ),
            "self_attn.indexer.q_layernorm": zero_centered("indexer.q_norm"),
            "self_attn.indexer.k_layernorm": zero_centered("indexer.k_norm"),
            "ple.key_proj": "ple_key",
            "ple.value_proj": "ple_value",
            "ple.conv1d": "ple_conv1d",
            **{f"ple.norm_{x}": zero_centered(f"ple_norm_{x}") for x in ("key", "query", "conv")},
            "ple.ple_embedding.ngram_embedding": _TABLE,
            **{
                f"ple.ple_embedding.{name}": View.constant(x, torch.int64, self.header.path.name)
                for name, x in hashing.items()
            },
        }
