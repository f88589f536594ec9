"""Hold an answer to a grammar: llguidance tells, before each token, which ones may come next."""

from __future__ import annotations

import json
import threading
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from raysharded.checkpoint.tokenizer import Tokenizer
from raysharded.errors import InputError, summary

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

MAX_GRAMMAR_CHARACTERS = 2**20
# Bounded, since a model that is kept from what it wants to say may write blanks for ever.
_BLANKS = r"[\x20\x0A\x09]{1,24}"


def json_rule(schema: Mapping[str, Any], strict: bool = True) -> str:
    """In llguidance's Lark. Unless `strict`, keywords that it cannot enforce are passed over."""
    options = {"whitespace_pattern": _BLANKS, "lenient": not strict}
    return f"%json {json.dumps({**schema, 'x-guidance': options})}"


def grammar_of(rule: str) -> str:
    return f"start: {rule}"


class Guide:
    """One answer's place in a grammar."""

    def __init__(self, matcher: LLMatcher) -> None:
        self._matcher = matcher
        self.allowed = self._next_tokens()

    @property
    def complete(self) -> bool:
        return self._matcher.is_stopped()

    def copy(self) -> Guide:
        return Guide(self._matcher.deep_copy())

    def advance(self, token: int) -> None:
        self._matcher.consume_token(token)
        self.allowed = self._next_tokens()

    def _next_tokens(self) -> bytes:
        allowed = self._matcher.compute_bitmask()
        if self._matcher.is_error():
            # What follows the first blank line is the parser's state and the whole grammar.
            problem = self._matcher.get_error().partition("\n\n")[0].partition("<state>")[0]
            raise InputError(f"The JSON Schema cannot be enforced: {summary(Exception(problem))}")
        return allowed


class Grammars:
    """Compiles grammars for one model. Slow, so call it off the engine's thread."""

    def __init__(self, tokenizer: Tokenizer, vocabulary: int, end_tokens: frozenset[int]) -> None:
        self._tokenizer, self._vocabulary, self._end_tokens = tokenizer, vocabulary, end_tokens
        self._index: LLTokenizer | None = None
        self._indexing = threading.Lock()

    def guide(self, lark: str) -> Guide:
        from llguidance import LLMatcher

        if len(lark) > MAX_GRAMMAR_CHARACTERS:
            raise InputError(f"The JSON Schemas have over {MAX_GRAMMAR_CHARACTERS} characters.")
        return Guide(LLMatcher(self._tokens(), LLMatcher.grammar_from_lark(lark), log_level=0))

    def named_tokens(self) -> dict[str, int]:
        """Added tokens, such as `<think>`, that no text in a grammar matches, but only their id."""
        is_named, added = self._tokens().is_special_token, self._tokenizer.added_tokens
        return {text: token for text, token in added.items() if is_named(token)}

    def _tokens(self) -> LLTokenizer:
        from llguidance import LLTokenizer

        with self._indexing:
            if self._index is None:
                size = max(self._vocabulary, self._tokenizer.size)
                try:
                    ends = sorted(self._end_tokens) or None
                    self._index = LLTokenizer(self._tokenizer.as_json(), size, ends)
                except Exception as error:
                    raise InputError(
                        f"This model's tokenizer cannot follow a JSON Schema: {summary(error)}"
                    ) from None
            return self._index
