"""GRPO: draw several completions of each prompt, and move towards those with more reward."""

from __future__ import annotations

import hashlib
import logging
import math
from collections import defaultdict
from collections.abc import Iterator
from statistics import fmean
from typing import NamedTuple

import numpy as np
import torch

from raysharded.config import TrainOptions, setting_error
from raysharded.errors import RewardError
from raysharded.layers.lora import Target
from raysharded.planning.training_memory import Needs
from raysharded.stage.train_commands import MicroBatch
from raysharded.tokenization.prompts import PromptReader
from raysharded.training import batches
from raysharded.training.examples import Encoded, Example
from raysharded.training.objectives.interface import Batch, Figures, Objective, Pipeline, Run
from raysharded.training.policy_gradient import PolicyLoss, advantages
from raysharded.training.prompt_rows import EncodedPrompts, PromptEncoder, PromptRow
from raysharded.training.rewards import Completion, Rewards, Scores, TrainerState
from raysharded.training.rollouts import RolloutSampler
from raysharded.training.samples import Sample, SampleLog, describe

log = logging.getLogger(__name__)

_VALIDATION = -1
"""In place of the step, so that validations differ only by the adapter."""
_SCALARS = (str, int, float)
_IDLE_STEPS = 10
"""After this many in a row without a difference in reward, the user is told."""


class Prompt(NamedTuple):
    row: PromptRow
    tokens: np.ndarray


class _Rollout(NamedTuple):
    """A prompt with a completion that was drawn once or more."""

    example: Example
    advantage: float
    """Summed over the copies."""
    copies: int

    @property
    def length(self) -> int:
        return int(np.count_nonzero(self.example.counted))


class _Passes(NamedTuple):
    micro_batches: list[MicroBatch]
    losses: list[PolicyLoss]


class GroupRelative(Objective[Prompt]):
    uses_reference = True

    def __init__(self, options: TrainOptions) -> None:
        super().__init__(options)
        if options.train_on_prompt:
            raise setting_error(
                "train_on_prompt",
                "GRPO learns from completions, so --train-on-prompt does not go with it.",
            )
        self._beta, self._done = options.beta or 0.0, 0
        self._idle_steps, self._has_warned = 0, False

    def encoder(self, reader: PromptReader) -> PromptEncoder:
        self._reader = reader
        return PromptEncoder(reader, self.options)

    def items(self, encoded: Encoded) -> list[Prompt]:
        assert isinstance(encoded, EncodedPrompts)
        pairs = zip(encoded.kept, encoded.examples, strict=True)
        return [Prompt(row, example.tokens) for row, example in pairs]

    def fingerprint(self, items: list[Prompt]) -> str:
        return batches.fingerprint([Example(item.tokens, np.empty(0, bool)) for item in items])

    def validation_fingerprint(self, items: list[Prompt]) -> str:
        """With the columns that rewards read, as far as their values print alike in every run."""
        columns = [
            sorted(pair for pair in item.row.columns.items() if isinstance(pair[1], _SCALARS))
            for item in items
        ]
        return hashlib.sha256(repr((self.fingerprint(items), columns)).encode()).hexdigest()

    def needs(self, items: list[Prompt], targets: dict[str, Target]) -> Needs:
        longest_prompt = max(len(item.tokens) for item in items)
        return self.most_needs(longest_prompt + self.options.max_new_tokens, targets)

    def most_needs(self, cutoff: int, targets: dict[str, Target]) -> Needs:
        options = self.options
        if options.max_new_tokens >= cutoff:
            raise setting_error(
                "max_new_tokens",
                f"--max-new-tokens {options.max_new_tokens} leaves no room for a prompt within the "
                f"--cutoff-len of {cutoff} tokens.",
            )
        rollouts = options.batch_size * options.num_generations
        return Needs(
            targets,
            dropout=options.lora_dropout > 0,
            longest=cutoff,
            most_tokens=cutoff * min(rollouts, options.micro_batch_size or rollouts),
            counted_share=options.max_new_tokens / cutoff,
            rollouts=rollouts,
        )

    def bind(self, run: Run[Prompt]) -> None:
        columns = dict.fromkeys(name for item in run.items for name in item.row.columns)
        self._rewards = Rewards(run.rewards, self.options.reward_weights, columns)
        self._sampler = RolloutSampler(run.spec, run.targets, self._reader, self.options)
        self._run, self._samples = run, SampleLog(run.output)

    def begin(self, done: int) -> None:
        self._done = done
        self._samples.keep_until(done)

    def batch(self, items: list[Prompt], step: int, pipeline: Pipeline) -> Batch:
        rollouts, figures, samples = self._roll_out(items, step, pipeline)
        self._done = step + 1
        self._samples.add(self._done, "train", samples)
        self._note_idleness(not any(each.advantage for each in rollouts))
        # The others have no gradient. One always runs, so that every step has its passes.
        learned = [each for each in rollouts if each.advantage or self._beta] or rollouts[:1]
        chosen = {id(each) for each in learned}
        others = self._passes([each for each in rollouts if id(each) not in chosen], None, pipeline)
        _, divergence = _sums(others, pipeline.schedule.run(others.micro_batches, None))
        noise = batches.dropout_noise([each.example for each in learned], self.options, step)
        passes, tokens = self._passes(learned, noise, pipeline), _count_tokens(rollouts)

        def all_figures(logprobs: list[np.ndarray]) -> Figures:
            loss, own = _sums(passes, logprobs)
            return {"loss": loss / tokens, **figures, "kl": (own + divergence) / tokens}

        return Batch(passes.micro_batches, 1 / tokens, all_figures, passes.losses)

    def validate(self, items: list[Prompt], pipeline: Pipeline) -> Figures:
        rollouts, figures, samples = self._roll_out(items, _VALIDATION, pipeline)
        if "reward" not in figures:
            raise RewardError(
                f"{items[0].row.where}: every reward gave None, as for all other validation rows."
            )
        loss = -sum(each.advantage * each.length for each in rollouts)
        if self._beta:
            passes = self._passes(rollouts, None, pipeline)
            loss, _ = _sums(passes, pipeline.schedule.run(passes.micro_batches, None))
        # Last, since a resumed run repeats a validation that was cut short.
        self._samples.add(self._done, "validation", samples)
        return {"loss": loss / _count_tokens(rollouts), **figures}

    def _roll_out(
        self, items: list[Prompt], step: int, pipeline: Pipeline
    ) -> tuple[list[_Rollout], Figures, list[Sample]]:
        options, size = self.options, self.options.num_generations
        drawn = [item for item in items for _ in range(size)]
        seeded = [
            (item.tokens.tolist(), _seed(options.seed, step, *divmod(index, size)))
            for index, item in enumerate(drawn)
        ]
        outputs = self._sampler.draw(pipeline.schedule, seeded)
        completions = [
            Completion(item.row, output.text, output.token_ids, output.finish_reason == "length")
            for item, output in zip(drawn, outputs, strict=True)
        ]
        scores = self._score(completions)
        rewards = self._rewards.total(scores.by_function)
        groups = np.stack([advantages(group) for group in rewards.reshape(-1, size)])
        rollouts = [
            rollout
            for index, (item, group) in enumerate(zip(items, groups, strict=True))
            for rollout in _distinct(item, completions[index * size :][:size], group)
        ]
        figures = _spread("reward", rewards)
        for name, own in zip(self._rewards.names, scores.by_function.T, strict=True):
            figures |= _spread(f"rewards/{name}", own)
        means = {f"metrics/{name}": fmean(values) for name, values in scores.metrics.items()}
        figures |= {
            "length": fmean(len(each.token_ids) for each in completions),
            "truncated": fmean(each.truncated for each in completions),
            "tied": fmean(not group.any() for group in groups),
            **{name: mean for name, mean in means.items() if math.isfinite(mean)},
        }
        return rollouts, figures, describe(completions, self._rewards, scores, groups.ravel())

    def _score(self, completions: list[Completion]) -> Scores:
        run, most = self._run, self.options.batch_size * self.options.num_generations
        state = TrainerState(self._done, run.steps, self._done / run.batches.per_epoch)
        scores = self._rewards.score(completions, state, most)
        unscored = np.isnan(scores.by_function).all(axis=1)
        if unscored.any() and not self._has_warned:
            self._has_warned = True
            log.warning(
                "%s: every reward gave None for a completion. Such completions teach nothing.",
                completions[int(unscored.argmax())].row.where,
            )
        return scores

    def _passes(
        self, rollouts: list[_Rollout], noise: list[np.ndarray] | None, pipeline: Pipeline
    ) -> _Passes:
        """It runs the reference's."""
        examples = [each.example for each in rollouts]
        groups = pipeline.packer.group([len(x.tokens) for x in examples]) if examples else []
        packed = [
            batches.micro_batch(examples, noise, group)._replace(
                temperature=self.options.temperature
            )
            for group in groups
        ]
        plain = [each._replace(noise=None) for each in packed]
        references, losses = pipeline.schedule.run(plain, None, reference=True), []
        for group, reference in zip(groups, references, strict=True):
            own = [rollouts[index] for index in group]
            values = np.array([(each.advantage, each.copies) for each in own], np.float64)
            gains, copies = values.repeat([each.length for each in own], axis=0).T
            losses.append(PolicyLoss(gains, copies, reference, self._beta))
        return _Passes(packed, losses)

    def _note_idleness(self, is_idle: bool) -> None:
        self._idle_steps = self._idle_steps + 1 if is_idle else 0
        if self._idle_steps == _IDLE_STEPS:
            log.warning(
                "For %d steps, each prompt's completions have had equal rewards, which teach "
                "nothing. See the completions in %s.",
                *(_IDLE_STEPS, self._samples.path),
            )


def _seed(*parts: int) -> int:
    """From the run's seed, the step, the row's place in it and the sample's number."""
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:8]) >> 1


def _distinct(item: Prompt, completions: list[Completion], gains: np.ndarray) -> Iterator[_Rollout]:
    alike: defaultdict[tuple[int, ...], list[float]] = defaultdict(list)
    for completion, gain in zip(completions, gains.tolist(), strict=True):
        alike[tuple(completion.token_ids)].append(gain)
    for token_ids, own in alike.items():
        tokens = np.concatenate((item.tokens, np.array(token_ids, np.int32)))
        example = Example(tokens, np.arange(len(tokens)) >= len(item.tokens))
        yield _Rollout(example, math.fsum(own), len(own))


def _count_tokens(rollouts: list[_Rollout]) -> int:
    return sum(each.copies * each.length for each in rollouts)


def _sums(passes: _Passes, logprobs: list[np.ndarray]) -> tuple[float, float]:
    """Of the loss, and of the divergence from the reference."""
    found = (torch.tensor(own, dtype=torch.float64) for own in logprobs)
    pairs = list(zip(passes.losses, found, strict=True))
    return (
        sum(loss(own).item() for loss, own in pairs),
        sum(loss.divergences(own).sum().item() for loss, own in pairs),
    )


def _spread(name: str, values: np.ndarray) -> Figures:
    """The mean and the standard deviation of those that are not NaN, if there are any."""
    if not len(values := values[~np.isnan(values)]):
        return {}
    deviation = float(values.std(ddof=1)) if len(values) > 1 else 0.0
    return {name: float(values.mean()), f"{name}_std": deviation}
