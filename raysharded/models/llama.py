"""Llama, on which several other families are small variations."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

from torch import Tensor, nn

from raysharded.layers.attention import QKNorm, RotaryAttention
from raysharded.layers.caches import Paged
from raysharded.layers.context import Angles, ForwardContext
from raysharded.layers.linear import Linear, linear
from raysharded.layers.mlp import GatedMLP
from raysharded.layers.norm import RMSNorm
from raysharded.layers.rotary import RotarySpec
from raysharded.layers.row_orders import PartialRotary
from raysharded.layers.weights import LinearSpec
from raysharded.models.config import head_dim_of
from raysharded.models.decoder import Decoder


def llama_attention(
    config: Any,
    prefix: str,
    *,
    qkv_bias: bool = False,
    output_bias: bool = False,
    window: int | None = None,
    qk_norm: QKNorm | None = None,
    order: PartialRotary | None = None,
) -> RotaryAttention:
    spec = Paged(
        config.num_attention_heads, config.num_key_value_heads, head_dim_of(config), window
    )
    queries, keys = spec.num_heads * spec.head_dim, spec.num_kv_heads * spec.head_dim
    names = (f"{prefix}.q_proj", f"{prefix}.k_proj", f"{prefix}.v_proj")
    qkv = LinearSpec(names, (queries, keys, keys), config.hidden_size, qkv_bias)
    qkv_proj = Linear(replace(qkv, row_orders=(order, order, None)) if order else qkv)
    o_proj = linear(f"{prefix}.o_proj", config.hidden_size, queries, output_bias)
    return RotaryAttention(spec, qkv_proj, o_proj, qk_norm)


class LlamaLayer(nn.Module):
    def __init__(self, config: Any, prefix: str, self_attn: nn.Module, mlp: nn.Module) -> None:
        super().__init__()
        norm = partial(RMSNorm, size=config.hidden_size, eps=config.rms_norm_eps)
        self.input_layernorm = norm(f"{prefix}.input_layernorm")
        self.self_attn = self_attn
        self.post_attention_layernorm = norm(f"{prefix}.post_attention_layernorm")
        self.mlp = mlp

    def forward(
        self, x: Tensor, residual: Tensor | None, angles: Angles, ctx: ForwardContext
    ) -> tuple[Tensor, Tensor | None]:
        x, residual = self.input_layernorm(x, residual, ctx)
        x = self.self_attn(x, angles, ctx)
        x, residual = self.post_attention_layernorm(x, residual, ctx)
        return self.mlp(x, ctx), residual


class LlamaModel(Decoder):
    model_types: ClassVar[tuple[str, ...]] = ("llama",)
    required_sizes = (*Decoder.required_sizes, "intermediate_size")

    @classmethod
    def supports(cls, raw: dict[str, Any]) -> bool:
        return raw.get("hidden_act", "silu") in ("silu", "swish")

    def __init__(self, config: Any) -> None:
        make_layer = partial(self.make_layer, config)
        norm = RMSNorm("model.norm", config.hidden_size, config.rms_norm_eps)
        super().__init__(config, "model.embed_tokens", make_layer, norm, self.make_rotary(config))

    def make_layer(self, config: Any, index: int) -> LlamaLayer:
        prefix = f"model.layers.{index}"
        self_attn = self.make_attention(config, f"{prefix}.self_attn", index)
        return LlamaLayer(config, prefix, self_attn, self.make_mlp(config, prefix, index))

    def make_rotary(self, config: Any) -> RotarySpec | None:
        """None for one that covers the whole head."""
        return None

    def make_attention(self, config: Any, prefix: str, index: int) -> nn.Module:
        bias = config.attention_bias
        return llama_attention(config, prefix, qkv_bias=bias, output_bias=bias)

    def make_mlp(self, config: Any, layer: str, index: int) -> nn.Module:
        bias = config.model_type == "llama" and config.mlp_bias
        return GatedMLP(f"{layer}.mlp", config.hidden_size, config.intermediate_size, bias)
