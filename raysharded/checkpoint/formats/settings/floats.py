"""transformers' settings for FP8 and MXFP4, which models' makers use too."""

from __future__ import annotations

from typing import Any

from raysharded.checkpoint.formats.schemes import MXFP4_SCHEME, MXFP8_SCHEME, NVFP4_SCHEME, Scheme
from raysharded.checkpoint.formats.settings.base import (
    Settings,
    UnsupportedError,
    block_size,
    not_converted,
)


def parse_fp8(stated: dict[str, Any], method: str) -> Settings:
    if (kind := str(stated.get("fmt", "e4m3")).lower()) not in ("e4m3", "e4m3fn", "float8_e4m3fn"):
        raise UnsupportedError("FP8 weights of the kind", kind)
    usual = MXFP8_SCHEME if method == "mxfp8" else Scheme("fp8", 8)
    if size := stated.get("weight_block_size"):
        usual = Scheme("fp8", 8, *block_size(size))
    rules = not_converted(stated)
    if stated.get("moe_quant_algo") == "NVFP4":
        rules.add_pattern(r".*\.experts\.", NVFP4_SCHEME)
    elif stated.get("expert_dtype") == "fp4":
        rules.add_pattern(r".*\.experts\.", MXFP4_SCHEME)
    for table in stated.get("modules_to_convert") or ():
        rules.add_pattern(f".*({table})", Scheme("fp8", 8))
    return Settings(*usual, rules, rounds_activations=True)


def parse_mxfp4(stated: dict[str, Any]) -> Settings:
    rules = not_converted(stated)
    rules.add_pattern(r"(?!.*\.experts\.)", None)  # It is for experts alone.
    return Settings(*MXFP4_SCHEME, rules)
