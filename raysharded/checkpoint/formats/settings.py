"""What a checkpoint's JSON files say about its quantization. The tensors settle the rest."""

from __future__ import annotations

import fnmatch
import re
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

from raysharded.checkpoint.formats.schemes import (
    MXFP4_SCHEME,
    MXFP8_SCHEME,
    NVFP4_SCHEME,
    Rules,
    Scheme,
)
from raysharded.checkpoint.locate import read_json
from raysharded.errors import InputError
from raysharded.kernels.encoding import Encoding

_FILES = ("quantize_config.json", "quant_config.json")
_MODELOPT_FILE = "hf_quant_config.json"
SUPPORTED = (
    "GPTQ, AWQ, AutoRound, bitsandbytes, compressed-tensors, FP8, NVFP4, MXFP4 or dense weights"
)

# Quantizers pass over these unless they are named.
_TABLES_AND_ROUTERS = re.compile(r"embed(?!_out)|(^|\.)(w[tp]e|gate|router)$")
_HEADS = re.compile(r"(^|\.)(lm_head|embed_out)$")
# Whoever runs the weights must apply these too.
_ADDITIONS = (
    *("rotation", "adapter"),  # GPTQModel
    *("rotation_config", "spinquant_config", "hadamard_config"),  # AutoRound
    *("transform_config", "moe_sparsity_config"),  # compressed-tensors
)


class Settings(NamedTuple):
    """The first four fields are the scheme of most linears."""

    method: str | None = None
    """`gptq`, `early gptq`, `awq`, `compressed-tensors`, `fp8`, `nvfp4`, `mxfp4`, or for
    bitsandbytes `nf4`, `fp4` or `int8`."""
    bits: int = 4
    group_size: int | None = None
    """-1 means one group per row."""
    block_rows: int = 1
    rules: Rules = Rules()
    """For the linears that have another scheme, or none."""
    act_order: bool = False
    gptq_version: int | None = None
    asymmetric: bool = False
    """Whether every linear of integers must have zero points."""
    where: str = ""
    """The files that say so."""
    symmetric: bool = False
    """GPTQ's `sym`, for the model or for any of its linears."""
    gptqmodel: tuple[int, ...] | None = None
    """The release of GPTQModel that wrote the weights, if one did."""
    rounds_activations: bool = False
    """Whether the quantizer meant activations or the KV cache to be quantized too."""

    @property
    def usual(self) -> Scheme:
        return Scheme(self.method or "", self.bits, self.group_size or -1, self.block_rows)

    @property
    def schemes(self) -> frozenset[Scheme]:
        return self.rules.schemes | {self.usual}

    def scheme_for(self, linear: str) -> Scheme | None:
        """None if it is dense. The name may be a table's, or have `{}` for any expert."""
        is_spared = _TABLES_AND_ROUTERS.search(linear) or _HEADS.search(linear)
        default = self.usual if self.method and not is_spared else None
        return self.rules.find(linear.format(0), default)

    def encoding_for(self, linear: str, inputs: int) -> Encoding | None:
        """For when the tensors are not read. It does not hold for bitsandbytes."""
        scheme = self.scheme_for(linear)
        return scheme.encoding(inputs) if scheme else None


def read_settings(folder: Path, config: dict[str, Any]) -> Settings:
    """`config` is the folder's config.json."""
    paths = [path for name in _FILES if (path := folder / name).is_file()]
    sources = {path: read_json(path) for path in paths}
    inner = config.get("quantization_config") or config.get("compression_config")
    if not inner and isinstance(text_config := config.get("text_config"), dict):
        inner = text_config.get("quantization_config")
    if isinstance(inner, dict):
        sources[folder / "config.json"] = inner
    # A model that was quantized again may still have ModelOpt's file.
    if (path := folder / _MODELOPT_FILE).is_file() and all(map(_is_modelopt, sources.values())):
        sources[path] = read_json(path)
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
    except (TypeError, ValueError, AttributeError, LookupError, OverflowError) as error:
        raise InputError(f"{where} has malformed quantization settings: {error!r}.") from None


class _UnsupportedError(Exception):
    def __init__(self, name: str, value: object) -> None:
        super().__init__(f"{name} {value!r:.80}")


def _parse(stated: dict[str, Any]) -> Settings:
    _refuse_additions(stated)
    if _is_modelopt(stated):
        return _modelopt(stated | stated.get("quantization", {}))
    if "w_bit" in stated:
        implied = "awq"
    else:
        implied = "bitsandbytes" if stated.keys() & {"load_in_4bit", "load_in_8bit"} else "gptq"
    match method := str(stated.get("quant_method", implied)).lower():
        case "gptq":
            return _gptq(stated)
        case "awq":
            return _awq(stated)
        case "auto-round" | "auto_round" | "intel/auto-round":
            return _auto_round(stated)
        case "compressed-tensors":
            return _compressed_tensors(stated)
        case "fp8" | "fbgemm_fp8" | "mxfp8":
            return _fp8(stated, method)
        case "mxfp4":  # It is for experts alone.
            rules = _not_converted(stated)
            rules.add_pattern(r"(?!.*\.experts\.)", None)
            return Settings(*MXFP4_SCHEME, rules)
        case _ if method.startswith("bitsandbytes"):
            if stated.get("load_in_8bit"):
                return Settings("int8", bits=8)
            return Settings("nf4" if stated.get("bnb_4bit_quant_type") == "nf4" else "fp4")
    raise _UnsupportedError("quant_method", method)


def _refuse_additions(stated: dict[str, Any]) -> None:
    for name in _ADDITIONS:
        if stated.get(name):
            raise _UnsupportedError(name, stated[name])


def _not_converted(stated: dict[str, Any]) -> Rules:
    """A key is any run of a name's parts, as text or as a regular expression."""
    rules = Rules()
    for key in stated.get("modules_to_not_convert") or stated.get("ignored_layers") or ():
        if re.fullmatch(r"[\w.]+\.\d+\.[\w.]+", key):  # There may be thousands of whole names.
            rules.add_module(key, None)
        else:
            rules.add_pattern(rf"(.*\.)?({key.strip('*.')})(\.|$)", None)
    return rules


def _block(size: Any) -> tuple[int, int]:
    """Its inputs and outputs, in the order of a scheme."""
    rows, inputs = map(int, size)
    if min(rows, inputs) < 1:
        raise ValueError(f"the block size is {size}")
    return inputs, rows


def _with_commonest(rules: Rules, schemes: list[Scheme]) -> Settings:
    """Where the rules name every quantized linear."""
    if not schemes:
        return Settings()
    rules.add_pattern("", None)
    return Settings(*Counter(schemes).most_common(1)[0][0], rules)


# GPTQ and AWQ

_GPTQ_VERSIONS = {"gptq": 1, "gptq_v2": 2}
# The last two name kernels that convert the GEMM layout as it loads.
_AWQ_VERSIONS = ("gemm", "exllama", "ipex")


def _bits_and_group(stated: dict[str, Any], method: str) -> tuple[int, int | None]:
    bits = int(stated.get("bits", stated.get("w_bit", 4)))
    if bits not in ((4,) if method == "awq" else (2, 3, 4, 8)):
        raise _UnsupportedError(f"{method} with bits", bits)
    return bits, int(stated.get("group_size", stated.get("q_group_size", 0))) or None


def _awq(stated: dict[str, Any]) -> Settings:
    if (version := str(stated.get("version", "gemm")).lower()) not in _AWQ_VERSIONS:
        raise _UnsupportedError("the AWQ version", version)
    return Settings("awq", *_bits_and_group(stated, "awq"), rules=_not_converted(stated))


def _gptq(stated: dict[str, Any]) -> Settings:
    kind = "marlin" if stated.get("is_marlin_format") else None
    kind = kind or stated.get("checkpoint_format") or stated.get("format")
    if kind and str(kind).lower() not in _GPTQ_VERSIONS:
        raise _UnsupportedError("the checkpoint format", kind)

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
        rules.add_pattern(f".*{_HEADS.pattern}", scheme({}))
    writer = re.search(r"gptqmodel:(\d+)\.(\d+)\.(\d+)", str(stated.get("meta")))
    return Settings(
        "gptq",
        *_bits_and_group(stated, "gptq"),
        rules=rules,
        act_order=bool(stated.get("desc_act")) and not stated.get("static_groups"),
        gptq_version=_GPTQ_VERSIONS.get(str(kind).lower()),
        symmetric=any(each.get("sym") is True for each in (stated, *overrides.values())),
        gptqmodel=tuple(map(int, writer.groups())) if writer else None,
    )


# AutoRound

_PACKINGS = re.compile(
    r"auto|(auto_round|auto_gptq|gptq|auto_awq|awq)"
    r"(:(auto_gptq|gptq|gptqmodel|auto_awq|awq|llm_compressor|fp8|fp8_static|exllamav2|tritonv2))*"
)


def _auto_round(stated: dict[str, Any]) -> Settings:
    """Early releases call the packing format `backend`."""
    packing = str(stated.get("packing_format") or stated.get("backend") or "auto")
    rounds_activations = int(stated.get("act_bits", 16)) < 16
    if packing == "auto_round:fake":  # Rounded, but stored dense.
        return Settings(rounds_activations=rounds_activations)
    if not _PACKINGS.fullmatch(packing):
        raise _UnsupportedError("the packing format", packing)

    def scheme(changes: dict[str, Any]) -> Scheme | None:
        _refuse_additions(changes)
        own = stated | {key: value for key, value in changes.items() if value is not None}
        bits, kind, size = int(own["bits"]), own.get("data_type", "int"), own.get("group_size", -1)
        if bits >= 16:
            return None
        if kind in ("int", "int_sym", "int_asym") and 2 <= bits <= 8:
            return Scheme("awq" if "awq" in packing else "gptq", bits, int(size))
        if re.fullmatch(r"(block_)?fp(8|8_sym|8_e4m3)?", kind) and bits == 8:
            return Scheme("fp8", 8, *_block(size)) if isinstance(size, list) else Scheme("fp8", 8)
        if re.fullmatch(r"mx_fp(4|8|4e2m1|8e4m3)?(_rceil)?", kind) and bits in (4, 8):
            return MXFP4_SCHEME if bits == 4 else MXFP8_SCHEME
        if re.fullmatch(r"nv_fp4?(_with_static_gs)?", kind) and bits == 4:
            return NVFP4_SCHEME._replace(group_size=int(size))
        raise _UnsupportedError(f"{bits}-bit weights of data_type", kind)

    rules, overrides = Rules(), stated.get("extra_config") or {}
    for key, own in overrides.items():
        if re.fullmatch(r"lm_head|[\w.]+\.\d+\.[\w.]+", key):
            rules.add_module(key, scheme(own))
        else:
            rules.add_pattern(f".*({key.removeprefix('.*')})", scheme(own))
    if (usual := scheme({})) is None:
        settings = _with_commonest(rules, [*filter(None, map(scheme, overrides.values()))])
    else:
        settings = Settings(*usual, rules)
    is_unshifted = not re.search(r"^auto$|gptq(?!model)|awq", packing)
    return settings._replace(
        gptq_version=2 if is_unshifted else 1,
        symmetric=any(each.get("sym") is True for each in (stated, *overrides.values())),
        rounds_activations=rounds_activations,
    )


# transformers' FP8


def _fp8(stated: dict[str, Any], method: str) -> Settings:
    if (kind := str(stated.get("fmt", "e4m3")).lower()) not in ("e4m3", "e4m3fn", "float8_e4m3fn"):
        raise _UnsupportedError("FP8 weights of the kind", kind)
    usual = MXFP8_SCHEME if method == "mxfp8" else Scheme("fp8", 8)
    if size := stated.get("weight_block_size"):
        usual = Scheme("fp8", 8, *_block(size))
    rules = _not_converted(stated)
    if stated.get("expert_dtype") == "fp4":
        rules.add_pattern(r".*\.experts\.", MXFP4_SCHEME)
    for table in stated.get("modules_to_convert") or ():
        rules.add_pattern(f".*({table})", Scheme("fp8", 8))
    return Settings(*usual, rules, rounds_activations=True)


# compressed-tensors

_FLOATS = {
    "nvfp4-pack-quantized": NVFP4_SCHEME,
    "mxfp4-pack-quantized": MXFP4_SCHEME,
    "mxfp8-quantized": MXFP8_SCHEME,
}
_BYTES = ("naive-quantized", "int-quantized", "float-quantized")


def _compressed_tensors(stated: dict[str, Any]) -> Settings:
    if (sparsity := (stated.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        raise _UnsupportedError("the sparsity format", sparsity)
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
        rules.add_pattern(f".*{_HEADS.pattern}", usual)
    settings = Settings(*usual, rules) if usual else _with_commonest(rules, schemes)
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
        raise _UnsupportedError("the compressed-tensors format", kind)
    if number != "int" and (number != "float" or kind not in _BYTES):
        raise _UnsupportedError(f"{kind} weights of type", number)
    if not (2 <= bits <= 8 if number == "int" else bits == 8):
        raise _UnsupportedError(f"{number} weights with num_bits", bits)
    if (strategy := weights.get("strategy")) not in (None, "tensor", "channel", "group", "block"):
        raise _UnsupportedError("weights of strategy", strategy)
    method, bits = "compressed-tensors" if number == "int" else "fp8", 8 if kind in _BYTES else bits
    if block := weights.get("block_structure"):
        return Scheme(method, bits, *_block(block.split("x") if isinstance(block, str) else block))
    return Scheme(method, bits, int(weights.get("group_size") or -1))


# ModelOpt

_ALGORITHMS = {
    **dict.fromkeys(("FP8", "FP8_PER_CHANNEL_PER_TOKEN"), Scheme("fp8", 8)),
    **dict.fromkeys(("FP8_PB_WO", "FP8_PB_REAL", "FP8_BLOCK_SCALES"), Scheme("fp8", 8, 128, 128)),
    "MXFP8": MXFP8_SCHEME,
    **dict.fromkeys(("NVFP4", "W4A16_NVFP4", "W4A8_NVFP4_FP8", "NVFP4_AWQ"), NVFP4_SCHEME),
    **dict.fromkeys(("MXFP4", "W4A16_MXFP4", "W4A8_MXFP4_FP8", "W4A8_MXFP4_MXFP8"), MXFP4_SCHEME),
    "W8A16": Scheme("compressed-tensors", 8),  # The tensors are those of `int-quantized`.
}


def _is_modelopt(stated: dict[str, Any]) -> bool:
    implied = "modelopt" if stated.keys() & {"quant_algo", "quantization"} else ""
    return str(stated.get("quant_method", implied)).lower().startswith("modelopt")


def _modelopt(stated: dict[str, Any]) -> Settings:
    def scheme(own: dict[str, Any]) -> Scheme:
        if (found := _ALGORITHMS.get(str(own["quant_algo"]).upper())) is None:
            raise _UnsupportedError("ModelOpt's quant_algo", own["quant_algo"])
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
        settings = _with_commonest(rules, schemes)
    else:
        if excluded is not None:  # Such a list names the head, if that is dense.
            rules.add_pattern(f".*{_HEADS.pattern}", scheme(stated))
        settings = Settings(*scheme(stated), rules)
    algorithms = (str(own.get("quant_algo") or "") for own in (stated, *layers.values()))
    rounds = any(re.fullmatch(r"(?!MIXED|.*A16|.*_WO).+", each) for each in algorithms)
    caches = stated.get("kv_cache_quant_algo") or stated.get("kv_cache_scheme")
    return settings._replace(rounds_activations=rounds or bool(caches))
