"""A run's completions with their rewards, as JSON Lines."""

from __future__ import annotations

import json
import math
from typing import Any, Literal

import numpy as np

from raysharded.training.output import SAMPLES_FILE, Output
from raysharded.training.rewards import Completion, Rewards, Scores

SAMPLES_VERSION = 1

Sample = dict[str, Any]


def describe(
    completions: list[Completion], rewards: Rewards, scores: Scores, advantages: np.ndarray
) -> list[Sample]:
    totals = _listed(rewards.total(scores.by_function))
    extras = {name: own for name, own in scores.extras.items() if len(own) == len(completions)}
    return [
        {
            "row": completion.row.where,
            "prompt": completion.row.prompt,
            "completion": completion.text,
            "reward": totals[index],
            "rewards": dict(zip(rewards.names, _listed(scores.by_function[index]), strict=True)),
            "advantage": float(advantages[index]),
            "length": len(completion.token_ids),
            "truncated": completion.truncated,
            "extra": {name: values[index] for name, values in extras.items()},
        }
        for index, completion in enumerate(completions)
    ]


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

    def add(self, step: int, split: Literal["train", "validation"], samples: list[Sample]) -> None:
        shared = {"version": SAMPLES_VERSION, "step": step, "split": split}
        text = "".join(_line(shared | sample) for sample in samples)
        with self._output.writing(), self.path.open("ab") as file:
            file.write(text.encode(errors="backslashreplace"))


def _listed(values: np.ndarray) -> list[float | None]:
    return [None if math.isnan(value) else value for value in values.tolist()]


def _line(entry: dict[str, Any]) -> str:
    """Rewards may log anything, such as NumPy's numbers."""

    def plain(value: Any) -> Any:
        return value.tolist() if hasattr(value, "tolist") else str(value)

    return json.dumps(entry, ensure_ascii=False, skipkeys=True, default=plain) + "\n"


def _is_whole_and_until(line: bytes, step: int) -> bool:
    try:
        return line.endswith(b"\n") and bool(json.loads(line)["step"] <= step)
    except (ValueError, LookupError, TypeError):
        return False
