"""llguidance's matchers. This runs in worker processes, since a schema can make any call to them
slow, large or fatal."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, NamedTuple

from raysharded.errors import InputError, summary

if TYPE_CHECKING:
    from llguidance import LLMatcher

_WARM_UP = 'start: %json {"properties": {"a": {"type": "string"}}}'


class Mask(NamedTuple):
    allowed: bytes
    """A bit for each token that may come next."""
    complete: bool
    """Whether the answer must end here."""
    may_end: bool


class Matchers:
    """A worker's state: the grammar that it compiled last, and each answer's place in it."""

    def __init__(self, tokenizer_json: str, vocabulary: int, end_tokens: list[int]) -> None:
        from llguidance import LLTokenizer

        try:
            self._tokenizer = LLTokenizer(tokenizer_json, vocabulary, end_tokens or None)
        except Exception as error:
            raise InputError(
                f"This model's tokenizer cannot follow a JSON Schema: {summary(error)}"
            ) from None
        self._end_tokens = end_tokens
        self._answers: dict[int, LLMatcher] = {}
        # What llguidance builds at its first use is then inherited by every worker.
        self._start = self._matcher(_WARM_UP)

    def compile(self, lark: str) -> Mask | InputError:
        self._start = self._matcher(lark)
        return _next_mask(self._start)

    def advance(
        self, moves: list[tuple[int, list[int], list[int]]], live: Collection[int]
    ) -> list[list[Mask] | InputError]:
        """Each move is an answer's key, new tokens and drafts. Those not in `live` are dropped."""
        masks = []
        for key, tokens, drafts in moves:
            if key not in self._answers:
                self._answers[key] = self._start.deep_copy()
            self._answers[key].consume_tokens(tokens)
            masks.append(self._masks(self._answers[key], drafts))
        self._answers = {key: each for key, each in self._answers.items() if key in live}
        return masks

    def _masks(self, matcher: LLMatcher, drafts: Sequence[int]) -> list[Mask] | InputError:
        mask = _next_mask(matcher)
        if isinstance(mask, InputError):
            return mask
        masks, trial = [mask], matcher.deep_copy() if drafts else matcher
        for draft in drafts:
            allowed = mask.allowed[draft // 8] >> draft % 8 & 1
            if mask.complete or draft in self._end_tokens or not allowed:
                break
            trial.consume_token(draft)
            if isinstance(mask := _next_mask(trial), InputError):
                break
            masks.append(mask)
        return masks

    def _matcher(self, lark: str) -> LLMatcher:
        from llguidance import LLMatcher

        return LLMatcher(self._tokenizer, LLMatcher.grammar_from_lark(lark), log_level=0)


def _next_mask(matcher: LLMatcher) -> Mask | InputError:
    allowed = matcher.compute_bitmask()
    if matcher.is_error():
        # What follows the first blank line is the parser's state and the whole grammar.
        problem = matcher.get_error().partition("\n\n")[0].partition("<state>")[0]
        return InputError(f"The JSON Schema cannot be enforced: {summary(Exception(problem))}")
    return Mask(allowed, matcher.is_stopped(), matcher.is_accepting())
