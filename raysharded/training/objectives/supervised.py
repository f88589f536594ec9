"""Supervised tuning: the mean cross-entropy of the tokens that count."""

from __future__ import annotations

import numpy as np

from raysharded.config import TrainOptions, setting_error
from raysharded.layers.lora import Target
from raysharded.planning.training_memory import Needs
from raysharded.training import batches
from raysharded.training.examples import Encoded, Example, count_targets
from raysharded.training.objectives.interface import Batch, Figures, Objective, Pipeline


class Supervised(Objective[Example]):
    def __init__(self, options: TrainOptions) -> None:
        super().__init__(options)
        if options.beta is not None:
            raise setting_error("beta", "--beta goes with --objective dpo or grpo.")

    def items(self, encoded: Encoded) -> list[Example]:
        return encoded.examples

    def fingerprint(self, items: list[Example]) -> str:
        return batches.fingerprint(items)

    def needs(self, items: list[Example], targets: dict[str, Target]) -> Needs:
        lengths = [len(example.tokens) for example in items]
        return self._needs_of(lengths, count_targets(items), targets)

    def batch(self, items: list[Example], step: int, pipeline: Pipeline) -> Batch:
        noise, counted = batches.dropout_noise(items, self.options, step), count_targets(items)
        return Batch(
            pipeline.packer.pack(items, noise),
            weight=1 / counted,
            figures=lambda logprobs: {"loss": _summed_loss(logprobs) / counted},
        )

    def validate(self, items: list[Example], pipeline: Pipeline) -> Figures:
        size = max(self.options.batch_size, 64)
        groups = (items[at : at + size] for at in range(0, len(items), size))
        passes = (pipeline.schedule.run(pipeline.packer.pack(own, None), None) for own in groups)
        return {"loss": sum(map(_summed_loss, passes)) / count_targets(items)}


def _summed_loss(logprobs: list[np.ndarray]) -> float:
    return -sum(float(own.sum(dtype=np.float64)) for own in logprobs)
