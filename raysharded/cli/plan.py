"""`raysharded plan`"""

from __future__ import annotations

import json
from argparse import Namespace
from typing import Any

import torch
from rich.console import Console
from rich.table import Table
from rich.text import Text

from raysharded.checkpoint.adapter import Adapter
from raysharded.cli.older_tools import training_defaults
from raysharded.cli.parser import options_from, training_options_from
from raysharded.config import LoadOptions, TrainOptions
from raysharded.errors import InputError
from raysharded.launch import Launcher
from raysharded.planning.advice import Remedy
from raysharded.planning.budget import useful_context
from raysharded.planning.caches import TYPICAL_REQUEST
from raysharded.planning.forecast import Forecast, forecast
from raysharded.planning.plan import DoesNotFitError, Plan, StagePlan
from raysharded.planning.timing import HANDOVER_SECONDS, USUAL_HOP_SECONDS, bandwidths
from raysharded.planning.training import Needs
from raysharded.stage.device import copy_bandwidth
from raysharded.terminal import format_bytes
from raysharded.training import lora
from raysharded.training.recipe import cutoff_for

_BAR_WIDTH = 20
_WORTHWHILE_GAIN = 1.15
_PARTS = (("█", "cyan"), ("▓", "green"), ("▒", "yellow"))


def run(arguments: Namespace) -> None:
    options, training = options_from(arguments, LoadOptions), training_options_from(arguments)
    launcher = Launcher(options)
    if arguments.train:
        launcher.training = _needs(launcher, arguments, training)
        if arguments.hop_ms:
            raise InputError("--hop-ms predicts generation, so it does not go with --train.")
    hops: list[float] = []
    try:
        plan = launcher.plan(None if arguments.train or arguments.hop_ms else hops.append)
    except DoesNotFitError as error:
        if remedies := launcher.remedies(error.longest_context):
            raise InputError(f"{error} {_describe(remedies)}") from None
        raise
    speed, basis = (None, "") if arguments.train else _predict(plan, options, arguments, hops)
    context, useful = plan.limits.context, useful_context(plan.footprint.spec, options)
    remedies = launcher.remedies(context) if context < useful and not arguments.train else []
    if arguments.json:
        prediction = speed and _speed_as_json(plan, speed)
        advice = [{"options": each.changes, "max_context": each.context} for each in remedies]
        print(json.dumps(_as_json(plan) | {"prediction": prediction, "remedies": advice}))
        return
    _print_table(plan)
    if remedies:
        print(f"The context is short. {_describe(remedies)}")
    if speed:
        print(
            f"Predicted for one stream: {_rounded(speed.tokens_per_second)} tokens/s, with {basis}."
        )
    if speed and context > useful and len(plan.stages) > 1:
        shorter = launcher.plan_for(useful)
        is_alike = shorter.storage is plan.storage and len(shorter.stages) == len(plan.stages)
        rate = (
            is_alike
            and forecast(
                shorter, speed.bandwidths, speed.hop_seconds, speed.runs_ahead
            ).tokens_per_second
        )
        if rate > _WORTHWHILE_GAIN * speed.tokens_per_second:
            print(f"--max-context {useful} allows a faster split: {_rounded(rate)} tokens/s.")


def _describe(remedies: list[Remedy]) -> str:
    listed = "; or ".join(f"{each.context} tokens {each.flags}" for each in remedies)
    return f"These devices hold {listed}."


def _predict(
    plan: Plan, options: LoadOptions, arguments: Namespace, hops: list[float]
) -> tuple[Forecast, str]:
    """With what it rests on."""
    devices = [stage.device for stage in plan.stages]
    rates = bandwidths(devices)
    if options.bandwidth:
        source = "given"
    elif devices[0].kind == "cpu":
        per_core = copy_bandwidth(torch.device("cpu")) / torch.get_num_threads()
        rates, source = [per_core * device.cores for device in devices], "measured here"
    else:
        source = "rated" if all(d.bandwidth for d in devices) else "assumed; see --bandwidth"
    if arguments.hop_ms:
        hop, origin = arguments.hop_ms / 1e3, "given"
    else:
        usual = USUAL_HOP_SECONDS[options.transport]
        hop, origin = (hops[0], "measured") if hops else (usual, "usual; see --hop-ms")
    listed = " and ".join(dict.fromkeys(_rounded(rate / 1e9) for rate in rates))
    basis = f"{listed} GB/s ({source}) and {_rounded(hop * 1e3)} ms a hop ({origin})"
    return forecast(plan, rates, hop, runs_ahead=options.transport == "auto"), basis


def _rounded(figure: float) -> str:
    return f"{figure:,.0f}" if figure >= 10 else f"{figure:.2g}"


def _speed_as_json(plan: Plan, speed: Forecast) -> dict[str, Any]:
    return {
        "tokens_per_second": speed.tokens_per_second,
        "stage_ms": [seconds * 1e3 for seconds in speed.stage_seconds],
        "busy_stage_ms": [stage.busy_step_seconds * 1e3 for stage in plan.stages],
        "hop_ms": speed.hop_seconds * 1e3,
        "handover_ms": HANDOVER_SECONDS * 1e3,
        "bandwidth": [rate / 1e9 for rate in speed.bandwidths],
    }


def _needs(launcher: Launcher, arguments: Namespace, stated: TrainOptions) -> Needs:
    """Of a run in which every example is as long as it may be."""
    spec, start = launcher.checkpoint.spec, next(iter(launcher.options.adapter.values()), None)
    options = TrainOptions.layered(training_defaults(arguments, launcher.options), stated.stated)
    if start is None:
        targets = lora.choose_targets(spec, options)
    else:
        targets = lora.targets_of(Adapter.open(start, spec, None), spec)
    cutoff = cutoff_for(spec, options)
    return Needs(targets, options.lora_dropout > 0, cutoff, cutoff * options.examples_at_once)


def _as_json(plan: Plan) -> dict[str, Any]:
    sizes = (
        "weight",
        "kv",
        "adapter",
        "workspace",
        "table",
        "runtime",
        "training",
        "peak",
        "budget",
        "host",
        "vision",
        "draft",
    )
    return {
        "max_context": plan.limits.context,
        "kv_blocks": plan.limits.pools.blocks,
        "pools": plan.limits.pools._asdict(),
        "typical_requests": plan.typical_requests if any(plan.limits.pools) else 0,
        "max_batch": plan.limits.step_sequences,
        "max_adapters": plan.spare_adapters,
        "step_tokens": plan.limits.step_tokens,
        "training_tokens": plan.training_tokens,
        "image_tokens": plan.vision.max_tokens if plan.vision else 0,
        "proposer": plan.proposer,
        "max_drafts": plan.limits.max_drafts,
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
    if summary := plan.footprint.spec.model.summary:
        console.print(summary, soft_wrap=True)
    console.print(table)
    weights, kv, other = symbols
    console.print(f"{weights} weights  {kv} {main}  {other} workspace, adapters and CUDA runtime")
    if images := plan.vision_line:
        console.print(images, soft_wrap=True)
    if speculation := plan.speculation_line:
        console.print(speculation, soft_wrap=True)
    for index, stage in enumerate(plan.stages):
        if stage.host_bytes:
            console.print(f"Stage {index} keeps {format_bytes(stage.host_bytes)} in host memory.")
    if not plan.training_tokens:
        tokens = min(TYPICAL_REQUEST, plan.limits.context)
        console.print(f"Room for {plan.typical_requests} request(s) of {tokens} tokens at once.")


def _sizes(stage: StagePlan) -> tuple[int, int, int]:
    weights = stage.weight_bytes + stage.tower_weight_bytes + stage.draft_weight_bytes
    main = stage.kv_bytes + stage.training_bytes
    return weights, main, stage.peak_bytes - weights - main


def _bar(stage: StagePlan, symbols: list[str]) -> Text:
    bar, filled = Text(), 0
    for size, symbol, (_, colour) in zip(_sizes(stage), symbols, _PARTS, strict=True):
        filled += size
        bar.append(symbol * (round(_BAR_WIDTH * filled / stage.budget_bytes) - len(bar)), colour)
    bar.append("." * (_BAR_WIDTH - len(bar)), "dim")
    return bar.append(f" {filled / stage.budget_bytes:.0%}")
