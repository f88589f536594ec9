"""What a checkpoint's JSON files say about its quantization. The tensors settle the rest."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any, NamedTuple

from raysharded.checkpoint.locate import read_json
from raysharded.errors import InputError

_FILES = ("quantize_config.json", "quant_config.json")
SUPPORTED = "GPTQ, AWQ, bitsandbytes, compressed-tensors, MXFP4 or dense weights"

_GPTQ_VERSIONS = {"gptq": 1, "gptq_v2": 2}
# The last two name kernels that convert the GEMM layout as it loads.
_AWQ_VERSIONS = ("gemm", "exllama", "ipex")


class Settings(NamedTuple):
    method: str | None = None
    """`gptq`, `early gptq`, `awq`, `compressed-tensors`, `mxfp4`, `nf4`, `fp4` or `int8`."""
    bits: int = 4
    group_size: int | None = None
    """-1 means one group per row."""
    act_order: bool = False
    gptq_version: int | None = None
    asymmetric: bool = False
    """Whether every linear must have zero points."""
    where: str = ""
    """The files that say so."""
    symmetric: bool = False
    """GPTQ's `sym`, for the model or for any of its linears."""
    gptqmodel: tuple[int, ...] | None = None
    """The release of GPTQModel that wrote the weights, if one did."""


def read_settings(folder: Path, config: dict[str, Any]) -> Settings:
    """`config` is the folder's config.json."""
    paths = [path for name in _FILES if (path := folder / name).is_file()]
    sources = {path: read_json(path) for path in paths}
    inner = config.get("quantization_config") or config.get("compression_config")
    if isinstance(inner, dict):
        sources[folder / "config.json"] = inner
    pairs = [(k, v) for stated in sources.values() for k, v in stated.items() if v is not None]
    if not pairs:
        return Settings()
    where = " with ".join(map(str, reversed(sources)))
    kinds = {str(value).lower() for key, value in pairs if key in ("checkpoint_format", "format")}
    if kinds >= _GPTQ_VERSIONS.keys():
        raise InputError(
            f"{where} names both gptq and gptq_v2 as the format. Remove the wrong one."
        )
    try:
        return _parse(dict(pairs))._replace(where=where)
    except _UnsupportedError as error:
        raise InputError(f"{where} has {error}, which is not supported. Use {SUPPORTED}.") from None
    except (TypeError, ValueError, AttributeError, LookupError) as error:
        raise InputError(f"{where} has malformed quantization settings: {error!r}.") from None


class _UnsupportedError(Exception):
    def __init__(self, name: str, value: object) -> None:
        super().__init__(f"{name} {value!r:.80}")


def _parse(stated: dict[str, Any]) -> Settings:
    if "w_bit" in stated:
        implied = "awq"
    else:
        implied = "bitsandbytes" if stated.keys() & {"load_in_4bit", "load_in_8bit"} else "gptq"
    method = str(stated.get("quant_method", implied)).lower()
    if method == "compressed-tensors":
        return _compressed_tensors(stated)
    if method == "mxfp4":
        return Settings("mxfp4", group_size=32)
    if method.startswith("bitsandbytes"):
        if stated.get("load_in_8bit"):
            return Settings("int8", bits=8)
        return Settings("nf4" if stated.get("bnb_4bit_quant_type") == "nf4" else "fp4")

    if method not in ("gptq", "awq"):
        raise _UnsupportedError("quant_method", method)
    bits = int(stated.get("bits", stated.get("w_bit", 4)))
    size = int(stated.get("group_size", stated.get("q_group_size", 0))) or None
    if bits not in ((4,) if method == "awq" else (2, 3, 4, 8)):
        raise _UnsupportedError(f"{method} with bits", bits)
    if method == "awq":
        if (version := str(stated.get("version", "gemm")).lower()) not in _AWQ_VERSIONS:
            raise _UnsupportedError("the AWQ version", version)
        return Settings("awq", bits, size)
    kind = "marlin" if stated.get("is_marlin_format") else None
    kind = kind or stated.get("checkpoint_format") or stated.get("format")
    if kind and str(kind).lower() not in _GPTQ_VERSIONS:
        raise _UnsupportedError("the checkpoint format", kind)
    for name in ("rotation", "adapter"):  # GPTQModel applies these on top of the weights.
        if stated.get(name):
            raise _UnsupportedError(name, stated[name])
    act_order = bool(stated.get("desc_act")) and not stated.get("static_groups")
    overrides = [each for each in (stated.get("dynamic") or {}).values() if isinstance(each, dict)]
    writer = re.search(r"gptqmodel:(\d+)\.(\d+)\.(\d+)", str(stated.get("meta")))
    return Settings(
        "gptq",
        bits,
        size,
        act_order,
        gptq_version=_GPTQ_VERSIONS.get(str(kind).lower()),
        symmetric=any(each.get("sym") is True for each in (stated, *overrides)),
        gptqmodel=tuple(map(int, writer.groups())) if writer else None,
    )


def _compressed_tensors(stated: dict[str, Any]) -> Settings:
    if stated.get("transform_config"):
        raise _UnsupportedError("transform_config", stated["transform_config"])
    if (sparsity := (stated.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        raise _UnsupportedError("the sparsity format", sparsity)
    groups = list(stated["config_groups"].values())
    for group in groups:
        weights = group["weights"]
        if (kind := group.get("format") or stated.get("format")) != "pack-quantized":
            raise _UnsupportedError("the compressed-tensors format", kind)
        for name in ("input_activations", "output_activations"):
            if group.get(name):
                raise _UnsupportedError(f"quantized {name}", group[name])
        for name, known in (("type", ("int",)), ("strategy", ("group", "channel"))):
            if (weights.get(name) or known[0]) not in known:
                raise _UnsupportedError(f"weights of {name}", weights[name])
        if weights["num_bits"] not in (2, 3, 4, 8):
            raise _UnsupportedError("num_bits", weights["num_bits"])
    first = groups[0]["weights"]
    return Settings(
        "compressed-tensors",
        first["num_bits"],
        int(first.get("group_size") or -1),
        act_order=first.get("actorder") in ("group", True),
        asymmetric=not any(group["weights"].get("symmetric", True) for group in groups),
    )
