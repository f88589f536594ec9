"""Read which tokens and turns count in the loss, as TRL, Axolotl and ms-swift mark them."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import accumulate, compress, pairwise
from typing import Any

from raysharded.training.fields import MASK_FIELDS, Fields, as_flag

_IGNORED_LABEL = -100
_TRAIN_SWITCHES = ("train", "training", "trainable")
_SWITCHES = (*_TRAIN_SWITCHES, "weight", "loss", "loss_scale")
_SPAN_LISTS = ("train_detail", "training_detail", "reasoning_training_detail")
_SPAN_TEXTS = ("content", "value", "reasoning_content")
_TURN_FIELDS = frozenset((*_SWITCHES, *_SPAN_LISTS, "masked"))


def token_sequences(row: Fields) -> list[tuple[list[int], list[bool]]]:
    """Each sequence in a tokenized row, without padding: its ids, and which of them count."""
    ids = row.listed("input_ids")
    if not all(type(token) is int for token in ids):
        raise ValueError("input_ids must be whole numbers")
    counted = [True] * len(ids)
    if row.filled(["labels"]):
        labels = row.listed("labels")
        counted = [label != _IGNORED_LABEL for label in labels]
        if len(labels) != len(ids) or list(compress(labels, counted)) != list(
            compress(ids, counted)
        ):
            raise ValueError(
                "labels must repeat input_ids, with -100 for a token that does not count"
            )
    for name in row.filled((*MASK_FIELDS, "loss_scale")):
        mask = _per_token(row, name, len(ids))
        if not set(mask) <= {0, 1}:
            raise ValueError(f"{name} must hold only 0 and 1: tokens cannot be weighted")
        counted = [counts and bool(bit) for counts, bit in zip(counted, mask, strict=True)]
    attended = [1.0] * len(ids)
    if row.filled(["attention_mask"]):
        attended = _per_token(row, "attention_mask", len(ids))
    bounds = sorted({0, len(ids), *_sequence_starts(row, attended)})
    sequences = (
        (list(compress(ids[a:b], attended[a:b])), list(compress(counted[a:b], attended[a:b])))
        for a, b in pairwise(bounds)
    )
    # Packing leaves padding and single tokens, from which nothing is learned.
    kept = [sequence for sequence in sequences if len(sequence[0]) > 1]
    return kept or [(ids[:1], [False] * len(ids[:1]))]


def _sequence_starts(row: Fields, attended: list[float]) -> list[int]:
    """Where a packed row's sequences begin. Each must not attend to those before it."""
    starts = []
    if len(set(attended) - {0}) > 1:  # Axolotl numbers the sequences in the attention mask.
        starts += [i for i, (a, b) in enumerate(pairwise(attended), 1) if a != b]
    if row.filled(["seq_lengths"]):
        lengths = row.listed("seq_lengths")
        if not all(type(n) is int and n > 0 for n in lengths) or sum(lengths) > len(attended):
            raise ValueError("seq_lengths must be the lengths of the sequences in input_ids")
        starts += accumulate(lengths)
    if row.filled(["position_ids"]):
        positions = _per_token(row, "position_ids", len(attended))
        for (_, before), (i, position) in pairwise(compress(enumerate(positions), attended)):
            if position == 0:
                starts.append(i)
            elif position != before + 1:
                raise ValueError("position_ids must rise by 1, or begin again at 0")
    return starts


def _per_token(row: Fields, name: str, length: int) -> list[float]:
    values = row.listed(name)
    if len(values) != length or not set(map(type, values)) <= {int, float, bool}:
        raise ValueError(f"{name} must be as long as input_ids, with a number for each")
    return values


def turn_switch(message: Fields, role: str) -> bool | None:
    """Whether a message is to be learned, or None if it does not say."""
    with_parts = [name for name in _SPAN_TEXTS if isinstance(message.values.get(name), list)]
    if not with_parts and _TURN_FIELDS.isdisjoint(message.values):
        return None
    if role != "assistant":
        # Other turns do not count in any case, so their weights change nothing.
        asking = [name for name in _TRAIN_SWITCHES if as_flag(message.values.get(name))]
        asking += [name for name in message.filled(_SPAN_LISTS) if any(_spans(message, name))]
        asking += [name for name in with_parts if any(_parts(message, name))]
        if asking:
            raise ValueError(
                f"{asking[0]} asks to learn {message.what}, which is not the assistant's. Remove "
                "it; --train-on-prompt learns every turn"
            )
        return None
    stated = {name: _flags(message, name) for name in message.filled(_SWITCHES)}
    stated |= {
        name: {not on for on in _flags(message, name)} for name in message.filled(["masked"])
    }
    stated |= {name: _spans(message, name) for name in _SPAN_LISTS if name in message.values}
    for name in with_parts:
        if (flags := _parts(message, name)) != {None}:
            stated[name] = {on is not False for on in flags}
    if any(stated.get(name) == {False} for name in (*_SWITCHES, "masked")):
        return False
    if stated and stated.keys() <= {"reasoning_content", "reasoning_training_detail"}:
        stated["content"] = {True}  # A mask on the reasoning alone leaves the answer counted.
    if len(flags := set[bool | None]().union(*stated.values())) > 1:
        name = next(name for name in stated if False in stated[name])
        raise ValueError(
            f"{name} in {message.what} masks a part of the turn, but a turn is learned whole or "
            "not at all. For finer masks, give input_ids and labels"
        )
    return flags.pop() if flags else None


def _flags(message: Fields, name: str) -> set[bool]:
    """ms-swift has a list of them for a turn in several parts."""
    value = message.values[name]
    values = value if isinstance(value, list) else [value]
    return {_checked(each, name, message) for each in values}


def _parts(message: Fields, name: str) -> set[bool | None]:
    """Axolotl's switches in the parts of a text. None stands for a part without one."""
    flags: set[bool | None] = set()
    for part in message.values[name]:
        values = Fields(part, f"a part of {message.what}").values
        switch = next((key for key in ("train", "weight") if key in values), None)
        flags.add(_checked(values[switch], switch, message) if switch else None)
    return flags or {None}


def _spans(message: Fields, name: str) -> set[bool]:
    """Axolotl's spans of characters, ends included. What no span covers is masked."""
    texts = ("reasoning_content",) if name.startswith("reasoning") else ("content", "value")
    text, spans = message.text(*texts, default=""), message.listed(name)
    if not all(_is_span(span) for span in spans):
        raise ValueError(f"{name} in {message.what} must list begin_offset, end_offset and train")
    flags, covered = set(), 0
    for span in sorted(spans, key=lambda span: span["begin_offset"]):
        flags.add(_checked(span.get("train"), name, message))
        if span["begin_offset"] <= covered:
            covered = max(covered, span["end_offset"] + 1)
    return flags | {False} if covered < len(text) else flags


def _is_span(span: Any) -> bool:
    return isinstance(span, Mapping) and all(
        type(span.get(key)) is int for key in ("begin_offset", "end_offset")
    )


def _checked(value: Any, name: str, message: Fields) -> bool:
    if (flag := as_flag(value)) is None:
        raise ValueError(
            f"{name} in {message.what} is {value!r:.40}, not 0 or 1: turns cannot be weighted"
        )
    return flag
