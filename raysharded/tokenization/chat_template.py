"""Render a conversation with a chat template, so that what users wrote stays text."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from typing import Any

from raysharded.errors import InputError, summary
from raysharded.tokenization.tokenizer import Tokenizer

Message = Mapping[str, Any]

_CLOCK = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_TAG = re.compile(r"<.+>|\[.+\]")
# Among the renderer's own arguments is the template itself, which is code.
_RESERVED = frozenset(
    (
        *("chat_template", "conversations", "messages", "tools", "add_generation_prompt"),
        *("continue_final_message", "return_assistant_tokens_mask", "self"),
    )
)
_SPOKEN = ("content", "reasoning_content")
_MEDIA = ("image", "video", "audio")


@dataclass(frozen=True)
class Chat:
    messages: Sequence[Message]
    tools: Sequence[Mapping[str, Any]] | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    variables: Mapping[str, Any] = field(default_factory=dict)

    @property
    def uses_tools(self) -> bool:
        calls = (each.get("tool_calls") or each["role"] == "tool" for each in self.messages)
        return bool(self.tools) or any(calls)


class ChatTemplate:
    """What it renders has escapes in it, which only its tokenizer reads."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        sources: Mapping[str, str],
        named_tokens: Mapping[str, str],
        end_tokens: frozenset[int],
        today: datetime | None = None,
    ) -> None:
        """`sources` are by name, as `default` and `tool_use`. `today` stops the clock."""
        self._tokenizer, self._named_tokens, self._end_tokens = tokenizer, named_tokens, end_tokens
        self._sources = {
            name: _CLOCK.sub(lambda call: repr(today.strftime(call[2])), text) if today else text
            for name, text in sources.items()
        }
        written = "\n".join(sources.values())
        # Not all are flagged as special: DeepSeek's turn markers are not, nor Qwen's tags.
        self._written = frozenset(
            token
            for text, token in tokenizer.added_tokens.items()
            if _TAG.fullmatch(text) and text in written
        )
        ends = end_tokens.intersection(tokenizer.added_tokens.values())
        self._controls = tokenizer.special_tokens | self._written | ends
        # A template may put a schema's key between angle brackets.
        inners = (tokenizer.piece(token)[1:-1] for token in self._controls)
        self._inners = frozenset(inner for inner in inners if inner and not inner.isidentifier())

    def render(self, chat: Chat) -> str:
        for name in chat.variables.keys() & _RESERVED:
            raise InputError(f"{name} is not a variable that a chat template can be given.")
        try:
            messages = [self.escape_message(message) for message in chat.messages]
            tools, variables = self.escape(chat.tools or None), self.escape(chat.variables)
        except RecursionError:
            raise InputError("The conversation is nested too deeply.") from None
        escaped = Chat(
            messages, tools, chat.add_generation_prompt, chat.continue_final_message, variables
        )
        return self._render(escaped)

    def escape(self, value: Any) -> Any:
        """Every text in it, keys too."""
        if isinstance(value, str):
            if value in self._inners:
                return self._tokenizer.escape_first_letter(value)
            return self._tokenizer.escape(value, self._controls)
        if isinstance(value, Mapping):
            return {self.escape(key): self.escape(item) for key, item in value.items()}
        return list(map(self.escape, value)) if isinstance(value, list | tuple) else value

    def escape_message(self, message: Message) -> dict[str, Any]:
        spoken = _SPOKEN if message["role"] == "assistant" else ()
        return {
            name: self._tokenizer.escape(value, self._unspoken)
            if name in spoken and isinstance(value, str)
            else self.escape(value)
            for name, value in message.items()
            if value is not None
        }

    @cached_property
    def _unspoken(self) -> frozenset[int]:
        """All control tokens but the markers of reasoning and calls, which an assistant writes.

        Those are the template's tags that a plain conversation does not need. Some templates put
        an empty thought into every turn, so those of thinking go by their names.
        """
        framing = set(self._end_tokens)
        roles = ("system", "user", "assistant", "user")
        turns: list[Message] = [{"role": role, "content": "a"} for role in roles]
        media: list[Message] = [{"role": "user", "content": [{"type": kind}]} for kind in _MEDIA]
        for messages in (turns, turns[1:], *([message] for message in media)):
            with suppress(InputError):
                plain = self._render(Chat(messages, add_generation_prompt=False))
                framing |= self._tokenizer.find(plain, self._controls)
        thinking = {t for t in self._controls if "think" in self._tokenizer.piece(t).lower()}
        return self._controls - (self._written - framing) - thinking

    def _render(self, chat: Chat) -> str:
        from transformers.utils.chat_template_utils import render_jinja_template

        # The default one would leave out earlier calls, even if no tool is on offer now.
        for_tools = "tool_use" in self._sources and chat.uses_tools
        source = self._sources.get("tool_use" if for_tools else "default")
        if source is None:
            raise InputError(
                f"None of the chat templates ({', '.join(self._sources)}) is called default. "
                "Choose one with --chat-template."
            )
        arguments: dict[str, Any] = {
            **self._named_tokens,
            **chat.variables,
            "tools": chat.tools or ([] if for_tools else None),
            "add_generation_prompt": chat.add_generation_prompt,
            "continue_final_message": chat.continue_final_message,
        }
        conversations: Any = [chat.messages]
        try:
            return render_jinja_template(conversations, chat_template=source, **arguments)[0][0]
        except MemoryError:
            raise
        except Exception as error:
            problem = self._tokenizer.unescape(str(error))
            raise InputError(
                f"The model's chat template failed: {summary(Exception(problem or error))}"
            ) from None
