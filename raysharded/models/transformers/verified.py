"""The model types that `python -m tests.models.sweep` has passed."""

from __future__ import annotations

import transformers

RELEASE = "5.27"
_TYPES = """
phi3 gemma2 gemma4 gemma4_text cohere2 gpt2 opt mistral3 gpt_oss qwen3_5 nemotron_h qwen4_exp mamba
olmoe qwen3_5_moe llama glm4_moe falcon
"""
TYPES = frozenset(_TYPES.split())


def is_verified(model_type: str) -> bool:
    """Another release of transformers may have changed any model."""
    return model_type in TYPES and transformers.__version__.startswith(f"{RELEASE}.")
