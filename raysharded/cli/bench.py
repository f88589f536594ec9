"""`raysharded bench`"""

from __future__ import annotations

import json
from argparse import Namespace
from dataclasses import asdict

from rich.console import Console
from rich.table import Table

from raysharded.bench.memory import SHORT_PROMPT
from raysharded.bench.report import Report, StageMemory, Workload
from raysharded.bench.suite import Suite
from raysharded.cli.parser import SERVING_CASES, chosen_adapter, options_from, training_options_from
from raysharded.config import LoadOptions
from raysharded.errors import InputError
from raysharded.terminal import format_bytes
from raysharded.text_files import read_text


def run(arguments: Namespace) -> None:
    stepwise = arguments.tokens or arguments.check
    if arguments.text and not stepwise:
        raise InputError("--text goes with --tokens or --check.")
    options = options_from(arguments, LoadOptions)
    training = training_options_from(arguments)
    _check_modes(arguments, options)
    suite = Suite(options, chosen_adapter(arguments, options), arguments.in_process)
    sizes = (arguments.prompt_tokens, arguments.new_tokens, arguments.batches)
    workload = Workload(*sizes, arguments.repeats)
    if arguments.train:
        report = suite.training(training, arguments.repeats, "transformers" in arguments.peers)
    elif stepwise:
        text = (
            arguments.text and read_text(arguments.text, encoding=arguments.encoding),
            arguments.seed,
        )
        report = suite.stepwise(arguments.tokens, *text, arguments.check, arguments.memory)
    elif arguments.memory:
        report = suite.memory()
    elif arguments.matmul:
        report = suite.matmul(arguments.batches, bool(arguments.peers))
    elif arguments.splitting:
        report = suite.splitting(workload)
    elif arguments.speculation:
        report = suite.speculation(workload)
    elif arguments.offloading:
        report = suite.offloading(workload)
    elif arguments.serving is not None:
        report = suite.serving(workload, arguments.serving or SERVING_CASES)
    else:
        report = suite.speed(workload, arguments.peers)
    if arguments.json:
        print(json.dumps(asdict(report)))
    else:
        _print(report)


def _check_modes(arguments: Namespace, options: LoadOptions) -> None:
    given = vars(arguments) | {"serving": arguments.serving is not None, "adapter": options.adapter}
    modes = ("train", "serving", "matmul", "splitting", "speculation", "offloading")
    alone = [name for name in modes if given[name]]
    others = [name for name in ("tokens", "check", "memory", "adapter") if given[name]]
    if alone and (clashes := alone[1:] + others):
        raise InputError(f"--{alone[0]} does not go with --{clashes[0]}.")


def _print(report: Report) -> None:
    console = Console(highlight=False, markup=False, width=160)
    if bandwidth := report.bandwidth_bytes_per_second:
        console.print(f"{report.device}, copying at {bandwidth / 1e9:,.0f} GB/s")
    else:
        console.print(report.device)
    if report.rows:
        console.print(_table(report))
    if report.load:
        console.print(_load_table(report))
    if link := report.link_bytes_per_second:
        console.print(f"From the host: {link / 1e9:,.1f} GB/s", _offloading_table(report), sep="\n")
    if report.startup_seconds:
        console.print(f"From the command to /health: {report.startup_seconds:.1f} s")
    for each in report.comparisons:
        figures = f"{each.value:,.1f} and {each.against:,.1f} {each.unit}"
        console.print(f"{each.case[0].upper()}{each.case[1:]}: {figures}, ratio {each.ratio:.2f}")
    if stepwise := report.stepwise:
        milliseconds = 1000 * stepwise.median_seconds
        console.print(f"Median: {milliseconds:.2f} ms per token, over {stepwise.tokens} tokens")
        if stepwise.perplexity is not None:
            console.print(f"Perplexity: {stepwise.perplexity:.4f}")
    for index, stage in enumerate(report.stages):
        console.print(f"Stage {index}: {_memory(stage, report.context)}")
    for system, reason in report.skipped.items():
        console.print(f"Skipped {system}: {reason}")


def _table(report: Report) -> Table:
    table = Table("system", "case", box=None, pad_edge=False)
    peaks = any(row.allocator_peak_bytes for row in report.rows)
    for title in ("batch", "tokens/s", "PyTorch's peak" if peaks else "of floor"):
        table.add_column(title, justify="right")
    if routed := any(row.distinct_experts for row in report.rows):
        table.add_column("experts read", justify="right")
    for row in report.rows:
        share = "" if row.floor_share is None else f"{row.floor_share:.0%}"
        share = format_bytes(row.allocator_peak_bytes) if row.allocator_peak_bytes else share
        cells = [row.system, row.case, str(row.batch), f"{row.tokens_per_second:,.1f}", share]
        if routed and row.distinct_experts:
            cells.append(f"{row.distinct_experts:.1f}")
        table.add_row(*cells)
    return table


def _load_table(report: Report) -> Table:
    table = Table("case", box=None, pad_edge=False)
    titles = ("streams", "prompts", "tokens/s", "prompt tokens/s", "first token, ms", "gap p99, ms")
    for title in titles:
        table.add_column(title, justify="right")
    for row in report.load:
        table.add_row(
            row.case,
            str(row.streams),
            "-".join(map(str, dict.fromkeys(row.prompt_tokens))),
            f"{row.tokens_per_second:,.1f}",
            f"{row.prompt_tokens_per_second:,.0f}",
            f"{1000 * row.first_token_seconds:,.1f}",
            "" if row.gap_p99_seconds is None else f"{1000 * row.gap_p99_seconds:,.1f}",
        )
    return table


def _offloading_table(report: Report) -> Table:
    table = Table("generated routing", box=None, pad_edge=False)
    titles = ("hits", "exact LRU", "MB a step", "tokens/s", "step, ms", "resident + link, ms")
    for title in (*titles, "ratio", "same tokens"):
        table.add_column(title, justify="right")
    for row in report.offloading:
        cells = [row.routing, f"{row.hit_rate:.1%}", f"{row.lru_hit_rate:.1%}"]
        cells += [f"{row.fetched_bytes / 1e6:,.0f}", f"{1 / row.step_seconds:,.1f}"]
        cells.append(f"{1000 * row.step_seconds:.2f}")
        if resident := row.resident_seconds:
            cells.append(f"{1000 * resident:.2f} + {1000 * row.link_seconds:.2f}")
            cells.append(f"{row.step_seconds / (resident + row.link_seconds):.2f}")
            cells.append("yes" if row.same_tokens else "no")
        table.add_row(*cells)
    return table


def _memory(stage: StageMemory, context: int) -> str:
    line = f"planned peak {format_bytes(stage.planned_bytes)}"
    if stage.measured_bytes:
        what = "measured" if stage.allocator_peak_bytes else "resident with Python and PyTorch"
        line += f", {what} {format_bytes(stage.measured_bytes)}"
    elif stage.allocator_peak_bytes:
        line += f", PyTorch's allocator alone {format_bytes(stage.allocator_peak_bytes)}"
    if stage.planned_host_bytes:
        line += f"; in host memory {format_bytes(stage.planned_host_bytes)} planned"
        if stage.measured_host_bytes:
            line += f", {format_bytes(stage.measured_host_bytes)} measured with the process"
    if stage.short_workspace_bytes and stage.full_workspace_bytes and context > SHORT_PROMPT:
        line += (
            f"; workspace {format_bytes(stage.short_workspace_bytes)} at {SHORT_PROMPT} tokens, "
            f"{format_bytes(stage.full_workspace_bytes)} at {context}"
        )
    return line
