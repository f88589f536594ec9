"""The settings of compressed-tensors, which llm-compressor writes."""

from __future__ import annotations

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
    block_size,
    with_commonest,
)

_FLOATS = {
    "nvfp4-pack-quantized": NVFP4_SCHEME,
    "mxfp4-pack-quantized": MXFP4_SCHEME,
    "mxfp8-quantized": MXFP8_SCHEME,
}
_BYTES = ("naive-quantized", "int-quantized", "float-quantized")


def parse_compressed_tensors(stated: dict[str, Any]) -> Settings:
    if (sparsity := (stated.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        raise UnsupportedError("the sparsity format", sparsity)
    groups = [*(stated.get("config_groups") or {}).values()]
    rules, schemes, integers = Rules(), [], []
    by_class: dict[str, Scheme] = {}

    def add(target: str, scheme: Scheme | None) -> None:
        if target.startswith("re:"):
            rules.add_pattern(target.removeprefix("re:"), scheme)
        else:
            rules.names.setdefault(target, scheme)

    for target in stated.get("ignore") or ():
        add(target, None)
    for group in (group for group in groups if group.get("weights")):
        scheme = _group_scheme(group["weights"], group.get("format") or stated.get("format"))
        if scheme.method == "compressed-tensors":
            integers.append(group["weights"])
        for target in group.get("targets") or ["Linear"]:
            schemes.append(scheme)
            if target[0].isupper():
                by_class[target] = scheme
            else:
                add(target, scheme)
    if "Embedding" in by_class:
        rules.add_pattern(".*embed(?!_out)", by_class.pop("Embedding"))
    # Any other class is taken for one that holds linears.
    if usual := by_class.get("Linear") or next(iter(by_class.values()), None):
        rules.add_pattern(ANY_HEAD, usual)
    settings = Settings(*usual, rules) if usual else with_commonest(rules, schemes)
    rounded = (group.get(f"{side}_activations") for group in groups for side in ("input", "output"))
    return settings._replace(
        act_order={own.get("actorder") in ("group", True) for own in integers} == {True},
        asymmetric={bool(own.get("symmetric", True)) for own in integers} == {False},
        rounds_activations=any(rounded) or bool(stated.get("kv_cache_scheme")),
    )


def _group_scheme(weights: dict[str, Any], kind: str | None) -> Scheme:
    bits, number = int(weights["num_bits"]), weights.get("type") or "int"
    if kind == "mixed-precision":  # Its groups do not always name their own.
        kind = "pack-quantized" if number == "int" else "naive-quantized"
        if (number, bits) == ("float", 4):
            kind = f"{'nvfp4' if weights['group_size'] == 16 else 'mxfp4'}-pack-quantized"
    if kind in _FLOATS:
        return _FLOATS[kind]
    if kind != "pack-quantized" and kind not in _BYTES:
        raise UnsupportedError("the compressed-tensors format", kind)
    if number != "int" and (number != "float" or kind not in _BYTES):
        raise UnsupportedError(f"{kind} weights of type", number)
    if not (2 <= bits <= 8 if number == "int" else bits == 8):
        raise UnsupportedError(f"{number} weights with num_bits", bits)
    if (strategy := weights.get("strategy")) not in (None, "tensor", "channel", "group", "block"):
        raise UnsupportedError("weights of strategy", strategy)
    method, bits = "compressed-tensors" if number == "int" else "fp8", 8 if kind in _BYTES else bits
    if block := weights.get("block_structure"):
        return Scheme(
            method, bits, *block_size(block.split("x") if isinstance(block, str) else block)
        )
    return Scheme(method, bits, int(weights.get("group_size") or -1))
