"""`raysharded bench`"""

from __future__ import annotations

import json
from argparse import Namespace
from dataclasses import asdict

from rich.console import Console
from rich.table import Table

from raysharded.bench.report import Report, Workload
from raysharded.bench.suite import run_suite
from raysharded.cli.parser import options_from
from raysharded.config import LoadOptions
from raysharded.terminal import format_bytes


def run(arguments: Namespace) -> None:
    workload = Workload(
        arguments.prompt_tokens, arguments.new_tokens, arguments.batches, arguments.repeats
    )
    options = options_from(arguments, LoadOptions)
    report = run_suite(options, workload, arguments.in_process, peers=not arguments.no_peers)
    if arguments.json:
        print(json.dumps(asdict(report)))
    else:
        _print_table(report)


def _print_table(report: Report) -> None:
    table = Table("system", "case", box=None, pad_edge=False)
    for title in ("batch", "tokens/s", "of floor"):
        table.add_column(title, justify="right")
    for row in report.rows:
        share = "" if row.floor_share is None else f"{row.floor_share:.0%}"
        table.add_row(row.system, row.case, str(row.batch), f"{row.tokens_per_second:,.1f}", share)
    console = Console(highlight=False, markup=False, width=160)
    bandwidth = f"{report.bandwidth_bytes_per_second / 1e9:,.0f} GB/s"
    console.print(f"{report.device}, copying at {bandwidth}", table, sep="\n")
    for index, stage in enumerate(report.stages):
        line = f"Stage {index}: planned peak {format_bytes(stage.planned_bytes)}"
        if stage.allocator_peak_bytes:
            line += f"; PyTorch's allocator held at most {format_bytes(stage.allocator_peak_bytes)}"
        console.print(line)
    for system, reason in report.skipped.items():
        console.print(f"Skipped {system}: {reason}")
