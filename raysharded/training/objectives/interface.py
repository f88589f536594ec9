"""What the training loop asks of an objective."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import ClassVar, Generic, NamedTuple, TypeVar

import numpy as np

from raysharded.config import TrainOptions
from raysharded.layers.lora import Target
from raysharded.models.spec import ModelSpec
from raysharded.planning.training_memory import Needs
from raysharded.stage.train_commands import MicroBatch, TokenLoss
from raysharded.tokenization.prompts import PromptReader
from raysharded.training.batches import Batches, Packer
from raysharded.training.examples import Encoded, Encoder
from raysharded.training.output import Output
from raysharded.training.pipeline_schedule import PipelineSchedule
from raysharded.training.rewards import RewardFunction

Item = TypeVar("Item")
"""What is shuffled, held out and counted by `batch_size`."""

Figures = dict[str, float]
"""For the log."""


class Pipeline(NamedTuple):
    """The stages that a run has now. It gets others after a stage is lost."""

    schedule: PipelineSchedule
    packer: Packer


class Batch(NamedTuple):
    """One optimizer step's work. Its loss is `weight` times the sum of the micro-batches'."""

    micro_batches: list[MicroBatch]
    weight: float
    figures: Callable[[list[np.ndarray]], Figures]
    """From each micro-batch's log-probabilities. They include `loss`."""
    losses: Sequence[TokenLoss] | None = None
    """By micro-batch. None stands for the sum of the cross-entropies."""


class Run(NamedTuple, Generic[Item]):
    """What an objective is used for."""

    spec: ModelSpec
    targets: dict[str, Target]
    output: Output
    rewards: Sequence[RewardFunction]
    items: list[Item]
    """Those that are held out too."""
    steps: int
    batches: Batches[Item]


class Objective(ABC, Generic[Item]):
    uses_reference: ClassVar[bool] = False
    """Whether it runs the model as it was when the run began."""

    def __init__(self, options: TrainOptions) -> None:
        self.options = options

    def encoder(self, reader: PromptReader) -> Encoder:
        return Encoder(reader, self.options)

    @abstractmethod
    def items(self, encoded: Encoded) -> list[Item]: ...

    @abstractmethod
    def fingerprint(self, items: list[Item]) -> str:
        """A hash of their tokens, by which a resumed run knows its data."""

    def validation_fingerprint(self, items: list[Item]) -> str:
        """A hash of all in them that their figures depend on."""
        return self.fingerprint(items)

    @abstractmethod
    def needs(self, items: list[Item], targets: dict[str, Target]) -> Needs: ...

    def most_needs(self, cutoff: int, targets: dict[str, Target]) -> Needs:
        """Of a run in which every example is as long as it may be."""
        options = self.options
        return Needs(targets, options.lora_dropout > 0, cutoff, cutoff * options.examples_at_once)

    def bind(self, run: Run[Item]) -> None:
        """Told once, before any weight is loaded."""

    def begin(self, done: int) -> None:
        """Told whenever the stages have taken up the run, after that many steps."""

    @abstractmethod
    def batch(self, items: list[Item], step: int, pipeline: Pipeline) -> Batch:
        """For that step, counted from 0."""

    @abstractmethod
    def validate(self, items: list[Item], pipeline: Pipeline) -> Figures:
        """They include `loss`. The log has each with `val_` before its name."""

    def _needs_of(self, lengths: list[int], counted: int, targets: dict[str, Target]) -> Needs:
        """For items of those lengths, in which so many tokens count."""
        lengths = sorted(lengths, reverse=True)
        return Needs(
            targets,
            dropout=self.options.lora_dropout > 0,
            longest=lengths[0],
            most_tokens=sum(lengths[: self.options.examples_at_once]),
            counted_share=counted / sum(lengths),
        )
