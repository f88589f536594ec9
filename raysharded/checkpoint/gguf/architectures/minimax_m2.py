"""`minimax-m2`."""

from __future__ import annotations

from typing import Any

from raysharded.checkpoint.gguf.architecture import Architecture, Sources, mlp
from raysharded.checkpoint.gguf.architectures.glm4moe import CORRECTION_BIAS, require_sigmoid


class MiniMaxM2(Architecture):
    names = ("minimax-m2",)
    model_types = ("minimax_m2",)

    def config(self) -> dict[str, Any]:
        require_sigmoid(self)
        experts = self.experts_config("num_local_experts", "intermediate_size")
        return self.llama_config(partial_rotary=True) | experts | {"model_type": "minimax_m2"}

    def sources(self) -> Sources:
        return super().sources() | {
            "block_sparse_moe.gate": "ffn_gate_inp",
            "block_sparse_moe.e_score_correction_bias": CORRECTION_BIAS,
            **mlp("block_sparse_moe.experts.{}", "_exps", ("w1", "w3", "w2")),
        }
