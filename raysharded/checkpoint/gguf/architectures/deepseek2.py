"""`deepseek2`, as far as it is DeepSeek-V3's or GLM-4.7-Flash's."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from raysharded.checkpoint.gguf.architecture import MAX_HEAD_DIM, Converted, Sources
from raysharded.checkpoint.gguf.architectures.glm4moe import DeepseekMoe
from raysharded.checkpoint.gguf.rotary import read_divisors, rope_parameters
from raysharded.checkpoint.gguf.views import ShapeError, View, computed


def _kv_b_proj(keys: View, values: View) -> View:
    """Both are by head. The keys are transposed, so their blocks run along the outputs, and the
    result has to be dense."""
    if len(keys.shape) != 3 or len(values.shape) != 3 or keys.shape[:2] != values.shape[::2]:
        raise ShapeError
    heads, rank, nope_dim = keys.shape
    return computed(_by_head, keys, values, shape=(heads * (nope_dim + values.shape[1]), rank))


def _by_head(keys: Tensor, values: Tensor) -> Tensor:
    return torch.cat((keys.mT, values), 1)


class Deepseek2(DeepseekMoe):
    names = ("deepseek2",)
    model_types = ("deepseek_v3", "glm4_moe_lite")
    ignores_lora = ("attn_q", "attn_q_a", "attn_q_b", "attn_kv_a_mqa", "output")

    @property
    def _is_split(self) -> bool:
        """Older files have `kv_b_proj` whole, and its sizes under the plain keys."""
        return "attention.key_length_mla" in self.meta

    def config(self) -> dict[str, Any]:
        meta, suffix = self.meta, "_mla" if self._is_split else ""
        meta.choice("attention.temperature_scale", 0)
        key_dim = meta.size(f"attention.key_length{suffix}", most=MAX_HEAD_DIM)
        rope_dim = meta.size("rope.dimension_count", least=2, most=key_dim - 1)
        rotary = rope_parameters(meta, read_divisors(self.header, rope_dim // 2))
        mscale = 10 * meta.number("rope.scaling.yarn_log_multiplier", 0)
        if mscale and rotary["rope_type"] == "yarn":
            rotary |= {"mscale": mscale, "mscale_all_dim": mscale}
        return (self.decoder_config() | self.mixture_config()) | {
            "model_type": "deepseek_v3",
            "num_key_value_heads": self.num_heads,
            "q_lora_rank": meta.size("attention.q_lora_rank", 0, least=0) or None,
            "kv_lora_rank": meta.size("attention.kv_lora_rank", most=MAX_HEAD_DIM),
            "qk_nope_head_dim": key_dim - rope_dim,
            "qk_rope_head_dim": rope_dim,
            "v_head_dim": meta.size(f"attention.value_length{suffix}", most=MAX_HEAD_DIM),
            "rms_norm_eps": meta.number("attention.layer_norm_rms_epsilon"),
            "rope_parameters": rotary,
            "rope_interleave": True,
        }

    def sources(self) -> Sources:
        split = Converted("attn_k_b", "attn_v_b", undo=_kv_b_proj)
        return super().sources() | {
            "self_attn.q_a_proj": "attn_q_a",
            "self_attn.q_a_layernorm": "attn_q_a_norm",
            "self_attn.q_b_proj": "attn_q_b",
            "self_attn.kv_a_proj_with_mqa": "attn_kv_a_mqa",
            "self_attn.kv_a_layernorm": "attn_kv_a_norm",
            "self_attn.kv_b_proj": split
            if self._is_split
            else Converted("attn_kv_b", undo=View.dense),
        }

    def is_unused(self, layer: int | None, name: str) -> bool:
        """Some files have both forms of `kv_b_proj`."""
        is_copy = name in ("attn_kv_b.weight", "attn_k_b.weight", "attn_v_b.weight")
        return is_copy or super().is_unused(layer, name)
