"""A model's shape, free of any checkpoint format."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Family:
    """What a model family calls its tensors. Linears listed together run as one matmul."""

    embedding: str
    final_norm: str
    head: str
    layer: str
    attention_norm: str
    mlp_norm: str
    linears: dict[str, tuple[str, ...]]


FAMILIES = {
    "llama": Family(
        embedding="model.embed_tokens",
        final_norm="model.norm",
        head="lm_head",
        layer="model.layers",
        attention_norm="input_layernorm",
        mlp_norm="post_attention_layernorm",
        linears={
            "qkv": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
            "out": ("self_attn.o_proj",),
            "gate_up": ("mlp.gate_proj", "mlp.up_proj"),
            "down": ("mlp.down_proj",),
        },
    ),
}


@dataclass(frozen=True)
class RotarySpec:
    frequencies: tuple[float, ...]
    amplitude: float = 1.0
    threshold: int = 0
    """Sequences longer than this use `long_frequencies` or `dynamic_factor`, where set."""
    long_frequencies: tuple[float, ...] | None = None
    dynamic_factor: float | None = None


@dataclass(frozen=True)
class LinearShape:
    inputs: int
    parts: tuple[int, ...]
    """Outputs of each of the checkpoint's linears that this one joins."""
    bias: bool

    @property
    def outputs(self) -> int:
        return sum(self.parts)


@dataclass(frozen=True)
class ModelSpec:
    family: Family
    layers: int
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_size: int
    vocabulary: int
    context: int
    norm_eps: float
    rotary: RotarySpec
    tied: bool
    attention_bias: bool
    mlp_bias: bool

    @property
    def linears(self) -> dict[str, LinearShape]:
        """The matmuls of one layer."""
        queries, keys = self.heads * self.head_size, self.kv_heads * self.head_size
        return {
            "qkv": LinearShape(self.hidden, (queries, keys, keys), self.attention_bias),
            "out": LinearShape(queries, (self.hidden,), self.attention_bias),
            "gate_up": LinearShape(self.hidden, (self.intermediate,) * 2, self.mlp_bias),
            "down": LinearShape(self.intermediate, (self.hidden,), self.mlp_bias),
        }
