"""`qwen35` and `qwen35moe`."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

from torch import Tensor

from raysharded.checkpoint.gguf.architecture import (
    MAX_HEAD_DIM,
    Architecture,
    Converted,
    Permuted,
    Sources,
    mlp,
)
from raysharded.checkpoint.gguf.architectures.llama import ATTENTION_BIASES
from raysharded.checkpoint.gguf.header import Header
from raysharded.checkpoint.gguf.views import Swapped, computed

_SMALLEST_LOG = -200.0


def _less_one(gains: Tensor) -> Tensor:
    return gains - 1


def _log_of_negative(rates: Tensor) -> Tensor:
    return (-rates).log().clamp(min=_SMALLEST_LOG)  # A rate may have been rounded to 0.


def zero_centered(name: str) -> Converted:
    """The file has 1 + weight."""
    return Converted(name, undo=partial(computed, _less_one))


class Qwen35(Architecture):
    names: ClassVar[tuple[str, ...]] = ("qwen35",)
    model_types: ClassVar[tuple[str, ...]] = ("qwen3_5", "qwen3_5_text")
    merged_by_default: ClassVar[tuple[str, ...]] = ("attn_qkv_gate", "ssm_beta_alpha")

    @classmethod
    def metadata_for(cls, config: Any) -> dict[str, int]:
        return super().metadata_for(config) | {
            "ssm.group_count": config.linear_num_key_heads,
            "ssm.state_size": config.linear_key_head_dim,
            "ssm.time_step_rank": config.linear_num_value_heads,
            "ssm.inner_size": config.linear_num_value_heads * config.linear_value_head_dim,
        }

    def __init__(self, header: Header, name: str) -> None:
        super().__init__(header, name)
        meta = self.meta
        self._key_heads = meta.size("ssm.group_count")
        self._key_size = meta.size("ssm.state_size", most=MAX_HEAD_DIM)
        self._value_heads = meta.size("ssm.time_step_rank")
        self._value_size, rest = divmod(meta.size("ssm.inner_size"), self._value_heads)
        if rest:
            raise meta.refusal("ssm.inner_size", f"there are {self._value_heads} value heads")

    def config(self) -> dict[str, Any]:
        width = self.meta.size("feed_forward_length")
        return self.hybrid_config() | {"model_type": "qwen3_5_text", "intermediate_size": width}

    def hybrid_config(self) -> dict[str, Any]:
        period = self.meta.size("full_attention_interval", 4)
        recurrent = self.layer_flags("attention.recurrent_layers", period)
        config = self.llama_config(partial_rotary=True)
        if (sections := "rope.dimension_sections") in self.meta:
            config["rope_parameters"]["mrope_section"] = self.meta.sizes(sections, 3)
        return config | {
            "layer_types": ["linear_attention" if x else "full_attention" for x in recurrent],
            "attention_bias": self.has(*ATTENTION_BIASES),
            "linear_conv_kernel_dim": self.meta.size("ssm.conv_kernel"),
            "linear_num_key_heads": self._key_heads,
            "linear_key_head_dim": self._key_size,
            "linear_num_value_heads": self._value_heads,
            "linear_value_head_dim": self._value_size,
        }

    def sources(self) -> Sources:
        # The file has every key head's first value head, then every second one, and so on.
        heads = Swapped(self._value_heads // self._key_heads, self._key_heads)
        values = replace(heads, unit=self._value_size)
        qkv = replace(values, skip=2 * self._key_heads * self._key_size)
        return super().sources() | {
            "norm": zero_centered("output_norm"),
            "input_layernorm": zero_centered("attn_norm"),
            "post_attention_layernorm": zero_centered("post_attention_norm"),
            "self_attn.q_norm": zero_centered("attn_q_norm"),
            "self_attn.k_norm": zero_centered("attn_k_norm"),
            "linear_attn.in_proj_qkv": Permuted("attn_qkv", rows=qkv),
            "linear_attn.in_proj_z": Permuted("attn_gate", rows=values),
            "linear_attn.in_proj_b": Permuted("ssm_beta", rows=heads),
            "linear_attn.in_proj_a": Permuted("ssm_alpha", rows=heads),
            "linear_attn.conv1d": Permuted("ssm_conv1d", rows=qkv),
            "linear_attn.dt_bias": Permuted("ssm_dt.bias", rows=heads),
            "linear_attn.A_log": Converted(
                "ssm_a", undo=lambda view: computed(_log_of_negative, view).reordered(heads)
            ),
            "linear_attn.norm": "ssm_norm",
            "linear_attn.out_proj": Permuted("ssm_out", columns=values),
            **mlp("mlp.shared_expert", "_shexp"),
            "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
            "mtp.fc": "nextn.eh_proj",
            "mtp.pre_fc_norm_embedding": zero_centered("nextn.enorm"),
            "mtp.pre_fc_norm_hidden": zero_centered("nextn.hnorm"),
            "mtp.norm": zero_centered("nextn.shared_head_norm"),
        }


class Qwen35Moe(Qwen35):
    names: ClassVar[tuple[str, ...]] = ("qwen35moe",)
    model_types: ClassVar[tuple[str, ...]] = ("qwen3_5_moe", "qwen3_5_moe_text")
    merged_by_default: ClassVar[tuple[str, ...]] = ()

    def config(self) -> dict[str, Any]:
        shared = "expert_shared_feed_forward_length"
        shared = shared if shared in self.meta else "feed_forward_length"
        return self.hybrid_config() | {
            "model_type": "qwen3_5_moe_text",
            "shared_expert_intermediate_size": self.meta.size(shared),
            **self.experts_config("num_experts", "moe_intermediate_size"),
        }
