"""`gpt-oss`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from raysharded.checkpoint.gguf.architecture import Architecture, Converted, Permuted, Sources
from raysharded.checkpoint.gguf.rotary import LONGEST_CONTEXT
from raysharded.checkpoint.gguf.views import ShapeError, View, computed
from raysharded.models.gpt_oss import Alternating


def _alternate_columns(gate: View, up: View) -> View:
    if gate.shape != up.shape:
        raise ShapeError
    return computed(_pairs, gate, up, shape=(*gate.shape[:-1], 2 * gate.shape[-1]))


def _pairs(gate: Tensor, up: Tensor) -> Tensor:
    return torch.stack((gate, up), -1)


class GptOss(Architecture):
    names = ("gpt-oss",)
    model_types = ("gpt_oss",)

    def config(self) -> dict[str, Any]:
        meta, config, pattern = self.meta, self.llama_config(), "attention.sliding_window_pattern"
        rotary = config["rope_parameters"]
        meta.choice("rope.freq_base_swa", rotary["rope_theta"])
        if rotary["rope_type"] == "yarn":
            rotary.setdefault("truncate", False)  # As it was trained. Older files lack the key.
        windowed = self.layer_flags(pattern, 2 if meta.is_array(pattern) else meta.size(pattern, 2))
        return config | {
            "model_type": "gpt_oss",
            "sliding_window": meta.size("attention.sliding_window", most=LONGEST_CONTEXT),
            "layer_types": ["sliding_attention" if x else "full_attention" for x in windowed],
            **self.experts_config("num_local_experts", "intermediate_size"),
        }

    def sources(self) -> Sources:
        return super().sources() | {
            "post_attention_layernorm": "post_attention_norm",
            "self_attn.sinks": "attn_sinks.weight",
            "mlp.router": "ffn_gate_inp",
            "mlp.experts.{}.gate_up_proj": Permuted(
                "ffn_gate_exps", "ffn_up_exps", rows=Alternating()
            ),
            "mlp.experts.gate_up_proj_bias": Converted(
                "ffn_gate_exps.bias", "ffn_up_exps.bias", undo=_alternate_columns
            ),
            "mlp.experts.down_proj_bias": "ffn_down_exps.bias",
        }
