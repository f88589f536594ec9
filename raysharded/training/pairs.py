"""Turn preference rows into pairs of token sequences."""

from __future__ import annotations

import hashlib
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from raysharded.errors import InputError
from raysharded.terminal import OnProgress
from raysharded.tokenization.prompts import instruction_messages
from raysharded.training.examples import (
    BATCH_ROWS,
    HASH_BYTES,
    Encoded,
    Encoder,
    Example,
    Whole,
    sample_hash,
)
from raysharded.training.preferences import Preference
from raysharded.training.rows import Chat, Instruction, Row, Sample
from raysharded.training.turns import Turn, needs_thinking


@dataclass(eq=False)
class ExamplePair:
    """A side is one example, unless it has several turns and the template rewrites earlier ones."""

    chosen: list[Example]
    rejected: list[Example]

    @property
    def examples(self) -> list[Example]:
        return self.chosen + self.rejected

    @property
    def length(self) -> int:
        return sum(len(example.tokens) for example in self.examples)


@dataclass
class EncodedPairs(Encoded):
    sides: array[int] = field(default_factory=lambda: array("i"))
    """How many examples each has: chosen, rejected, chosen and so on."""
    alike: list[str] = field(default_factory=list)
    """The skipped rows whose sides have the same tokens."""

    def extend(self, later: Encoded) -> None:
        assert isinstance(later, EncodedPairs)
        super().extend(later)
        self.sides += later.sides
        self.alike += later.alike

    def pairs(self) -> list[ExamplePair]:
        examples = iter(self.examples)
        sides = [list(islice(examples, count)) for count in self.sides]
        return list(map(ExamplePair, sides[::2], sides[1::2]))

    @property
    def outcome(self) -> str:
        return f"{len(self.sides) // 2} pairs"

    def skipped_by_cause(self, cutoff: int) -> dict[str, list[str]]:
        alike, within = set(self.alike), f"within the --cutoff-len of {cutoff} tokens"
        empty = [where for where in self.skipped if where not in alike]
        return {
            f"a side with no answer, or none {within}": empty,
            f"the same chosen and rejected answer {within}": self.alike,
        }


class PairEncoder(Encoder):
    def encode(self, rows: list[Any], on_progress: OnProgress | None = None) -> EncodedPairs:
        kinds = {type(row.chosen) for row in rows}
        hashes = bytearray().join(map(_pair_hash, rows))
        encoded = EncodedPairs(hashes, Instruction in kinds, Chat in kinds)
        for start in range(0, len(rows), BATCH_ROWS):
            own = rows[start : start + BATCH_ROWS]
            found = self._tokenize(
                [Row(row.where, side) for row in own for side in self._sides(row)]
            )
            for chosen, rejected in zip(found[::2], found[1::2], strict=True):
                self._add_pair(chosen.where, [chosen.found, rejected.found], encoded)
            if on_progress:
                on_progress(start + len(own), len(rows))
        return encoded

    def _sides(self, row: Preference) -> Sequence[Sample]:
        """Both answer one prompt, so if one needs thinking turned on, the other gets it too."""
        sides = row.chosen, row.rejected
        chats = [chat for side in sides if (chat := self._as_chat(side))]
        try:
            if sum(needs_thinking(self.reader, chat) for chat in chats) != 1 or len(chats) != 2:
                return sides
        except InputError as error:
            raise InputError(f"{row.where}: {error}") from None
        on = {"enable_thinking": True}
        return [chat._replace(variables=on | (chat.variables or {})) for chat in chats]

    def _as_chat(self, side: Sample) -> Chat | None:
        if isinstance(side, Instruction) and self.reader.format.instructions == "chat":
            asked = instruction_messages(side.instruction, side.input, side.system, side.history)
            answers = [len(asked)] if side.output.strip() else []
            return Chat([*asked, {"role": "assistant", "content": side.output}], answers, None)
        return side if isinstance(side, Chat) else None

    def _turns(self, sample: Sample) -> Iterator[Turn]:
        """An instruction's history is a part of the prompt."""
        if not isinstance(sample, Instruction):
            yield from super()._turns(sample)
        elif sample.output.strip():
            yield list(super()._turns(sample))[-1]

    def _add_pair(self, where: str, sides: list[list[Whole]], encoded: EncodedPairs) -> None:
        wholes = sides[0] + sides[1]
        for whole in wholes:
            self._check_ids(where, whole)
        dropped = self._dropped_from_prompt(wholes)
        fitted = [[self._cut(whole, dropped) for whole in side] for side in sides]
        chosen, rejected = ([whole for whole in side if whole.ids] for side in fitted)
        if not (chosen and rejected) or chosen == rejected:
            encoded.skipped.append(where)
            if chosen and rejected:
                encoded.alike.append(where)
            return
        for whole in chosen + rejected:
            encoded.add(whole)
        encoded.sides.extend((len(chosen), len(rejected)))
        if any(len(whole.ids) > self.reader.context for whole in wholes):
            encoded.cut.append(where)

    def _dropped_from_prompt(self, wholes: list[Whole]) -> int:
        """The same for both sides, which must answer one prompt. It keeps half of the cutoff."""
        if self.options.truncate == "right" or not wholes:
            return 0
        cutoff = self.reader.context
        excess = max(len(whole.ids) for whole in wholes) - cutoff
        prompt = min(whole.counted.find(1) for whole in wholes)
        return max(min(excess, prompt - cutoff // 2), 0)


def _pair_hash(row: Preference) -> bytes:
    return hashlib.sha256(sample_hash(row.chosen) + sample_hash(row.rejected)).digest()[:HASH_BYTES]
