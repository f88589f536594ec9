"""Tell each record's shape, and check that none of what it would teach is lost."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeVar

from raysharded.errors import InputError
from raysharded.training.fields import (
    ANSWER_FIELDS,
    CHOICE_FIELDS,
    LEADING_FIELDS,
    MASK_FIELDS,
    MEDIA_FIELDS,
    PREFERENCE_FIELDS,
    QUESTION_FIELDS,
    SYSTEM_FIELDS,
    VERDICT_FIELDS,
    WEIGHT_FIELDS,
    Fields,
    as_flag,
)
from raysharded.training.files import Record
from raysharded.training.masks import token_sequences
from raysharded.training.messages import history_messages, read_messages

_Read = TypeVar("_Read")

_SHAPE_FIELDS = (*LEADING_FIELDS, *QUESTION_FIELDS)
_OBJECTIVE_FIELDS = frozenset((*PREFERENCE_FIELDS, *VERDICT_FIELDS, *WEIGHT_FIELDS))
_CHAT_ONLY_FIELDS = ("history", "tools", "chat_template_kwargs")
_INSTRUCTION_FIELDS = (*SYSTEM_FIELDS, *_CHAT_ONLY_FIELDS, "input", "context")
_TURNS_IN_JSON = re.compile(r'\s*\[\s*\{\s*"(role|content|from|value)"')


class Instruction(NamedTuple):
    instruction: str
    input: str
    output: str
    system: str = ""
    history: tuple[tuple[str, str], ...] = ()
    """Earlier questions with their answers, which are learned too."""


class Pair(NamedTuple):
    prompt: str
    completion: str


class Chat(NamedTuple):
    messages: list[dict[str, Any]]
    answers: list[int]
    """The messages to learn."""
    tools: list[Any] | None
    variables: dict[str, Any] | None = None
    """For the chat template."""


class Text(NamedTuple):
    text: str


class Tokens(NamedTuple):
    ids: list[int]
    counted: list[bool]


Sample = Instruction | Pair | Chat | Text | Tokens


class Row(NamedTuple):
    where: str
    sample: Sample


# By shape: the fields that would change what is learned, and so may not be left unread.
_ANYWHERE = {*_INSTRUCTION_FIELDS, *MASK_FIELDS, "functions"}
_ANSWERED = {*_ANYWHERE, *MEDIA_FIELDS, "output", "completion", "response"}
_MUST_BE_READ = {
    Instruction: _ANSWERED | {"question", "query"},
    Pair: _ANSWERED,
    Chat: _ANSWERED,
    Text: _ANYWHERE,
    Tokens: {"pixel_values"},  # The fields that it was made from often remain beside it.
}


def read_each(records: list[Record], read: Callable[[Fields], _Read]) -> list[tuple[str, _Read]]:
    """With each record's location, which also goes before a `ValueError` of `read`."""
    if not records:
        raise InputError("The dataset has no rows.")
    found = []
    for where, given in records:
        try:
            found.append((where, read(Fields(given, "the row"))))
        except ValueError as error:
            raise InputError(f"{where}: {error}.") from None
    return found


def check_rows(records: list[Record]) -> list[Row]:
    """A packed record gives one row for each of its sequences."""
    found = read_each(records, read_samples)
    return [Row(where, sample) for where, samples in found for sample in samples]


def read_samples(row: Fields) -> list[Sample]:
    if not _OBJECTIVE_FIELDS.isdisjoint(row.values):
        _check_objective(row)
    samples = _samples(row)
    if row.unread:
        _check_unread(row, samples[0])
    return samples


def _samples(row: Fields) -> list[Sample]:
    leading = row.first(_SHAPE_FIELDS)
    if leading == "input" and "instruction" in row.values:
        leading = "instruction"  # It is empty, but the row is still Alpaca's.
    match leading:
        case None:
            raise row.lacking("known fields")
        case "input_ids":
            return [Tokens(*sequence) for sequence in token_sequences(row)]
        case "messages" | "conversations" | "conversation":
            return [_chat(row, row.listed(leading))]
        case "prompt" if row.first(ANSWER_FIELDS) is None:
            lacking = row.lacking("completion")
            raise ValueError(f"{lacking}. Prompts alone go with --objective grpo and a --reward")
        case "prompt" if is_turns(row.values[leading]):
            prompt = row.listed(leading)
            return [_chat(row, prompt + row.listed("completion"), learn_from=len(prompt))]
        case "prompt":
            answer = row.text("completion", "response", "output", "answer")
            return [Pair(row.text(leading), answer)]
        case "text":
            return [_text(row)]
    return [_instruction(row, leading)]


def is_turns(value: Any) -> bool:
    return isinstance(value, list) or bool(isinstance(value, str) and _TURNS_IN_JSON.match(value))


def _instruction(row: Fields, leading: str) -> Instruction | Chat:
    instruction = row.text(leading)
    context = row.text(*(("context",) if leading == "input" else ("input", "context")), default="")
    output = row.text("output", "response", "completion", "answer")
    if leading != "instruction":
        for name in row.filled(CHOICE_FIELDS):
            raise leave_out(name, f"{name} would be missing from the question. Write it there")
    if not (row.unread and _stated(row, _CHAT_ONLY_FIELDS)):
        return Instruction(instruction, context, output, row.text(*SYSTEM_FIELDS, default=""))
    earlier = row.listed("history") if row.filled(["history"]) else []
    request = f"{instruction}\n\n{context}" if context else instruction
    chat = _chat(row, history_messages([*earlier, (request, output)]))
    if chat.tools or chat.variables:
        return chat
    texts = [message["content"] for message in chat.messages if message["role"] != "system"][:-2]
    history = tuple(zip(texts[::2], texts[1::2], strict=True))
    return Instruction(instruction, context, output, row.text(*SYSTEM_FIELDS, default=""), history)


def _chat(row: Fields, given: list[Any], learn_from: int = 0) -> Chat:
    messages, answers = read_messages(given, row.text(*SYSTEM_FIELDS, default=""), learn_from)
    tools = row.listed("tools") if row.filled(["tools"]) else None
    name = "chat_template_kwargs"
    variables = row.mapping(name) if row.filled([name]) else None
    return Chat(messages, answers, tools or None, variables or None)


def _text(row: Fields) -> Text:
    sample = Text(row.text("text", most=None))
    for name in row.filled(ANSWER_FIELDS):
        # The text may be the question and its answer, already put in a template.
        asked = row.first(QUESTION_FIELDS)
        if not (asked and all(repeats(row.values[each], sample) for each in (asked, name))):
            raise leave_out(
                name,
                "the row has no prompt for its answer beside text. Name one, as in --columns "
                f"instruction={asked or 'text'}",
            )
    return sample


def _check_objective(row: Fields) -> None:
    """Refuse a row that is meant for another loss than cross-entropy on all answers alike."""
    values, why = row.values, "this is preference data, and fine-tuning learns every answer"
    # Some preference datasets repeat the chosen answer under messages, for just this use.
    repeats_chosen = row.filled(["messages"]) and values["messages"] == values.get("chosen")
    if not repeats_chosen and (marks := row.filled(PREFERENCE_FIELDS)):
        chosen = "completion=chosen" if row.first(LEADING_FIELDS) else "messages=chosen"
        columns = [chosen if name == "chosen" else f"{name}=" for name in marks]
        raise ValueError(
            f"the row has {marks[0]}: {why}. To learn which is better, give --objective dpo. "
            f"To learn only the good ones, give '--columns {','.join(columns)}'"
        )
    for name in row.filled(VERDICT_FIELDS):
        # Beside a text or its tokens, 0 is the number of a class.
        is_class = row.first(LEADING_FIELDS) in ("text", "input_ids")
        if as_flag(values[name]) is False and (not is_class or values[name] is False):
            raise leave_out(name, f"{name} is {values[name]}: {why}. Remove the bad rows")
    for name in row.filled(WEIGHT_FIELDS):
        is_mask = name == "loss_scale" and row.filled(["input_ids"])
        if not (is_mask or as_flag(values[name])):
            raise leave_out(
                name, f"{name} is {values[name]!r:.40}, and rows cannot be weighted. Set it to 1"
            )


def _check_unread(row: Fields, sample: Sample) -> None:
    for name in _stated(row, sorted(row.unread & _MUST_BE_READ[type(sample)])):
        if not repeats(row.values[name], sample):
            advice = "Move it into the fields that are read"
            if isinstance(sample, Pair) and name in _INSTRUCTION_FIELDS:
                advice = "Read the row as an instruction with --columns instruction=prompt"
            raise leave_out(name, f"a row of this shape has no place for {name}. {advice}")


def _stated(row: Fields, names: Iterable[str]) -> list[str]:
    """Those that hold something. A table's cell holds an empty list as text."""
    cells = ((name, row.values[name]) for name in row.filled(names))
    return [name for name, cell in cells if not (isinstance(cell, str) and cell in ("[]", "{}"))]


def repeats(value: Any, sample: Sample) -> bool:
    """Whether the sample already holds this text."""
    texts = [m["content"] for m in sample.messages] if isinstance(sample, Chat) else sample
    return isinstance(value, str | int | float) and any(
        isinstance(text, str) and str(value).strip() in text for text in texts
    )


def leave_out(name: str, problem: str) -> ValueError:
    return ValueError(f"{problem}, or leave it out with '--columns {name}='")
