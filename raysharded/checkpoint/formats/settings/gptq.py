"""The settings of GPTQ and AWQ."""

from __future__ import annotations

import re
from typing import Any

from raysharded.checkpoint.formats.schemes import Rules, Scheme
from raysharded.checkpoint.formats.settings.base import (
    ANY_HEAD,
    Settings,
    UnsupportedError,
    not_converted,
)

GPTQ_VERSIONS = {"gptq": 1, "gptq_v2": 2}
# The last two name kernels that convert the GEMM layout as it loads.
_AWQ_VERSIONS = ("gemm", "exllama", "ipex")


def _bits_and_group(stated: dict[str, Any], method: str) -> tuple[int, int | None]:
    bits = int(stated.get("bits", stated.get("w_bit", 4)))
    if bits not in ((4,) if method == "awq" else (2, 3, 4, 8)):
        raise UnsupportedError(f"{method} with bits", bits)
    return bits, int(stated.get("group_size", stated.get("q_group_size", 0))) or None


def parse_awq(stated: dict[str, Any]) -> Settings:
    if (version := str(stated.get("version", "gemm")).lower()) not in _AWQ_VERSIONS:
        raise UnsupportedError("the AWQ version", version)
    return Settings("awq", *_bits_and_group(stated, "awq"), rules=not_converted(stated))


def parse_gptq(stated: dict[str, Any]) -> Settings:
    kind = "marlin" if stated.get("is_marlin_format") else None
    kind = kind or stated.get("checkpoint_format") or stated.get("format")
    if kind and str(kind).lower() not in GPTQ_VERSIONS:
        raise UnsupportedError("the checkpoint format", kind)

    def scheme(own: dict[str, Any]) -> Scheme:
        bits, size = _bits_and_group(stated | own, "gptq")
        return Scheme("gptq", bits, size or -1)

    rules, dynamic = Rules(), stated.get("dynamic") or {}
    overrides = {key: own if isinstance(own, dict) else {} for key, own in dynamic.items()}
    for key, own in overrides.items():
        is_dense = key.startswith("-:") or own.get("bits") == 16
        if is_dense or own:  # An empty override does not make a head or an embedding packed.
            rules.add_pattern(re.sub("^[-+]:", "", key), None if is_dense else scheme(own))
    if stated.get("lm_head"):
        rules.add_pattern(ANY_HEAD, scheme({}))
    writer = re.search(r"gptqmodel:(\d+)\.(\d+)\.(\d+)", str(stated.get("meta")))
    return Settings(
        "gptq",
        *_bits_and_group(stated, "gptq"),
        rules=rules,
        act_order=bool(stated.get("desc_act")) and not stated.get("static_groups"),
        gptq_version=GPTQ_VERSIONS.get(str(kind).lower()),
        symmetric=any(each.get("sym") is True for each in (stated, *overrides.values())),
        gptqmodel=tuple(map(int, writer.groups())) if writer else None,
    )
