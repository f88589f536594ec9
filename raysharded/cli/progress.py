"""Show how far a training run is."""

from __future__ import annotations

import logging
import math
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from statistics import fmean
from typing import Any

from rich.progress import TextColumn

from raysharded.terminal import OnProgress, bars, progress_bar
from raysharded.training.timetable import seconds_of
from raysharded.training.validation import AFTER_STEP, BEFORE_TRAINING, figures_in

log = logging.getLogger(__name__)

_LINE_SECONDS = 10.0
_SHOWN = {
    "loss": "loss {:z.4f}",
    "reward_accuracy": "reward accuracy {:.1%}",
    "reward_margin": "reward margin {:.3f}",
    "reward": "reward {:.3f}",
    "kl": "kl {:.4f}",
    "length": "length {:.1f}",
}
"""Those of an objective's figures that a progress line has."""


@contextmanager
def logged_progress(label: str, unit: str) -> Iterator[OnProgress]:
    """A bar at a terminal, and a line every few seconds, which a job's log gets too."""
    due = time.monotonic() + _LINE_SECONDS

    def report(done: int, total: int) -> None:
        nonlocal due
        update(done, total)
        if time.monotonic() >= due:
            due = time.monotonic() + _LINE_SECONDS
            log.info("%s: %d of %d %s.", label, done, total, unit)

    with progress_bar(label) as update:
        yield report


@contextmanager
def training_progress(
    done: int, steps: int, every: int
) -> Iterator[Callable[[dict[str, Any]], None]]:
    """A bar at a terminal, and a line with the means of `every` so many steps."""
    recent: deque[dict[str, Any]] = deque(maxlen=every)

    def show(entry: dict[str, Any]) -> None:
        recent.append(entry)
        step, seconds = entry["step"], sum(map(seconds_of, recent))
        pace = [f"{sum(each['tokens'] for each in recent) / seconds:,.0f} tokens/s"]
        if left := entry.get("seconds_left"):  # An older server gives none.
            pace.append(f"{_duration(left)} left")
        bar.update(task, completed=step, figures=", ".join(_described(entry) + pace))
        if initial := _described(figures_in(entry, BEFORE_TRAINING), "validation "):
            log.info("Step 0 of %d: %s.", steps, ", ".join(initial))
        checked = _described(figures_in(entry, AFTER_STEP), "validation ")
        if entry.get("best_step") == step:
            checked[-1] += " (the best so far)"
        if checked or step % every == 0 or step == steps:
            means = {
                name: fmean(each[name] for each in recent if name in each)
                for name in entry.keys() & _SHOWN
            }
            log.info(
                "Step %d of %d: %s.", step, steps, ", ".join(_described(means) + checked + pace)
            )

    with bars(TextColumn("{task.fields[figures]}")) as bar:
        task = bar.add_task("Training", total=steps, completed=done, figures="")
        yield show


def _described(figures: dict[str, Any], prefix: str = "") -> list[str]:
    return [prefix + form.format(figures[name]) for name, form in _SHOWN.items() if name in figures]


def _duration(seconds: float) -> str:
    minutes, seconds = divmod(math.ceil(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"
