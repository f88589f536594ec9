"""Time raysharded through its engine, as a client would see it."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from contextlib import closing
from itertools import cycle
from typing import NamedTuple, TypeVar

import numpy as np

from raysharded.config import Sampling
from raysharded.engine import streams
from raysharded.errors import InputError
from raysharded.kernels.interface import BLOCK_TOKENS
from raysharded.runtime import Runtime

T = TypeVar("T")


class ExpertUse(NamedTuple):
    """Of an average decode step."""

    distinct: float
    """In a layer."""
    weight_bytes: float
    """All that the step reads, with those experts."""


class Ours:
    def __init__(self, runtime: Runtime, adapters: list[str], in_process: bool) -> None:
        """Prompts take the `adapters` in turn."""
        self._runtime, plan = runtime, runtime.plan
        self._adapters: Sequence[str | None] = adapters or [None]
        where = "in-process" if in_process else "Ray"
        self.name = f"raysharded {plan.storage.method}, {len(plan.stages)} {where} stage(s)"
        self.weight_bytes = sum(stage.step_read_bytes for stage in plan.stages)

    def cache_bytes(self, context: float) -> float:
        plan = self._runtime.plan
        return sum(stage.pool_costs.traffic(context, plan.limits.window) for stage in plan.stages)

    def time_prefill(self, prompt: list[int]) -> float:
        starter = self._runtime.starter(
            prompt, Sampling(max_tokens=1, temperature=0), self._adapters[0]
        )
        began = time.perf_counter()
        list(streams.stream(self._runtime.engine, [starter]))
        return time.perf_counter() - began

    def time_decode(self, prompts: list[list[int]], new_tokens: int) -> float:
        began, ended, share = self._decode(prompts, new_tokens, time.perf_counter)
        return (ended - began) * share

    def count_experts(self, prompts: list[list[int]], new_tokens: int) -> ExpertUse | None:
        """For a mixture. It is a run of its own, since asking the stages would slow a timed one."""
        plan, executor = self._runtime.plan, self._runtime.executor
        if not (top_k := max(linear.top_k for linear in plan.footprint.linears)):
            return None

        def reads() -> np.ndarray:
            return np.sum([executor.expert_reads(stage) for stage in range(len(plan.stages))], 0)

        before, after, _ = self._decode(prompts, new_tokens, reads)
        passes, experts = (after - before).tolist()
        if not passes:
            raise InputError("it ended before its experts were counted; raise --max-context")
        one_expert = sum(plan.footprint.one_expert(stage.config.layers) for stage in plan.stages)
        distinct = experts / passes
        return ExpertUse(distinct, self.weight_bytes + (distinct - top_k) * one_expert)

    def _decode(
        self, prompts: list[list[int]], new_tokens: int, read: Callable[[], T]
    ) -> tuple[T, T, float]:
        """`read` when the last prompt has its first token, and at the end. With the share of the
        tokens between those that were asked for."""
        self._check_room(prompts, new_tokens)
        sampling = Sampling(max_tokens=None, temperature=0, ignore_eos=True)
        starters = [
            self._runtime.starter(prompt, sampling, adapter)
            for prompt, adapter in zip(prompts, cycle(self._adapters))
        ]
        prefilling, wanted = set(range(len(prompts))), len(prompts) * new_tokens
        counted = 0
        with closing(streams.stream(self._runtime.engine, starters)) as pieces:
            for index, piece in pieces:
                if prefilling:
                    prefilling.discard(index)
                    if not prefilling:
                        first = read()
                elif (counted := counted + len(piece.token_ids)) >= wanted:
                    return first, read(), wanted / counted
        raise InputError("The context ended before the benchmark did. Lower --prompt-tokens.")

    def _check_room(self, prompts: list[list[int]], new_tokens: int) -> None:
        plan, batch = self._runtime.plan, len(prompts)
        # Early prompts decode while the later ones prefill.
        head_start = batch * len(prompts[0]) // plan.limits.step_tokens + len(plan.stages) + 1
        length = len(prompts[0]) + head_start + new_tokens
        if length > plan.limits.context:
            raise InputError(f"it needs a context of {length} tokens")
        one = plan.sizer.while_decoding(length + BLOCK_TOKENS)
        if any(batch * need > size for need, size in zip(one, plan.limits.pools, strict=True)):
            raise InputError(f"it needs a KV pool of {batch * length} tokens; see --kv-memory")
        if batch > plan.limits.step_sequences * len(plan.stages):
            raise InputError("it needs a larger --max-batch")
