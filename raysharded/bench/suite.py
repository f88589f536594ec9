"""Put each system through the same cases, one system at a time."""

from __future__ import annotations

import gc
import logging
import os
import time
from contextlib import closing
from importlib.util import find_spec
from statistics import median

import torch

from raysharded.bench.ours import Ours
from raysharded.bench.peers import Transformers
from raysharded.bench.report import Report, Row, StageMemory, System, Workload
from raysharded.config import LoadOptions
from raysharded.errors import InputError, summary
from raysharded.launch import Blueprint
from raysharded.stage.device import ALLOCATOR_ENV, usable_cores

log = logging.getLogger(__name__)


def run_suite(options: LoadOptions, workload: Workload, in_process: bool, peers: bool) -> Report:
    os.environ.update(ALLOCATOR_ENV)
    blueprint = Blueprint(options)
    blueprint.preflight().read([0] * workload.prompt_tokens, room=workload.new_tokens)
    on_gpu = torch.cuda.is_available()
    device = torch.device(f"cuda:{(options.gpus or [0])[0]}" if on_gpu else "cpu")
    name = torch.cuda.get_device_name(device) if on_gpu else f"CPU, {len(usable_cores())} cores"
    report = Report(name, _copy_bandwidth(device), workload)

    with closing(blueprint.start(in_process)) as runtime:
        dtype = runtime.plan.dtype
        _measure(Ours(runtime, in_process), blueprint, report)
        measured = runtime.pipeline.peak_memory()
        for stage, peak in zip(runtime.plan.stages, measured, strict=True):
            report.stages.append(StageMemory(stage.peak_bytes, peak))
    if peers:
        dense = torch.float16 if dtype == torch.float16 else torch.bfloat16
        _measure_peer(blueprint, report, device, dense, nf4=False)
        _measure_peer(blueprint, report, device, dtype, nf4=True)
    return report


def _measure_peer(
    blueprint: Blueprint, report: Report, device: torch.device, dtype: torch.dtype, nf4: bool
) -> None:
    precision = str(dtype).removeprefix("torch.")
    name = f"transformers + bitsandbytes nf4, {precision}" if nf4 else f"transformers {precision}"
    if nf4 and find_spec("bitsandbytes") is None:
        report.skipped[name] = "bitsandbytes is not installed"
        return
    _free_memory()
    try:
        _measure(Transformers(name, blueprint, device, dtype, nf4), blueprint, report)
    except Exception as error:  # Typically, the model does not fit one device.
        report.skipped[name] = summary(error)


def _measure(system: System, blueprint: Blueprint, report: Report) -> None:
    work, vocabulary = report.workload, blueprint.spec.vocabulary
    log.info("Measuring %s.", system.name)
    [prompt] = work.prompts(1, vocabulary)
    system.time_prefill(prompt)
    seconds = median(system.time_prefill(prompt) for _ in range(work.repeats))
    report.rows.append(Row(system.name, "prefill", 1, work.prompt_tokens / seconds))

    for batch in work.batches:
        prompts = work.prompts(batch, vocabulary)
        try:
            runs = [system.time_decode(prompts, work.new_tokens) for _ in range(work.repeats)]
        except InputError as error:
            report.skipped[f"{system.name}, batch {batch}"] = str(error)
            continue
        step = median(runs) / work.new_tokens
        context = work.prompt_tokens + work.new_tokens / 2
        read = system.weight_bytes + batch * context * system.kv_token_bytes
        floor = read / report.bandwidth_bytes_per_second
        report.rows.append(Row(system.name, "decode", batch, batch / step, floor / step))


def _copy_bandwidth(device: torch.device) -> float:
    """Bytes read plus bytes written per second, by a copy far larger than any cache."""
    on_gpu = device.type == "cuda"
    source = torch.ones(2**28 if on_gpu else 2**26, device=device)
    target, copies, times = source.clone(), 10 if on_gpu else 1, []
    for _ in range(5):
        began = time.perf_counter()
        for _ in range(copies):
            target.copy_(source)
        target[0].item()
        times.append((time.perf_counter() - began) / copies)
    moved = 2 * source.nbytes
    del source, target
    _free_memory()
    return moved / median(times)


def _free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()
