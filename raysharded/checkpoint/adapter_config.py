"""What a PEFT adapter_config.json means for each linear."""

from __future__ import annotations

import math
import re
from pathlib import Path
from typing import Any

from raysharded.checkpoint.locate import read_json
from raysharded.errors import InputError

# PEFT keeps gaining variants, so any option that is on and not listed here is refused.
_HONOURED = {
    *("peft_type", "r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
}
# These matter only to training, or show in the tensors, which are checked.
_NO_EFFECT = {
    *("auto_mapping", "base_model_name_or_path", "revision", "task_type", "peft_version"),
    *("inference_mode", "lora_dropout", "merge_weights", "fan_in_fan_out", "megatron_core"),
    *("qalora_group_size", "eva_config", "loftq_config", "runtime_config"),
    *("target_parameters", "ensure_weight_tying"),
}
# The other ways to start an adapter also change the base weights.
_PLAIN_VALUES = {"bias": ("none",), "init_lora_weights": (True, "gaussian", "eva", "orthogonal")}


class AdapterConfig:
    def __init__(self, path: Path) -> None:
        self.path, self._stated = path, read_json(path)

    def refuse_unsupported(self) -> None:
        if (kind := self._stated.get("peft_type", "LORA")) != "LORA":
            raise InputError(f"{self.path} has peft_type {kind!r}; only LORA is supported.")
        for name, value in self._stated.items():
            plain = name in _HONOURED | _NO_EFFECT or value in _PLAIN_VALUES.get(name, ())
            if value and not plain:
                raise InputError(f"{self.path} has {name} {value!r:.80}, which is not supported.")

    def targets(self, name: str) -> bool | None:
        """By PEFT's rules. None where the config leaves it to the tensors."""
        stated = self._stated
        # Whether a mixture's parts are modules depends on the version of transformers.
        in_mixture = ".experts" in name or name.endswith(".gate")
        if in_mixture or stated.get("target_modules") in (None, "all-linear"):
            return None
        if self.targets_parameter(f"{name}.weight"):
            return None
        if _matches(name, stated.get("exclude_modules")):
            return False
        layers, modules = stated.get("layers_to_transform"), stated["target_modules"]
        if layers not in (None, []) and name not in modules:
            index = re.search(r"\.(\d+)\.", name)
            if not index or int(index[1]) not in (layers if isinstance(layers, list) else [layers]):
                return False
        return _matches(name, modules)

    def targets_parameter(self, name: str) -> bool:
        return _matches(name, self._stated.get("target_parameters"))

    def rank_and_scale(self, name: str) -> tuple[int, float]:
        rank = self._setting(name, "r", "rank_pattern")
        alpha = self._setting(name, "lora_alpha", "alpha_pattern")
        if not (isinstance(rank, int) and rank > 0 and math.isfinite(alpha)):
            raise InputError(f"{self.path} has r {rank!r} and lora_alpha {alpha!r} for {name}.")
        return rank, alpha / (math.sqrt(rank) if self._stated.get("use_rslora") else rank)

    def _setting(self, name: str, plain: str, patterns: str) -> Any:
        for pattern, value in (self._stated.get(patterns) or {}).items():
            if re.fullmatch(rf"(.*\.)?({pattern})", name):
                return value
        return self._stated.get(plain, 8)  # PEFT's default for both.


def _matches(name: str, modules: str | list[str] | None) -> bool:
    if isinstance(modules, str):
        return re.fullmatch(modules, name) is not None
    return any(name == module or name.endswith(f".{module}") for module in modules or ())
