"""Hold an answer to a grammar: llguidance tells, before each token, which ones may come next."""

from __future__ import annotations

import json
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from raysharded.engine.grammar_matcher import BUDGET_SECONDS, Grammar, GrammarMatcher, Workers
from raysharded.engine.matchers import Matchers
from raysharded.errors import InputError
from raysharded.isolation import BudgetError, Cancellation, run_cancellable
from raysharded.tokenization.tokenizer import Tokenizer

T = TypeVar("T")

_COMPILING_AT_ONCE = 8
_QUICK_SECONDS = 1.0
MAX_GRAMMAR_CHARACTERS = 2**20
# Bounded, since a model that is kept from what it wants to say may write blanks for ever.
_BLANKS = r"[\x20\x0A\x09]{1,24}"


def json_rule(schema: Mapping[str, Any], strict: bool = True) -> str:
    """In llguidance's Lark. Unless `strict`, keywords that it cannot enforce are passed over."""
    options = {"whitespace_pattern": _BLANKS, "lenient": not strict}
    rule = f"%json {json.dumps({**schema, 'x-guidance': options})}"
    check_size(len(rule))
    return rule


def check_size(characters: int) -> None:
    if characters > MAX_GRAMMAR_CHARACTERS:
        raise InputError(f"The JSON Schemas have over {MAX_GRAMMAR_CHARACTERS} characters.")


def grammar_of(rule: str) -> str:
    return f"start: {rule}"


class Constraint(Protocol):
    def grammar(self, compiler: Compiler) -> str:
        """In llguidance's Lark."""


@dataclass(frozen=True)
class JsonAnswer:
    rule: str

    def grammar(self, compiler: Compiler) -> str:
        return grammar_of(self.rule)


class Grammars:
    """Compiles grammars for one model, in worker processes."""

    def __init__(self, tokenizer: Tokenizer, vocabulary: int, end_tokens: frozenset[int]) -> None:
        size = max(vocabulary, tokenizer.size)
        self._workers = Workers(tokenizer.as_json(), size, sorted(end_tokens))
        self._end_tokens = end_tokens
        self._indexed = False
        self._quick = ThreadPoolExecutor(_COMPILING_AT_ONCE, "raysharded-compiler")
        self._slow = ThreadPoolExecutor(_COMPILING_AT_ONCE, "raysharded-slow-compiler")

    async def compile(self, work: Callable[[Compiler], T]) -> T:
        """Run `work` on a thread, when its turn has come. Cancelling this ends the compiling.

        What is not done quickly starts again in another queue, where it holds up only its like.
        """
        with suppress(BudgetError):
            spent = BUDGET_SECONDS - _QUICK_SECONDS
            return await run_cancellable(self._quick, lambda c: work(self._compiler(c, spent)))
        return await run_cancellable(self._slow, lambda c: work(self._compiler(c, 0)))

    def matcher(self, constraint: Constraint) -> GrammarMatcher:
        """Compiled on the caller's thread."""
        compiler = self._compiler(Cancellation(), 0)
        return compiler.matcher(constraint.grammar(compiler))

    def close(self) -> None:
        self._workers.close()

    def _compiler(self, cancellation: Cancellation, spent: float) -> Compiler:
        if not self._indexed:
            # Waits for the vocabulary to be indexed, which is no part of a request's budget.
            self._workers.fresh().call(id, seconds=BUDGET_SECONDS)
            self._indexed = True
        return Compiler(self._workers, self._end_tokens, cancellation, spent)


class Compiler:
    """Compiles all that one request needs, within one budget of time."""

    def __init__(
        self,
        workers: Workers,
        end_tokens: frozenset[int],
        cancellation: Cancellation,
        spent: float,
    ) -> None:
        """`spent` seconds of the budget are gone already."""
        self._workers, self.end_tokens, self._cancellation = workers, end_tokens, cancellation
        self._began = time.monotonic() - spent

    def matcher(self, lark: str) -> GrammarMatcher:
        compiled = self._workers.take(lark, self._cancellation, self._spent())
        self._workers.keep(compiled)
        return GrammarMatcher(Grammar(self._workers, lark, compiled.first_mask))

    def compiles(self, lark: str) -> bool:
        """If it does, it is kept for `matcher`."""
        try:
            self.matcher(lark)
        except BudgetError:
            raise
        except InputError:
            return False
        return True

    def choose(self, alternatives: Sequence[Sequence[str]]) -> list[str]:
        """Of each list of rules, the first that compiles, or else the last, which is not tried."""
        worker = self._workers.fresh()

        def compiles(rule: str) -> bool:
            lark = grammar_of(rule)
            mask = worker.call(Matchers.compile, lark, seconds=BUDGET_SECONDS, spent=self._spent())
            return not isinstance(mask, Exception)

        try:
            with self._cancellation.covering(worker):
                return [next(filter(compiles, rules[:-1]), rules[-1]) for rules in alternatives]
        finally:
            worker.kill()

    def _spent(self) -> float:
        return time.monotonic() - self._began
