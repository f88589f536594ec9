"""The sizes of a dense Llama-like model, for peers that run nothing else."""

from __future__ import annotations

from typing import NamedTuple, cast

from raysharded.layers.mlp import GatedMLP
from raysharded.layers.norm import RMSNorm
from raysharded.models.llama import LlamaLayer, LlamaModel
from raysharded.models.spec import ModelSpec


class LlamaShape(NamedTuple):
    num_layers: int
    hidden_size: int
    intermediate: int
    heads: int
    kv_heads: int
    head_dim: int
    vocab_size: int
    longest_context: int
    norm_eps: float


def llama_shape(spec: ModelSpec) -> LlamaShape | None:
    if not isinstance(model := spec.model, LlamaModel) or any(
        x.num_experts for x in spec.linears()
    ):
        return None
    mlp, attention = cast(GatedMLP, cast(LlamaLayer, model.layers["0"]).mlp), spec.paged_caches[0]
    return LlamaShape(
        num_layers=spec.num_layers,
        hidden_size=spec.hidden_size,
        intermediate=mlp.down_proj.spec.inputs,
        heads=attention.num_heads,
        kv_heads=attention.num_kv_heads,
        head_dim=attention.head_dim,
        vocab_size=spec.vocab_size,
        longest_context=spec.longest_context,
        norm_eps=cast(RMSNorm, model.norm).eps,
    )
