"""GLM-4.7-Flash: DeepSeek-V3 with a list of which layers are mixtures."""

from __future__ import annotations

from typing import Any

from raysharded.models.deepseek_v3 import DeepseekV3Model


class Glm4MoeLiteModel(DeepseekV3Model):
    model_types = ("glm4_moe_lite",)

    def is_sparse(self, config: Any, index: int) -> bool:
        return bool(config.mlp_layer_types[index] == "sparse")
