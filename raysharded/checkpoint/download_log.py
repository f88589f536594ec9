"""A download's progress as log lines, in a process that has no terminal for a bar."""

from __future__ import annotations

import logging
import sys
import time
from typing import Any

from huggingface_hub.utils.tqdm import tqdm

from raysharded.terminal import format_bytes

log = logging.getLogger(__name__)

LINE_SECONDS = 10.0


def download_bar(filename: str) -> type[tqdm] | None:
    """A `tqdm_class` for the hub's client, or None where its own bar can be seen."""
    if sys.stderr.isatty():
        return None
    last_line = time.monotonic()

    class Logged(tqdm):
        def __init__(self, *arguments: Any, **settings: Any) -> None:
            super().__init__(*arguments, **settings | {"disable": True})

        def update(self, n: float | None = 1) -> None:
            nonlocal last_line
            self.n += n or 0
            if self.total and time.monotonic() - last_line >= LINE_SECONDS:
                last_line = time.monotonic()
                done, total = format_bytes(self.n), format_bytes(self.total)
                log.info("Downloading %s: %s of %s.", filename, done, total)

    return Logged
