"""Measure every model, and reduce that to figures and samples. The fields are those of `--json`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count

import numpy as np

from raysharded.checkpoint.quantize import Quantization
from raysharded.evaluation.candidates import Candidate
from raysharded.evaluation.cases import Case
from raysharded.evaluation.measure import Answered, Answering, Measured, measure
from raysharded.evaluation.questions import Reply
from raysharded.runtime import Runtime
from raysharded.terminal import OnProgress
from raysharded.training.examples import count_targets
from raysharded.training.rewards import Completion, Rewards, TrainerState

_COMPLETIONS_PER_CALL = 64
_ENDED = TrainerState(global_step=1, max_steps=1, epoch=1.0)
"""A reward that changes during a run is taken as at its end."""


@dataclass(frozen=True)
class Scores:
    adapter: str | None
    formats: list[str]
    trained_on: str | None
    """The quantization that it was trained on, if the model is loaded with another."""
    loss: float | None
    tokens: int
    answers: int
    exact: int | None
    unfinished: int
    pairs: int
    preferred: int | None
    improved: int | None
    """The pairs in which the chosen answer leads by more than with the base model."""
    reward: float | None


@dataclass(frozen=True)
class Sample:
    where: str
    prompt: str
    expected: Reply | None
    answers: list[Reply]
    """In the order of the results."""
    matches: list[bool] | None


@dataclass(frozen=True)
class Evaluation:
    model: str
    weights: str
    rows: int
    results: list[Scores]
    samples: list[Sample]


@dataclass(frozen=True)
class Comparison:
    candidates: Sequence[Candidate]
    """The base model is the first."""
    cases: Sequence[Sequence[Case]]
    """By candidate."""
    answering: Answering
    rewards: Rewards | None

    @property
    def request_lengths(self) -> list[int]:
        return [length for own in self.cases for length in self.answering.request_lengths(own)]

    def run(self, runtime: Runtime, samples: int, on_progress: OnProgress) -> Evaluation:
        done, total = count(1), len(self.request_lengths)
        on_progress(0, total)
        storage, found, results = runtime.plan.storage, list[Measured](), []
        for candidate, cases in zip(self.candidates, self.cases, strict=True):
            own = measure(
                runtime, candidate, cases, self.answering, lambda: on_progress(next(done), total)
            )
            found.append(own)
            results.append(self._scores(candidate, cases, own, found[0], storage.quantization))
        by_row = zip(*(own.answers[:samples] for own in found), strict=True)
        shown = [_sample(answers) for answers in by_row]
        return Evaluation(runtime.checkpoint.name, storage.label, len(cases), results, shown)

    def _scores(
        self,
        candidate: Candidate,
        cases: Sequence[Case],
        measured: Measured,
        base: Measured,
        held: Quantization | None,
    ) -> Scores:
        tokens = count_targets([example for case in cases for example in case.examples])
        answers, pairs = measured.answers, sum(bool(case.rejected) for case in cases)
        matches = [each.matches for each in answers if each.matches is not None]
        improved = int((measured.margins > base.margins).sum())
        differs = candidate.trained_on and str(candidate.trained_on) != str(held)
        return Scores(
            adapter=candidate.adapter,
            formats=sorted({candidate.format_name(own.template) for own in cases if own.template}),
            trained_on=str(candidate.trained_on) if differs else None,
            loss=-float(measured.logprobs[:, 0].sum()) / tokens if tokens else None,
            tokens=tokens,
            answers=len(answers),
            exact=sum(matches) if matches else None,
            unfinished=sum(not each.reply.finished for each in answers),
            pairs=pairs,
            preferred=int((measured.margins > 0).sum()) if pairs else None,
            improved=improved if pairs and candidate.adapter else None,
            reward=_mean_reward(self.rewards, answers) if self.rewards else None,
        )


def _mean_reward(rewards: Rewards, answers: list[Answered]) -> float | None:
    """Over the answers that some function scored."""
    completions = [
        Completion(case.row, output.text, output.token_ids, not reply.finished)
        for case, _, output, reply in answers
    ]
    totals = rewards.total(rewards.score(completions, _ENDED, _COMPLETIONS_PER_CALL).by_function)
    return None if np.isnan(totals).all() else float(np.nanmean(totals))


def _sample(answers: Sequence[Answered]) -> Sample:
    case, expected = answers[0].case, answers[0].question.expected
    replies, matches = [each.reply for each in answers], [bool(each.matches) for each in answers]
    return Sample(case.row.where, case.request, expected, replies, matches if expected else None)
