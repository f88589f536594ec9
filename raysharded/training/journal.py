"""Each step's figures, as JSON Lines and for TensorBoard."""

from __future__ import annotations

import json
from contextlib import suppress
from importlib.util import find_spec
from typing import Any

from raysharded.errors import InputError
from raysharded.training.output import BOARD_FOLDER, LOG_FILE, Output
from raysharded.training.snapshots import LogEntry
from raysharded.training.validation import AFTER_STEP, BEFORE_TRAINING, figures_in

LOG_VERSION = 2

_NO_CURVES = ("step", "steps", "epoch", "tokens", "seconds_left", "best_step")


def check_tensorboard() -> None:
    if find_spec("tensorboard") is None:
        raise InputError("--tensorboard needs that package: install raysharded[tensorboard].")


class Journal:
    def __init__(self, output: Output, earlier: list[LogEntry], tensorboard: bool) -> None:
        """Entries after `earlier` are dropped, since the run repeats those steps."""
        self._output, self._path = output, output.path / LOG_FILE
        self._board: Any = None
        self.replace(earlier)
        with output.writing():
            if tensorboard:
                from torch.utils.tensorboard import SummaryWriter

                folder, first = str(output.path / BOARD_FOLDER), len(earlier) + bool(earlier)
                self._board = SummaryWriter(folder, purge_step=first, flush_secs=5)

    def replace(self, entries: list[LogEntry]) -> None:
        with self._output.writing():
            self._path.write_text("".join(map(_line, entries)))

    def add(self, entry: LogEntry) -> None:
        with self._output.writing():
            with self._path.open("a") as file:
                file.write(_line(entry))
            if self._board:
                self._draw(entry)

    def _draw(self, entry: LogEntry) -> None:
        for name, value in figures_in(entry, BEFORE_TRAINING).items():
            self._board.add_scalar(AFTER_STEP + name, value, 0)
        for name, value in entry.items():
            if name not in _NO_CURVES and not name.startswith(BEFORE_TRAINING):
                self._board.add_scalar(name, value, entry["step"])

    def close(self) -> None:
        if self._board:
            with suppress(OSError):
                self._board.close()


def _line(entry: LogEntry) -> str:
    return json.dumps({"version": LOG_VERSION, **entry}) + "\n"
