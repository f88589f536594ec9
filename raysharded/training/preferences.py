"""Read preference rows. Each side becomes the sample that supervised tuning would make of it."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from os.path import commonprefix
from typing import Any, NamedTuple

from raysharded.tokenization.prompts import instruction_messages
from raysharded.training.fields import (
    ANSWER_FIELDS,
    CHAT_FIELDS,
    CHOSEN_FIELDS,
    QUESTION_FIELDS,
    REJECTED_FIELDS,
    VERDICT_FIELDS,
    Fields,
)
from raysharded.training.files import Record
from raysharded.training.messages import read_messages
from raysharded.training.rows import (
    Chat,
    Instruction,
    Pair,
    is_turns,
    leave_out,
    read_each,
    read_samples,
    repeats,
)

Side = Instruction | Pair | Chat
_Messages = list[Any]

_ASKING_FIELDS = ("instruction", "prompt", *QUESTION_FIELDS)
_NOT_OF_THE_PROMPT = {*CHOSEN_FIELDS, *REJECTED_FIELDS, *ANSWER_FIELDS, *VERDICT_FIELDS, "text"}
_MESSAGE_IN_JSON = re.compile(r'\s*(\[\s*)?\{\s*"(role|content|from|value)"')
_BEFORE_LAST_WORD = re.compile(r"(?s).*\S(?=\s)")


class Preference(NamedTuple):
    where: str
    chosen: Side
    rejected: Side


def check_preferences(records: list[Record]) -> list[Preference]:
    return [Preference(where, *sides) for where, sides in read_each(records, _sides)]


def _sides(row: Fields) -> tuple[Side, Side]:
    chosen, rejected = _answers(row)
    if row.filled(["text"]) and not row.first((*_ASKING_FIELDS, *CHAT_FIELDS)):
        raise leave_out("text", "text is not read as the prompt. Give --columns instruction=text")
    rest = _prompt_fields(row)
    if isinstance(chosen, str) and isinstance(rejected, str) and not _conversation_field(rest):
        if not rest.first(_ASKING_FIELDS):
            rest.values["prompt"] = prompt = _shared_text(chosen, rejected)
            chosen, rejected = chosen[len(prompt) :], rejected[len(prompt) :]
        sides = _answered(rest.values, chosen), _answered(rest.values, rejected)
    else:
        sides = _conversations(rest, _as_messages(chosen), _as_messages(rejected))
    for name in row.filled(("output", "completion", "response")):
        if not any(repeats(row.values[name], side) for side in sides):
            raise leave_out(name, f"{name} is a third answer. Name it chosen or rejected")
    return sides


def _answers(row: Fields) -> tuple[str | _Messages, str | _Messages]:
    rejected = row.first(REJECTED_FIELDS)
    # Without chosen, the row is a supervised one with a worse answer beside it.
    chosen = row.first(CHOSEN_FIELDS) or row.first((*ANSWER_FIELDS, *CHAT_FIELDS))
    if rejected and chosen:
        good, bad = _answer(row, chosen), _answer(row, rejected)
        if chosen not in CHAT_FIELDS:
            return good, bad
        if good and _role(good[-1]) == "assistant":
            return good, [*good[:-1], *_as_messages(bad)] if isinstance(bad, str) else bad
    found = ", ".join(map(repr, row.values))[:200] or "nothing"
    advice = "Map other names as in --columns chosen=good,rejected=bad"
    if not rejected:
        advice += ". Single answers go with --objective sft, prompts alone with --objective grpo"
    raise ValueError(
        f"the row has no {'chosen' if rejected else 'rejected'}; it has {found}. --objective dpo "
        f"needs two answers, chosen and rejected. {advice}"
    )


def _answer(row: Fields, name: str) -> str | _Messages:
    value = row.values[name]
    if name in CHAT_FIELDS:
        return row.listed(name)
    if isinstance(value, str) and _MESSAGE_IN_JSON.match(value):  # As in a table's cell.
        with suppress(ValueError, RecursionError):
            parsed = json.loads(value)
            read_messages(listed := parsed if isinstance(parsed, list) else [parsed], "", 0)
            return listed
    if isinstance(value, Mapping):
        return [value]
    return list(value) if isinstance(value, list | tuple) else row.text(name)


def _prompt_fields(row: Fields) -> Fields:
    values = {name: value for name, value in row.values.items() if name not in _NOT_OF_THE_PROMPT}
    given = values.get("input")
    if isinstance(given, list):
        values["messages"] = values.pop("input")
    elif isinstance(given, Mapping) or (given and "preferred_output" in row.values):
        request = Fields(row.mapping("input"), "input")
        if not request.filled(["messages"]):
            raise ValueError("input has no messages")
        del values["input"]
        values |= request.values
    if "input_ids" in values:
        raise leave_out("input_ids", "a pair is read as text, not as input_ids. Remove them")
    return Fields(values, row.what)


def _conversation_field(row: Fields) -> str | None:
    if is_turns(row.values.get("prompt")):
        return "prompt"
    return next(iter(row.filled(CHAT_FIELDS)), None)


def _shared_text(chosen: str, rejected: str) -> str:
    """It ends before a word, so that each side has the tokens of its whole text."""
    if not (shared := commonprefix([chosen, rejected])) and chosen and rejected:  # noqa: RUF071
        raise _no_prompt()
    return whole_words[0] if (whole_words := _BEFORE_LAST_WORD.match(shared)) else shared


def _no_prompt() -> ValueError:
    return ValueError(
        "the row has no prompt, and chosen and rejected do not begin with one that they share. "
        "Name it, as in --columns instruction=title"
    )


def _answered(prompt_fields: dict[str, Any], answer: str) -> Side:
    [sample] = read_samples(Fields(prompt_fields | {"output": answer}, "the row"))
    assert isinstance(sample, Side)
    return _learning_last(1, sample) if isinstance(sample, Chat) else sample


def _conversations(row: Fields, chosen: _Messages, rejected: _Messages) -> tuple[Chat, Chat]:
    field = _conversation_field(row)
    prompt = row.listed(field) if field else []
    asking = row.filled(name for name in _ASKING_FIELDS if name != field)
    replaced = {*CHAT_FIELDS, *_ASKING_FIELDS}
    if not (prompt or asking) or _are_whole(prompt, chosen, rejected):
        if field and prompt not in (chosen, rejected, chosen[: len(prompt)]):
            raise leave_out(field, f"chosen has another prompt than {field}. Make them agree")
        shared = _shared_messages(chosen, rejected)
        prompt, chosen, rejected = chosen[:shared], chosen[shared:], rejected[shared:]
    elif not prompt:
        prompt, asking, replaced = _asked(row), [], {*replaced, "history", "context"}
    others = {name: value for name, value in row.values.items() if name not in replaced}

    def side(name: str, answer: _Messages) -> Chat:
        if prompt and answer and (role := _role(answer[0])) != "assistant":
            raise ValueError(
                f"after the prompt that both sides share, {name} goes on with a message of the "
                f"{role}, not of the assistant"
            )
        [chat] = read_samples(Fields(others | {"messages": prompt + answer}, row.what))
        assert isinstance(chat, Chat)
        return _learning_last(len(answer), chat)

    sides = side("chosen", chosen), side("rejected", rejected)
    for name in asking:
        if not any(repeats(row.values[name], each) for each in sides):
            raise leave_out(name, f"the conversation does not hold {name}. Move it there")
    return sides


def _are_whole(prompt: _Messages, *sides: _Messages) -> bool:
    """Whether they include the prompt."""
    if prompt and all(side[: len(prompt)] == prompt for side in sides):
        return True
    return any(_role(side[0]) in ("system", "user") for side in sides if side)


def _shared_messages(chosen: _Messages, rejected: _Messages) -> int:
    if chosen == rejected:
        return len(chosen) - bool(chosen and _role(chosen[-1]) == "assistant")
    pairs = enumerate(zip(chosen, rejected, strict=False))
    shared = next((at for at, (a, b) in pairs if a != b), min(len(chosen), len(rejected)))
    if not shared and chosen and rejected:
        raise _no_prompt()
    return shared


def _asked(row: Fields) -> _Messages:
    """A prompt that is given as text, beside answers that are messages."""
    values = dict(row.values)
    if "prompt" in values and not row.filled(["instruction"]):
        values["instruction"] = values.pop("prompt")
    sample = _answered(values, "")
    if isinstance(sample, Chat):
        return sample.messages[:-1]
    assert isinstance(sample, Instruction)
    return instruction_messages(sample.instruction, sample.input, "", list(sample.history))


def _as_messages(answer: str | _Messages) -> _Messages:
    return [{"role": "assistant", "content": answer}] if isinstance(answer, str) else answer


def _role(message: Any) -> str:
    [read], _ = read_messages([message], "", 0)
    return read["role"]


def _learning_last(count: int, chat: Chat) -> Chat:
    first = len(chat.messages) - count
    return chat._replace(answers=[place for place in chat.answers if place >= first])
