"""AutoRound's settings."""

from __future__ import annotations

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
    Settings,
    UnsupportedError,
    block_size,
    refuse_additions,
    with_commonest,
)

_PACKINGS = re.compile(
    r"auto|(auto_round|auto_gptq|gptq|auto_awq|awq)"
    r"(:(auto_gptq|gptq|gptqmodel|auto_awq|awq|llm_compressor|fp8|fp8_static|exllamav2|tritonv2))*"
)


def parse_auto_round(stated: dict[str, Any]) -> Settings:
    """Early releases call the packing format `backend`."""
    packing = str(stated.get("packing_format") or stated.get("backend") or "auto")
    rounds_activations = int(stated.get("act_bits", 16)) < 16
    if packing == "auto_round:fake":  # Rounded, but stored dense.
        return Settings(rounds_activations=rounds_activations)
    if not _PACKINGS.fullmatch(packing):
        raise UnsupportedError("the packing format", packing)

    def scheme(changes: dict[str, Any]) -> Scheme | None:
        refuse_additions(changes)
        own = stated | {key: value for key, value in changes.items() if value is not None}
        bits, kind, size = int(own["bits"]), own.get("data_type", "int"), own.get("group_size", -1)
        if bits >= 16:
            return None
        if kind in ("int", "int_sym", "int_asym") and 2 <= bits <= 8:
            return Scheme("awq" if "awq" in packing else "gptq", bits, int(size))
        if re.fullmatch(r"(block_)?fp(8|8_sym|8_e4m3)?", kind) and bits == 8:
            return (
                Scheme("fp8", 8, *block_size(size)) if isinstance(size, list) else Scheme("fp8", 8)
            )
        if re.fullmatch(r"mx_fp(4|8|4e2m1|8e4m3)?(_rceil)?", kind) and bits in (4, 8):
            return MXFP4_SCHEME if bits == 4 else MXFP8_SCHEME
        if re.fullmatch(r"nv_fp4?(_with_static_gs)?", kind) and bits == 4:
            return NVFP4_SCHEME._replace(group_size=int(size))
        raise UnsupportedError(f"{bits}-bit weights of data_type", kind)

    rules, overrides = Rules(), stated.get("extra_config") or {}
    for key, own in overrides.items():
        if re.fullmatch(r"lm_head|[\w.]+\.\d+\.[\w.]+", key):
            rules.add_module(key, scheme(own))
        else:
            rules.add_pattern(f".*({key.removeprefix('.*')})", scheme(own))
    if (usual := scheme({})) is None:
        settings = with_commonest(rules, [*filter(None, map(scheme, overrides.values()))])
    else:
        settings = Settings(*usual, rules)
    is_unshifted = not re.search(r"^auto$|gptq(?!model)|awq", packing)
    return settings._replace(
        gptq_version=2 if is_unshifted else 1,
        symmetric=any(each.get("sym") is True for each in (stated, *overrides.values())),
        rounds_activations=rounds_activations,
    )
