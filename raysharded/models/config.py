"""Read config.json. transformers fills in defaults and rotary parameters."""

from __future__ import annotations

import copy
import re
from dataclasses import replace
from functools import partial
from typing import Any

from raysharded.layers.rotary import RotarySpec
from raysharded.layers.row_orders import PartialRotary

_REFINED_WEB_NAMES = {
    "n_layer": "num_hidden_layers",
    "n_head": "num_attention_heads",
    "n_head_kv": "num_kv_heads",
    "n_embed": "hidden_size",
}
# Read elsewhere or not at all, and transformers rejects some values that old files have for them.
_UNUSED = (
    *("quantization_config", "compression_config"),
    *("use_cache", "torch_dtype", "dtype", "initializer_range", "pretraining_tp"),
)
_NAMES_CODE = re.compile(r"auto_map|custom_pipelines|(attn|experts)_implementation")
_ORIGINAL_LENGTH = "original_max_position_embeddings"
_CONTEXT_NAMES = ("max_position_embeddings", "max_seq_len", "seq_length", "context_length")
_UNSTATED_CONTEXTS = (2048, 2**17)
# The rotary parameters that hold under any scaling.
_ROTARY_BASE = ("rope_theta", "partial_rotary_factor", "mrope_section", "mrope_interleaved")
_ROTARY_KEYS = ("rope_parameters", "rope_scaling")
_WRAPPER_KEYS = ("text_config", "model_type", "architectures")


def modernize(raw: dict[str, Any]) -> dict[str, Any]:
    """Spell an older config, or one that mixes spellings, as transformers does today."""
    raw = {name: value for name, value in without_code(raw).items() if name not in _UNUSED}
    if isinstance(raw.get("text_config"), dict):
        raw["text_config"] = modernize(raw["text_config"])
    pad, vocab_size = raw.get("pad_token_id", 0), raw.get("vocab_size")
    if not isinstance(pad, int | None) or (
        pad and isinstance(vocab_size, int) and pad >= vocab_size
    ):
        raw["pad_token_id"] = None  # The embedding would refuse it.
    kind = raw.get("model_type")
    if kind in ("RefinedWeb", "RefinedWebModel"):
        raw = {"multi_query": False, "parallel_attn": False} | raw
        raw |= {"model_type": "falcon", "new_decoder_architecture": kind == "RefinedWeb"}
    if kind == "kimi_k2":  # It has DeepSeek-V3's architecture.
        raw["model_type"] = "deepseek_v3"
    if raw.get("model_type") == "falcon":
        raw = {_REFINED_WEB_NAMES.get(name, name): value for name, value in raw.items()}
    if "max_sequence_length" in raw:
        raw.setdefault("max_position_embeddings", raw["max_sequence_length"])
    parameters, scaling = raw.get("rope_parameters") or {}, raw.get("rope_scaling") or {}
    if not (isinstance(parameters, dict) and isinstance(scaling, dict)):
        return raw
    if _by_layer(parameters):
        if scaling:
            raise ValueError("rope_scaling stands beside rope_parameters for each kind of layer")
        raw.pop("rope_scaling", None)
    elif parameters:
        raw.pop("rope_scaling", None)
        raw["rope_parameters"] = _merge_rotary(parameters, scaling)
    elif scaling:  # Each family knows which of its layers the older key is for.
        raw.pop("rope_parameters", None)
        raw["rope_scaling"] = scaling if _by_layer(scaling) else _merge_rotary({}, scaling) or None
    return raw


def without_code(raw: dict[str, Any]) -> dict[str, Any]:
    """Some keys name code on the hub, which transformers would download and run."""
    return {
        name: without_code(value) if isinstance(value, dict) else value
        for name, value in raw.items()
        if not _NAMES_CODE.search(str(name))
    }


def override(raw: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """Lay `--hf-overrides` over a modernized config. Nested objects are merged, and a multimodal
    model's text settings may be given at the top."""
    if "text_config" in overrides and "text_config" not in raw:
        raise ValueError("it has no text_config, so give those settings at the top")
    merged = dict(raw)
    for name, value in overrides.items():
        if isinstance(text := merged.get("text_config"), dict) and name not in _WRAPPER_KEYS:
            # Some configs state a text setting in both places.
            if name in text or name not in merged or name in _ROTARY_KEYS:
                merged["text_config"] = override(text, {name: value})
            if name not in merged or name in _ROTARY_KEYS:
                continue
        if name in _ROTARY_KEYS and isinstance(value, dict | None):
            key = "rope_parameters" if merged.get("rope_parameters") else "rope_scaling"
            merged[key] = _override_rotary(merged.get(key) or {}, value)
        elif name == "rope_theta" and merged.get("rope_parameters"):
            merged["rope_parameters"] = _override_rotary(merged["rope_parameters"], {name: value})
        elif isinstance(value, dict) and isinstance(merged.get(name), dict):
            merged[name] = override(merged[name], value)
        else:
            merged[name] = value
    return merged


def _override_rotary(parameters: dict[str, Any], new: dict[str, Any] | None) -> dict[str, Any]:
    """Turning a scaling on or off keeps the base."""
    if new and _by_layer(new):
        if not _by_layer(parameters) or new.keys() - parameters.keys():
            raise ValueError(f"the config has no rotary parameters for each of {', '.join(new)}")
        return parameters | {kind: _override_rotary(parameters[kind], new[kind]) for kind in new}
    if _by_layer(parameters):
        kinds = ", ".join(parameters)
        raise ValueError(f"rope_parameters must be given by kind of layer: {kinds}")
    if new is None or (not _scaling_kind(new) and "default" in new.values()):
        parameters = _rotary_base(parameters)
    return _merge_rotary(parameters, new or {})


def _rotary_base(parameters: dict[str, Any]) -> dict[str, Any]:
    return {name: parameters[name] for name in _ROTARY_BASE if name in parameters}


def _by_layer(parameters: dict[str, Any]) -> bool:
    return any(isinstance(each, dict) for each in parameters.values())


def _merge_rotary(parameters: dict[str, Any], scaling: dict[str, Any]) -> dict[str, Any]:
    """transformers lets `rope_scaling` replace all of `rope_parameters`, the base included."""
    kind, added = _scaling_kind(parameters), _scaling_kind(scaling)
    if kind and added and kind != added:
        parameters = _rotary_base(parameters)
    pairs = (*parameters.items(), *scaling.items())
    merged = {name: value for name, value in pairs if value is not None and name != "type"}
    return merged | ({"rope_type": added or kind} if added or kind else {})


def _scaling_kind(parameters: dict[str, Any]) -> Any:
    """`type` is the older key, and may have been added beside a `rope_type` of `default`."""
    kinds = (parameters.get("rope_type"), parameters.get("type"))
    return next((kind for kind in kinds if kind not in (None, "default")), None)


def transformers_config(raw: dict[str, Any]) -> Any:
    from transformers import AutoConfig, PreTrainedConfig

    # JSON has no infinity, so transformers saves one as an object.
    config = AutoConfig.for_model(**PreTrainedConfig._decode_special_floats(copy.deepcopy(raw)))
    # transformers fills in an original length where none is stated, so it is noted first.
    text = raw.get("text_config") or raw
    sources = (text, text.get("rope_parameters") or {}, text.get("rope_scaling") or {})
    stated = next(filter(None, (each.get(_ORIGINAL_LENGTH) for each in sources)), None)
    config.get_text_config(decoder=True).stated_original_length = stated
    return config


def head_dim_of(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def window_of(config: Any, layer: int) -> int | None:
    kinds = getattr(config, "layer_types", None)
    return config.sliding_window if not kinds or kinds[layer].startswith("sliding") else None


def rotary_spec(config: Any, size: int, layer_type: str | None = None) -> RotarySpec:
    """`layer_type` is for configs with parameters for each."""
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    parameters, context = config.rope_parameters, config.max_position_embeddings
    parameters = parameters[layer_type] if layer_type else parameters
    kind, factor = parameters["rope_type"], parameters.get("factor") or 1
    if kind == "default":
        base = parameters["rope_theta"]
        return RotarySpec(tuple(base ** (-pair / size) for pair in range(0, size, 2)))
    if kind not in ROPE_INIT_FUNCTIONS:
        raise ValueError(f"rope_type {kind!r} is not one of {', '.join(ROPE_INIT_FUNCTIONS)}")

    compute = partial(ROPE_INIT_FUNCTIONS[kind], layer_type=layer_type)
    tensor, amplitude = compute(config)
    frequencies = tuple(tensor.tolist())
    if kind == "dynamic":
        return RotarySpec(frequencies, amplitude, context, dynamic_factor=factor)
    if kind == "longrope":
        original = parameters.get(_ORIGINAL_LENGTH, context)
        long = tuple(compute(config, seq_len=original + 1)[0].tolist())
        if long != frequencies:
            return RotarySpec(frequencies, amplitude, original, long_frequencies=long)
    return RotarySpec(frequencies, amplitude)


def partial_rotary(config: Any) -> tuple[RotarySpec, PartialRotary]:
    """For heads of which `partial_rotary_factor` rotates."""
    head_dim = head_dim_of(config)
    rotary_dim = int(head_dim * config.rope_parameters.get("partial_rotary_factor", 1))
    if rotary_dim % 2 or head_dim % 2 or not 0 < rotary_dim <= head_dim:
        raise ValueError(f"{rotary_dim} of a head's {head_dim} channels cannot rotate")
    spec = rotary_spec(config, rotary_dim)
    pairs = len(spec.frequencies)  # `proportional` has one for every pair, and some of them are 0.
    return replace(spec, still_pairs=head_dim // 2 - pairs), PartialRotary(head_dim, 2 * pairs)


def context_limits(config: Any) -> tuple[int, int]:
    """The default context, and the longest that may be asked for.

    Three scalings are often switched on without raising max_position_embeddings. Unless the config
    states the original length, it does not tell whether that was done.
    """
    stated = (getattr(config, name, None) for name in _CONTEXT_NAMES)
    if (context := next((each for each in stated if each is not None), None)) is None:
        return _UNSTATED_CONTEXTS
    if context < 2:
        raise ValueError(f"a context of {context} is out of range")
    parameters = getattr(config, "rope_parameters", None) or {}
    if _by_layer(parameters):
        parameters = parameters.get("full_attention") or {}
    if parameters.get("rope_type") not in ("linear", "dynamic", "yarn"):
        return context, context
    factor, original = parameters.get("factor") or 1, config.stated_original_length
    if parameters["rope_type"] == "dynamic":  # By its definition it begins at this length.
        original = original or context
    default = max(context, int((original or 0) * factor))
    return default, max(default, int(parameters.get(_ORIGINAL_LENGTH, context) * factor))
