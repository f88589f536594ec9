"""A row's reasoning, and the markup in which a model writes it."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import lru_cache

from raysharded.chat import samples
from raysharded.chat.messages import ChatRequest, Message, Thinking
from raysharded.chat.parsers import find_convention
from raysharded.chat.parsers.conventions import THINK, Tagged
from raysharded.chat.parsers.harmony import CHANNEL, END, MESSAGE, START
from raysharded.chat.parsers.syntax import Syntax, Tags
from raysharded.chat.rendering import render
from raysharded.chat.template_traits import template_traits
from raysharded.errors import InputError
from raysharded.tokenization.prompts import PromptReader

_NEXT_MESSAGE = f"{END}{START}assistant"
_HARMONY = Syntax(
    reasoning=Tags(f"{CHANNEL}analysis{MESSAGE}", _NEXT_MESSAGE),
    answer=Tags(f"{CHANNEL}final{MESSAGE}", ""),
)
_HARMONY_PREAMBLE = Tags(f"{CHANNEL}commentary{MESSAGE}", _NEXT_MESSAGE)


@dataclass(frozen=True)
class Markup:
    syntax: Syntax
    preamble: Tags | None = None
    """Around text before a call, where the template would write that text as reasoning."""
    must_ask: bool = False
    """Whether the model reasons only if the request turns thinking on."""
    in_content: tuple[Tags, ...] = ()
    """The tags whose reasoning is taken out of a row's content. Others stay as they are written."""
    gap: str = ""
    """Between each tag and the reasoning, and twice before the answer."""

    @property
    def tags(self) -> Tags:
        """A model without any learns `<think>` as text."""
        return self.syntax.reasoning or THINK

    def is_open(self, prompt: str) -> bool:
        return prompt.rstrip().endswith(self.tags.start)

    def is_closed(self, prompt: str) -> bool:
        ends = (self.tags.end, *self.syntax.frames)
        # In Harmony, what ends the reasoning also begins every turn.
        return self.syntax != _HARMONY and prompt.rstrip().endswith(ends)

    def thought(self, prompt: str, reasoning: str) -> str:
        """What the model writes after the prompt and before its answer."""
        tags, gap, is_open = self.tags, self.gap, self.is_open(prompt)
        if not (is_open or reasoning):
            return ""
        return f"{'' if is_open else tags.start + gap}{reasoning}{gap}{tags.end}{gap * 2}"

    def final(self, prompt: str, content: str) -> str:
        """An answer without calls."""
        tags = self.syntax.answer or Tags("", "")
        start = "" if prompt.endswith(tags.start) else tags.start
        return f"{start}{content}{tags.end}{self.syntax.turn_end}"

    def without_empty_thought(self, written: str) -> str:
        rest = written.lstrip().removeprefix(self.tags.start).lstrip()
        return rest.removeprefix(self.tags.end) if rest.startswith(self.tags.end) else written


@lru_cache(maxsize=64)
def find_markup(reader: PromptReader) -> Markup:
    convention = find_convention(reader)
    if not isinstance(convention, Tagged):
        return Markup(_HARMONY, _HARMONY_PREAMBLE, in_content=(THINK,))
    syntax = convention.syntax
    if not (tags := syntax.reasoning):
        return Markup(syntax, gap="\n")
    default, asked = (_prompt(reader, Thinking(enabled)) for enabled in (None, True))
    must_ask = default != asked and (tags != THINK or default.rstrip().endswith(tags.end))
    field = {template_traits(reader).reasoning_key: "qzthought"}
    answer = samples.message("assistant", "Yes.", **field)
    shown = samples.render(reader, [samples.message("user", "Go."), answer])
    own = (tags,) if must_ask or "qzthought" in shown else ()
    if tags != THINK:
        return Markup(syntax, must_ask=must_ask, in_content=(THINK, *own))
    gap = "" if f"{tags.end}Yes." in shown else "\n"
    return Markup(syntax, must_ask=must_ask, in_content=own, gap=gap)


def _prompt(reader: PromptReader, thinking: Thinking) -> str:
    try:
        return render(reader, ChatRequest([Message("user", ["Go."])], thinking=thinking))[0].text
    except InputError:
        return ""


def with_reasoning_apart(message: Message, *known: Tags) -> Message:
    """As serving returns an answer. The first tag may be missing, since prompts often have it."""
    for tags in known:
        before, end, content = text_of(message).partition(tags.end)
        opened = before.lstrip().startswith(tags.start)
        reasoning = before.lstrip().removeprefix(tags.start) if opened else before
        if not end or tags.start in reasoning or (message.reasoning and not opened):
            continue
        if message.reasoning and reasoning.strip() not in message.reasoning:
            raise InputError(
                f"A message has one reasoning in its content, in {tags.start}, and another in a "
                "field of its own. Remove one."
            )
        reasoning = message.reasoning or reasoning.strip("\n")
        return replace(message, content=[content.lstrip("\n")], reasoning=reasoning)
    return message


def text_of(message: Message) -> str:
    return "\n".join(map(str, message.content))
