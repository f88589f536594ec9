"""An assistant's turn as text: the prompt that generation gives it, and what it is to answer."""

from __future__ import annotations

from datetime import datetime
from os.path import commonprefix
from typing import Any, NamedTuple

from raysharded.checkpoint.tokenizer import Tokenizer
from raysharded.errors import InputError
from raysharded.training.rows import Chat

_THINK, _THOUGHT = "<think>", "</think>"


class Turn(NamedTuple):
    prompt: str
    answer: str
    rendered: bool
    """Whether the template wrote the answer, and so perhaps its end marker."""


def render_turn(tokenizer: Tokenizer, chat: Chat, turn: int, today: datetime) -> Turn:
    """Some templates print the date, which must not change when a run is resumed."""
    if not tokenizer.has_chat_template:
        raise InputError(
            "This is a conversation, and the model has no chat template. Name a tokenizer that has "
            "one with --tokenizer, or give instructions or prompts."
        )
    message = chat.messages[turn]
    prompt = tokenizer.render_chat(chat.messages[:turn], chat.tools, True, today=today)
    through = tokenizer.render_chat(chat.messages[: turn + 1], chat.tools, False, today=today)
    shared = len(commonprefix([prompt, through]))  # noqa: RUF071
    written = through[shared:].rstrip()
    if calls := message.get("tool_calls"):
        if not all(str(call["function"].get("name")) in written for call in calls):
            raise InputError("The model's chat template leaves this row's tool calls out.")
        return Turn(prompt, written, rendered=True)
    answer = _as_spoken(prompt, message)
    # A template is made for past turns, from which it may drop the thinking.
    if shared == len(prompt) and _squeezed(answer) in _squeezed(written):
        return Turn(prompt, written, rendered=True)
    return Turn(prompt, answer, rendered=False)


def _as_spoken(prompt: str, message: dict[str, Any]) -> str:
    content, reasoning = message["content"], message.get("reasoning_content", "").strip()
    if not prompt.rstrip().endswith(_THINK):
        return f"{_THINK}\n{reasoning}\n{_THOUGHT}\n\n{content}" if reasoning else content
    if _THOUGHT in content:
        return content.lstrip().removeprefix(_THINK).lstrip("\n")
    return f"{reasoning}\n{_THOUGHT}\n\n{content}"


def _squeezed(text: str) -> str:
    return "".join(text.split())
