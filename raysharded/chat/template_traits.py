"""What a chat template takes, found by rendering small conversations."""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache, partial

from raysharded.chat import samples
from raysharded.chat.messages import EFFORTS
from raysharded.chat.samples import message, tool
from raysharded.tokenization.prompts import PromptReader

SWITCHES = ("enable_thinking", "thinking")
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
# Two words that no template writes by itself.
_ONE, _TWO = "qzone", "qztwo"


@dataclass(frozen=True)
class TemplateTraits:
    system: bool
    """Whether it shows a first system message."""
    late_system: bool
    """Whether it shows a later system message, in its place."""
    alternates: bool
    """Whether it refuses two user messages in a row."""
    lone_results: bool
    """Whether it shows a tool's result that follows no call."""
    shows_tools: bool
    any_default: bool
    """Whether a schema's `default` beside `enum` may be other than a string."""
    arguments_as_text: bool
    parallel_calls: bool
    """Whether it shows a message's second call."""
    reasoning_key: str
    text_beside_reasoning: bool
    """Whether a message with a call may have both."""
    text_after_results: bool
    """Whether it moves the text beside a call to after the results, and ends the turn there."""
    switches: tuple[str, ...]
    """The variables that turn thinking on and off."""
    efforts: tuple[str, ...]
    """The values that `reasoning_effort` may have, lowest first. `none` is the lowest."""


@lru_cache(maxsize=64)
def template_traits(reader: PromptReader) -> TemplateTraits:
    render, tool_loop = partial(samples.render, reader), partial(samples.render_calls, reader)
    user, system = message("user", _ONE), message("system", _TWO)
    as_text = _ONE not in tool_loop({"x": _ONE})
    one, two = (f'{{"x": "{word}"}}' if as_text else {"x": word} for word in (_ONE, _TWO))
    shown = (key for key in _REASONING_KEYS if _TWO in tool_loop(one, **{key: _TWO}))
    key = next(shown, _REASONING_KEYS[0])
    later = render([message("user", "Go."), message("assistant", _ONE), system, user])
    choice = {"type": "integer", "description": "A.", "enum": [1], "default": 1}
    return TemplateTraits(
        system=_TWO in render([system, user]),
        late_system=later.find(_ONE) < later.find(_TWO) < later.rfind(_ONE),
        alternates=not render([user, user]),
        lone_results=_TWO in render([user, message("tool", _TWO, tool_call_id="0" * 9)]),
        shows_tools=_TWO in render([user], [tool(_TWO)]),
        any_default=bool(render([user], [tool("probe", x=choice)])),
        arguments_as_text=as_text,
        parallel_calls=_TWO in tool_loop(one, two),
        reasoning_key=key,
        text_beside_reasoning=bool(tool_loop(one, content="So.", **{key: _TWO})),
        text_after_results=_TWO in tool_loop(one, content=_TWO).partition(samples.RESULT)[2],
        switches=tuple(
            name
            for name in SWITCHES
            if len(texts := {render([user], **{name: on}) for on in (False, True)}) == 2
            and all(texts)
        ),
        efforts=_efforts(reader),
    )


def _efforts(reader: PromptReader) -> tuple[str, ...]:
    def render(effort: str) -> str:
        on = dict.fromkeys(SWITCHES, True)
        return samples.render(reader, [message("user", _ONE)], reasoning_effort=effort, **on)

    if _TWO in render(_TWO):  # It prints any word. These are the ones that gpt-oss has learned.
        return ("low", "medium", "high")
    texts = {effort: text for effort in ("none", *EFFORTS) if (text := render(effort))}
    return tuple(texts) if len(set(texts.values())) > 1 else ()
