"""The learning rate of each step, and the scale of the loss."""

from __future__ import annotations

import math
from dataclasses import dataclass

from raysharded.config import TrainOptions

FIRST_LOSS_SCALE = 2.0**16

_WARMUP_SHARE = 0.03
_LARGEST_LOSS_SCALE, _CLEAN_STEPS_TO_GROW = 2.0**24, 200


def learning_rate(options: TrainOptions, step: int, steps: int) -> float:
    """As transformers' schedules give it, for `step` counted from 0."""
    warmup = options.warmup_steps
    if warmup is None:
        warmup = min(math.ceil(_WARMUP_SHARE * steps), steps - 1)
    if step < warmup:
        return options.lr * step / warmup
    done = (step - warmup) / (steps - warmup)
    shares = {"linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2, "constant": 1}
    return options.lr * shares[options.schedule]


@dataclass
class LossScale:
    """Keeps float16 gradients from rounding to 0. There is one for all stages."""

    value: float = FIRST_LOSS_SCALE
    clean_steps: int = 0

    def lower(self) -> bool:
        """After an overflow. False if no scale is left to try."""
        self.value, self.clean_steps = self.value / 2, 0
        return self.value >= 1

    def note_clean_step(self) -> None:
        self.clean_steps += 1
        if self.clean_steps >= _CLEAN_STEPS_TO_GROW:
            self.value, self.clean_steps = min(2 * self.value, _LARGEST_LOSS_SCALE), 0
