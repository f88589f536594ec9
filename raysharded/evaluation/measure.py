"""Score and answer one model's cases, in batches through the engine."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np

from raysharded.config import Sampling
from raysharded.engine import streams
from raysharded.engine.output import Output
from raysharded.evaluation.candidates import Candidate
from raysharded.evaluation.cases import Case
from raysharded.evaluation.questions import Question, Reply
from raysharded.runtime import Runtime
from raysharded.training.examples import Example

SPARE_TOKENS = 256
"""By default, an answer may be this much longer than the row's own."""

# Enough to fill every stage's batch, without a request in memory for each row of a large dataset.
_REQUESTS_AT_ONCE = 2048

_Item = TypeVar("_Item")


@dataclass(frozen=True)
class Answering:
    max_tokens: int | None = None
    """With 0, nothing is asked."""
    stop: tuple[str, ...] = ()

    def room(self, question: Question) -> int:
        return self.max_tokens or question.expected_tokens + SPARE_TOKENS

    def asked(self, cases: Sequence[Case]) -> list[tuple[Case, Question]]:
        return [(case, case.question) for case in cases if case.question and self.max_tokens != 0]

    def request_lengths(self, cases: Sequence[Case]) -> list[int]:
        """The most tokens that each request of a measurement has."""
        scored = [len(each.tokens) for case in cases for each in (*case.examples, *case.rejected)]
        return scored + [len(own.prompt) + self.room(own) for _, own in self.asked(cases)]


class Answered(NamedTuple):
    case: Case
    question: Question
    output: Output
    reply: Reply

    @property
    def matches(self) -> bool | None:
        return self.reply == self.question.expected if self.question.expected else None


@dataclass(frozen=True)
class Measured:
    logprobs: np.ndarray
    """[cases, 2]: the sums over the tokens that count, in its examples and its rejected ones."""
    answers: list[Answered]

    @property
    def margins(self) -> np.ndarray:
        return self.logprobs[:, 0] - self.logprobs[:, 1]


def measure(
    runtime: Runtime,
    candidate: Candidate,
    cases: Sequence[Case],
    answering: Answering,
    on_request: Callable[[], None],
) -> Measured:
    def scorer(example: Example) -> streams.Starter:
        return runtime.scorer(example.tokens.tolist(), 0, candidate.adapter)

    def starter(question: Question) -> streams.Starter:
        sampling = Sampling(
            temperature=0,
            max_tokens=answering.room(question),
            stop=answering.stop,
            stop_token_ids=tuple(candidate.reader.end_tokens),
        )
        return runtime.starter(
            question.prompt.tolist(),
            sampling,
            candidate.adapter,
            continues_text=False,
            answer_format=question.answer_format,
        )

    scored = [
        ((index, side), example)
        for index, case in enumerate(cases)
        for side, examples in enumerate((case.examples, case.rejected))
        for example in examples
    ]
    logprobs = np.zeros((len(cases), 2))
    for index, output in _outputs(runtime, [example for _, example in scored], scorer):
        place, example = scored[index]
        each = np.array([entry.logprob for entry in output.logprobs or ()])
        logprobs[place] += each[example.counted[1:]].sum()
        on_request()

    asked, answers = answering.asked(cases), {}
    for index, output in _outputs(runtime, [question for _, question in asked], starter):
        case, question = asked[index]
        answers[index] = Answered(case, question, output, question.read(output))
        on_request()
    return Measured(logprobs, [answers[index] for index in range(len(asked))])


def _outputs(
    runtime: Runtime, items: Sequence[_Item], starter: Callable[[_Item], streams.Starter]
) -> Iterator[tuple[int, Output]]:
    """Each whole, with its item's index, as they end."""
    for start in range(0, len(items), _REQUESTS_AT_ONCE):
        starters = [starter(item) for item in items[start : start + _REQUESTS_AT_ONCE]]
        pieces = defaultdict(list)
        with closing(streams.stream(runtime.engine, starters)) as stream:
            for index, piece in stream:
                pieces[index].append(piece)
                if piece.finish_reason:
                    yield start + index, piece.join(pieces.pop(index))
