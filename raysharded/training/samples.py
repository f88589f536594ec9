"""A run's completions with their rewards, as JSON Lines."""

from __future__ import annotations

import json
from collections.abc import Iterable
from typing import Any

from raysharded.training.output import SAMPLES_FILE, Output

SAMPLES_VERSION = 1


class SampleLog:
    def __init__(self, output: Output) -> None:
        self._output, self.path = output, output.path / SAMPLES_FILE

    def keep_until(self, step: int) -> None:
        """The run repeats the later steps. A kill may have left the last line unfinished."""
        with self._output.writing(), self.path.open("a+b") as file:
            end = file.seek(0)
            for line in file:
                if not _is_whole_and_until(line, step):
                    break
                end += len(line)
            file.truncate(end)

    def add(self, step: int, samples: Iterable[dict[str, Any]]) -> None:
        entries = ({"version": SAMPLES_VERSION, "step": step, **sample} for sample in samples)
        text = "".join(json.dumps(x, ensure_ascii=False, default=str) + "\n" for x in entries)
        with self._output.writing(), self.path.open("ab") as file:
            file.write(text.encode(errors="backslashreplace"))


def _is_whole_and_until(line: bytes, step: int) -> bool:
    try:
        return line.endswith(b"\n") and bool(json.loads(line)["step"] <= step)
    except (ValueError, LookupError, TypeError):
        return False
