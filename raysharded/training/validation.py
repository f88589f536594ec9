"""A run's validations in its log, and which of them was the best."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Mapping

from raysharded.training.objectives.interface import Figures
from raysharded.training.snapshots import LogEntry

log = logging.getLogger(__name__)

AFTER_STEP, BEFORE_TRAINING = "val_", "initial_val_"
"""Before the names of a validation's figures in the log. Step 0 has no entry, so the first step's
holds its figures."""


def figures_in(entry: LogEntry, prefix: str) -> Figures:
    return {name.removeprefix(prefix): entry[name] for name in entry if name.startswith(prefix)}


def validations_in(entries: list[LogEntry]) -> dict[int, Figures]:
    """By step, from 0."""
    found = {0: figures_in(entries[0], BEFORE_TRAINING)} if entries else {}
    found |= {entry["step"]: figures_in(entry, AFTER_STEP) for entry in entries}
    return {step: figures for step, figures in found.items() if figures}


def criterion(figures: Figures) -> str:
    """The figure that says how good the adapter is."""
    return "reward" if "reward" in figures else "loss"


def best_of(validations: Mapping[int, Figures], steps: Iterable[int]) -> int | None:
    """The earliest of those steps that validated best."""

    def cost(step: int) -> float:
        figures = validations[step]
        return -figures["reward"] if criterion(figures) == "reward" else figures["loss"]

    return min(sorted(validations.keys() & steps), key=cost, default=None)


def report_best(step: int, figures: Figures) -> None:
    """A job's log lacks the figures of a validation that was made up for after a resume."""
    name = criterion(figures)
    figure = f" (validation {name} {figures[name]:.4f})" if figures else ""
    if step:
        log.info("The adapter is that of step %d, which did best%s.", step, figure)
    else:
        log.warning(
            "Training did not help: no step did better than step 0%s. The adapter is the one that "
            "the run began with.",
            figure,
        )
