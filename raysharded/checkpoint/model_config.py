"""From config.json to a ModelSpec. transformers fills in defaults and rotary parameters."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from raysharded.checkpoint.locate import read_json
from raysharded.errors import InputError, summary
from raysharded.model.spec import FAMILIES, ModelSpec, RotarySpec

_SIZES = (
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "vocab_size",
)


def read_spec(path: Path) -> ModelSpec:
    raw = read_json(path)
    _check_supported(raw, path)
    try:
        return _to_spec(transformers_config(raw))
    except Exception as error:  # transformers validates with exceptions of many kinds.
        raise InputError(f"{path} is not a usable model config: {summary(error)}") from None


def transformers_config(raw: dict[str, Any]) -> Any:
    from transformers import AutoConfig

    return AutoConfig.for_model(**raw)


def _check_supported(raw: dict[str, Any], path: Path) -> None:
    kind, classes = raw.get("model_type"), raw.get("architectures") or []
    causal = not classes or "forcausallm" in str(classes).lower()
    if str(kind) not in FAMILIES or not causal:
        raise InputError(
            f"{path} has the unsupported architecture {classes or ''} (model_type {kind!r}). "
            f"Supported: causal language models of type {', '.join(FAMILIES)}.".replace("  ", " ")
        )
    if raw.get("quantization_config"):
        raise InputError(
            f"{path} describes a checkpoint that is already quantized. Give the dense one; "
            "it is quantized while loading."
        )
    if raw.get("hidden_act", "silu") not in ("silu", "swish"):
        raise InputError(f"{path} has hidden_act {raw['hidden_act']!r}; only silu is supported.")
    for name in _SIZES:
        if not isinstance(raw.get(name), int) or raw[name] < 1:
            raise InputError(f"{path} needs {name} as a positive integer, not {raw.get(name)!r}.")


def _to_spec(config: Any) -> ModelSpec:
    heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
    if kv_heads < 1 or heads % kv_heads:
        raise ValueError(f"{heads} attention heads cannot share {kv_heads} key-value heads")
    rotary, context = _rotary_and_context(config)
    if 2 * len(rotary.frequencies) != config.head_dim:
        raise ValueError("rotary embeddings that cover only part of a head are not supported")
    return ModelSpec(
        family=FAMILIES[config.model_type],
        layers=config.num_hidden_layers,
        hidden=config.hidden_size,
        intermediate=config.intermediate_size,
        heads=heads,
        kv_heads=kv_heads,
        head_size=config.head_dim,
        vocabulary=config.vocab_size,
        context=context,
        norm_eps=config.rms_norm_eps,
        rotary=rotary,
        tied=bool(config.tie_word_embeddings),
        attention_bias=config.attention_bias,
        mlp_bias=config.mlp_bias,
    )


def _rotary_and_context(config: Any) -> tuple[RotarySpec, int]:
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    parameters, context = config.rope_parameters, config.max_position_embeddings
    kind, factor = parameters["rope_type"], parameters.get("factor") or 1
    if kind == "default":
        size, base = config.head_dim, parameters["rope_theta"]
        return RotarySpec(tuple(base ** (-pair / size) for pair in range(0, size, 2))), context
    if kind not in ROPE_INIT_FUNCTIONS:
        raise ValueError(f"rope_type {kind!r} is not one of {', '.join(ROPE_INIT_FUNCTIONS)}")

    compute = ROPE_INIT_FUNCTIONS[kind]
    tensor, amplitude = compute(config)
    frequencies = tuple(tensor.tolist())
    original = parameters.get("original_max_position_embeddings", context)
    if kind == "dynamic":
        rotary = RotarySpec(frequencies, amplitude, context, dynamic_factor=factor)
    elif kind == "longrope":
        long = tuple(compute(config, seq_len=original + 1)[0].tolist())
        rotary = RotarySpec(frequencies, amplitude, original, long_frequencies=long)
    else:
        rotary = RotarySpec(frequencies, amplitude)
    # These scalings are switched on without raising max_position_embeddings.
    if kind in ("linear", "dynamic", "yarn"):
        context = max(context, int(original * factor))
    return rotary, context


def read_end_tokens(folder: Path) -> set[int]:
    """Chat models often list their end-of-turn token in only one of the two files."""
    tokens: set[int] = set()
    for path in (folder / "config.json", folder / "generation_config.json"):
        listed = read_json(path).get("eos_token_id") if path.is_file() else None
        listed = listed if isinstance(listed, list) else [listed]
        tokens.update(token for token in listed if isinstance(token, int))
    return tokens
