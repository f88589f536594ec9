"""`raysharded plan`"""

from __future__ import annotations

import json
from argparse import Namespace
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from raysharded.cli.parser import options_from
from raysharded.config import LoadOptions
from raysharded.launch import Blueprint
from raysharded.planning.plan import Plan, StagePlan
from raysharded.terminal import format_bytes

_BAR_WIDTH = 20
_PARTS = (("weights", "█", "cyan"), ("KV pool", "▓", "green"), ("other", "▒", "yellow"))


def run(arguments: Namespace) -> None:
    plan = Blueprint(options_from(arguments, LoadOptions)).plan()
    if arguments.json:
        print(json.dumps(_as_json(plan)))
    else:
        _print_table(plan)


def _as_json(plan: Plan) -> dict[str, Any]:
    sizes = ("weight", "kv", "adapter", "workspace", "runtime", "peak", "budget")
    return {
        "max_context": plan.limits.context,
        "kv_blocks": plan.limits.kv_blocks,
        "max_batch": plan.limits.step_sequences,
        "max_adapters": plan.spare_adapters,
        "step_tokens": plan.limits.step_tokens,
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
    for title in ("stage", "layers", "device", *(name for name, _, _ in _PARTS), "budget"):
        table.add_column(title, justify="left" if title == "device" else "right", no_wrap=True)
    table.add_column("memory", no_wrap=True)
    console = Console(highlight=False, markup=False, width=160)
    symbols = [symbol for _, symbol, _ in _PARTS] if console.encoding == "utf-8" else list("#=+")
    for index, stage in enumerate(plan.stages):
        layers = stage.config.layers
        sizes = map(format_bytes, (*_sizes(stage), stage.budget_bytes))
        row = (str(index), f"{layers[0]}-{layers[-1]}", stage.device.name, *sizes)
        table.add_row(*row, _bar(stage, symbols))
    console.print(plan.headline, soft_wrap=True)
    console.print(table)
    weights, kv, other = symbols
    console.print(f"{weights} weights  {kv} KV pool  {other} workspace, adapters and CUDA runtime")


def _sizes(stage: StagePlan) -> tuple[int, int, int]:
    return (
        stage.weight_bytes,
        stage.kv_bytes,
        stage.peak_bytes - stage.weight_bytes - stage.kv_bytes,
    )


def _bar(stage: StagePlan, symbols: list[str]) -> Text:
    bar, filled = Text(), 0
    for size, symbol, (_, _, colour) in zip(_sizes(stage), symbols, _PARTS, strict=True):
        filled += size
        bar.append(symbol * (round(_BAR_WIDTH * filled / stage.budget_bytes) - len(bar)), colour)
    bar.append("." * (_BAR_WIDTH - len(bar)), "dim")
    return bar.append(f" {filled / stage.budget_bytes:.0%}")
