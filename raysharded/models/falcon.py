"""Falcon: layer norms, GELU, one linear for queries, keys and values, and mostly an MLP that runs
beside the attention."""

from __future__ import annotations

from functools import partial
from typing import Any

from torch import Tensor, nn

from raysharded.layers.attention import RotaryAttention
from raysharded.layers.caches import Paged
from raysharded.layers.context import Angles, ForwardContext
from raysharded.layers.linear import Linear, linear
from raysharded.layers.mlp import GeluMLP
from raysharded.layers.norm import LayerNorm
from raysharded.layers.row_orders import InterleavedQKV
from raysharded.layers.weights import LinearSpec
from raysharded.models.config import head_dim_of
from raysharded.models.decoder import Decoder


def _attention(config: Any, prefix: str) -> RotaryAttention:
    heads, head_dim, hidden_size = (
        config.num_attention_heads,
        head_dim_of(config),
        config.hidden_size,
    )
    if config.new_decoder_architecture:
        kv_heads = config.num_kv_heads
    else:
        kv_heads = 1 if config.multi_query else heads
    qkv = LinearSpec(
        names=(f"{prefix}.query_key_value",),
        parts=((heads + 2 * kv_heads) * head_dim,),
        inputs=hidden_size,
        bias=bool(config.bias),
        row_orders=(InterleavedQKV(kv_heads, head_dim),),
    )
    dense = linear(f"{prefix}.dense", hidden_size, heads * head_dim, qkv.bias)
    return RotaryAttention(Paged(heads, kv_heads, head_dim), Linear(qkv), dense)


class FalconLayer(nn.Module):
    def __init__(self, config: Any, index: int) -> None:
        super().__init__()
        prefix, hidden_size = f"transformer.h.{index}", config.hidden_size
        self._parallel = config.new_decoder_architecture or config.parallel_attn
        if not self._parallel:
            names = ["input_layernorm", "post_attention_layernorm"]
        elif config.new_decoder_architecture and config.num_ln_in_parallel_attn != 1:
            names = ["ln_attn", "ln_mlp"]
        else:
            names = ["input_layernorm"]
        norms = [LayerNorm(f"{prefix}.{n}", hidden_size, config.layer_norm_epsilon) for n in names]
        self.ln_attn, self.ln_mlp = norms[0], norms[1] if len(norms) > 1 else None
        self.self_attention = _attention(config, f"{prefix}.self_attention")
        width, bias = config.ffn_hidden_size, bool(config.bias)
        self.mlp = GeluMLP(
            f"{prefix}.mlp",
            linear(f"{prefix}.mlp.dense_h_to_4h", width, hidden_size, bias),
            linear(f"{prefix}.mlp.dense_4h_to_h", hidden_size, width, bias),
        )

    def forward(
        self, x: Tensor, residual: Tensor | None, angles: Angles, ctx: ForwardContext
    ) -> tuple[Tensor, Tensor | None]:
        x, residual = self.ln_attn(x, residual, ctx)
        attended = self.self_attention(x, angles, ctx)
        if self._parallel:
            if self.ln_mlp:
                x, residual = self.ln_mlp(residual, None, ctx)
            residual = attended + residual
        else:
            assert self.ln_mlp is not None
            x, residual = self.ln_mlp(attended, residual, ctx)
        del attended  # The MLP needs the room.
        return self.mlp(x, ctx), residual


class FalconModel(Decoder):
    model_types = ("falcon",)

    @classmethod
    def supports(cls, raw: dict[str, Any]) -> bool:
        return raw.get("activation", "gelu") == "gelu" and not raw.get("alibi")

    def __init__(self, config: Any) -> None:
        norm = LayerNorm("transformer.ln_f", config.hidden_size, config.layer_norm_epsilon)
        super().__init__(config, "transformer.word_embeddings", partial(FalconLayer, config), norm)
