"""The names that a row's fields may have, and typed access to their values."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from typing import Any

from raysharded.errors import summary

MAX_FIELD_CHARACTERS = 2**20

CHAT_FIELDS = ("messages", "conversations", "conversation")
LEADING_FIELDS = ("input_ids", *CHAT_FIELDS, "instruction", "prompt", "text")
"""The first of these that a row has tells its shape."""
QUESTION_FIELDS = ("question", "query", "input")
"""In a row without a leading field, the first of these is the instruction."""
ANSWER_FIELDS = ("output", "completion", "response", "answer")
SYSTEM_FIELDS = ("system", "system_prompt")
CONTENT_FIELDS = frozenset((*LEADING_FIELDS, *QUESTION_FIELDS, *ANSWER_FIELDS, *SYSTEM_FIELDS)) | {
    "context",
    "history",
    "tools",
    "chat_template_kwargs",
}
MASK_FIELDS = ("completion_mask", "assistant_masks", "loss_mask")
CHOSEN_FIELDS = ("chosen", "preferred_output", "chosen_response")
REJECTED_FIELDS = ("rejected", "non_preferred_output", "rejected_response", "rejected_messages")
PREFERENCE_FIELDS = (*REJECTED_FIELDS, "negative_messages", "chosen")
VERDICT_FIELDS = ("label", "kto_tag")
"""False where a row's answer is an example of what not to say."""
WEIGHT_FIELDS = ("weight", "sample_weight", "loss_weight", "loss_scale")
MEDIA_FIELDS = ("image", "images", "video", "videos", "audio", "audios")
CHOICE_FIELDS = ("choices", "options")
KNOWN_FIELDS = CONTENT_FIELDS.union(
    MASK_FIELDS,
    CHOSEN_FIELDS,
    PREFERENCE_FIELDS,
    VERDICT_FIELDS,
    WEIGHT_FIELDS,
    MEDIA_FIELDS,
    CHOICE_FIELDS,
    ("labels", "attention_mask", "position_ids", "seq_lengths", "pixel_values", "functions"),
)

SHAPES = (
    "instruction and output (and perhaps input), question and answer, prompt and completion, "
    "messages, or text. Map other names as in --columns instruction=title,output=body"
)

_FLAGS = {0: False, 1: True, "0": False, "1": True, "false": False, "true": True}
_FLAGS |= {"0.0": False, "1.0": True}


def field_name(name: Any) -> str:
    return str(name).strip().lower().replace(" ", "_")


def as_flag(value: Any) -> bool | None:
    """None for all but 0, 1, false and true, which a table holds as text."""
    if isinstance(value, str):
        return _FLAGS.get(value.strip().lower())
    return _FLAGS.get(value) if isinstance(value, int | float) else None


def is_empty(value: Any) -> bool:
    """NaN is how pandas writes an empty cell."""
    if isinstance(value, str | list | tuple | dict):
        return not value
    return value is None or (isinstance(value, float) and value != value)


class Fields:
    """Of a row or a message. Names may be in any case, and null counts as absent."""

    __slots__ = ("unread", "values", "what")

    def __init__(self, given: Any, what: str) -> None:
        if not isinstance(given, dict | Mapping):  # The first is the quicker check.
            raise ValueError(f"{what} is {given!r:.60}, not an object with fields")
        self.what = what
        self.values = {field_name(k): v for k, v in given.items() if v is not None}
        self.unread = set(self.values)

    def filled(self, names: Iterable[str]) -> list[str]:
        """Those that are there and not empty."""
        return [name for name in names if name in self.values and not is_empty(self.values[name])]

    def first(self, names: Iterable[str]) -> str | None:
        """The first that is filled, or else there. A table of mixed shapes has empty cells."""
        empty = None
        for name in names:
            if name in self.values:
                if not is_empty(self.values[name]):
                    return name
                empty = empty or name
        return empty

    def lacking(self, name: str) -> ValueError:
        found = ", ".join(map(repr, self.values))[:200] or "nothing"
        needs = SHAPES if self.what == "the row" else "role and content, or from and value"
        return ValueError(f"{self.what} has no {name}; it has {found}. It needs {needs}")

    def text(
        self, *names: str, default: str | None = None, most: int | None = MAX_FIELD_CHARACTERS
    ) -> str:
        if (name := self.first(names)) is None:
            if default is None:
                raise self.lacking(names[0])
            return default
        self.unread.discard(name)
        if not isinstance(value := self.values[name], str):
            if type(value) in (int, float):  # A spreadsheet's cell, saved as JSON.
                return "" if is_empty(value) else str(value)
            if not (isinstance(value, list) and value and all(map(_is_text_part, value))):
                raise ValueError(f"{name} in {self.what} must be text, not {value!r:.60}")
            value = "\n".join(part["text"] for part in value)
        if most and len(value) > most:
            raise ValueError(f"{name} in {self.what} has over {most} characters")
        try:
            value.encode()
        except UnicodeEncodeError:
            raise ValueError(f"{name} in {self.what} is not valid Unicode") from None
        return value

    def listed(self, name: str) -> list[Any]:
        return list(self._structured(name, (list, tuple), "a list"))

    def mapping(self, name: str) -> dict[str, Any]:
        return dict(self._structured(name, (Mapping,), "an object"))

    def _structured(self, name: str, types: tuple[type, ...], kind: str) -> Any:
        if name not in self.values:
            raise self.lacking(name)
        self.unread.discard(name)
        if isinstance(value := self.values[name], str):  # As in a table's cell.
            try:
                value = json.loads(value)
            except (ValueError, RecursionError) as error:
                raise ValueError(f"{name} must be {kind}, in JSON: {summary(error)}") from None
        if not isinstance(value, types):
            raise ValueError(f"{name} must be {kind}, not {value!r:.60}")
        return value


def _is_text_part(part: Any) -> bool:
    return isinstance(part, Mapping) and isinstance(part.get("text"), str)
