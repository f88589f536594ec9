"""What a checkpoint's JSON files say about its quantization. The tensors settle the rest."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from raysharded.checkpoint.formats.settings.auto_round import parse_auto_round
from raysharded.checkpoint.formats.settings.base import Settings, UnsupportedError, refuse_additions
from raysharded.checkpoint.formats.settings.compressed_tensors import parse_compressed_tensors
from raysharded.checkpoint.formats.settings.floats import parse_fp8, parse_mxfp4
from raysharded.checkpoint.formats.settings.gptq import GPTQ_VERSIONS, parse_awq, parse_gptq
from raysharded.checkpoint.formats.settings.modelopt import is_modelopt, parse_modelopt
from raysharded.checkpoint.locate import read_json
from raysharded.errors import InputError

__all__ = ["SUPPORTED", "Settings", "read_settings"]

_FILES = ("quantize_config.json", "quant_config.json")
_MODELOPT_FILE = "hf_quant_config.json"
SUPPORTED = (
    "GPTQ, AWQ, AutoRound, bitsandbytes, compressed-tensors, FP8, NVFP4, MXFP4 or dense weights"
)


def read_settings(folder: Path, config: dict[str, Any]) -> Settings:
    """`config` is the folder's config.json."""
    sources = _sources(folder, config)
    pairs = [(k, v) for stated in sources.values() for k, v in stated.items() if v is not None]
    if not pairs:
        return Settings()
    where = " with ".join(map(str, reversed(sources)))
    kinds = {str(value).lower() for key, value in pairs if key in ("checkpoint_format", "format")}
    if kinds >= GPTQ_VERSIONS.keys():
        raise InputError(
            f"{where} names both gptq and gptq_v2 as the format. Remove the wrong one."
        )
    try:
        return _parse(dict(pairs))._replace(where=where)
    except UnsupportedError as error:
        raise InputError(f"{where} has {error}, which is not supported. Use {SUPPORTED}.") from None
    except (TypeError, ValueError, AttributeError, LookupError, OverflowError) as error:
        raise InputError(f"{where} has malformed quantization settings: {error!r}.") from None


def _sources(folder: Path, config: dict[str, Any]) -> dict[Path, dict[str, Any]]:
    """A model that was quantized again may keep its first settings, in ModelOpt's file or in
    `text_config`. So each of those counts only where nothing before it says otherwise."""
    sources = {path: read_json(path) for name in _FILES if (path := folder / name).is_file()}
    inner = config.get("quantization_config") or config.get("compression_config")
    has_modelopt_file = (modelopt_file := folder / _MODELOPT_FILE).is_file()
    if not (inner or has_modelopt_file) and isinstance(text := config.get("text_config"), dict):
        inner = text.get("quantization_config")
    if inner and isinstance(inner, dict):
        # DeepSeek-V4 states it beside its other settings.
        sources[folder / "config.json"] = {"expert_dtype": config.get("expert_dtype")} | inner
    if has_modelopt_file and all(map(is_modelopt, sources.values())):
        sources[modelopt_file] = read_json(modelopt_file)
    return sources


def _parse(stated: dict[str, Any]) -> Settings:
    refuse_additions(stated)
    if is_modelopt(stated):
        return parse_modelopt(stated | stated.get("quantization", {}))
    if "w_bit" in stated:
        implied = "awq"
    else:
        implied = "bitsandbytes" if stated.keys() & {"load_in_4bit", "load_in_8bit"} else "gptq"
    match method := str(stated.get("quant_method", implied)).lower():
        case "gptq":
            return parse_gptq(stated)
        case "awq":
            return parse_awq(stated)
        case "auto-round" | "auto_round" | "intel/auto-round":
            return parse_auto_round(stated)
        case "compressed-tensors":
            return parse_compressed_tensors(stated)
        case "fp8" | "fbgemm_fp8" | "mxfp8":
            return parse_fp8(stated, method)
        case "mxfp4":
            return parse_mxfp4(stated)
        case _ if method.startswith("bitsandbytes"):
            if stated.get("load_in_8bit"):
                return Settings("int8", bits=8)
            return Settings("nf4" if stated.get("bnb_4bit_quant_type") == "nf4" else "fp4")
    raise UnsupportedError("quant_method", method)
