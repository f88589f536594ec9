"""Time raysharded through its engine, as a client would see it."""

from __future__ import annotations

import time
from collections.abc import Sequence
from contextlib import closing
from itertools import cycle

from raysharded.config import Sampling
from raysharded.engine import streams
from raysharded.errors import InputError
from raysharded.kernels.interface import BLOCK_TOKENS
from raysharded.runtime import Runtime


class Ours:
    def __init__(self, runtime: Runtime, adapters: list[str], in_process: bool) -> None:
        """Prompts take the `adapters` in turn."""
        self._runtime, plan = runtime, runtime.plan
        self._adapters: Sequence[str | None] = adapters or [None]
        where = "in-process" if in_process else "Ray"
        self.name = f"raysharded {plan.storage.method}, {len(plan.stages)} {where} stage(s)"
        self.weight_bytes = sum(stage.step_read_bytes for stage in plan.stages)
        costs = [stage.pool_costs for stage in plan.stages]
        self.kv_token_bytes = sum(each.full + each.window for each in costs) // BLOCK_TOKENS

    def time_prefill(self, prompt: list[int]) -> float:
        starter = self._runtime.starter(
            prompt, Sampling(max_tokens=1, temperature=0), self._adapters[0]
        )
        began = time.perf_counter()
        list(streams.stream(self._runtime.engine, [starter]))
        return time.perf_counter() - began

    def time_decode(self, prompts: list[list[int]], new_tokens: int) -> float:
        """The clock starts when the last prompt has its first token."""
        self._check_room(prompts, new_tokens)
        sampling = Sampling(max_tokens=None, temperature=0, ignore_eos=True)
        starters = [
            self._runtime.starter(prompt, sampling, adapter)
            for prompt, adapter in zip(prompts, cycle(self._adapters))
        ]
        prefilling, wanted = set(range(len(prompts))), len(prompts) * new_tokens
        began, counted = 0.0, 0
        with closing(streams.stream(self._runtime.engine, starters)) as pieces:
            for index, piece in pieces:
                if prefilling:
                    prefilling.discard(index)
                    began = time.perf_counter()
                elif (counted := counted + len(piece.token_ids)) >= wanted:
                    return (time.perf_counter() - began) * wanted / counted
        raise InputError("The context ended before the benchmark did. Lower --prompt-tokens.")

    def _check_room(self, prompts: list[list[int]], new_tokens: int) -> None:
        plan, batch = self._runtime.plan, len(prompts)
        # Early prompts decode while the later ones prefill.
        head_start = batch * len(prompts[0]) // plan.limits.step_tokens + len(plan.stages) + 1
        length = len(prompts[0]) + head_start + new_tokens
        if length > plan.limits.context:
            raise InputError(f"it needs a context of {length} tokens")
        one = plan.sizer.for_one_request(length + BLOCK_TOKENS)
        one = one._replace(states=min(one.states, 1))
        if any(batch * need > size for need, size in zip(one, plan.limits.pools, strict=True)):
            raise InputError(f"it needs a KV pool of {batch * length} tokens; see --kv-memory")
        if batch > plan.limits.step_sequences * len(plan.stages):
            raise InputError("it needs a larger --max-batch")
