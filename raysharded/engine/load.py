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
        self._recent = (0.0, time.monotonic())

    @property
    def busy_share(self) -> float:
        """A moving average, in which the past fades by a factor of e every few seconds."""
        share, when = self._recent
        return min(share * math.exp((when - time.monotonic()) / _RECENT_SECONDS), 1.0)

    def record(self, stats: StepStats) -> None:
        self.busy_seconds += stats.seconds
        self.memory_bytes = stats.memory_bytes
        added = -math.expm1(-stats.seconds / _RECENT_SECONDS)
        self._recent = (self.busy_share + added, time.monotonic())
