"""Check prompts and turn them into tokens."""

from __future__ import annotations

import operator
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from raysharded.checkpoint.tokenizer import Tokenizer
from raysharded.errors import InputError, TooLongError

Prompt = str | Sequence[int]

_SLICE = 2**18


@dataclass(frozen=True)
class PromptReader:
    tokenizer: Tokenizer | None
    vocabulary: int
    context: int

    def read(self, prompt: Prompt, room: int = 1) -> list[int]:
        """`room` tokens of the context must remain for the answer."""
        tokens = self._encode(prompt) if isinstance(prompt, str) else _as_ids(prompt)
        if not tokens:
            raise InputError("The prompt is empty. Give at least one token.")
        if len(tokens) + min(room, 1) > self.context:
            needs = ", and 1 more must fit" if len(tokens) == self.context else ""
            raise self._too_long(f"{len(tokens)} tokens{needs}")
        if len(tokens) + room > self.context:
            raise TooLongError(
                f"The context of {self.context} tokens leaves this prompt room for "
                f"{self.context - len(tokens)} new ones, not {room}. Ask for fewer."
            )
        self.check_ids(tokens)
        return tokens

    def check_ids(self, tokens: Collection[int]) -> None:
        for token in (min(tokens), max(tokens)) if tokens else ():
            if not 0 <= token < self.vocabulary:
                raise InputError(
                    f"Token id {token} is outside the model's vocabulary of {self.vocabulary}."
                )

    def read_chat(self, messages: list[dict[str, Any]], room: int = 1) -> list[int]:
        return self.read_rendered(self.need_tokenizer().render_chat(messages), room)

    def read_rendered(self, text: str, room: int) -> list[int]:
        """A chat template writes its special tokens itself."""
        return self.read(self._encode(text, special_tokens=False), room)

    def _encode(self, text: str, special_tokens: bool = True) -> list[int]:
        if not text:
            return []
        tokenizer = self.need_tokenizer()
        # Tokenizing megabytes at once, only to refuse them, would take gigabytes.
        longest = self.context * tokenizer.longest_token
        if len(text) > longest or (len(text) > _SLICE and self._overflows(text, tokenizer)):
            raise self._too_long(f"{len(text)} characters")
        return tokenizer.encode(text, special_tokens)

    def _overflows(self, text: str, tokenizer: Tokenizer) -> bool:
        slices = (text[start : start + _SLICE] for start in range(0, len(text), _SLICE))
        # A cut through a long token makes several of it.
        counts = (len(tokenizer.encode(part, False)) - tokenizer.longest_token for part in slices)
        return any(total > self.context for total in accumulate(counts))

    def need_tokenizer(self) -> Tokenizer:
        if self.tokenizer is None:
            raise InputError(
                "The model has no tokenizer. Give token ids, or name one with --tokenizer."
            )
        return self.tokenizer

    def _too_long(self, size: str) -> InputError:
        return TooLongError(
            f"The prompt is too long for the context of {self.context} tokens: it has {size}. "
            "Shorten it, or raise --max-context if the model allows."
        )


def _as_ids(prompt: Sequence[int]) -> list[int]:
    try:
        if not isinstance(prompt, bytes):
            return [operator.index(token) for token in prompt]
    except TypeError:
        pass
    raise InputError("A prompt must be a string or a list of token ids.")
