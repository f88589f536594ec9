"""Show how far a training run is."""

from __future__ import annotations

import logging
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from statistics import fmean
from typing import Any

from rich.progress import TextColumn, TimeRemainingColumn

from raysharded.terminal import OnProgress, bars, progress_bar

log = logging.getLogger(__name__)

_LINE_SECONDS = 10.0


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
        step, seconds = entry["step"], sum(e["tokens"] / e["tokens_per_second"] for e in recent)
        speed = f"{sum(e['tokens'] for e in recent) / seconds:,.0f} tokens/s"
        bar.update(task, completed=step, figures=f"loss {entry['loss']:.4f}, {speed}")
        checked = f", validation loss {entry['val_loss']:.4f}" if "val_loss" in entry else ""
        if checked or step % every == 0 or step == steps:
            loss = fmean(each["loss"] for each in recent)
            log.info("Step %d of %d: loss %.4f%s, %s.", step, steps, loss, checked, speed)

    with bars(TimeRemainingColumn(), TextColumn("{task.fields[figures]}")) as bar:
        task = bar.add_task("Training", total=steps, completed=done, figures="")
        yield show
