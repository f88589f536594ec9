"""From config.json to the model that runs it."""

from __future__ import annotations

import pkgutil
import re
from importlib import import_module
from types import ModuleType
from typing import Any

from raysharded import models
from raysharded.config import ModelImpl
from raysharded.errors import InputError, summary
from raysharded.models.config import transformers_config
from raysharded.models.decoder import Decoder
from raysharded.models.mtp import announces_mtp
from raysharded.models.spec import ModelSpec


def find_subclasses(package: ModuleType, base: type, attribute: str) -> dict[str, Any]:
    """Those in the package's files, by each of the names in their own `attribute`."""
    files = (each.name for each in pkgutil.iter_modules(package.__path__) if not each.ispkg)
    modules = (import_module(f"{package.__name__}.{name}") for name in files if name != "registry")
    found = (value for module in modules for value in vars(module).values())
    kinds = (each for each in found if isinstance(each, type) and issubclass(each, base))
    return {name: kind for kind in kinds for name in vars(kind).get(attribute, ())}


FAMILIES = find_subclasses(models, Decoder, "model_types")
"""Subclasses of `Decoder`, by `model_type`."""

MAX_LAYERS = 4096


def describe(raw: dict[str, Any], path: str, impl: ModelImpl = "auto") -> ModelSpec:
    """`raw` has been through `modernize`, and `path` names it in errors."""
    kind, classes = str(raw.get("model_type")), str(raw.get("architectures") or "")
    if raw.get("dual_chunk_attention_config"):  # transformers would ignore it.
        raise InputError(f"{path} turns on dual_chunk_attention_config, which is not supported.")
    if raw.get("is_causal") is False:
        raise InputError(f"{path} turns off is_causal, so it is not a causal language model.")
    family = FAMILIES.get(kind)
    text = raw["text_config"] if isinstance(raw.get("text_config"), dict) else raw
    for name in family.required_sizes if family else ():
        if not isinstance(text.get(name), int) or text[name] < 1:
            raise InputError(f"{path} needs {name} as a positive integer, not {text.get(name)!r}.")
    if _most_layers(raw) > MAX_LAYERS:
        raise InputError(f"{path} has more than {MAX_LAYERS} layers.")
    is_causal = not classes or re.search("forcausallm|conditionalgeneration", classes.lower())
    try:
        if impl == "auto" and family and is_causal and family.supports(text):
            return ModelSpec.of(family(transformers_config(raw)))
        # Imported late, since it imports much of transformers.
        from raysharded.models.transformers.support import transformers_model

        return ModelSpec.of(transformers_model(raw, path))
    except InputError:
        raise
    except Exception as error:  # transformers validates with exceptions of many kinds.
        raise InputError(f"{path} is not a usable model config: {summary(error)}") from None


def describe_mtp(raw: dict[str, Any], target: ModelSpec) -> ModelSpec | None:
    """None unless the config announces an MTP layer, and the family has one."""
    if not (isinstance(target.model, Decoder) and announces_mtp(raw)):
        return None
    try:
        mtp = target.model.make_mtp(transformers_config(raw).get_text_config(decoder=True))
    except ValueError as error:
        raise InputError(f"Its config is not usable: {summary(error)}") from None
    return ModelSpec.of(mtp) if mtp else None


def _most_layers(raw: dict[str, Any]) -> int:
    counts = [raw.get(name) for name in ("num_hidden_layers", "num_layers", "n_layer", "n_layers")]
    counts += [_most_layers(inner) for inner in raw.values() if isinstance(inner, dict)]
    return max((count for count in counts if isinstance(count, int)), default=0)
