"""How hard a stage has been working."""

from __future__ import annotations

import math
import time

from raysharded.protocol import StepStats

_RECENT_SECONDS = 5.0


class StageLoad:
    def __init__(self) -> None:
        self.busy_seconds = 0.0
        self.memory_bytes = 0
        self.expert_hits = self.expert_misses = self.expert_fetched_bytes = 0
        self._recent = (0.0, time.monotonic())

    @property
    def busy_share(self) -> float:
        """A moving average, in which the past fades by a factor of e every few seconds."""
        share, when = self._recent
        return min(share * math.exp((when - time.monotonic()) / _RECENT_SECONDS), 1.0)

    @property
    def expert_hit_rate(self) -> float | None:
        lookups = self.expert_hits + self.expert_misses
        return self.expert_hits / lookups if lookups else None

    def record(self, stats: StepStats) -> None:
        self.busy_seconds += stats.seconds
        self.memory_bytes = stats.memory_bytes
        if experts := stats.experts:
            self.expert_hits += experts.hits
            self.expert_misses += experts.misses
            self.expert_fetched_bytes += experts.fetched_bytes
        added = -math.expm1(-stats.seconds / _RECENT_SECONDS)
        self._recent = (self.busy_share + added, time.monotonic())
