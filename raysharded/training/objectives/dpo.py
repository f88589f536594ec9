"""Direct preference optimization (Rafailov et al., 2023), with the sigmoid loss."""

from __future__ import annotations

from dataclasses import dataclass, replace
from itertools import count

import numpy as np
import torch
from torch import Tensor

from raysharded.config import TrainOptions, setting_error
from raysharded.layers.lora import Target
from raysharded.planning.training_memory import Needs
from raysharded.stage.train_commands import MicroBatch
from raysharded.tokenization.prompts import PromptReader
from raysharded.training import batches
from raysharded.training.examples import Encoded, Encoder, Example, count_targets
from raysharded.training.objectives.interface import Batch, Figures, Objective, Pipeline, Run
from raysharded.training.pairs import EncodedPairs, ExamplePair, PairEncoder


class Preferences(Objective[ExamplePair]):
    """A pair's reference log-probabilities are computed once. Rounding depends on what shares a
    micro-batch, so it is always beside the pairs of its batch in the first epoch, even if a resumed
    run first meets it in a later one."""

    uses_reference = True

    def __init__(self, options: TrainOptions) -> None:
        super().__init__(options)
        if options.beta == 0:
            raise setting_error("beta", "With --beta 0, DPO learns nothing. The default is 0.1.")
        if options.train_on_prompt:
            raise setting_error(
                "train_on_prompt", "DPO compares answers, so --train-on-prompt does not go with it."
            )
        assert options.beta is not None
        self._beta = options.beta
        self._first_batches: dict[ExamplePair, list[ExamplePair]] = {}
        self._references: dict[ExamplePair, list[float]] = {}

    def encoder(self, reader: PromptReader) -> Encoder:
        return PairEncoder(reader, self.options)

    def items(self, encoded: Encoded) -> list[ExamplePair]:
        assert isinstance(encoded, EncodedPairs)
        return encoded.pairs()

    def fingerprint(self, items: list[ExamplePair]) -> str:
        return batches.fingerprint(_examples(items))

    def needs(self, items: list[ExamplePair], targets: dict[str, Target]) -> Needs:
        lengths, counted = [pair.length for pair in items], count_targets(_examples(items))
        return replace(self._needs_of(lengths, counted, targets), paired=True)

    def most_needs(self, cutoff: int, targets: dict[str, Target]) -> Needs:
        return replace(super().most_needs(2 * cutoff, targets), paired=True)

    def bind(self, run: Run[ExamplePair]) -> None:
        first_epoch = (run.batches[step] for step in range(run.batches.per_epoch))
        self._first_batches = {pair: own for own in first_epoch for pair in own}

    def batch(self, items: list[ExamplePair], step: int, pipeline: Pipeline) -> Batch:
        for pair in items:
            if pair not in self._references:
                self._run_reference(self._first_batches[pair], pipeline)
        groups = _group(items, pipeline)
        noise = batches.dropout_noise(_examples(items), self.options, step)
        losses = [self._loss(group) for group in groups]
        return Batch(
            _pack(items, groups, noise),
            weight=1 / len(items),
            figures=lambda logprobs: _figures(losses, logprobs),
            losses=losses,
        )

    def validate(self, items: list[ExamplePair], pipeline: Pipeline) -> Figures:
        size, losses, logprobs = max(self.options.batch_size, 32), list[PairLoss](), []
        for own in (items[at : at + size] for at in range(0, len(items), size)):
            if own[0] not in self._references:
                self._run_reference(own, pipeline)
            groups = _group(own, pipeline)
            losses += map(self._loss, groups)
            logprobs += pipeline.schedule.run(_pack(own, groups, None), None)
        return _figures(losses, logprobs)

    def _run_reference(self, pairs: list[ExamplePair], pipeline: Pipeline) -> None:
        groups = _group(pairs, pipeline)
        found = pipeline.schedule.run(_pack(pairs, groups, None), None, reference=True)
        for group, logprobs in zip(groups, found, strict=True):
            sums = _sum_sides(torch.tensor(logprobs, dtype=torch.float64), _counts(group))
            self._references.update(zip(group, sums.tolist(), strict=True))

    def _loss(self, group: list[ExamplePair]) -> PairLoss:
        return PairLoss(_counts(group), [self._references[pair] for pair in group], self._beta)


@dataclass(frozen=True)
class PairLoss:
    """The sum of a micro-batch's pairs' losses."""

    counts: list[int]
    """The targets of each side: chosen, rejected, chosen and so on."""
    references: list[list[float]]
    """By pair, the log-probabilities of its two sides as the run began."""
    beta: float

    def __call__(self, logprobs: Tensor) -> Tensor:
        return self.by_pair(logprobs)["loss"].sum()

    def by_pair(self, logprobs: Tensor) -> dict[str, Tensor]:
        sums = _sum_sides(logprobs, self.counts)
        chosen, rejected = (self.beta * (sums - sums.new_tensor(self.references))).T
        return {
            "loss": -torch.nn.functional.logsigmoid(chosen - rejected),
            "reward_accuracy": (chosen > rejected).double(),
            "reward_margin": chosen - rejected,
            "chosen_reward": chosen,
            "rejected_reward": rejected,
            "chosen_logprob": sums[:, 0],
            "rejected_logprob": sums[:, 1],
        }


def _sum_sides(logprobs: Tensor, counts: list[int]) -> Tensor:
    """[pairs, 2]"""
    return torch.stack([side.sum() for side in logprobs.split(counts)]).view(-1, 2)


def _figures(losses: list[PairLoss], logprobs: list[np.ndarray]) -> Figures:
    found = [
        loss.by_pair(torch.tensor(own, dtype=torch.float64))
        for loss, own in zip(losses, logprobs, strict=True)
    ]
    return {name: torch.cat([each[name] for each in found]).mean().item() for name in found[0]}


def _examples(pairs: list[ExamplePair]) -> list[Example]:
    return [example for pair in pairs for example in pair.examples]


def _counts(pairs: list[ExamplePair]) -> list[int]:
    return [count_targets(side) for pair in pairs for side in (pair.chosen, pair.rejected)]


def _group(pairs: list[ExamplePair], pipeline: Pipeline) -> list[list[ExamplePair]]:
    """A pair's loss needs both of its sides, so they share a micro-batch."""
    groups = pipeline.packer.group([pair.length for pair in pairs])
    return [[pairs[index] for index in group] for group in groups]


def _pack(
    pairs: list[ExamplePair], groups: list[list[ExamplePair]], noise: list[np.ndarray] | None
) -> list[MicroBatch]:
    """`noise` is in the order of `pairs`, so that it does not depend on the grouping."""
    examples, places = _examples(pairs), count()
    own = {pair: [next(places) for _ in pair.examples] for pair in pairs}
    indices = ([index for pair in group for index in own[pair]] for group in groups)
    return [batches.micro_batch(examples, noise, each) for each in indices]
