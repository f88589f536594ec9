"""What serving costs and saves: HTTP, the prefix cache, and adapters that share a batch."""

from __future__ import annotations

import json
import logging
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import numpy as np
import psutil
import torch
from safetensors.torch import save_file

from raysharded.bench.client import Client, served
from raysharded.bench.load import LoadBench, save_word_tokenizer
from raysharded.bench.ours import Ours
from raysharded.bench.report import Comparison, Report, Workload
from raysharded.config import LoadOptions, Sampling
from raysharded.engine import streams
from raysharded.errors import InputError
from raysharded.launch import Launcher
from raysharded.models.spec import ModelSpec
from raysharded.runtime import Runtime

log = logging.getLogger(__name__)

STREAMS = 32
PREFIX_TOKENS = 1000
ADAPTERS = 4
_QUESTION_TOKENS = 16

Generate = Callable[[list[list[int]], int], object]
"""Streams that many tokens for each prompt at once, and returns when all have come."""


class ServingBench:
    def __init__(self, options: LoadOptions, work: Workload, in_process: bool) -> None:
        self._options = options.model_copy(update={"max_adapters": ADAPTERS, "vision": False})
        self._work, self._in_process = work, in_process
        self.launcher = Launcher(self._options)
        self._spec, self._chance = self.launcher.checkpoint.spec, np.random.default_rng(0)

    def check(self, cases: list[str]) -> None:
        if self.launcher.address and {"http", "memory", "load"} & set(cases):
            raise InputError(
                "The cases http, memory and load need an embedded cluster, not --address."
            )
        if self._in_process and {"http", "memory", "load"} & set(cases):
            log.info("The server's stages are Ray actors; --in-process is for the engine's alone.")
        reader = self.launcher.preflight()
        reader.read([0] * self._work.prompt_tokens, room=self._work.new_tokens)
        if "prefix" in cases:
            reader.read([0] * (PREFIX_TOKENS + _QUESTION_TOKENS))

    def under_load(self, options: LoadOptions) -> Report:
        """Of a server with just these options."""
        with TemporaryDirectory() as folder:
            if options.random_weights and not options.tokenizer:
                save_word_tokenizer(self._spec.vocab_size, Path(folder))
                options = options.model_copy(update={"tokenizer": folder})
            with served(options) as client:
                status = client.get("/status")
                report = Report(status["stages"][0]["device_name"], status["max_context"])
                report.workload, report.startup_seconds = self._work, client.startup_seconds
                LoadBench(client, self._work, self._spec.vocab_size, report).run()
        return report

    def over_http(self, cases: list[str]) -> tuple[float | None, list[Comparison]]:
        """With tokens per second. The server is gone afterwards, and its devices are free."""
        if not {"http", "memory"} & set(cases):
            return None, []
        log.info("Measuring over HTTP.")
        with served(self._options) as client:
            found = [self._prefix(client.generate, "over HTTP")] if "prefix" in cases else []
            found += [self._memory(client)] if "memory" in cases else []
            return self._throughput(client.generate) if "http" in cases else None, found

    def on_engine(self, runtime: Runtime, cases: list[str], http: float | None) -> list[Comparison]:
        def generate(prompts: list[list[int]], tokens: int) -> None:
            sampling = Sampling(max_tokens=tokens, temperature=0, ignore_eos=True)
            list(streams.stream(runtime.engine, [runtime.starter(p, sampling) for p in prompts]))

        log.info("Measuring the engine.")
        found = []
        if http is not None:
            case = f"{STREAMS} streams over HTTP, against the engine"
            found.append(Comparison(case, "tokens/s", http, self._throughput(generate)))
        if "prefix" in cases:
            found.append(self._prefix(generate, "in the engine"))
        if "adapters" in cases:
            found += self._adapters(runtime)
        return found

    def _tokens(self, count: int) -> list[int]:
        """New each time, so that the prefix cache helps only where it is meant to."""
        return self._chance.integers(self._spec.vocab_size, size=count).tolist()

    def _throughput(self, generate: Generate) -> float:
        work = self._work

        def run(new_tokens: int) -> float:
            prompts = [self._tokens(work.prompt_tokens) for _ in range(STREAMS)]
            return _seconds(generate, prompts, new_tokens)

        run(min(work.new_tokens, 2))
        return STREAMS * work.new_tokens / median(run(work.new_tokens) for _ in range(work.repeats))

    def _prefix(self, generate: Generate, where: str) -> Comparison:
        def cold_then_warm() -> list[float]:
            prefix = self._tokens(PREFIX_TOKENS)
            return [_seconds(generate, [prefix + self._tokens(_QUESTION_TOKENS)], 1) for _ in "12"]

        cold_then_warm()
        runs = [cold_then_warm() for _ in range(self._work.repeats)]
        cold, warm = (1000 * median(times) for times in zip(*runs, strict=True))
        case = f"first token of a new {PREFIX_TOKENS}-token prefix, against a repeated one, {where}"
        return Comparison(case, "ms", cold, warm)

    def _memory(self, client: Client) -> Comparison:
        def resident_after(requests: int) -> float:
            prompts = [self._tokens(self._work.prompt_tokens) for _ in range(requests)]
            client.generate(prompts, self._work.new_tokens, drop_every=3)
            processes = psutil.Process().children(recursive=True)
            return sum(process.memory_info().rss for process in processes) / 2**20

        early = resident_after(1000)
        case = "memory of the server's processes after 10,000 requests, against after 1,000"
        return Comparison(case, "MiB", resident_after(9000), early)

    def _adapters(self, runtime: Runtime) -> list[Comparison]:
        work, names = self._work, [f"adapter-{number}" for number in range(ADAPTERS)]
        batches = (ADAPTERS, STREAMS)

        def speed(batch: int, adapters: list[str]) -> float:
            ours = Ours(runtime, adapters, self._in_process)
            prompts = [self._tokens(work.prompt_tokens) for _ in range(batch)]
            runs = [ours.time_decode(prompts, work.new_tokens) for _ in range(work.repeats)]
            return batch * work.new_tokens / median(runs)

        bare = [speed(batch, []) for batch in batches]
        with TemporaryDirectory() as folder:
            _save_random_adapter(self._spec, self._options.max_lora_rank, Path(folder))
            for name in names:
                runtime.load_adapter(name, folder)
        case = f"decode over {ADAPTERS} adapters, against none loaded, batch"
        return [
            Comparison(f"{case} {batch}", "tokens/s", speed(batch, names), base)
            for batch, base in zip(batches, bare, strict=True)
        ]


def _seconds(generate: Generate, prompts: list[list[int]], new_tokens: int) -> float:
    began = time.perf_counter()
    generate(prompts, new_tokens)
    return time.perf_counter() - began


def _save_random_adapter(spec: ModelSpec, rank: int, folder: Path) -> None:
    """On every linear of the layers, but for experts and routers."""
    linears = [x for x in spec.linears() if x.lora == "train" and spec.lm_head not in x.names]
    names, shapes = [name for linear in linears for name in linear.names], spec.matrix_shapes()
    tensors = {
        f"base_model.model.{name}.lora_{side}.weight": torch.randn(shape).mul_(0.01).half()
        for name in names
        for side, shape in (("A", (rank, shapes[name][1])), ("B", (shapes[name][0], rank)))
    }
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": names}
    (folder / "adapter_config.json").write_text(json.dumps(config))
