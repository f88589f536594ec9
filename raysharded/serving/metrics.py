"""The figures behind `/metrics`. No label holds text that a client chose."""

from __future__ import annotations

import time
from itertools import chain
from types import SimpleNamespace
from typing import cast

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, generate_latest
from prometheus_client.registry import Collector

from raysharded.engine.output import Output
from raysharded.serving.engine_client import Progress

_SECONDS = [round(step * 10.0**power, 6) for power in range(-3, 3) for step in (1, 2, 3.5, 6)]


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()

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


def as_text(replicas: list[list[Metric]]) -> bytes:
    merged: dict[str, Metric] = {}
    for family in chain(*replicas):
        if merged.setdefault(family.name, family) is not family:
            merged[family.name].samples += family.samples
    return generate_latest(cast(Collector, SimpleNamespace(collect=merged.values)))


class Stopwatch:
    """Times the answers to one client's request."""

    def __init__(self, metrics: Metrics, arrived: float, progress: list[Progress]) -> None:
        self._metrics, self._arrived, self._progress = metrics, arrived, progress
        self._firsts: dict[int, tuple[float, int]] = {}

    def note(self, pieces: list[tuple[int, Output]]) -> None:
        for index, piece in pieces:
            if index not in self._firsts:
                self._firsts[index] = (now := time.monotonic(), len(piece.token_ids))
                self._metrics.first_token.observe(now - self._arrived)
            elif piece.finish_reason:
                began, first = self._firsts[index]
                later = self._progress[index].completion_tokens - first
                self._metrics.per_token.observe((time.monotonic() - began) / later)
