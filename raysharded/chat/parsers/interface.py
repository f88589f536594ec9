"""What the chat core needs of a convention for reasoning and tool calls."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from raysharded.chat.events import Event
from raysharded.chat.messages import Tool
from raysharded.engine.grammar import Constraint
from raysharded.engine.text import Decode
from raysharded.tokenization.tokenizer import Tokenizer


class OutputParser(Protocol):
    """Reads one answer, on the engine's thread. It emits every event but `Finish`."""

    @property
    def reasoning(self) -> bool:
        """Whether the next token would be part of the reasoning."""

    @property
    def may_reason(self) -> bool:
        """Whether reasoning is open, or the model can still open it."""

    def feed(self, token: int) -> list[Event]:
        """It is never given the token that ends the turn."""

    def finish(self, truncated: bool) -> list[Event]:
        """What was held back. `truncated` means that a limit, and not the model, ended the turn."""

    def close_reasoning(self) -> list[int]:
        """The tokens that end the reasoning, or none while a character or marker is unfinished."""


@dataclass(frozen=True)
class AnswerRules:
    """What may follow the reasoning."""

    tools: Sequence[Tool] = ()
    required: bool = False
    """Whether the answer must be a call. Calls are always held to their schemas."""
    several: bool = True
    answer: str | None = None
    """The rule, from `json_rule`, for an answer that is not a call. None allows any text."""


class Convention(Protocol):
    """How one family of models marks reasoning and tool calls. It can be pickled."""

    @property
    def name(self) -> str: ...

    @property
    def has_tools(self) -> bool: ...

    def parser(
        self,
        tokenizer: Tokenizer,
        decode: Decode,
        prompt: Sequence[int],
        tools: Sequence[Tool],
        continues: bool = False,
    ) -> OutputParser:
        """`decode` is for tokens that are not markers. Only the end of `prompt` matters, which may
        have opened or closed the reasoning. If the answer `continues` an assistant's message, its
        leading space is kept."""

    def constraint(
        self,
        tokenizer: Tokenizer,
        prompt: Sequence[int],
        rules: AnswerRules,
        continues: bool = False,
    ) -> Constraint:
        """It can be pickled, and holds no tokenizer."""

    def call_id(self, name: str, number: int) -> str | None:
        """The id that the template needs for a conversation's call, if not the client's own."""
