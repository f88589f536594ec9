"""An assistant's turn as text: the prompt that generation gives it, and what it is to answer."""

from __future__ import annotations

from os.path import commonprefix
from typing import Any, NamedTuple

from raysharded.errors import InputError
from raysharded.tokenization import chat_template
from raysharded.tokenization.prompts import PromptReader, Rendered
from raysharded.training.rows import Chat

_THINK, _THOUGHT = "<think>", "</think>"


class Turn(NamedTuple):
    prompt: Rendered
    answer: str
    rendered: bool = False
    """Whether the template wrote the answer, and so perhaps its end marker."""
    ends: bool | None = None
    """Whether an end token follows, where that is not left to the template or the options."""


def render_turn(reader: PromptReader, chat: Chat, turn: int) -> Turn:
    if not reader.format.chat_templates:
        raise InputError(
            "This needs a chat template, and the model has no chat template. Name one with "
            "--chat-template, or give instructions or prompts."
        )

    def render(messages: list[dict[str, Any]], add_generation_prompt: bool) -> Rendered:
        settings = (chat.tools, add_generation_prompt, False, chat.variables or {})
        return reader.render_chat(chat_template.Chat(messages, *settings))

    def unended(message: dict[str, Any]) -> dict[str, Any]:
        if message["role"] != "assistant":
            return message
        return message | {"content": without_end(reader, message["content"])}

    *earlier, message = map(unended, chat.messages[: turn + 1])
    prompt, through = render(earlier, True), render([*earlier, message], False).text
    continues = through.startswith(prompt.text)
    shared = prompt.text if continues else commonprefix([prompt.text, through])  # noqa: RUF071
    if not continues and (opened := shared.rfind("<")) > shared.rfind(">"):
        shared = shared[:opened]  # They part inside a tag, as at <think> and </think>.
    written = through[len(shared) :].rstrip()
    if calls := message.get("tool_calls"):
        if not all(str(call["function"].get("name")) in written for call in calls):
            raise InputError("The model's chat template leaves this row's tool calls out.")
        return Turn(prompt, written, rendered=True)
    answer = _as_spoken(prompt.text, reader.template.escape_message(message))
    # A template is made for past turns, from which it may drop the thinking.
    if continues and (answer in written or _squeezed(answer) in _squeezed(written)):
        return Turn(prompt, written, rendered=True)
    return Turn(prompt, answer)


def without_end(reader: PromptReader, answer: str) -> str:
    """Datasets often spell out the end token, which would otherwise be learned as text."""
    tokenizer, stripped = reader.need_tokenizer(), answer.rstrip()
    for token in reader.end_tokens & tokenizer.special_tokens:
        if stripped.endswith(end := tokenizer.piece(token)):
            return stripped.removesuffix(end)
    return answer


def _as_spoken(prompt: str, message: dict[str, Any]) -> str:
    content, reasoning = message["content"], message.get("reasoning_content", "").strip()
    if not prompt.rstrip().endswith(_THINK):
        return f"{_THINK}\n{reasoning}\n{_THOUGHT}\n\n{content}" if reasoning else content
    if _THOUGHT in content:
        return content.lstrip().removeprefix(_THINK).lstrip("\n")
    return f"{reasoning}\n{_THOUGHT}\n\n{content}"


def _squeezed(text: str) -> str:
    return "".join(text.split())
