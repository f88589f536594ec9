"""Each step's figures, as JSON Lines and for TensorBoard."""

from __future__ import annotations

import json
from contextlib import suppress
from importlib.util import find_spec
from typing import Any

from raysharded.errors import InputError
from raysharded.training.output import BOARD_FOLDER, LOG_FILE, Output
from raysharded.training.snapshots import LogEntry

LOG_VERSION = 1

_CURVES = ("loss", "val_loss", "lr", "grad_norm", "tokens_per_second")


def check_tensorboard() -> None:
    if find_spec("tensorboard") is None:
        raise InputError("--tensorboard needs that package: install raysharded[tensorboard].")


class Journal:
    def __init__(self, output: Output, earlier: list[LogEntry], tensorboard: bool) -> None:
        """Entries after `earlier` are dropped, since the run repeats those steps."""
        self._output, self._path = output, output.path / LOG_FILE
        self._board: Any = None
        with output.writing():
            self._path.write_text("".join(map(_line, earlier)))
            if tensorboard:
                from torch.utils.tensorboard import SummaryWriter

                folder = str(output.path / BOARD_FOLDER)
                self._board = SummaryWriter(folder, purge_step=len(earlier) + 1, flush_secs=5)

    def add(self, entry: LogEntry) -> None:
        with self._output.writing():
            with self._path.open("a") as file:
                file.write(_line(entry))
            for name in entry.keys() & _CURVES if self._board else ():
                self._board.add_scalar(name, entry[name], entry["step"])

    def close(self) -> None:
        if self._board:
            with suppress(OSError):
                self._board.close()


def _line(entry: LogEntry) -> str:
    return json.dumps({"version": LOG_VERSION, **entry}) + "\n"
