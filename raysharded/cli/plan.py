"""`raysharded plan`"""

from __future__ import annotations

import json
from argparse import Namespace
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from rich.console import Console, JustifyMethod
from rich.table import Table
from rich.text import Text

from raysharded.checkpoint.adapter import Adapter
from raysharded.cli.older_tools import training_defaults
from raysharded.cli.parser import options_from, training_options_from
from raysharded.config import LoadOptions, TrainOptions
from raysharded.errors import InputError
from raysharded.launch import Launcher
from raysharded.planning.advice import Remedy
from raysharded.planning.budget import ESSENTIAL_CONTEXT, useful_context
from raysharded.planning.caches import TYPICAL_REQUEST
from raysharded.planning.forecast import Forecast, forecast
from raysharded.planning.plan import DoesNotFitError, Plan, StagePlan
from raysharded.planning.rollouts import rollouts_at_once
from raysharded.planning.timing import (
    HANDOVER_SECONDS,
    USUAL_HOP_SECONDS,
    bandwidths,
    link_bandwidth,
)
from raysharded.planning.training_memory import Needs
from raysharded.stage.config import Offload
from raysharded.stage.device import copy_bandwidth
from raysharded.terminal import format_bytes
from raysharded.training import lora
from raysharded.training.objectives import OBJECTIVES
from raysharded.training.recipe import cutoff_for

_BAR_WIDTH = 20
_WORTHWHILE_GAIN = 1.15
_CONTEXT_FACTOR = 4
_COLOURS = ("cyan", "magenta", "green", "yellow")
_SYMBOLS, _ASCII_SYMBOLS = "█▚▓▒", "#%=+"


def run(arguments: Namespace) -> None:
    options, training = options_from(arguments, LoadOptions), training_options_from(arguments)
    launcher = Launcher(options)
    if arguments.train:
        launcher.training = _needs(launcher, arguments, training)
        if arguments.hop_ms:
            raise InputError("--hop-ms predicts generation, so it does not go with --train.")
    needs = launcher.training if training.objective == "grpo" else None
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
    others = [] if arguments.train else _other_contexts(launcher, plan)
    if arguments.json:
        prediction = speed and _speed_as_json(plan, speed)
        advice = [{"options": each.changes, "max_context": each.context} for each in remedies]
        shares = [
            {"max_context": other.limits.context, "resident_share": other.resident_share}
            for other in others
        ]
        more = {"prediction": prediction, "remedies": advice, "other_contexts": shares}
        rollouts = {"rollouts_at_once": rollouts_at_once(plan, needs)} if needs else {}
        print(json.dumps(_as_json(plan) | more | rollouts))
        return
    _print_table(plan)
    if needs:
        print(
            f"Room for {rollouts_at_once(plan, needs)} of a step's {needs.rollouts} rollouts at "
            "once, at the full length. The KV pool is counted under training."
        )
    if remedies:
        print(f"The context is short. {_describe(remedies)}")
    if others:
        print(_describe_contexts(plan, others))
    if speed:
        print(f"Predicted for one stream: {_describe_speed(plan, speed)}, with {basis}.")
    if speed and context > useful and len(plan.stages) > 1 and not plan.offloads:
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


def _other_contexts(launcher: Launcher, plan: Plan) -> list[Plan]:
    """Plans that show what the context costs in resident experts, if it costs any."""
    spec, context = plan.footprint.spec, plan.limits.context
    lengths = {max(context, useful_context(spec, launcher.options))}
    if plan.offloads:
        lengths = {context // _CONTEXT_FACTOR, min(context * _CONTEXT_FACTOR, spec.context)}
    plans = []
    for length in sorted(lengths - {context}) if plan.footprint.has_experts else ():
        with suppress(InputError):
            plans += [launcher.plan_for(length)] if length >= ESSENTIAL_CONTEXT else []
    return [other for other in plans if plan.offloads or other.offloads]


def _describe_contexts(plan: Plan, others: list[Plan]) -> str:
    shares = " and ".join(
        f"{other.resident_share:.0%} with --max-context {other.limits.context}"
        + f" (in steps of {other.limits.step_tokens} tokens)"
        * (plan.offloads and other.limits.step_tokens != plan.limits.step_tokens)
        for other in others
    )
    how = "The context takes from the cache"
    if not plan.offloads:
        how = "Offloading gives a longer context, at a lower speed"
    return f"{how}: the resident share of experts would be {shares}."


def _describe_speed(plan: Plan, speed: Forecast) -> str:
    rate = f"{_rounded(speed.tokens_per_second)} tokens/s"
    if not plan.offloads:
        return rate
    return (
        f"from {rate} if routing has no locality to "
        f"{_rounded(speed.tokens_per_second_all_hits)} if every expert hits"
    )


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
        is_rated = all(device.bandwidth for device in devices if device.kind == "cuda")
        source = "rated" if is_rated else "assumed; see --bandwidth"
    source += "; the CPU's goes by its cores" * bool(plan.cpu_layers)
    if arguments.hop_ms:
        hop, origin = arguments.hop_ms / 1e3, "given"
    else:
        usual = USUAL_HOP_SECONDS[options.transport]
        hop, origin = (hops[0], "measured") if hops else (usual, "usual; see --hop-ms")
    basis = f"{_listed(rates)} ({source})"
    if plan.offloads:
        unknown = any(d.kind == "cuda" and not d.link_bandwidth for d in devices)
        link = "rated" if all(device.link_bandwidth for device in devices) else "assumed"
        links = _listed([*map(link_bandwidth, devices)])
        basis += f", {links} from the host ({link}{': PCIe 4.0 x16' * unknown})"
    basis += f" and {_rounded(hop * 1e3)} ms a hop ({origin})"
    return forecast(plan, rates, hop, runs_ahead=options.transport == "auto"), basis


def _listed(rates: list[float]) -> str:
    return " and ".join(dict.fromkeys(_rounded(rate / 1e9) for rate in rates)) + " GB/s"


def _rounded(figure: float) -> str:
    return f"{figure:,.0f}" if figure >= 10 else f"{figure:.2g}"


def _speed_as_json(plan: Plan, speed: Forecast) -> dict[str, Any]:
    return {
        "tokens_per_second": speed.tokens_per_second,
        "tokens_per_second_all_hits": speed.tokens_per_second_all_hits,
        "fetch_ms": [seconds * 1e3 for seconds in speed.fetch_seconds],
        "link_bandwidth": [link_bandwidth(stage.device) / 1e9 for stage in plan.stages],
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
    options.check_rollout_settings()
    objective = OBJECTIVES[options.objective](options)
    needs = objective.most_needs(cutoff_for(spec, options), targets)
    return replace(needs, keeps_reference=start is not None and objective.uses_reference)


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
        "cache",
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
        "streamed_tokens": plan.limits.streamed_tokens,
        "resident_share": plan.resident_share,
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
            | {
                "device": stage.device.kind,
                "resident_share": stage.resident_share,
                "offload": _offload_as_json(stage.config.offload),
                "maps_tables": stage.config.maps_tables,
            }
            for stage in plan.stages
        ],
    }


def _offload_as_json(offload: Offload | None) -> dict[str, Any] | None:
    if offload is None:
        return None
    return offload._asdict() | {"layers": [offload.layers.start, offload.layers.stop]}


def _print_table(plan: Plan) -> None:
    console = Console(highlight=False, markup=False, width=160)
    symbols = _SYMBOLS if console.encoding == "utf-8" else _ASCII_SYMBOLS
    main = "training" if plan.training_tokens else "KV pool"
    titles = ["weights", "expert cache", main, "other", "budget", "host", "resident"]
    hidden = () if plan.offloads else ("expert cache", "host", "resident")
    table = Table(box=None, pad_edge=False)
    for title in ("stage", "layers", "device", *titles, "memory"):
        if title not in hidden:
            justify: JustifyMethod = "left" if title in ("device", "memory") else "right"
            table.add_column(title, justify=justify, no_wrap=True)
    for index, stage in enumerate(plan.stages):
        layers = stage.config.layers
        sizes = map(format_bytes, (*_sizes(stage), stage.budget_bytes, stage.host_bytes))
        cells = zip(titles, (*sizes, f"{stage.resident_share:.0%}"), strict=True)
        row = (str(index), f"{layers[0]}-{layers[-1]}", stage.device.name)
        table.add_row(*row, *(x for title, x in cells if title not in hidden), _bar(stage, symbols))
    console.print(plan.headline, soft_wrap=True)
    if summary := plan.footprint.spec.model.summary:
        console.print(summary, soft_wrap=True)
    console.print(table)
    parts = zip(symbols, (*titles[:3], "workspace, adapters and CUDA runtime"), strict=True)
    console.print("  ".join(f"{symbol} {part}" for symbol, part in parts if part not in hidden))
    if offload := plan.offload_line:
        console.print(offload, soft_wrap=True)
    if images := plan.vision_line:
        console.print(images, soft_wrap=True)
    if speculation := plan.speculation_line:
        console.print(speculation, soft_wrap=True)
    for index, stage in enumerate(plan.stages):
        if stage.host_bytes and not plan.offloads:
            console.print(f"Stage {index} keeps {format_bytes(stage.host_bytes)} in host memory.")
    if not plan.training_tokens:
        tokens = min(TYPICAL_REQUEST, plan.limits.context)
        console.print(f"Room for {plan.typical_requests} request(s) of {tokens} tokens at once.")


def _sizes(stage: StagePlan) -> tuple[int, int, int, int]:
    weights = stage.weight_bytes + stage.tower_weight_bytes + stage.draft_weight_bytes
    main = stage.kv_bytes + stage.training_bytes
    return weights, stage.cache_bytes, main, stage.peak_bytes - weights - stage.cache_bytes - main


def _bar(stage: StagePlan, symbols: str) -> Text:
    bar, filled = Text(), 0
    for size, symbol, colour in zip(_sizes(stage), symbols, _COLOURS, strict=True):
        filled += size
        bar.append(symbol * (round(_BAR_WIDTH * filled / stage.budget_bytes) - len(bar)), colour)
    bar.append("." * (_BAR_WIDTH - len(bar)), "dim")
    return bar.append(f" {filled / stage.budget_bytes:.0%}")
