"""Check prompts, chats and instructions, and turn them into tokens."""

from __future__ import annotations

import operator
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple, Self

from raysharded.config import Template
from raysharded.errors import InputError, TooLongError
from raysharded.tokenization.alpaca import History, alpaca
from raysharded.tokenization.chat_template import Chat, ChatTemplate, Message
from raysharded.tokenization.images import ImageFormat
from raysharded.tokenization.tokenizer import Tokenizer

Prompt = str | Sequence[int] | Sequence[Message]

_SLICE = 2**18


@dataclass(frozen=True)
class PromptFormat:
    """How a model, or an adapter, was trained to be asked."""

    chat_templates: Mapping[str, str] = field(default_factory=dict)
    """By name, as `default` and `tool_use`."""
    named_tokens: Mapping[str, str] = field(default_factory=dict)
    """Those that the templates need, where they are not the tokenizer's."""
    instructions: Template | None = None

    def __hash__(self) -> int:
        return hash((*self.chat_templates.values(), self.instructions))


class Rendered(NamedTuple):
    """A prompt as text, with what users wrote in it escaped."""

    text: str
    add_special_tokens: bool
    """A chat template writes its start token itself."""


@dataclass(frozen=True)
class PromptReader:
    tokenizer: Tokenizer | None
    vocabulary: int
    context: int
    end_tokens: frozenset[int] = frozenset()
    format: PromptFormat = field(default_factory=PromptFormat)
    today: datetime | None = None
    """What a template that prints the date is told, instead of the real one."""
    model_type: str = ""
    images: ImageFormat | str = "This model does not take images."
    """Or why there can be none."""

    def adapted(self, own: PromptFormat) -> Self:
        """For an adapter. One that learned only Alpaca's form is asked so in a chat too."""
        if own.chat_templates or own.instructions not in (None, "chat"):
            named = own.named_tokens.get("eos_token")
            end = self.tokenizer.token_id(named) if self.tokenizer else None
            ends = {end} if end is not None and end < self.vocabulary else set()
            return replace(self, format=own, end_tokens=self.end_tokens | ends)
        return replace(self, format=replace(self.format, instructions=own.instructions))

    @property
    def can_chat(self) -> bool:
        return bool(self.tokenizer and (self.format.chat_templates or self._alpaca_only))

    @property
    def _alpaca_only(self) -> bool:
        return not self.format.chat_templates and self.format.instructions not in (None, "chat")

    @cached_property
    def template(self) -> ChatTemplate:
        tokenizer, own = self.need_tokenizer(), self.format
        named = {**tokenizer.named_tokens, **own.named_tokens}
        return ChatTemplate(tokenizer, own.chat_templates, named, self.end_tokens, self.today)

    def render_chat(self, chat: Chat) -> Rendered:
        if self._alpaca_only:
            return Rendered(self._chat_as_alpaca(chat), add_special_tokens=True)
        if not self.format.chat_templates:
            self.need_tokenizer()
            raise InputError(
                "This model has no chat template. Give it a raw prompt, or name a template with "
                "--chat-template."
            )
        return Rendered(self.template.render(chat), add_special_tokens=False)

    def render_instruction(
        self, instruction: str, about: str = "", system: str = "", history: History = ()
    ) -> Rendered:
        if self.format.instructions == "chat":
            return self.render_chat(Chat(instruction_messages(instruction, about, system, history)))
        instruction, about, system, history = self.template.escape(
            [instruction, about, system, history]
        )
        text = alpaca(instruction, about, self.format.instructions == "llmtune", system, history)
        return Rendered(text, add_special_tokens=True)

    def _chat_as_alpaca(self, chat: Chat) -> str:
        if chat.uses_tools:
            raise InputError("This adapter was trained on Alpaca's prompt, which has no tools.")
        system, turns = [], list[list[str]]()
        for message in map(self.template.escape_message, chat.messages):
            content = message.get("content", "")
            if message["role"] == "system":
                system.append(content)
            elif message["role"] == "user":
                turns.append([content, ""])
            elif turns:
                turns[-1][1] += content
        if not turns:
            raise InputError("This adapter was trained on instructions: give it a user's message.")
        *history, (instruction, begun) = ((asked, response) for asked, response in turns)
        keep_empty = self.format.instructions == "llmtune"
        return alpaca(instruction, "", keep_empty, "\n\n".join(system), history) + begun

    def read(self, prompt: Prompt, room: int = 1, add_special_tokens: bool = True) -> list[int]:
        """`room` tokens of the context must remain for the answer."""
        if isinstance(prompt, str):
            return self._read_text(Rendered(prompt, add_special_tokens), room, "prompt")
        if is_chat(prompt):
            return self.read_rendered(self.render_chat(Chat(_as_messages(prompt))), room)
        return self.checked(_as_ids(prompt), room, "prompt")

    def read_rendered(self, rendered: Rendered, room: int = 1) -> list[int]:
        return self._read_text(rendered, room, "messages")

    def check_ids(self, tokens: Collection[int]) -> None:
        for token in (min(tokens), max(tokens)) if tokens else ():
            if not 0 <= token < self.vocabulary:
                raise InputError(
                    f"Token id {token} is outside the model's vocabulary of {self.vocabulary}."
                )

    def need_tokenizer(self) -> Tokenizer:
        if self.tokenizer is None:
            raise InputError(
                "The model has no tokenizer. Give token ids, or name one with --tokenizer."
            )
        return self.tokenizer

    def _read_text(self, rendered: Rendered, room: int, what: str) -> list[int]:
        if not rendered.text:
            return self.checked([], room, what)
        tokenizer = self.need_tokenizer()
        # Tokenizing megabytes at once, only to refuse them, would take gigabytes.
        if self._overflows(tokenizer.unescape(rendered.text), tokenizer):
            raise self._too_long(None, what)
        return self.checked(tokenizer.encode(*rendered), room, what)

    def _overflows(self, text: str, tokenizer: Tokenizer) -> bool:
        if len(text) > self.context * tokenizer.longest_token:
            return True
        slices = (text[start : start + _SLICE] for start in range(0, len(text), _SLICE))
        # A cut through a long token makes several of it.
        counts = (len(tokenizer.encode(part, False)) - tokenizer.longest_token for part in slices)
        return len(text) > _SLICE and any(total > self.context for total in accumulate(counts))

    def checked(self, tokens: list[int], room: int, what: str) -> list[int]:
        if not tokens:
            raise InputError("The prompt is empty. Give at least one token.")
        if len(tokens) + room > self.context:
            fits = len(tokens) <= self.context
            raise self._too_long(len(tokens), what, room * fits)
        self.check_ids(tokens)
        return tokens

    def _too_long(self, count: int | None, what: str, room: int = 0) -> InputError:
        # OpenAI's wording, which agents look for before they shorten their history.
        found = f"{count or f'more than {self.context}'} tokens"
        error = TooLongError(
            f"This model's maximum context length is {self.context} tokens. However, your {what} "
            f"resulted in {found}{f', and {room} more must fit' if room else ''}. Please reduce "
            f"the length of the {what}, or raise --max-context if the model allows."
        )
        error.tokens, error.context = (count or self.context + 1) + room, self.context
        return error


def instruction_messages(
    instruction: str, about: str, system: str, history: History
) -> list[dict[str, Any]]:
    turns = [("system", system)] if system else []
    for asked, answer in history:
        turns += ("user", asked), ("assistant", answer)
    turns.append(("user", f"{instruction}\n\n{about}" if about else instruction))
    return [{"role": role, "content": content} for role, content in turns]


def is_chat(prompt: Prompt) -> bool:
    return isinstance(prompt, list | tuple) and bool(prompt) and isinstance(prompt[0], Mapping)


def _as_messages(prompt: Any) -> list[Message]:
    for each in prompt:
        complete = isinstance(each, Mapping) and isinstance(each.get("content"), str)
        if not complete or each.get("role") not in ("system", "user", "assistant"):
            raise InputError(
                f"A message needs the role system, user or assistant, and text as its content "
                f"(got {each!r:.80})."
            )
    return list(prompt)


def _as_ids(prompt: Any) -> list[int]:
    try:
        if not isinstance(prompt, bytes):
            return [operator.index(token) for token in prompt]
    except TypeError:
        pass
    raise InputError("A prompt must be a string, a list of token ids or a list of messages.")
