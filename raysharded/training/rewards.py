"""Call the user's reward functions as TRL does, and check what they give."""

from __future__ import annotations

import asyncio
import copy
import inspect
import math
import traceback
import weakref
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from raysharded.errors import InputError, RewardError, summary
from raysharded.training.prompt_rows import PromptRow

RewardFunction = Callable[..., Any]

_OWN_KEYWORDS = (
    *("prompts", "completions", "completion_ids"),
    *("trainer_state", "log_metric", "log_extra"),
)
_ROWS_NAMED = 3


@dataclass(frozen=True)
class TrainerState:
    """The part of transformers' that tells how far a run is."""

    global_step: int
    """Steps that have been taken."""
    max_steps: int
    epoch: float


class Completion(NamedTuple):
    row: PromptRow
    text: str
    token_ids: list[int]
    truncated: bool


@dataclass
class Scores:
    by_function: np.ndarray
    """[completions, functions], with NaN where a function gave None."""
    metrics: defaultdict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    extras: defaultdict[str, list[Any]] = field(default_factory=lambda: defaultdict(list))
    """What functions gave to `log_metric`, and to `log_extra`."""

    def log_metric(self, name: str, value: float) -> None:
        self.metrics[str(name)].append(float(value))

    def log_extra(self, column: str, values: Iterable[Any]) -> None:
        self.extras[str(column)].extend(values)


class Rewards:
    def __init__(
        self, functions: Sequence[RewardFunction], weights: Sequence[float], columns: Iterable[str]
    ) -> None:
        """Raises for a function that needs more than a dataset with these columns gives."""
        if not functions:
            raise InputError(
                "--objective grpo needs a --reward FILE.py:FUNCTION. A resumed run needs it too, "
                "since a checkpoint names no code."
            )
        if weights and len(weights) != len(functions):
            raise InputError(
                f"--reward-weights has {len(weights)} value(s) for {len(functions)} reward(s)."
            )
        self._functions, self.names = functions, reward_names(functions)
        self._weights = np.array(weights or [1.0] * len(functions))
        self._columns = [name for name in columns if name not in _OWN_KEYWORDS]
        self._keywords = [*map(self._keywords_of, functions, self.names)]

    def score(self, completions: list[Completion], state: TrainerState, most: int) -> Scores:
        """With at most that many in a call. Asynchronous functions run at the same time."""
        scores = Scores(np.empty((len(completions), len(self.names))))
        for start in range(0, len(completions), most):
            own, found = completions[start : start + most], scores.by_function[start : start + most]
            answers = [self._call(index, own, state, scores) for index in range(len(self.names))]
            for index, answer in enumerate(self._awaited(answers)):
                if isinstance(answer, BaseException):
                    raise self._failure(index, own, state, answer) from answer
                found[:, index] = _numbers(self.names[index], answer, own)
        return scores

    def total(self, by_function: np.ndarray) -> np.ndarray:
        """NaN for a completion that no function scored."""
        total = np.nansum(by_function * self._weights, axis=1)
        return np.where(np.isnan(by_function).all(axis=1), np.nan, total)

    def _keywords_of(self, function: RewardFunction, name: str) -> list[str]:
        """A function without `**kwargs` gets only those that it names."""
        offered = [*_OWN_KEYWORDS, *self._columns]
        try:
            signature = inspect.signature(function)
        except ValueError:  # It is not written in Python.
            return offered
        if not any(each.kind is each.VAR_KEYWORD for each in signature.parameters.values()):
            offered = [each for each in offered if each in signature.parameters]
        try:
            signature.bind(**dict.fromkeys(offered))
        except TypeError as error:
            raise InputError(
                f"The reward {name} cannot be called: {error}. It can take the keywords "
                f"{', '.join([*_OWN_KEYWORDS[:3], *self._columns]):.300}."
            ) from None
        return offered

    def _call(
        self, index: int, completions: list[Completion], state: TrainerState, scores: Scores
    ) -> Any:
        """What the function returns, or raises. It gets copies, which it may change."""
        keywords: dict[str, Any] = {
            "prompts": [_copied(each.row.prompt) for each in completions],
            "completions": [_in_the_prompts_form(each) for each in completions],
            "completion_ids": [list(each.token_ids) for each in completions],
            "trainer_state": state,
            "log_metric": scores.log_metric,
            "log_extra": scores.log_extra,
        }
        for name in self._columns:
            keywords[name] = [_copied(each.row.columns.get(name)) for each in completions]
        try:
            return self._functions[index](
                **{name: keywords[name] for name in self._keywords[index]}
            )
        except (Exception, SystemExit) as error:
            return error

    def _awaited(self, answers: list[Any]) -> list[Any]:
        async def finish(answer: Any) -> Any:
            try:
                return await answer if isinstance(answer, Awaitable) else answer
            except (Exception, SystemExit) as error:
                return error

        async def finish_all() -> list[Any]:
            return await asyncio.gather(*map(finish, answers))

        if not any(isinstance(answer, Awaitable) for answer in answers):
            return answers
        return self._loop.run_until_complete(finish_all())

    @cached_property
    def _loop(self) -> asyncio.AbstractEventLoop:
        """One for the whole run, since a function may keep a client that is bound to it."""
        loop = asyncio.new_event_loop()
        weakref.finalize(self, loop.close)
        return loop

    def _failure(
        self, index: int, completions: list[Completion], state: TrainerState, error: BaseException
    ) -> RewardError:
        """A function takes many rows at once, so it is asked again for each row alone."""
        by_row: defaultdict[str, list[Completion]] = defaultdict(list)
        for each in completions:
            by_row[each.row.where].append(each)
        places = "; ".join(list(by_row)[:_ROWS_NAMED]) + "; and more" * (len(by_row) > _ROWS_NAMED)
        where = places if len(by_row) == 1 else f"One of {len(by_row)} rows ({places})"
        for place, own in by_row.items() if len(by_row) > 1 else ():
            [again] = self._awaited([self._call(index, own, state, Scores(np.empty(0)))])
            if type(again) is type(error):
                where, error = place, again
                break
        return RewardError(
            f"{where}: the reward {self.names[index]} raised {describe_failure(error)}"
        )


def describe_failure(error: BaseException) -> str:
    """With the line that raised it, since a command shows no traceback."""
    frames = [x for x in traceback.extract_tb(error.__traceback__) if x.filename != __file__]
    line = f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
    has_own_line = isinstance(error, SyntaxError | ImportError)
    return f"{type(error).__name__}: {summary(error).rstrip('.')}{line * (not has_own_line)}."


def reward_names(functions: Sequence[RewardFunction]) -> list[str]:
    """Those that occur again get a number."""
    names, seen = [], Counter[str]()
    for function in functions:
        while isinstance(function, partial):
            function = function.func
        seen[name := getattr(function, "__name__", type(function).__name__)] += 1
        names.append(name if seen[name] == 1 else f"{name}-{seen[name]}")
    return names


def _in_the_prompts_form(completion: Completion) -> str | list[dict[str, str]]:
    if isinstance(completion.row.prompt, str):
        return completion.text
    return [{"role": "assistant", "content": completion.text}]


def _copied(value: Any) -> Any:
    return copy.deepcopy(value) if isinstance(value, list | dict) else value


def _numbers(name: str, answer: Any, completions: list[Completion]) -> list[float]:
    values = answer.tolist() if hasattr(answer, "tolist") else answer
    if not isinstance(values, list | tuple) or len(values) != len(completions):
        given = f"{len(values)} values" if isinstance(values, list | tuple) else f"{answer!r:.60}"
        raise RewardError(
            f"{completions[0].row.where}: the reward {name} gave {given} for the batch that begins "
            f"with this row. It must give a list with a number for each of its {len(completions)} "
            "completions."
        )
    numbers = [*map(_number, values)]
    for completion, value, number in zip(completions, values, numbers, strict=True):
        if value is not None and not math.isfinite(number):
            raise RewardError(
                f"{completion.row.where}: the reward {name} gave {value!r:.60}, which is not a "
                f"finite number, for the completion {completion.text!r:.200}. It may give None "
                "where it does not apply."
            )
    return numbers


def _number(value: Any) -> float:
    """NaN for anything else, and for what float32 cannot hold."""
    try:
        number = math.nan if isinstance(value, str | bytes) else float(value)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        return math.nan
    return number if abs(number) <= float(np.finfo(np.float32).max) else math.nan
