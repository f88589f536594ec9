"""An assistant's turn as text: the prompt that serving gives it, and what the model is to write."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from os.path import commonprefix
from typing import NamedTuple

from raysharded.chat import samples
from raysharded.chat.history import arrange
from raysharded.chat.messages import ChatRequest, Message, Thinking
from raysharded.chat.parsers import find_convention
from raysharded.chat.rendering import asked_thinking
from raysharded.chat.template_traits import template_traits
from raysharded.errors import InputError
from raysharded.tokenization.prompts import PromptReader, Rendered
from raysharded.training.chat_requests import chat_request, render_request
from raysharded.training.reasoning import find_markup, text_of, with_reasoning_apart
from raysharded.training.rows import Chat


class Turn(NamedTuple):
    prompt: Rendered
    answer: str
    rendered: bool = False
    """Whether the template wrote the answer, and so perhaps its end marker."""
    ends: bool | None = None
    """Whether an end token follows, where that is not left to the template or the options."""
    end_token: int | None = None
    """The one that the template has after such a turn, if any."""


def render_turns(reader: PromptReader, chat: Chat) -> Iterator[Turn]:
    if not chat.answers:
        return
    if not reader.format.chat_templates:
        raise InputError(
            "This needs a chat template, and the model has no chat template. Name one with "
            "--chat-template, or give instructions or prompts."
        )
    request = chat_request(reader, chat.messages, chat.tools, chat.variables)
    if needs_thinking(reader, chat):
        request = replace(request, thinking=Thinking(enabled=True))
    for place in chat.answers:
        for *earlier, message in _generations(reader, request.messages, place):
            turn = _turn(reader, replace(request, messages=earlier), message)
            yield turn._replace(end_token=_end_token(reader, bool(message.tool_calls)))


def needs_thinking(reader: PromptReader, chat: Chat) -> bool:
    """Whether an answer reasons, which the model does only if it is asked to."""
    if not find_markup(reader).must_ask:
        return False
    answers = chat_request(reader, [chat.messages[place] for place in chat.answers]).messages
    return any(answer.reasoning.strip() for answer in answers)


def _generations(
    reader: PromptReader, messages: Sequence[Message], place: int
) -> Iterator[Sequence[Message]]:
    """The conversation through that answer, or through each call where one call ends a turn."""
    traits, count = template_traits(reader), len(messages[place].tool_calls)
    if count < 2 or traits.parallel_calls:
        yield messages[: place + 1]
        return
    split = arrange(messages[place:], traits, find_convention(reader))
    for at in range(0, 2 * count, 2):
        yield [*messages[:place], *split[: at + 1]]
        if at + 2 < 2 * count and split[at + 1].role != "tool":
            raise InputError(
                f"A message has {count} tool calls, and the model makes one at a time. Give their "
                "results, so that it can learn each call after the result of the one before."
            )


def _turn(reader: PromptReader, asked: ChatRequest, message: Message) -> Turn:
    markup, prompt = find_markup(reader), render_request(reader, asked)
    if message.tool_calls:
        return Turn(prompt, _with_calls(reader, asked, prompt.text, message), rendered=True)
    content, reasoning = _spoken(reader, asked, prompt.text, message)
    if markup.is_open(prompt.text) and markup.tags.end in content and not reasoning:
        answer = content.lstrip().removeprefix(markup.tags.start).lstrip("\n")
    else:
        answer = markup.thought(prompt.text, reasoning) + markup.final(prompt.text, content)
    # A template is made for past turns, from which it may drop the thinking.
    written = _continuation(prompt.text, _through(reader, asked, message))
    if written is not None and _holds(written, answer):
        return Turn(prompt, written, rendered=True)
    return Turn(prompt, answer)


def _with_calls(reader: PromptReader, asked: ChatRequest, prompt: str, message: Message) -> str:
    markup = find_markup(reader)
    if markup.is_open(prompt):
        message = with_reasoning_apart(message, markup.tags)
    content, reasoning = _spoken(reader, asked, prompt, message)
    # Text before a call would keep some models' calls from being read.
    thought = markup.thought(prompt, reasoning if markup.syntax.reasoning else "")
    if markup.preamble and content.strip():
        calls = _calls_alone(reader, asked, replace(message, content=()))
        return f"{thought}{markup.preamble.start}{content}{markup.preamble.end}{calls}"
    written = _continuation(prompt, _through(reader, asked, message))
    if written is not None and _holds(written, thought):
        return written
    written = _calls_alone(reader, asked, message)
    if markup.is_open(prompt) and written.startswith(markup.tags.end):
        return reasoning + written
    return thought + markup.without_empty_thought(written)


def _calls_alone(reader: PromptReader, asked: ChatRequest, message: Message) -> str:
    """Without reasoning, and after a lone question, so that the template rewrites nothing."""
    asked = replace(asked, messages=[Message("user", ["Go."])])
    through = _through(reader, asked, replace(message, reasoning=""))
    prompt = render_request(reader, asked).text
    shared = commonprefix([prompt, through])  # noqa: RUF071
    if shared != prompt and (opened := shared.rfind("<")) > shared.rfind(">"):
        shared = shared[:opened]  # They part inside a tag, as at <think> and </think>.
    return through[len(shared) :].rstrip()


def _spoken(
    reader: PromptReader, asked: ChatRequest, prompt: str, message: Message
) -> tuple[str, str]:
    """Its content and its reasoning, escaped."""
    markup, reasoning = find_markup(reader), message.reasoning.strip()
    reasons = reasoning and markup.syntax.reasoning
    if reasons and (markup.is_closed(prompt) or asked_thinking(asked).enabled is False):
        raise InputError(
            "An answer has reasoning, but its prompt turns thinking off. Remove the reasoning, or "
            "turn thinking on in chat_template_kwargs."
        )
    fields = {"role": "assistant", "content": text_of(message), "reasoning_content": reasoning}
    escaped = reader.template.escape_message(fields)
    return escaped["content"], escaped["reasoning_content"]


def _through(reader: PromptReader, asked: ChatRequest, message: Message) -> str:
    whole = replace(asked, messages=[*asked.messages, message], add_generation_prompt=False)
    return render_request(reader, whole).text


def _continuation(prompt: str, through: str) -> str | None:
    return through[len(prompt) :].rstrip() if through.startswith(prompt) else None


def _holds(written: str, part: str) -> bool:
    """Whatever the whitespace."""
    return part in written or "".join(part.split()) in "".join(written.split())


@lru_cache(maxsize=128)
def _end_token(reader: PromptReader, after_call: bool) -> int | None:
    """Some templates write it only as the start of the next message, as GLM's do."""
    word = "qzlast"
    if after_call:
        arguments = f'{{"key": "{word}"}}' if template_traits(reader).arguments_as_text else None
        texts = [samples.render_calls(reader, arguments or {"key": word})]
    else:
        turns = [samples.message("user", "Go."), samples.message("assistant", word)]
        texts = [
            samples.render(reader, turns + later, add_generation_prompt=False)
            for later in ([], [samples.message("user", samples.RESULT)])
        ]
    for text in texts:
        between = text.partition(word)[2].partition(samples.RESULT)[0]
        for token in reader.need_tokenizer().encode(between, False):
            if token in reader.end_tokens:
                return token
    return None
