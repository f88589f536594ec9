"""Which linears an adapter changes, how it starts, and what PEFT calls all that."""

from __future__ import annotations

import zlib
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from raysharded.checkpoint.adapter import Adapter
from raysharded.config import TrainOptions, setting_error
from raysharded.errors import InputError
from raysharded.layers.lora import Matrices, Target, ranks_of
from raysharded.models.spec import ModelSpec

ALL_LINEAR, ALL, EXPERTS = "all-linear", "all", "experts"


def choose_targets(spec: ModelSpec, options: TrainOptions) -> dict[str, Target]:
    linears, stacks, chosen = _trainable(spec), _stacks(spec), set[str]()
    in_layers = [name for name in linears if name != spec.lm_head]
    groups = {ALL_LINEAR: in_layers, ALL: in_layers + stacks, EXPERTS: stacks}
    for module in options.target_modules:
        # A bare `down_proj` stands for plain linears only.
        found = groups.get(module) or _matching(linears + stacks * ("." in module), [module])
        if not found:
            known = [*map(_short, linears), *[EXPERTS] * bool(stacks), *map(_short_stack, stacks)]
            raise setting_error(
                "target_modules",
                f"--target-modules names {module!r:.80}, which this model has no linear to train "
                f"under. It has {', '.join(dict.fromkeys(known))}."
                + " Routers cannot be trained."
                * bool(stacks),
            )
        chosen.update(found)
    target = Target(options.lora_r, options.lora_alpha / options.lora_r)
    return {name: target for name in linears + stacks if name in chosen}


def targets_of(adapter: Adapter, spec: ModelSpec) -> dict[str, Target]:
    if stray := adapter.targets.keys() - {*_trainable(spec), *_stacks(spec)}:
        raise InputError(
            f"{adapter.files.source.name} changes {min(stray)}, which cannot be trained."
        )
    return {name: Target(each.rank, each.scale) for name, each in adapter.targets.items()}


def first_weights(spec: ModelSpec, targets: dict[str, Target], seed: int) -> Matrices:
    """Distributed as in PEFT, and seeded by name so that every split, and any subset of the
    targets, starts alike."""
    linears, matrices = {name: x for x in spec.linears() for name in x.lora_names}, {}
    for name, (rank, _) in targets.items():
        linear, chance = linears[name], np.random.RandomState([seed, zlib.crc32(name.encode())])
        stack, bound = [linear.num_experts] if linear.num_experts else [], linear.inputs**-0.5
        outputs = linear.lora_parts[linear.lora_names.index(name)]
        matrices[name] = (
            chance.uniform(-bound, bound, (*stack, rank, linear.inputs)).astype(np.float32),
            np.zeros((*stack, outputs, rank), np.float32),
        )
    return matrices


def peft_config(
    spec: ModelSpec, targets: dict[str, Target], model: str, dropout: float
) -> dict[str, Any]:
    [(usual, _)] = Counter(targets.values()).most_common(1)
    others = {name: target for name, target in targets.items() if target != usual}
    stacks = [name for name in _stacks(spec) if name in targets]
    linears = [name for name in targets if name not in stacks]
    parameters = _spelled(stacks, _short_stack, _stacks(spec))
    transposed = any(x.transposed and x.names[0] in targets for x in spec.linears())
    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": model,
        "r": usual.rank,
        "lora_alpha": _alpha(usual),
        # PEFT refuses to load target_parameters with dropout, or with fan_in_fan_out.
        "lora_dropout": 0.0 if stacks else dropout,
        "target_modules": _spelled(linears, _short, spec.matrix_shapes()),
        **({"target_parameters": parameters} if stacks else {}),
        "rank_pattern": ranks_of(others),
        "alpha_pattern": {name: _alpha(target) for name, target in others.items()},
        **({"fan_in_fan_out": True} if transposed and not stacks else {}),
        "bias": "none",
        "inference_mode": True,
    }


def _spelled(names: list[str], shorten: Callable[[str], str], among: Iterable[str]) -> list[str]:
    """By their endings, if those match no others."""
    short = sorted(set(map(shorten, names)))
    # In a multimodal model they would match a tower too, or a text-only class with other names.
    is_multimodal = any("language_model." in name for name in names)
    return short if set(_matching(among, short)) == set(names) and not is_multimodal else names


def _alpha(target: Target) -> float:
    alpha = float(f"{target.scale * target.rank:.14g}")
    return int(alpha) if alpha.is_integer() else alpha


def _trainable(spec: ModelSpec) -> list[str]:
    return [name for linear in spec.linears() if linear.lora == "train" for name in linear.names]


def _stacks(spec: ModelSpec) -> list[str]:
    return [linear.stacked_name for linear in spec.linears() if linear.num_experts]


def _matching(names: Iterable[str], modules: list[str]) -> list[str]:
    return [name for name in names if f".{name}".endswith(tuple(f".{m}" for m in modules))]


def _short(name: str) -> str:
    return name.rpartition(".")[2]


def _short_stack(name: str) -> str:
    return ".".join(name.split(".")[-2:])
