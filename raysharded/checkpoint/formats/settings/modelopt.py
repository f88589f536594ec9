"""The settings of NVIDIA's ModelOpt, from config.json or from its own file."""

from __future__ import annotations

import fnmatch
import re
from typing import Any

from raysharded.checkpoint.formats.schemes import (
    MXFP4_SCHEME,
    MXFP8_SCHEME,
    NVFP4_SCHEME,
    Rules,
    Scheme,
)
from raysharded.checkpoint.formats.settings.base import (
    ANY_HEAD,
    Settings,
    UnsupportedError,
    with_commonest,
)

_ALGORITHMS = {
    **dict.fromkeys(("FP8", "FP8_PER_CHANNEL_PER_TOKEN"), Scheme("fp8", 8)),
    **dict.fromkeys(("FP8_PB_WO", "FP8_PB_REAL", "FP8_BLOCK_SCALES"), Scheme("fp8", 8, 128, 128)),
    "MXFP8": MXFP8_SCHEME,
    **dict.fromkeys(("NVFP4", "W4A16_NVFP4", "W4A8_NVFP4_FP8", "NVFP4_AWQ"), NVFP4_SCHEME),
    **dict.fromkeys(("MXFP4", "W4A16_MXFP4", "W4A8_MXFP4_FP8", "W4A8_MXFP4_MXFP8"), MXFP4_SCHEME),
    "W8A16": Scheme("compressed-tensors", 8),  # The tensors are those of `int-quantized`.
}


def is_modelopt(stated: dict[str, Any]) -> bool:
    implied = "modelopt" if stated.keys() & {"quant_algo", "quantization"} else ""
    return str(stated.get("quant_method", implied)).lower().startswith("modelopt")


def parse_modelopt(stated: dict[str, Any]) -> Settings:
    def scheme(own: dict[str, Any]) -> Scheme:
        if (found := _ALGORITHMS.get(str(own["quant_algo"]).upper())) is None:
            raise UnsupportedError("ModelOpt's quant_algo", own["quant_algo"])
        if found.group_size > 0 and (size := int(own.get("group_size") or 0)) > 0:
            return found._replace(group_size=size, block_rows=size if found.block_rows > 1 else 1)
        return found

    rules, excluded = Rules(), stated.get("exclude_modules", stated.get("ignore"))
    for glob in excluded or ():
        if "*" in glob:
            rules.add_pattern(fnmatch.translate(glob), None)
        else:
            rules.add_module(glob, None)
    layers = stated.get("quantized_layers") or {}
    if stated.get("quant_algo") in (None, "MIXED_PRECISION"):
        schemes = [*map(scheme, layers.values())]
        for name, own in zip(layers, schemes, strict=True):
            rules.add_module(name, own)
        settings = with_commonest(rules, schemes)
    else:
        if excluded is not None:  # Such a list names the head, if that is dense.
            rules.add_pattern(ANY_HEAD, scheme(stated))
        settings = Settings(*scheme(stated), rules)
    algorithms = (str(own.get("quant_algo") or "") for own in (stated, *layers.values()))
    rounds = any(re.fullmatch(r"(?!MIXED|.*A16|.*_WO).+", each) for each in algorithms)
    caches = stated.get("kv_cache_quant_algo") or stated.get("kv_cache_scheme")
    return settings._replace(rounds_activations=rounds or bool(caches))
