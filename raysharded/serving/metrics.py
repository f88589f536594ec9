"""The figures behind `/metrics`. No label holds text that a client chose."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from itertools import chain
from types import SimpleNamespace
from typing import cast

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from raysharded.engine.request import Generation, Output, Request
from raysharded.runtime import Runtime

_SECONDS = [round(step * 10.0**power, 6) for power in range(-3, 3) for step in (1, 2, 3.5, 6)]


class Metrics:
    def __init__(self, runtime: Callable[[], Runtime | None]) -> None:
        self._registry = registry = CollectorRegistry()
        registry.register(_EngineCollector(runtime))

        def seconds(name: str, meaning: str) -> Histogram:
            return Histogram(f"raysharded_{name}", meaning, buckets=_SECONDS, registry=registry)

        self.first_token = seconds("time_to_first_token_seconds", "From an answer's request")
        self.per_token = seconds("time_per_token_seconds", "An answer's mean after its first")
        self.requests = Counter(
            "raysharded_requests",
            "Requests that have ended",
            ("route", "status"),
            registry=registry,
        )

    def stopwatch(self, arrived: float, requests: list[Request]) -> Stopwatch:
        return Stopwatch(self, arrived, requests)

    def collect(self, labels: dict[str, str]) -> list[Metric]:
        """With those labels added to each."""
        families = list(self._registry.collect())
        for family in families:
            family.samples = [s._replace(labels=s.labels | labels) for s in family.samples]
        return families


def as_text(replicas: list[list[Metric]]) -> bytes:
    merged: dict[str, Metric] = {}
    for family in chain(*replicas):
        if merged.setdefault(family.name, family) is not family:
            merged[family.name].samples += family.samples
    return generate_latest(cast(Collector, SimpleNamespace(collect=merged.values)))


class Stopwatch:
    """Times the answers to one client's request."""

    def __init__(self, metrics: Metrics, arrived: float, requests: list[Request]) -> None:
        self._metrics, self._arrived, self._requests = metrics, arrived, requests
        self._firsts: dict[int, tuple[float, int]] = {}

    def note(self, pieces: list[tuple[int, Output]]) -> None:
        metrics, now = self._metrics, time.monotonic()
        for index, piece in pieces:
            request = self._requests[index]
            if not isinstance(request, Generation):
                continue
            if index not in self._firsts:
                self._firsts[index] = (now, request.prompt_length + len(piece.token_ids))
                metrics.first_token.observe(now - self._arrived)
            elif piece.finish_reason:
                began, length = self._firsts[index]
                metrics.per_token.observe((now - began) / (len(request.tokens) - length))


class _EngineCollector(Collector):
    def __init__(self, runtime: Callable[[], Runtime | None]) -> None:
        self._runtime = runtime

    def collect(self) -> Iterator[Metric]:
        runtime = self._runtime()
        up = runtime is not None and not runtime.engine.trouble
        yield GaugeMetricFamily("raysharded_up", "Whether the model is loaded and works", up)
        if runtime is None:
            return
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
