"""Rearrange a conversation so that a template shows all of it.

Each step changes only the messages that it must, so a conversation's earlier turns keep their
tokens and stay in the prefix cache.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import count

from raysharded.chat.messages import MAX_MESSAGES, Message, Part
from raysharded.chat.parsers import Convention
from raysharded.chat.template_traits import TemplateTraits

# Claude Code puts it before the system prompt, with a value that changes from request to request.
_BILLING_HEADER = re.compile(r"\Ax-anthropic-billing-header:[^\n]*\n*")
_SURROGATE = re.compile("[\ud800-\udfff]")


def arrange(
    messages: Sequence[Message], traits: TemplateTraits, convention: Convention
) -> list[Message]:
    arranged = _order_results([_mended(_without_noise(each)) for each in messages], traits)
    arranged = _place_system_messages(arranged, traits)
    if not traits.parallel_calls:
        arranged = _split_calls(arranged)
    if traits.text_after_results:
        arranged = [part for message in arranged for part in _text_before_calls(message)]
    return list(_rename_calls(arranged, convention))


def joined(first: Message, more: Sequence[Part]) -> Message:
    """With a blank line between the two texts."""
    return replace(first, content=[*first.content, "", *more] if first.content else more)


def mend(text: str) -> str:
    """Models write half of a surrogate pair, and JavaScript cuts results inside one. That stays in
    an agent's history, so a refusal would end its conversation for good."""
    return _SURROGATE.sub("\N{REPLACEMENT CHARACTER}", text)


def _mended(message: Message) -> Message:
    if message.role not in ("assistant", "tool"):
        return message
    return replace(
        message,
        content=[mend(part) if isinstance(part, str) else part for part in message.content],
        reasoning=mend(message.reasoning),
        tool_calls=[replace(call, arguments=mend(call.arguments)) for call in message.tool_calls],
    )


def _without_noise(message: Message) -> Message:
    if message.role != "system" or not message.content:
        return message
    first, *rest = message.content
    if not (isinstance(first, str) and (noise := _BILLING_HEADER.match(first))):
        return message
    return replace(message, content=list(filter(None, [first[noise.end() :], *rest])))


def _place_system_messages(messages: list[Message], traits: TemplateTraits) -> list[Message]:
    """One that the template would refuse, drop or move joins the message before it. A user's turn
    of its own would make templates drop the reasoning of the tool loop that it interrupts."""
    placed: list[Message] = []
    last_was_system = False
    for message in messages:
        unsupported = message.role == "system" and not (
            traits.late_system if placed else traits.system
        )
        repeats = message.role == "user" and (traits.alternates or last_was_system)
        before = placed[-1].role if placed else "assistant"
        if (unsupported and before != "assistant") or (repeats and before in ("user", "tool")):
            placed[-1] = joined(placed[-1], message.content)
            last_was_system = last_was_system and unsupported
        else:
            placed.append(replace(message, role="user") if unsupported else message)
            last_was_system = unsupported
    return placed


def _order_results(messages: list[Message], traits: TemplateTraits) -> list[Message]:
    """Results come straight after their calls and in their order, since most templates print no
    ids. One without any call becomes a user's message if the template would not show it."""
    turns: list[list[Message]] = [[]]
    for message in messages:
        if message.role == "assistant":
            turns.append([])
        turns[-1].append(message)
    ordered: list[Message] = []
    for first, *rest in filter(None, turns):
        if first.tool_calls:
            ordered += first, *sorted(rest, key=partial(_place, _places(first)))
            continue
        for message in (first, *rest):
            is_lost = message.role == "tool" and not traits.lone_results
            ordered.append(Message("user", message.content) if is_lost else message)
    return ordered


def _places(message: Message) -> dict[str | None, int]:
    return {call.id: place for place, call in enumerate(message.tool_calls)}


def _place(places: dict[str | None, int], message: Message) -> tuple[bool, int]:
    return message.role != "tool", places.get(message.tool_call_id, MAX_MESSAGES)


def _split_calls(messages: list[Message]) -> list[Message]:
    """A message for each call, each followed by its result."""
    split: list[Message] = []
    waiting: list[Message] = []
    for message in messages:
        if message.role != "tool":
            split += reversed(waiting)
            first, rest = message.tool_calls[:1], message.tool_calls[1:]
            waiting = [Message("assistant", tool_calls=[call]) for call in reversed(rest)]
            message = replace(message, tool_calls=first)
        elif waiting and split[-1].role == "tool":
            split.append(waiting.pop())
        split.append(message)
    return [*split, *reversed(waiting)]


def _text_before_calls(message: Message) -> list[Message]:
    """As a message of its own, which such a template puts in one turn with the calls."""
    if not (message.tool_calls and any(str(part).strip() for part in message.content)):
        return [message]
    return [replace(message, tool_calls=()), Message("assistant", tool_calls=message.tool_calls)]


def _rename_calls(messages: list[Message], convention: Convention) -> Iterator[Message]:
    numbers, renamed = count(), dict[str | None, str]()
    for message in messages:
        calls = []
        for call in message.tool_calls:
            renamed[call.id] = convention.call_id(call.name, next(numbers)) or call.id
            calls.append(replace(call, id=renamed[call.id]))
        answered = renamed.get(message.tool_call_id, message.tool_call_id)
        yield replace(message, tool_calls=calls, tool_call_id=answered)
