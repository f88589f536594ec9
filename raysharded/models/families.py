"""What each model family calls its tensors. Linears listed together can run as one matmul."""

from __future__ import annotations

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class MlpNames:
    up: tuple[str, ...]
    """Gate and up for gated SiLU, or one linear for GELU."""
    down: str


@dataclass(frozen=True)
class Family:
    embedding: str = "model.embed_tokens"
    final_norm: str = "model.norm"
    head: str = "lm_head"
    layer: str = "model.layers"
    norms: tuple[str, ...] = ("input_layernorm", "post_attention_layernorm")
    """Before attention, and before the MLP if that has its own."""
    layer_norm: bool = False
    """Otherwise norms are RMS norms."""
    parallel: bool = False
    """Whether the MLP reads the layer's input rather than the attention's result."""
    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    out: str = "self_attn.o_proj"
    head_norms: tuple[str, ...] = ()
    mlp: MlpNames = MlpNames(("mlp.gate_proj", "mlp.up_proj"), "mlp.down_proj")
    mixture: str = "mlp"
    """Holds the router, `gate`, and `experts.N`."""
    expert: MlpNames = MlpNames(("gate_proj", "up_proj"), "down_proj")


_LLAMA = Family()
_QWEN3 = Family(head_norms=("self_attn.q_norm", "self_attn.k_norm"))
_FALCON = Family(
    embedding="transformer.word_embeddings",
    final_norm="transformer.ln_f",
    layer="transformer.h",
    layer_norm=True,
    qkv=("self_attention.query_key_value",),
    out="self_attention.dense",
    mlp=MlpNames(("mlp.dense_h_to_4h",), "mlp.dense_4h_to_h"),
)
FALCON_7B = replace(_FALCON, parallel=True, norms=("input_layernorm",))
FALCON_40B = replace(_FALCON, parallel=True, norms=("ln_attn", "ln_mlp"))

FAMILIES = {
    "llama": _LLAMA,
    "mistral": _LLAMA,
    "mixtral": Family(mixture="block_sparse_moe", expert=MlpNames(("w1", "w3"), "w2")),
    "qwen2": _LLAMA,
    "qwen3": _QWEN3,
    "qwen3_moe": _QWEN3,
    "falcon": _FALCON,
}
