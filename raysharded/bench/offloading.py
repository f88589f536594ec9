"""Time offloaded experts against their hit rate, and against the same model with resident ones.

The routers are made to follow generated routings, so the stages run in this process.
"""

from __future__ import annotations

import time
from dataclasses import replace
from statistics import median
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor, nn

from raysharded.bench.ours import Ours
from raysharded.bench.report import Comparison, OffloadRow, Workload
from raysharded.bench.routings import lru_hit_rate, skewed_routing
from raysharded.config import Sampling
from raysharded.engine import streams
from raysharded.engine.local import LocalExecutor
from raysharded.errors import InputError
from raysharded.layers.context import ForwardContext
from raysharded.layers.moe import FusedMoE
from raysharded.runtime import Runtime
from raysharded.stage.model_runner import ModelRunner

_ROUTINGS = ((0.0, 1.0), (2.0, 0.9), (1.5, 0.6), (1.2, 0.3), (1.0, 0.0), (0.0, 0.0))
"""Each one's `skew` and `repeat`, from always the same experts to no locality."""
_COPIED_BYTES = 2**28
_CHOSEN = 1e3
"""A correction bias that outweighs any score."""


class _Decode(NamedTuple):
    seconds: float
    fetched_bytes: float
    """Like the seconds, of an average step."""
    hit_rate: float
    lru_hit_rate: float
    token_ids: list[int]


class Measured(NamedTuple):
    prefill_seconds: float
    absent_bytes: int
    decodes: list[_Decode]


def link_bandwidth(runtime: Runtime) -> float:
    """Bytes per second, of large copies by the copy engine. They read the experts' own memory,
    since the speed depends on where pages lie."""
    stages, copied, seconds = cast(LocalExecutor, runtime.executor).stages, 0, 0.0
    for cache in (stage.offloaded.cache for stage in stages if stage.offloaded):
        sources = [records.flatten()[:_COPIED_BYTES] for records in cache.records]
        target = sources[0].new_empty(max(map(len, sources)))
        for _ in range(2):  # The first round wakes the link.
            began = time.perf_counter()
            for source in sources:
                target[: len(source)].copy_(source)
            target[0].item()
        copied, seconds = copied + sum(map(len, sources)), seconds + time.perf_counter() - began
    return copied / seconds


def measure(runtime: Runtime, workload: Workload) -> Measured:
    ours = Ours(runtime, [], in_process=True)
    _, *prefills = map(
        ours.time_prefill, workload.prompts(workload.repeats + 1, runtime.prompts.vocabulary)
    )
    stages = cast(LocalExecutor, runtime.executor).stages
    replays = [_Replay(stage, index, workload.new_tokens) for index, stage in enumerate(stages)]
    runtime.executor.resize_pool(runtime.plan)  # It captures the graphs again.
    decodes = [_decode(runtime, replays, workload.new_tokens, *each) for each in _ROUTINGS]
    return Measured(median(prefills), sum(each.absent_bytes for each in replays), decodes)


def compare(
    offloaded: Measured, resident: Measured | None, bandwidth: float
) -> tuple[list[OffloadRow], Comparison]:
    rows = []
    for index, (own, (skew, repeat)) in enumerate(zip(offloaded.decodes, _ROUTINGS, strict=True)):
        other = resident.decodes[index] if resident else None
        rows.append(
            OffloadRow(
                routing=f"skew {skew:g}, repeat {repeat:g}",
                hit_rate=own.hit_rate,
                lru_hit_rate=own.lru_hit_rate,
                fetched_bytes=own.fetched_bytes,
                step_seconds=own.seconds,
                link_seconds=own.fetched_bytes / bandwidth,
                resident_seconds=other.seconds if other else None,
                same_tokens=own.token_ids == other.token_ids if other else None,
            )
        )
    floors = {"streaming the absent experts once": offloaded.absent_bytes / bandwidth}
    if resident:
        floors["with resident experts"] = resident.prefill_seconds
    name, floor = max(floors.items(), key=lambda each: each[1])
    prefill = Comparison(f"prefill, and {name}", "ms", 1e3 * offloaded.prefill_seconds, 1e3 * floor)
    return rows, prefill


class _Replay:
    """Makes a stage's routers choose by the token's position, through their correction biases."""

    def __init__(self, stage: ModelRunner, seed: int, steps: int) -> None:
        self._stage, self._seed = stage, seed
        self._blocks = [each for each in stage.model.modules() if isinstance(each, FusedMoE)]
        if not self._blocks:
            raise InputError(
                "--offloading needs a mixture with a file of its own, and experts on every stage."
            )
        self._rule = self._blocks[0].router.rule
        shape = (steps, len(self._blocks), self._rule.num_experts)
        self._table = torch.zeros(shape, device=stage.device)
        self._biases = torch.zeros_like(self._table[:1])
        for block, bias in zip(self._blocks, self._biases[0], strict=True):
            block.router.correction_bias = bias
            block.router.rule = replace(block.router.rule, top_groups=block.router.rule.num_groups)
        stage.model.register_forward_pre_hook(self._before_step)

    def _before_step(self, _: nn.Module, given: tuple[range, Tensor, ForwardContext]) -> None:
        torch.index_select(self._table, 0, given[2].positions[:1], out=self._biases)

    def routing(self, steps: int, skew: float, repeat: float) -> np.ndarray:
        sizes = (steps, len(self._blocks), self._rule.num_experts, self._rule.top_k)
        return skewed_routing(*sizes, skew=skew, repeat=repeat, seed=self._seed)

    def follow(self, routing: np.ndarray) -> None:
        self._table.zero_().scatter_(2, torch.tensor(routing, device=self._table.device), _CHOSEN)

    def lru_hits(self, routing: np.ndarray, warm_up: int) -> float:
        if not (offloaded := self._stage.offloaded):
            return 0
        cached = routing[:, [block.experts.cached is not None for block in self._blocks]]
        return cached[warm_up:].size * lru_hit_rate(cached, len(offloaded.cache.slots), warm_up)

    @property
    def absent_bytes(self) -> int:
        if not (offloaded := self._stage.offloaded):
            return 0
        records = offloaded.cache.records
        absent_share = 1 - len(offloaded.cache.slots) / sum(map(len, records))
        return round(absent_share * sum(each.nbytes for each in records))


def _counts(runtime: Runtime) -> np.ndarray:
    """Hits, misses and bytes of all stages, since loading."""
    loads = runtime.engine.loads.values()
    return np.sum([(x.expert_hits, x.expert_misses, x.expert_fetched_bytes) for x in loads], 0)


def _decode(
    runtime: Runtime, replays: list[_Replay], steps: int, skew: float, repeat: float
) -> _Decode:
    """The first half of each routing fills the caches, and the second is measured."""
    routings = [replay.routing(2 * steps, skew, repeat) for replay in replays]
    sampling = Sampling(max_tokens=steps, temperature=0, ignore_eos=True)
    for half in (slice(steps), slice(steps, None)):
        for replay, routing in zip(replays, routings, strict=True):
            replay.follow(routing[half])
        before = _counts(runtime)
        starter, began = runtime.starter([0], sampling, None), time.perf_counter()
        pieces = [piece for _, piece in streams.stream(runtime.engine, [starter])]
        seconds = time.perf_counter() - began
    hits, misses, fetched = (_counts(runtime) - before).tolist()
    lru_hits = sum(x.lru_hits(own, steps) for x, own in zip(replays, routings, strict=True))
    uses, token_ids = max(hits + misses, 1), [x for piece in pieces for x in piece.token_ids]
    return _Decode(seconds / steps, fetched / steps, hits / uses, lru_hits / uses, token_ids)
