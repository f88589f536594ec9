"""Which linears an adapter changes, how it starts, and what PEFT calls all that."""

from __future__ import annotations

import zlib
from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np

from raysharded.checkpoint.adapter import Adapter
from raysharded.config import TrainOptions, setting_error
from raysharded.errors import InputError
from raysharded.layers.lora import Matrices, Target
from raysharded.models.spec import ModelSpec

ALL_LINEAR = "all-linear"

_MIXTURE_LIMIT = "The routers and experts of a mixture cannot be trained."


def choose_targets(spec: ModelSpec, options: TrainOptions) -> dict[str, Target]:
    trainable, chosen = _trainable(spec), set[str]()
    in_layers = [name for name in trainable if name != spec.lm_head]
    has_experts = any(linear.num_experts for linear in spec.linears())
    for module in options.target_modules:
        found = in_layers if module == ALL_LINEAR else _matching(trainable, [module])
        if not found:
            known = ", ".join(dict.fromkeys(map(_short, trainable)))
            raise setting_error(
                "target_modules",
                f"--target-modules names {module!r:.80}, which this model has no linear to train "
                f"under. It has {known}. {_MIXTURE_LIMIT if has_experts else ''}".strip(),
            )
        chosen.update(found)
    target = Target(options.lora_r, options.lora_alpha / options.lora_r)
    return {name: target for name in trainable if name in chosen}


def targets_of(adapter: Adapter, spec: ModelSpec) -> dict[str, Target]:
    if stray := adapter.targets.keys() - _trainable(spec):
        raise InputError(f"{adapter.files.source.name} changes {min(stray)}. {_MIXTURE_LIMIT}")
    return {name: Target(each.rank, each.scale) for name, each in adapter.targets.items()}


def first_weights(spec: ModelSpec, targets: dict[str, Target], seed: int) -> Matrices:
    """Distributed as in PEFT, and seeded by name so that every split starts alike."""
    shapes, matrices = spec.matrix_shapes(), {}
    for name, (rank, _) in targets.items():
        (outputs, inputs), chance = (
            shapes[name],
            np.random.RandomState([seed, zlib.crc32(name.encode())]),
        )
        down = chance.uniform(-(inputs**-0.5), inputs**-0.5, (rank, inputs))
        matrices[name] = (down.astype(np.float32), np.zeros((outputs, rank), np.float32))
    return matrices


def peft_config(
    spec: ModelSpec, targets: dict[str, Target], model: str, dropout: float
) -> dict[str, Any]:
    [(usual, _)] = Counter(targets.values()).most_common(1)
    others = {name: target for name, target in targets.items() if target != usual}
    short = sorted(set(map(_short, targets)))
    short_is_exact = set(_matching(spec.matrix_shapes(), short)) == targets.keys()
    # In a multimodal model they would match a tower too, or a text-only class with other names.
    short_is_exact &= not any("language_model." in name for name in targets)
    transposed = any(x.transposed and x.names[0] in targets for x in spec.linears())
    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": model,
        "r": usual.rank,
        "lora_alpha": _alpha(usual),
        "lora_dropout": dropout,
        "target_modules": short if short_is_exact else list(targets),
        "rank_pattern": {name: target.rank for name, target in others.items()},
        "alpha_pattern": {name: _alpha(target) for name, target in others.items()},
        **({"fan_in_fan_out": True} if transposed else {}),
        "bias": "none",
        "inference_mode": True,
    }


def _alpha(target: Target) -> float:
    alpha = float(f"{target.scale * target.rank:.14g}")
    return int(alpha) if alpha.is_integer() else alpha


def _trainable(spec: ModelSpec) -> list[str]:
    return [name for linear in spec.linears() if linear.lora == "train" for name in linear.names]


def _matching(names: Iterable[str], modules: list[str]) -> list[str]:
    return [name for name in names if f".{name}".endswith(tuple(f".{m}" for m in modules))]


def _short(name: str) -> str:
    return name.rpartition(".")[2]
