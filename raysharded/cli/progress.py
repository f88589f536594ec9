"""Show a training run's steps."""

from __future__ import annotations

import logging
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from statistics import fmean
from typing import Any

from rich.progress import TextColumn, TimeRemainingColumn

from raysharded.terminal import bars

log = logging.getLogger(__name__)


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
