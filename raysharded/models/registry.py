"""From config.json to the model that runs it."""

from __future__ import annotations

from typing import Any

from raysharded.config import ModelImpl
from raysharded.errors import InputError, summary
from raysharded.models.config import transformers_config
from raysharded.models.falcon import FalconModel
from raysharded.models.llama import LlamaModel
from raysharded.models.mistral import MistralModel
from raysharded.models.mixtral import MixtralModel
from raysharded.models.qwen2 import Qwen2Model
from raysharded.models.qwen3 import Qwen3Model
from raysharded.models.qwen3_moe import Qwen3MoeModel
from raysharded.models.spec import ModelSpec

FAMILIES: dict[str, type[LlamaModel | FalconModel]] = {
    "falcon": FalconModel,
    "llama": LlamaModel,
    "mistral": MistralModel,
    "mixtral": MixtralModel,
    "qwen2": Qwen2Model,
    "qwen3": Qwen3Model,
    "qwen3_moe": Qwen3MoeModel,
}
"""By `model_type`."""

MAX_LAYERS = 4096


def describe(raw: dict[str, Any], path: str, impl: ModelImpl = "auto") -> ModelSpec:
    """`raw` has been through `modernize`, and `path` names it in errors."""
    kind, classes = str(raw.get("model_type")), str(raw.get("architectures") or "")
    if raw.get("dual_chunk_attention_config"):  # transformers would ignore it.
        raise InputError(f"{path} turns on dual_chunk_attention_config, which is not supported.")
    if raw.get("is_causal") is False:
        raise InputError(f"{path} turns off is_causal, so it is not a causal language model.")
    family = FAMILIES.get(kind)
    for name in family.required_sizes if family else ():
        if not isinstance(raw.get(name), int) or raw[name] < 1:
            raise InputError(f"{path} needs {name} as a positive integer, not {raw.get(name)!r}.")
    if _most_layers(raw) > MAX_LAYERS:
        raise InputError(f"{path} has more than {MAX_LAYERS} layers.")
    is_causal = not classes or "forcausallm" in classes.lower()
    try:
        if impl == "auto" and family and is_causal and family.supports(raw):
            return ModelSpec.of(family(transformers_config(raw)))
        # Imported late, since it imports much of transformers.
        from raysharded.models.transformers.support import transformers_model

        return ModelSpec.of(transformers_model(raw, path))
    except InputError:
        raise
    except Exception as error:  # transformers validates with exceptions of many kinds.
        raise InputError(f"{path} is not a usable model config: {summary(error)}") from None


def _most_layers(raw: dict[str, Any]) -> int:
    counts = [raw.get(name) for name in ("num_hidden_layers", "num_layers", "n_layer", "n_layers")]
    counts += [_most_layers(inner) for inner in raw.values() if isinstance(inner, dict)]
    return max((count for count in counts if isinstance(count, int)), default=0)
