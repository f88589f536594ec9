"""From config.json to a ModelSpec. transformers fills in defaults and rotary parameters."""

from __future__ import annotations

import copy
from pathlib import Path
from typing import Any

from raysharded.checkpoint.locate import read_json
from raysharded.errors import InputError, summary
from raysharded.models.families import FALCON_7B, FALCON_40B, FAMILIES, Family
from raysharded.models.spec import Biases, MixtureSpec, ModelSpec, RotarySpec

_SIZES = ("hidden_size", "num_hidden_layers", "num_attention_heads", "vocab_size")
_MOST_LINEARS = 2**18
_REFINED_WEB_NAMES = {
    "n_layer": "num_hidden_layers",
    "n_head": "num_attention_heads",
    "n_head_kv": "num_kv_heads",
    "n_embed": "hidden_size",
}
# Read elsewhere or not at all, and transformers rejects some values that old files have for them.
_UNUSED = (
    *("auto_map", "quantization_config", "compression_config", "pad_token_id"),
    *("use_cache", "torch_dtype", "dtype", "initializer_range", "pretraining_tp"),
)
_ORIGINAL_LENGTH = "original_max_position_embeddings"
# The rotary parameters that hold under any scaling.
_ROTARY_BASE = ("rope_theta", "partial_rotary_factor")


def modernize(raw: dict[str, Any]) -> dict[str, Any]:
    """Spell an older config, or one that mixes spellings, as transformers does today."""
    raw = {name: value for name, value in raw.items() if name not in _UNUSED}
    kind = raw.get("model_type")
    if kind in ("RefinedWeb", "RefinedWebModel"):
        raw = {"multi_query": False, "parallel_attn": False} | raw
        raw |= {"model_type": "falcon", "new_decoder_architecture": kind == "RefinedWeb"}
    if raw.get("model_type") == "falcon":
        raw = {_REFINED_WEB_NAMES.get(name, name): value for name, value in raw.items()}
    if "max_sequence_length" in raw:
        raw.setdefault("max_position_embeddings", raw["max_sequence_length"])
    if all(isinstance(raw.get(name), dict | None) for name in ("rope_parameters", "rope_scaling")):
        merged = _merge_rotary(raw.get("rope_parameters") or {}, raw.pop("rope_scaling", {}) or {})
        raw["rope_parameters"] = merged or None
    return raw


def _merge_rotary(parameters: dict[str, Any], scaling: dict[str, Any]) -> dict[str, Any]:
    """transformers lets `rope_scaling` replace all of `rope_parameters`, the base included."""
    kind, added = _scaling_kind(parameters), _scaling_kind(scaling)
    if kind and added and kind != added:
        parameters = {name: parameters[name] for name in _ROTARY_BASE if name in parameters}
    pairs = (*parameters.items(), *scaling.items())
    merged = {name: value for name, value in pairs if value is not None and name != "type"}
    return merged | ({"rope_type": added or kind} if added or kind else {})


def _scaling_kind(parameters: dict[str, Any]) -> Any:
    """`type` is the older key, and may have been added beside a `rope_type` of `default`."""
    kinds = (parameters.get("rope_type"), parameters.get("type"))
    return next((kind for kind in kinds if kind not in (None, "default")), None)


def to_spec(raw: dict[str, Any], path: str) -> ModelSpec:
    _check_supported(raw, path)
    try:
        return _to_spec(raw)
    except Exception as error:  # transformers validates with exceptions of many kinds.
        raise InputError(f"{path} is not a usable model config: {summary(error)}") from None


def transformers_config(raw: dict[str, Any]) -> Any:
    from transformers import AutoConfig

    return AutoConfig.for_model(**copy.deepcopy(raw))


def _check_supported(raw: dict[str, Any], path: str) -> None:
    kind, classes = raw.get("model_type"), raw.get("architectures") or []
    causal = not classes or "forcausallm" in str(classes).lower()
    if str(kind) not in FAMILIES or not causal:
        raise InputError(
            f"{path} has the unsupported architecture {classes or ''} (model_type {kind!r}). "
            f"Supported: causal language models of type {', '.join(FAMILIES)}.".replace("  ", " ")
        )
    falcon = kind == "falcon"
    key, known = ("activation", ("gelu",)) if falcon else ("hidden_act", ("silu", "swish"))
    if raw.get(key, known[0]) not in known:
        raise InputError(f"{path} has {key} {raw[key]!r}; only {known[0]} is supported.")
    for name in ("alibi", "dual_chunk_attention_config"):
        if raw.get(name):
            raise InputError(f"{path} turns on {name}, which is not supported.")
    for name in _SIZES if falcon else (*_SIZES, "intermediate_size"):
        if not isinstance(raw.get(name), int) or raw[name] < 1:
            raise InputError(f"{path} needs {name} as a positive integer, not {raw.get(name)!r}.")
    if raw["num_hidden_layers"] > _MOST_LINEARS // 64:
        raise InputError(f"{path} has more than {_MOST_LINEARS // 64} layers.")


def _to_spec(raw: dict[str, Any]) -> ModelSpec:
    config = transformers_config(raw)
    falcon, heads = config.model_type == "falcon", config.num_attention_heads
    if falcon:
        kv_heads = 1 if config.multi_query else heads
        kv_heads = config.num_kv_heads if config.new_decoder_architecture else kv_heads
    else:
        kv_heads = config.num_key_value_heads
    if kv_heads < 1 or heads % kv_heads:
        raise ValueError(f"{heads} attention heads cannot share {kv_heads} key-value heads")
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // heads
    rotary = _rotary(config, head_dim)
    context, longest_context = _contexts(config, raw)
    if 2 * len(rotary.frequencies) != head_dim:
        raise ValueError("rotary embeddings that cover only part of a head are not supported")
    eps = config.layer_norm_epsilon if falcon else config.rms_norm_eps
    if context < 2 or not 0 <= eps < 1:
        raise ValueError(f"a context of {context} or a norm epsilon of {eps} is out of range")
    return ModelSpec(
        family=_falcon_family(config) if falcon else FAMILIES[config.model_type],
        layers=config.num_hidden_layers,
        hidden=config.hidden_size,
        intermediate=config.ffn_hidden_size if falcon else config.intermediate_size,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        vocabulary=config.vocab_size,
        context=context,
        longest_context=longest_context,
        norm_eps=eps,
        rotary=rotary,
        tied=bool(config.tie_word_embeddings),
        biases=_biases(config),
        windows=_windows(config),
        mixture=_mixture(config),
    )


def _falcon_family(config: Any) -> Family:
    if config.new_decoder_architecture:
        return FALCON_7B if config.num_ln_in_parallel_attn == 1 else FALCON_40B
    return FALCON_7B if config.parallel_attn else FAMILIES["falcon"]


def _biases(config: Any) -> Biases:
    match config.model_type:
        case "llama":
            return Biases(config.attention_bias, config.attention_bias, config.mlp_bias)
        case "qwen2":
            return Biases(qkv=True)
        case "qwen3" | "qwen3_moe":
            return Biases(config.attention_bias, config.attention_bias)
        case "falcon":
            return Biases(*[bool(config.bias)] * 3)
    return Biases()


def _windows(config: Any) -> tuple[int | None, ...]:
    window = None if config.model_type in ("llama", "falcon") else config.sliding_window
    if window is not None and window < 1:
        raise ValueError(f"sliding_window must be positive, not {window}")
    kinds = getattr(config, "layer_types", None) or ["sliding"] * config.num_hidden_layers
    return tuple(window if kind.startswith("sliding") else None for kind in kinds)


def _mixture(config: Any) -> MixtureSpec | None:
    layers = range(config.num_hidden_layers)
    if config.model_type == "mixtral":
        experts, width, normalized = config.num_local_experts, config.intermediate_size, True
        sparse = frozenset(layers)
    elif config.model_type == "qwen3_moe" and config.num_experts > 0:
        experts, width = config.num_experts, config.moe_intermediate_size
        normalized, step = config.norm_topk_prob, config.decoder_sparse_step
        sparse = frozenset(layers[step - 1 :: step]) - set(config.mlp_only_layers)
    else:
        return None
    chosen = config.num_experts_per_tok
    if not 1 <= chosen <= experts <= _MOST_LINEARS // (3 * len(layers)):
        raise ValueError(f"choosing {chosen} of {experts} experts is not supported")
    return MixtureSpec(sparse, experts, chosen, width, normalized)


def _rotary(config: Any, size: int) -> RotarySpec:
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    parameters, context = config.rope_parameters, config.max_position_embeddings
    kind, factor = parameters["rope_type"], parameters.get("factor") or 1
    if kind == "default":
        base = parameters["rope_theta"]
        return RotarySpec(tuple(base ** (-pair / size) for pair in range(0, size, 2)))
    if kind not in ROPE_INIT_FUNCTIONS:
        raise ValueError(f"rope_type {kind!r} is not one of {', '.join(ROPE_INIT_FUNCTIONS)}")

    compute = ROPE_INIT_FUNCTIONS[kind]
    tensor, amplitude = compute(config)
    frequencies = tuple(tensor.tolist())
    if kind == "dynamic":
        return RotarySpec(frequencies, amplitude, context, dynamic_factor=factor)
    if kind == "longrope":
        original = parameters.get(_ORIGINAL_LENGTH, context)
        long = tuple(compute(config, seq_len=original + 1)[0].tolist())
        return RotarySpec(frequencies, amplitude, original, long_frequencies=long)
    return RotarySpec(frequencies, amplitude)


def _contexts(config: Any, raw: dict[str, Any]) -> tuple[int, int]:
    """The default context, and the longest that may be asked for.

    Three scalings are often switched on without raising max_position_embeddings. Unless the config
    states the original length, it does not tell whether that was done.
    """
    parameters, context = config.rope_parameters, config.max_position_embeddings
    if parameters["rope_type"] not in ("linear", "dynamic", "yarn"):
        return context, context
    factor = parameters.get("factor") or 1
    # From `raw`, since transformers fills in an original length where none is stated.
    stated = raw.get(_ORIGINAL_LENGTH) or (raw.get("rope_parameters") or {}).get(_ORIGINAL_LENGTH)
    if parameters["rope_type"] == "dynamic":  # By its definition it begins at this length.
        stated = stated or context
    default = max(context, int((stated or 0) * factor))
    return default, max(default, int(parameters.get(_ORIGINAL_LENGTH, context) * factor))


def listed_end_tokens(raw: dict[str, Any], folder: Path | None) -> set[int | None]:
    """Chat models often list their end-of-turn token in only one of their two configs."""
    path = folder and folder / "generation_config.json"
    tokens: set[int | None] = set()
    for config in (raw, read_json(path) if path and path.is_file() else {}):
        listed = config.get("eos_token_id")
        listed = listed if isinstance(listed, list) else [listed]
        tokens.update(token for token in listed if isinstance(token, int))
    return tokens
