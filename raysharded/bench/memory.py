"""Drive a model to everything that its plan allows, and hold the stages' memory against it."""

from __future__ import annotations

import numpy as np

from raysharded.bench.report import StageMemory
from raysharded.config import MAX_LOGPROBS, Sampling
from raysharded.engine import streams
from raysharded.runtime import Runtime

SHORT_PROMPT = 2048

_NEW_TOKENS = 8
_HUNGRIEST = {"top_k": 50, "top_p": 0.9, "presence_penalty": 0.1, "logprobs": MAX_LOGPROBS}


def read_stages(runtime: Runtime) -> list[StageMemory]:
    return [
        StageMemory(
            stage.peak_bytes,
            stage.budget_bytes,
            use.process_peak if use else None,
            use.allocator_peak if use else None,
            planned_host_bytes=stage.host_bytes,
            measured_host_bytes=use.host_peak if use else None,
        )
        for stage, use in zip(runtime.plan.stages, runtime.executor.memory_use(), strict=True)
    ]


def stress(runtime: Runtime, adapter: str | None) -> list[StageMemory]:
    limits, chance = runtime.plan.limits, np.random.default_rng(0)

    def generate(lengths: list[int], new_tokens: int) -> None:
        sampling = Sampling(max_tokens=new_tokens, ignore_eos=True, **_HUNGRIEST)
        prompts = (chance.integers(runtime.prompts.vocabulary, size=n).tolist() for n in lengths)
        starters = [runtime.starter(prompt, sampling, adapter) for prompt in prompts]
        list(streams.stream(runtime.engine, starters))

    def workspace(lengths: list[int]) -> list[int | None]:
        runtime.executor.memory_use()
        generate(lengths, _NEW_TOKENS)
        return [use.transient_peak if use else None for use in runtime.executor.memory_use()]

    # Enough prompts at once that their steps are as long as a long prompt's.
    depth, longest = len(runtime.plan.stages), max(limits.context - _NEW_TOKENS, 1)
    short = workspace([min(SHORT_PROMPT, longest)] * depth)
    full = workspace([longest] * depth)
    batch = limits.step_sequences * depth
    generate([min(-(-limits.step_tokens // limits.step_sequences), longest)] * batch, _NEW_TOKENS)
    generate([1] * batch, _NEW_TOKENS)

    stages = read_stages(runtime)
    for stage, at_short, at_full in zip(stages, short, full, strict=True):
        stage.short_workspace_bytes, stage.full_workspace_bytes = at_short, at_full
    return stages
