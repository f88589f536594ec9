"""`gemma4`."""

from __future__ import annotations

from typing import Any

from raysharded.checkpoint.gguf.architecture import MAX_HEAD_DIM, Architecture, Sources, mlp
from raysharded.checkpoint.gguf.header import Header
from raysharded.checkpoint.gguf.rotary import (
    DIVISORS,
    LONGEST_CONTEXT,
    base_of,
    read_divisors,
    rope_parameters,
)
from raysharded.errors import InputError

_STILL = 1e20
"""The converter divides a frequency by more than this where a pair does not rotate."""


class Gemma4(Architecture):
    names = ("gemma4",)
    model_types = ("gemma4", "gemma4_text")
    merged_by_default = ("ffn_gate_up_exps",)
    ignores_lora = ("per_layer_model_proj",)

    @classmethod
    def metadata_for(cls, config: Any) -> dict[str, int]:
        """Its head size is only known by layer."""
        return super().metadata_for(config.per_layer_config[config.num_hidden_layers - 1])

    def __init__(self, header: Header, name: str) -> None:
        super().__init__(header, name)
        most = self.num_layers - 1
        self._num_shared = self.meta.size("attention.shared_kv_layers", 0, least=0, most=most)
        self._num_owners = self.num_layers - self._num_shared

    def config(self) -> dict[str, Any]:
        meta, config = self.meta, self.decoder_config()
        windowed = meta.sizes("attention.sliding_window_pattern", self.num_layers, most=1)
        if windowed[-1]:  # transformers would change it.
            raise meta.refusal("attention.sliding_window_pattern", "the last layer must be full")
        head_dim = meta.size("attention.key_length_swa", most=MAX_HEAD_DIM)
        for key in ("attention.value_length", "rope.dimension_count"):
            meta.choice(key, self.head_dim)
            meta.choice(f"{key}_swa", head_dim)
        kv_heads = meta.sizes("attention.head_count_kv", self.num_layers)
        full, first = [layer for layer, x in enumerate(windowed) if not x], windowed.index(0)
        has_values = any(
            f"blk.{first}.attn_{x}.weight" in self.header.tensors for x in ("v", "qkv")
        )
        widths = meta.sizes("feed_forward_length", self.num_layers)
        per_layer_width = meta.size("embedding_length_per_layer_input", least=0)
        return (config | self._mixture_config()) | {
            "model_type": "gemma4_text",
            "layer_types": ["sliding_attention" if x else "full_attention" for x in windowed],
            "sliding_window": meta.size("attention.sliding_window", most=LONGEST_CONTEXT),
            "head_dim": head_dim,
            "num_key_value_heads": kv_heads[windowed.index(max(windowed))],
            "per_layer_config": {
                str(layer): {"head_dim": self.head_dim, "num_key_value_heads": kv_heads[layer]}
                for layer in full
            },
            "attention_k_eq_v": not has_values,
            "num_kv_shared_layers": self._num_shared,
            "intermediate_size": widths[0],
            "use_double_wide_mlp": widths[-1] != widths[0],
            "hidden_size_per_layer_input": per_layer_width,
            # The file states neither. An image takes the padding token's per-layer inputs, and
            # the models that have such inputs (E2B and E4B) read it causally.
            "pad_token_id": 0,
            "use_bidirectional_attention": None if per_layer_width else "vision",
            "vocab_size_per_layer_input": config["vocab_size"],
            "rms_norm_eps": meta.number("attention.layer_norm_rms_epsilon"),
            "final_logit_softcapping": meta.number("final_logit_softcapping", 30) or None,
            "rope_parameters": {
                "full_attention": self._full_rotary(),
                "sliding_attention": {
                    "rope_type": "default",
                    "rope_theta": base_of(meta, "rope.freq_base_swa"),
                },
            },
        }

    def _full_rotary(self) -> dict[str, Any]:
        parameters, pairs = rope_parameters(self.meta), self.head_dim // 2
        if parameters["rope_type"] != "default":
            raise self.meta.refusal("rope.scaling.factor", "Gemma 4 is supported without one")
        if not (divisors := read_divisors(self.header, pairs)):
            raise self.lacks(DIVISORS)
        rotating = divisors.count(1)
        if any(each < _STILL for each in divisors[rotating:]):
            raise InputError(f"{DIVISORS} in {self.header.path} is not Gemma 4's scaling.")
        # transformers rounds the number of pairs down.
        share = rotating / pairs if pairs.bit_count() == 1 else min((rotating + 0.5) / pairs, 1)
        return parameters | {"rope_type": "proportional", "partial_rotary_factor": share}

    def _mixture_config(self) -> dict[str, Any]:
        if not self.has("ffn_gate_inp.weight"):
            return {}
        config = self.experts_config("num_experts", "moe_intermediate_size")
        config["top_k_experts"] = config.pop("num_experts_per_tok")
        return config | {"enable_moe_block": True}

    def sources(self) -> Sources:
        return super().sources() | {
            "post_attention_layernorm": "post_attention_norm",
            "pre_feedforward_layernorm": "ffn_norm",
            "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
            **{f"post_feedforward_layernorm{x}": f"post_ffw_norm{x}" for x in ("", "_1", "_2")},
            "layer_scalar": "layer_output_scale.weight",
            "router.proj": "ffn_gate_inp",
            "router.scale": "ffn_gate_inp.scale",
            "router.per_expert_scale": "ffn_down_exps.scale",
            **mlp("experts.{}", "_exps"),
            "embed_tokens_per_layer": "per_layer_token_embd",
            "per_layer_model_projection": "per_layer_model_proj",
            "per_layer_projection_norm": "per_layer_proj_norm",
            "per_layer_input_gate": "inp_gate",
            "per_layer_projection": "proj",
            "post_per_layer_input_norm": "post_norm",
        }

    def is_unused(self, layer: int | None, name: str) -> bool:
        shares = layer is not None and self._num_owners <= layer < self.num_layers
        is_kv = name.startswith(("attn_k.", "attn_v.", "attn_k_norm."))
        return (shares and is_kv) or super().is_unused(layer, name)
