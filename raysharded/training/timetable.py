"""When a run validates and saves, and how long it has left."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass
from statistics import fmean

from raysharded.training.snapshots import LogEntry

_RECENT_STEPS = 100


@dataclass(frozen=True)
class Periodic:
    """Due after every so many steps, and after the last."""

    every: int
    """0 stands for only the last."""
    steps: int

    def __contains__(self, step: int) -> bool:
        return step == self.steps or bool(self.every and step % self.every == 0)

    def count_after(self, step: int) -> int:
        if step >= self.steps:
            return 0
        return 1 + ((self.steps - 1) // self.every - step // self.every if self.every else 0)


class TimeLeft:
    """From how long the latest steps, validation and save took."""

    def __init__(
        self, earlier: list[LogEntry], saves: Periodic, validations: Periodic | None
    ) -> None:
        self._saves, self._validations = saves, validations
        self._earlier = [*map(seconds_of, earlier[1:][-_RECENT_STEPS:])]
        self._first: float | None = None
        self._recent: deque[float] = deque(maxlen=_RECENT_STEPS)
        self.validation_seconds = self.save_seconds = 0.0

    def add(self, entry: LogEntry) -> None:
        """The first step compiles, so it counts only while there is no other."""
        if self._first is None:
            self._first = seconds_of(entry)
        else:
            self._recent.append(seconds_of(entry))

    def after(self, step: int) -> float:
        """In seconds, once that step is validated and saved."""
        each = fmean(self._recent or self._earlier or [self._first or 0.0])
        validations = self._validations.count_after(step) if self._validations else 0
        return (
            (self._saves.steps - step) * each
            + self._saves.count_after(step) * self.save_seconds
            + validations * self.validation_seconds
        )


def seconds_of(entry: LogEntry) -> float:
    return float(entry["tokens"] / entry["tokens_per_second"])
