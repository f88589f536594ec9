"""What the engine tells of itself, for `/status`, `/metrics` and the log."""

from __future__ import annotations

import logging
import time
from collections.abc import Iterator
from typing import Any

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from raysharded.engine.load import StageLoad
from raysharded.planning.plan import StagePlan
from raysharded.runtime import Runtime

log = logging.getLogger(__name__)

LOAD_SECONDS = 10.0


def status(runtime: Runtime) -> dict[str, Any]:
    engine, pool = runtime.engine, runtime.engine.scheduler.cache
    executor, _, plan = engine.active
    loads = [engine.loads[stage] for stage in range(len(plan.stages))]
    stages = [
        {
            "layers": [stage.config.layers.start, stage.config.layers.stop],
            "device": worker.device,
            "device_name": worker.info.name,
            "node": worker.node,
            "pid": worker.pid,
            "busy_share": load.busy_share,
            "memory": {
                "used_bytes": load.memory_bytes,
                "weight_bytes": stage.weight_bytes,
                "kv_bytes": stage.kv_bytes,
                "peak_bytes": stage.peak_bytes,
                "budget_bytes": stage.budget_bytes,
            },
        }
        | ({"offload": _offload(stage, load)} if stage.config.offload else {})
        for stage, worker, load in zip(plan.stages, executor.worker_infos, loads, strict=True)
    ]
    return {
        "weights": plan.storage.label,
        "max_context": plan.limits.context,
        "adapters": runtime.adapters.names,
        "stages": stages,
        "running": len(engine.scheduler.running),
        "waiting": engine.waiting,
        "kv_blocks_used": pool.used,
        "kv_blocks_cached": pool.cached,
        "kv_blocks_total": pool.size,
    }


def _offload(stage: StagePlan, load: StageLoad) -> dict[str, Any]:
    return {
        "resident_share": stage.resident_share,
        "cache_bytes": stage.cache_bytes,
        "host_bytes": stage.host_bytes,
        "hit_rate": load.expert_hit_rate,
        "hits": load.expert_hits,
        "misses": load.expert_misses,
        "fetched_bytes": load.expert_fetched_bytes,
    }


def metrics(runtime: Runtime) -> Iterator[Metric]:
    engine, scheduler = runtime.engine, runtime.engine.scheduler
    for name, meaning, value in (
        ("running", "Answers that hold KV blocks", len(scheduler.running)),
        ("waiting", "Answers in the queue", engine.waiting),
        ("kv_blocks_used", "Held by answers", scheduler.cache.used),
        (
            "kv_blocks_cached",
            "Free, but with a prefix that can be reused",
            scheduler.cache.cached,
        ),
        ("kv_blocks_total", "In the pool", scheduler.cache.size),
        ("adapters", "Loaded adapters", len(runtime.adapters.names)),
    ):
        yield GaugeMetricFamily(f"raysharded_{name}", meaning, value)
    for name, meaning, value in (
        ("prompt_tokens", "Of answers that have begun", scheduler.prompt_tokens),
        ("generated_tokens", "Sampled, whether read or not", engine.generated_tokens),
        ("prefix_cache_hit_tokens", "Prompt tokens not computed", scheduler.cached_tokens),
        ("guessed_tokens", "With --speculate", engine.draft_tokens),
        (
            "guessed_tokens_accepted",
            "Draft tokens that were accepted",
            engine.accepted_draft_tokens,
        ),
        ("preemptions", "Answers that gave up their blocks", scheduler.preemptions),
        ("pipeline_losses", "Times that a stage died or fell silent", engine.losses),
    ):
        yield CounterMetricFamily(f"raysharded_{name}", meaning, value)
    for family, name, meaning in (
        (GaugeMetricFamily, "busy_share", "Of the last few seconds"),
        (CounterMetricFamily, "busy_seconds", "Spent on steps"),
        (GaugeMetricFamily, "memory_bytes", "PyTorch's on a GPU, else resident"),
    ):
        metric = family(f"raysharded_stage_{name}", meaning, labels=["stage"])
        for stage in range(len(runtime.plan.stages)):
            metric.add_metric([str(stage)], getattr(engine.loads[stage], name))
        yield metric
    yield from _offload_metrics(runtime)


def _offload_metrics(runtime: Runtime) -> Iterator[Metric]:
    engine = runtime.engine
    stages = {
        str(index): _offload(stage, engine.loads[index])
        for index, stage in enumerate(engine.active.plan.stages)
        if stage.config.offload
    }
    if not stages:
        return
    for family, name, key, meaning in (
        (CounterMetricFamily, "expert_hits", "hits", "Experts found in the cache"),
        (CounterMetricFamily, "expert_misses", "misses", "Experts not found in the cache"),
        (CounterMetricFamily, "expert_fetched_bytes", "fetched_bytes", "From host memory"),
        (GaugeMetricFamily, "expert_resident_share", "resident_share", "On the device at a time"),
        (GaugeMetricFamily, "host_memory_bytes", "host_bytes", "Of weights in host memory"),
    ):
        metric = family(f"raysharded_stage_{name}", meaning, labels=["stage"])
        for stage, figures in stages.items():
            metric.add_metric([stage], figures[key])
        yield metric


class LoadLog:
    """A line every few seconds, unless the engine has been idle since the last."""

    def __init__(self, runtime: Runtime) -> None:
        self._engine = runtime.engine
        self._time, self._counts = time.monotonic(), self._count()

    def tick(self) -> None:
        if (seconds := time.monotonic() - self._time) < LOAD_SECONDS:
            return
        engine, scheduler, counts = self._engine, self._engine.scheduler, self._count()
        prompt, cached, generated = (a - b for a, b in zip(counts, self._counts, strict=True))
        self._time, self._counts = self._time + seconds, counts
        if prompt or generated or scheduler.running or engine.waiting:
            log.info(
                "Load: %d running, %d waiting, %.1f prompt tokens/s (%.0f%% cached), "
                "%.1f generated tokens/s, KV pool %.0f%% used.",
                len(scheduler.running),
                engine.waiting,
                prompt / seconds,
                100 * cached / max(prompt, 1),
                generated / seconds,
                100 * scheduler.cache.used / scheduler.cache.size,
            )

    def _count(self) -> tuple[int, int, int]:
        scheduler = self._engine.scheduler
        return scheduler.prompt_tokens, scheduler.cached_tokens, self._engine.generated_tokens
