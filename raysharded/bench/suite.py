"""Put each system through the same cases, one system at a time."""

from __future__ import annotations

import gc
import logging
from collections.abc import Callable, Collection, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from importlib.util import find_spec
from statistics import median
from tempfile import TemporaryDirectory
from typing import cast

import torch

from raysharded.bench import memory, offloading, speculation, stepwise
from raysharded.bench.llama_cpp import LlamaCpp
from raysharded.bench.ours import Ours
from raysharded.bench.perplexity import WINDOW
from raysharded.bench.report import Comparison, Report, Row, System, Workload
from raysharded.bench.serving import ServingBench
from raysharded.bench.static_decoder import StaticDecoder
from raysharded.bench.training import TrainingBench
from raysharded.checkpoint.quantize import import_bitsandbytes
from raysharded.config import LoadOptions, TrainOptions
from raysharded.errors import InputError, summary
from raysharded.launch import Launcher
from raysharded.planning.plan import DoesNotFitError
from raysharded.runtime import Runtime
from raysharded.stage.device import copy_bandwidth, cuda_ordinal, describe_gpu, usable_cores
from raysharded.stage.device_memory import prefer_expandable_segments
from raysharded.training.output import Output
from raysharded.training.recipe import cutoff_for

log = logging.getLogger(__name__)


class Suite:
    def __init__(self, options: LoadOptions, adapter: str | None, in_process: bool) -> None:
        # A repeated prompt must be computed again, or prefill would seem to take no time.
        options = options.model_copy(update={"prefix_cache": False, "vision": False})
        self._options, self._speculate = options.speculating_only_if_asked(), options.speculate
        self._adapter, self._in_process = adapter, in_process
        if (device := self._peer_device).type == "cuda":
            prefer_expandable_segments(device)

    def speed(self, workload: Workload, peers: Collection[str]) -> Report:
        launcher = Launcher(self._options)
        launcher.preflight().read([0] * workload.prompt_tokens, room=workload.new_tokens)
        device = self._peer_device
        bandwidth, vocabulary = copy_bandwidth(device), launcher.checkpoint.spec.vocab_size
        _free_memory()
        with self._running(launcher) as (runtime, report):
            report.bandwidth_bytes_per_second, report.workload = bandwidth, workload
            _measure(self._ours(runtime), vocabulary, report)
        spec = launcher.checkpoint.spec
        if "torch-int4" in peers and device.type == "cuda":
            with _as_a_peer(StaticDecoder.name, report), torch.cuda.device(device):
                _measure(StaticDecoder(spec, device), vocabulary, report)
        if "llama.cpp" in peers and device.type == "cpu":
            name = LlamaCpp.name_for(launcher.checkpoint)
            with _as_a_peer(name, report), TemporaryDirectory() as folder:
                _measure(LlamaCpp(launcher.checkpoint, folder), vocabulary, report)
        if "transformers" in peers:
            from raysharded.bench.peers import Transformers

            def measure(name: str, dtype: torch.dtype, nf4: bool) -> None:
                peer = Transformers(name, launcher.checkpoint, device, dtype, nf4)
                _measure(peer, vocabulary, report)

            _with_each_peer("transformers", measure, runtime.plan.dtype, report)
        return report

    def matmul(self, rows: list[int], peers: bool) -> Report:
        device, spec = self._peer_device, Launcher(self._options).checkpoint.spec
        info = describe_gpu(self._peer_gpu) if device.type == "cuda" else None
        if not info or info.obstacle:
            raise InputError(
                f"--matmul needs a GPU with Triton{f': {info.obstacle}' if info else ''}."
            )
        from raysharded.bench.matmul import race

        with torch.cuda.device(device):
            report = Report(info.name, bandwidth_bytes_per_second=(rate := copy_bandwidth(device)))
            report.rows += race(spec, rows, device, rate, peers, self._options.quantize)
        return report

    def splitting(self, workload: Workload) -> Report:
        """One stream on the stages that were asked for, and on one."""
        from raysharded.cluster.executor import RayExecutor

        stages = self._options.stage_count(torch.cuda.device_count())
        if stages < 2 or self._in_process:
            raise InputError("--splitting needs --stages 2 or more, and no --in-process.")
        first_gpu = self._options.gpus and self._options.gpus[:1]
        alone = {"stages": 1, "gpus": first_gpu}
        alone |= dict.fromkeys(("gpu_memory", "cpu_memory", "layers", "bandwidth"))
        alone["num_gpus"] = self._options.num_gpus and 1
        rows, form = [], None
        for options in (self._options.model_copy(update=alone), self._options):
            launcher = Launcher(options)
            if form:  # More devices might fit more exact weights.
                launcher.checkpoint.choose(form)
            launcher.preflight().read([0] * workload.prompt_tokens, room=workload.new_tokens)
            with self._running(launcher) as (runtime, report):
                ours, prompts = self._ours(runtime), workload.prompts(1, runtime.prompts.vocabulary)
                runs = [
                    ours.time_decode(prompts, workload.new_tokens) for _ in range(workload.repeats)
                ]
                rows.append(Row(ours.name, "decode", 1, workload.new_tokens / median(runs)))
                form = runtime.plan.storage.quantization
                executor = cast(RayExecutor, runtime.executor)
                hidden_bytes = launcher.checkpoint.spec.hidden_size * runtime.plan.dtype.itemsize
                hop, call = 1e6 * executor.time_hop(hidden_bytes), 1e6 * executor.time_call()
        whole, split = (1e6 / row.tokens_per_second for row in rows)
        costs = {"each extra stage per token": (split - whole) / (stages - 1), "a hop alone": hop}
        report.rows = rows
        report.comparisons = [
            Comparison(f"{what}, and a bare Ray call", "microseconds", cost, call)
            for what, cost in costs.items()
        ]
        return report

    def speculation(self, workload: Workload) -> Report:
        options = self._options.model_copy(update={"speculate": self._speculate or None})
        reader = (launcher := Launcher(options)).preflight()
        if not options.random_weights:
            reader.need_tokenizer()
        reader.read([0] * workload.prompt_tokens, room=workload.new_tokens + 1)
        with self._running(launcher) as (runtime, report):
            if runtime.plan.proposer is None:
                raise InputError("This model takes no draft tokens, so --speculation cannot run.")
            report.comparisons += speculation.compare(runtime, workload, options.random_weights)
        return report

    def offloading(self, workload: Workload) -> Report:
        """Then with the same split and no budgets, if the devices hold all experts."""
        options = self._options.model_copy(update={"prefix_cache": True, "speculate": 0})
        launcher, self._in_process = Launcher(options), True
        longest = max(workload.prompt_tokens, workload.new_tokens)
        launcher.preflight().read([0] * longest, room=1)
        with self._running(launcher) as (runtime, report):
            if not (plan := runtime.plan).offloads:
                raise InputError("This plan offloads no experts. Give a smaller --gpu-memory.")
            offloaded, resident = offloading.measure(runtime, workload), None
            bandwidth = offloading.link_bandwidth(runtime)
        layers = tuple(len(stage.config.layers) for stage in plan.stages)
        changes = {"gpu_memory": None, "cpu_memory": (0,), "layers": layers}
        launcher = Launcher(options.model_copy(update=changes | {"max_context": report.context}))
        if plan.storage.quantization:
            launcher.checkpoint.choose(plan.storage.quantization)
        _free_memory()
        try:
            with self._running(launcher) as (runtime, _):
                resident = offloading.measure(runtime, workload)
        except DoesNotFitError as error:
            report.skipped["resident experts"] = str(error)
        report.workload, report.link_bytes_per_second = workload, bandwidth
        report.offloading, prefill = offloading.compare(offloaded, resident, bandwidth)
        report.comparisons.append(prefill)
        return report

    def training(self, options: TrainOptions, repeats: int, peers: bool) -> Report:
        launcher = Launcher(self._options)
        launcher.open_local_weights()
        checkpoint = launcher.checkpoint
        options = TrainOptions.layered({"cutoff_len": self._options.max_context}, options.stated)
        bench = TrainingBench(options, cutoff_for(checkpoint.spec, options), repeats)
        with TemporaryDirectory() as folder, Output(folder, False, False) as output:
            recipe = bench.recipe(checkpoint, output)
            launcher.training = recipe.needs
            with self._running(launcher) as (runtime, report):
                row = bench.ours(self._ours(runtime).name, runtime, recipe)
        peaks = [stage.allocator_peak_bytes or 0 for stage in report.stages]
        report.rows.append(replace(row, allocator_peak_bytes=sum(peaks) or None))
        if peers:
            from raysharded.bench.peers import load

            def measure(name: str, dtype: torch.dtype, nf4: bool) -> None:
                model = load(checkpoint, self._peer_device, dtype, nf4)
                report.rows += bench.peer(name, model, recipe, dtype)

            _with_each_peer("transformers + peft", measure, runtime.plan.dtype, report)
        return report

    def stepwise(
        self,
        count: int | None,
        text: str | None,
        seed: int,
        check: bool,
        stress: bool,
    ) -> Report:
        launcher = Launcher(self._options, default_quantize="none" if check else None)
        count = launcher.need_context("--tokens", count, WINDOW)
        tokens = stepwise.choose_tokens(launcher.preflight(), text, count, seed)
        with self._running(launcher) as (runtime, report):
            report.stepwise = stepwise.measure(runtime, tokens, self._adapter, check)
            speed = 1 / report.stepwise.median_seconds
            report.rows.append(Row(self._ours(runtime).name, "token by token", 1, speed))
            if stress:
                report.stages = memory.stress(runtime, self._adapter)
        return report

    def memory(self) -> Report:
        with self._running(Launcher(self._options)) as (runtime, report):
            report.stages = memory.stress(runtime, self._adapter)
        return report

    def serving(self, workload: Workload, cases: list[str]) -> Report:
        options = self._options.model_copy(update={"prefix_cache": True})
        bench = ServingBench(options, workload, self._in_process)
        bench.check(cases)
        under_load = bench.under_load(options) if "load" in cases else None
        if under_load and set(cases) == {"load"}:
            return under_load
        http, served = bench.over_http(cases)
        with self._running(bench.launcher) as (runtime, report):
            report.workload = workload
            report.comparisons = [*bench.on_engine(runtime, cases, http), *served]
        if under_load:
            report.load, report.startup_seconds = under_load.load, under_load.startup_seconds
            report.comparisons += under_load.comparisons
            report.skipped |= under_load.skipped
        return report

    @property
    def _peer_gpu(self) -> int:
        return (self._options.gpus or [0])[0]

    @property
    def _peer_device(self) -> torch.device:
        if torch.cuda.is_available():
            return torch.device("cuda", cuda_ordinal(self._peer_gpu))
        return torch.device("cpu")

    def _ours(self, runtime: Runtime) -> Ours:
        return Ours(runtime, [self._adapter] if self._adapter else [], self._in_process)

    @contextmanager
    def _running(self, launcher: Launcher) -> Iterator[tuple[Runtime, Report]]:
        with closing(launcher.start(self._in_process)) as runtime:
            device = runtime.executor.worker_infos[0].info
            name = device.name if device.kind == "cuda" else f"CPU, {len(usable_cores())} cores"
            report = Report(name, runtime.plan.limits.context)
            yield runtime, report
            report.stages = report.stages or memory.read_stages(runtime)


def _with_each_peer(
    library: str,
    measure: Callable[[str, torch.dtype, bool], None],
    ours: torch.dtype,
    report: Report,
) -> None:
    """Dense in 16 bits and with our activations, and in NF4 with those."""
    if find_spec("bitsandbytes"):
        import_bitsandbytes()  # Before transformers or peft does, with its download.
    dense = torch.float16 if ours == torch.float16 else torch.bfloat16
    for dtype, nf4 in dict.fromkeys(((dense, False), (ours, False), (ours, True))):
        name = f"{library}{' + bitsandbytes nf4,' * nf4} {str(dtype).removeprefix('torch.')}"
        if nf4 and find_spec("bitsandbytes") is None:
            report.skipped[name] = "bitsandbytes is not installed"
            continue
        with _as_a_peer(name, report):
            measure(name, dtype, nf4)


@contextmanager
def _as_a_peer(name: str, report: Report) -> Iterator[None]:
    _free_memory()
    try:
        yield
    except Exception as error:  # Typically, the model does not fit one device.
        report.skipped[name] = summary(error)


def _measure(system: System, vocabulary: int, report: Report) -> None:
    work = report.workload
    assert work and report.bandwidth_bytes_per_second
    log.info("Measuring %s.", system.name)
    [prompt] = work.prompts(1, vocabulary)
    system.time_prefill(prompt)
    seconds = median(system.time_prefill(prompt) for _ in range(work.repeats))
    report.rows.append(Row(system.name, "prefill", 1, work.prompt_tokens / seconds))

    for batch in work.batches:
        prompts = work.prompts(batch, vocabulary)
        try:
            runs = [system.time_decode(prompts, work.new_tokens) for _ in range(work.repeats)]
            used = (
                system.count_experts(prompts, work.new_tokens) if isinstance(system, Ours) else None
            )
        except InputError as error:
            report.skipped[f"{system.name}, batch {batch}"] = str(error)
            continue
        step = median(runs) / work.new_tokens
        context = work.prompt_tokens + work.new_tokens / 2
        distinct, weight_bytes = used or (None, system.weight_bytes)
        read = weight_bytes + batch * system.cache_bytes(context)
        floor = read / report.bandwidth_bytes_per_second
        report.rows.append(
            Row(system.name, "decode", batch, batch / step, floor / step, distinct_experts=distinct)
        )


def _free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()
