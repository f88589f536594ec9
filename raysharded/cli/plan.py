"""`raysharded plan`"""

from __future__ import annotations

import json
from argparse import Namespace
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from raysharded.checkpoint.adapter import Adapter
from raysharded.cli.dialects import training_defaults
from raysharded.cli.parser import options_from, training_options_from
from raysharded.config import LoadOptions, TrainOptions
from raysharded.launch import Blueprint
from raysharded.planning.plan import Plan, StagePlan
from raysharded.planning.training import Needs
from raysharded.terminal import format_bytes
from raysharded.training import lora
from raysharded.training.recipe import cutoff_for

_BAR_WIDTH = 20
_PARTS = (("█", "cyan"), ("▓", "green"), ("▒", "yellow"))


def run(arguments: Namespace) -> None:
    options, training = options_from(arguments, LoadOptions), training_options_from(arguments)
    blueprint = Blueprint(options)
    if arguments.train:
        blueprint.training = _needs(blueprint, training)
    plan = blueprint.plan()
    if arguments.json:
        print(json.dumps(_as_json(plan)))
    else:
        _print_table(plan)


def _needs(blueprint: Blueprint, stated: TrainOptions) -> Needs:
    """Of a run in which every example is as long as it may be."""
    spec, start = blueprint.checkpoint.spec, next(iter(blueprint.options.adapter.values()), None)
    options = TrainOptions.layered(training_defaults(blueprint.options), stated.stated)
    if start is None:
        targets = lora.choose_targets(spec, options)
    else:
        targets = lora.targets_of(Adapter.open(start, spec, None), spec)
    cutoff = cutoff_for(spec, options)
    return Needs(targets, options.lora_dropout > 0, cutoff, cutoff * options.examples_at_once)


def _as_json(plan: Plan) -> dict[str, Any]:
    sizes = ("weight", "kv", "adapter", "workspace", "runtime", "training", "peak", "budget")
    return {
        "max_context": plan.limits.context,
        "kv_blocks": plan.limits.kv_blocks,
        "max_batch": plan.limits.step_sequences,
        "max_adapters": plan.spare_adapters,
        "step_tokens": plan.limits.step_tokens,
        "training_tokens": plan.training_tokens,
        "quantize": plan.storage.method,
        "weights": plan.storage.label,
        "dtype": str(plan.dtype).removeprefix("torch."),
        "stages": [
            {"layers": [stage.config.layers.start, stage.config.layers.stop]}
            | {f"{size}_bytes": getattr(stage, f"{size}_bytes") for size in sizes}
            for stage in plan.stages
        ],
    }


def _print_table(plan: Plan) -> None:
    table = Table(box=None, pad_edge=False)
    main = "training" if plan.training_tokens else "KV pool"
    for title in ("stage", "layers", "device", "weights", main, "other", "budget"):
        table.add_column(title, justify="left" if title == "device" else "right", no_wrap=True)
    table.add_column("memory", no_wrap=True)
    console = Console(highlight=False, markup=False, width=160)
    symbols = [symbol for symbol, _ in _PARTS] if console.encoding == "utf-8" else list("#=+")
    for index, stage in enumerate(plan.stages):
        layers = stage.config.layers
        sizes = map(format_bytes, (*_sizes(stage), stage.budget_bytes))
        row = (str(index), f"{layers[0]}-{layers[-1]}", stage.device.name, *sizes)
        table.add_row(*row, _bar(stage, symbols))
    console.print(plan.headline, soft_wrap=True)
    console.print(table)
    weights, kv, other = symbols
    console.print(f"{weights} weights  {kv} {main}  {other} workspace, adapters and CUDA runtime")


def _sizes(stage: StagePlan) -> tuple[int, int, int]:
    main = stage.kv_bytes + stage.training_bytes
    return stage.weight_bytes, main, stage.peak_bytes - stage.weight_bytes - main


def _bar(stage: StagePlan, symbols: list[str]) -> Text:
    bar, filled = Text(), 0
    for size, symbol, (_, colour) in zip(_sizes(stage), symbols, _PARTS, strict=True):
        filled += size
        bar.append(symbol * (round(_BAR_WIDTH * filled / stage.budget_bytes) - len(bar)), colour)
    bar.append("." * (_BAR_WIDTH - len(bar)), "dim")
    return bar.append(f" {filled / stage.budget_bytes:.0%}")
