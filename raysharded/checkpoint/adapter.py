"""A LoRA adapter in PEFT's format, checked against the model that it is to change."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from raysharded.checkpoint.containers import forget_whole_files
from raysharded.checkpoint.locate import Source, locate, read_json
from raysharded.checkpoint.survey import same_values
from raysharded.checkpoint.tensors import TensorFiles
from raysharded.config import existing_path
from raysharded.errors import InputError, summary
from raysharded.model.linear import Lora
from raysharded.model.spec import ModelSpec

_CONFIG = "adapter_config.json"
# The last is where falcontune's resumable checkpoints keep the adapter.
_WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin", "pytorch_model.bin")
_PREFIX = "base_model.model."
_KEY = re.compile(r"(.+)\.lora_([AB])(?:\.default)?\.weight")

# PEFT keeps gaining variants, so any option that is on and not listed here is refused.
_HONOURED = {
    *("peft_type", "r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
}
_NO_EFFECT = {
    *("auto_mapping", "base_model_name_or_path", "revision", "task_type", "peft_version"),
    *("inference_mode", "lora_dropout", "merge_weights", "fan_in_fan_out", "megatron_core"),
    *("qalora_group_size", "eva_config", "runtime_config"),
}
# The other ways to start an adapter also change the base weights.
_PLAIN_VALUES = {"bias": ("none",), "init_lora_weights": (True, "gaussian", "eva", "orthogonal")}


@dataclass(frozen=True)
class _Target:
    down: str
    up: str
    rank: int
    scale: float


@dataclass(frozen=True)
class Adapter:
    files: TensorFiles
    targets: dict[str, _Target]
    """By the name of the model's linear."""

    @classmethod
    def open(cls, where: str, spec: ModelSpec, base: TensorFiles | None) -> Adapter:
        """Reads the config and the tensors' headers. `base` has the model's own tensors."""
        path = existing_path(where)
        source = locate(str(path.parent) if path and path.name in _WEIGHT_FILES else where)
        files = TensorFiles.open(source, [_weight_file(source)])
        try:
            checker = _Checker(files, source.folder / _CONFIG, spec)
            return cls(files, checker.targets(base))
        except (TypeError, AttributeError, re.error) as error:
            raise InputError(f"{source.folder / _CONFIG} is malformed: {summary(error)}") from None
        finally:
            forget_whole_files()

    @property
    def ranks(self) -> dict[str, int]:
        return {name: target.rank for name, target in self.targets.items()}

    def read(self, linears: Iterable[str], dtype: torch.dtype) -> dict[str, Lora]:
        loras = {}
        for name in filter(self.targets.__contains__, linears):
            target = self.targets[name]
            up = self.files.read(target.up).float() * target.scale
            loras[name] = Lora(self.files.read(target.down).to(dtype), up.to(dtype))
            if not all(tensor.isfinite().all() for tensor in loras[name]):
                raise InputError(
                    f"{self.files.path(target.up)} has values for {name} that are not finite in "
                    f"{dtype}. Its training diverged, or it needs a wider --dtype."
                )
        forget_whole_files()
        return loras


def _weight_file(source: Source) -> str:
    names = source.listing(remote=True)
    found = next((name for name in _WEIGHT_FILES if name in names), None)
    if found is None or _CONFIG not in names:
        missing = " or ".join(_WEIGHT_FILES[:2]) if _CONFIG in names else _CONFIG
        raise InputError(f"{source.name} has no {missing}, so it is not a whole PEFT adapter.")
    return found


class _Checker:
    def __init__(self, files: TensorFiles, path: Path, spec: ModelSpec) -> None:
        self._files, self._path, self._spec = files, path, spec
        self._config = read_json(path)
        self._shapes = {
            name: (outputs, linear.inputs)
            for linear in spec.linears()
            for name, outputs in zip(linear.names, linear.parts, strict=True)
        }

    def targets(self, base: TensorFiles | None) -> dict[str, _Target]:
        self._check_vocabulary()
        self._check_options()
        pairs: dict[str, dict[str, str]] = {}
        for key in self._files.entries:
            if match := _KEY.fullmatch(key.removeprefix(_PREFIX)):
                pairs.setdefault(self._own_name(match[1], key), {})[match[2]] = key
            else:
                self._check_unchanged(key, base)
        if not pairs:
            raise InputError(
                f"{self._files.source.name} holds no LoRA weights: it was saved empty. A training "
                "checkpoint's pytorch_model.bin may still have them."
            )
        for name in self._shapes:
            incomplete = len(pairs[name]) < 2 if name in pairs else self._is_targeted(name)
            if incomplete:
                file = self._files.path(next(iter(self._files.entries)))
                raise _other_model(f"{file} lacks weights for {name}, which its config targets")
        return {name: self._target(name, pair["A"], pair["B"]) for name, pair in pairs.items()}

    def _check_options(self) -> None:
        if (kind := self._config.get("peft_type", "LORA")) != "LORA":
            raise InputError(f"{self._path} has peft_type {kind!r}; only LORA is supported.")
        for name, value in self._config.items():
            plain = name in _HONOURED | _NO_EFFECT or value in _PLAIN_VALUES.get(name, ())
            if value and not plain:
                raise InputError(f"{self._path} has {name} {value!r:.80}, which is not supported.")

    def _check_vocabulary(self) -> None:
        spec = self._spec
        for key, entry in self._files.entries.items():
            named = spec.family.embedding in key or spec.family.head in key
            table = named and "lora_" not in key and entry.shape[1:] == (spec.hidden,)
            if table and entry.shape[0] != spec.vocabulary:
                raise InputError(
                    f"{self._files.path(key)} has a vocabulary of {entry.shape[0]} in {key}, "
                    f"but the model has {spec.vocabulary}. Added tokens are not supported."
                )

    def _check_unchanged(self, key: str, base: TensorFiles | None) -> None:
        """With an adapter for the head, PEFT also saves the model's head and embedding."""
        name = key.removeprefix(_PREFIX).replace(".base_layer.", ".")
        table = name in (self._spec.embedding, f"{self._spec.family.head}.weight")
        if table and (base is None or (name in base and same_values(self._files, key, base, name))):
            return
        raise InputError(
            f"{self._files.path(key)} holds {key}, which is not supported: only LoRA matrices of "
            "linear layers are."
        )

    def _own_name(self, name: str, key: str) -> str:
        # transformers 5 calls every family's mixture `mlp`.
        renamed = name.replace(".mlp.", f".{self._spec.family.mixture}.")
        if own := next((each for each in (name, renamed) if each in self._shapes), None):
            return own
        raise _other_model(
            f"{self._files.path(key)} changes {name}, which this model does not have"
        )

    def _is_targeted(self, name: str) -> bool:
        """By PEFT's rules. Experts and routers are linears only in older transformers."""
        config = self._config
        if ".experts." in name or name.endswith(".gate"):
            return False
        if _matches(name, config.get("exclude_modules")):
            return False
        if (layers := config.get("layers_to_transform")) not in (None, []):
            index = re.search(r"\.(\d+)\.", name)
            if not index or int(index[1]) not in (layers if isinstance(layers, list) else [layers]):
                return False
        return _matches(name, config.get("target_modules"))

    def _target(self, name: str, down: str, up: str) -> _Target:
        (outputs, inputs), files = self._shapes[name], self._files
        rank, alpha = (
            self._setting(name, "r", "rank_pattern"),
            self._setting(name, "lora_alpha", "alpha_pattern"),
        )
        if not (isinstance(rank, int) and rank > 0 and math.isfinite(alpha)):
            raise InputError(f"{self._path} has r {rank!r} and lora_alpha {alpha!r} for {name}.")
        for key, shape in ((down, (rank, inputs)), (up, (outputs, rank))):
            if files.entries[key].shape != shape:
                raise _other_model(
                    f"{files.path(key)} stores {key} as {list(files.entries[key].shape)}, but this "
                    f"model and a rank of {rank} imply {list(shape)}"
                )
            files.expect(key, shape)
        divisor = math.sqrt(rank) if self._config.get("use_rslora") else rank
        return _Target(down, up, rank, alpha / divisor)

    def _setting(self, name: str, plain: str, patterns: str) -> Any:
        for pattern, value in (self._config.get(patterns) or {}).items():
            if re.fullmatch(rf"(.*\.)?({pattern})", name):
                return value
        return self._config.get(plain, 8)  # PEFT's default for both.


def _matches(name: str, modules: str | list[str] | None) -> bool:
    if isinstance(modules, str):
        return re.fullmatch(modules, name) is not None
    return any(name == module or name.endswith(f".{module}") for module in modules or ())


def _other_model(problem: str) -> InputError:
    return InputError(f"{problem}. The adapter is for another model.")
