"""Turn rows into tokens. A prompt gets exactly the tokens that generation would give it."""

from __future__ import annotations

import hashlib
import json
import logging
from array import array
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from raysharded.config import TrainOptions
from raysharded.errors import InputError
from raysharded.terminal import OnProgress
from raysharded.tokenization.prompts import PromptReader, Rendered, instruction_messages
from raysharded.training.chat_requests import without_end
from raysharded.training.rows import Chat, Instruction, Pair, Row, Sample, Text, Tokens
from raysharded.training.turns import Turn, render_turns

log = logging.getLogger(__name__)

# Tokenizing takes hundreds of bytes per character, so a call gets about this many.
_SLICE = 2**18
BATCH_ROWS = 1024
HASH_BYTES = 16
_as_json = json.JSONEncoder(sort_keys=True, default=str).encode


class Example(NamedTuple):
    tokens: np.ndarray
    counted: np.ndarray
    """Per token: whether predicting it counts in the loss. Never so for the first."""


def count_targets(examples: list[Example]) -> int:
    return sum(int(np.count_nonzero(example.counted)) for example in examples)


@dataclass
class Encoded:
    """A dataset's examples, end to end, so that they pass between processes in a few pieces."""

    row_hashes: bytearray = field(default_factory=bytearray)
    has_instructions: bool = False
    has_chats: bool = False
    tokens: array[int] = field(default_factory=lambda: array("i"))
    counted: bytearray = field(default_factory=bytearray)
    lengths: array[int] = field(default_factory=lambda: array("i"))
    cut: list[str] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    """The locations of the rows that were cut, and of those that were skipped."""

    @property
    def rows(self) -> int:
        return len(self.row_hashes) // HASH_BYTES

    @property
    def rows_hash(self) -> str:
        return hashlib.sha256(self.row_hashes).hexdigest()

    def extend(self, later: Encoded) -> None:
        self.has_instructions |= later.has_instructions
        self.has_chats |= later.has_chats
        for name in ("row_hashes", "tokens", "counted", "lengths", "cut", "skipped"):
            getattr(self, name).extend(getattr(later, name))

    def add(self, whole: Whole) -> None:
        self.tokens.extend(whole.ids)
        self.counted += whole.counted
        self.lengths.append(len(whole.ids))

    @property
    def outcome(self) -> str:
        return f"{len(self.lengths)} examples"

    def skipped_by_cause(self, cutoff: int) -> dict[str, list[str]]:
        return {f"no answer, or none within the --cutoff-len of {cutoff} tokens": self.skipped}

    @cached_property
    def examples(self) -> list[Example]:
        tokens, counted = np.frombuffer(self.tokens, np.int32), np.frombuffer(self.counted, bool)
        bounds = pairwise(accumulate(self.lengths, initial=0))
        return [Example(tokens[start:stop], counted[start:stop]) for start, stop in bounds]


class Whole(NamedTuple):
    """An example before it is cut."""

    ids: list[int]
    counted: bytes


@dataclass
class _Work:
    """A row that is being tokenized."""

    where: str
    sample: Sample
    turns: Iterator[Turn]
    found: list[Whole] = field(default_factory=list)


@dataclass(frozen=True)
class Encoder:
    reader: PromptReader
    """Its context is the cutoff."""
    options: TrainOptions

    def encode(self, rows: list[Row], on_progress: OnProgress | None = None) -> Encoded:
        hashes = bytearray().join(sample_hash(row.sample) for row in rows)
        kinds = {type(row.sample) for row in rows}
        encoded = Encoded(hashes, Instruction in kinds, Chat in kinds)
        for start in range(0, len(rows), BATCH_ROWS):
            for work in self._tokenize(rows[start : start + BATCH_ROWS]):
                self._add(work, encoded)
            if on_progress:
                on_progress(min(start + BATCH_ROWS, len(rows)), len(rows))
        return encoded

    def for_workers(self, rows: list[Row]) -> list[Row]:
        """What other processes need of the rows."""
        return rows

    def from_workers(self, encoded: Encoded, rows: list[Row]) -> Encoded:
        """With what `for_workers` held back."""
        return encoded

    def _tokenize(self, rows: list[Row]) -> list[_Work]:
        """All first turns go to the tokenizer together, then all second ones, and so on."""
        every = going = [_Work(where, sample, self._turns(sample)) for where, sample in rows]
        self._tokenize_texts(every)
        while going:
            later: list[_Work] = []
            for batch in self._next_turns(going):
                self._answer(batch)
                later += (work for work, _ in batch if not self._is_past_cutoff(work))
            going = later
        return every

    def _turns(self, sample: Sample) -> Iterator[Turn]:
        reader = self.reader
        match sample:
            case Instruction():
                yield from self._instruction_turns(sample)
            case Pair(prompt, completion) if completion.strip():
                joint = "\n" if self.options.data_type == "gpt4all" else ""
                yield Turn(Rendered(prompt + joint, True), completion)
            case Chat():
                yield from render_turns(reader, sample)

    def _instruction_turns(self, sample: Instruction) -> Iterator[Turn]:
        reader, history = self.reader, list[tuple[str, str]]()
        earlier = ((asked, "", answer) for asked, answer in sample.history)
        for asked, about, given in (*earlier, sample[:3]):
            answer = {"role": "assistant", "content": without_end(reader, given)}
            ends = self.options.use_eos_token or answer["content"] != given
            if given.strip() and reader.format.instructions == "chat":
                messages = [*instruction_messages(asked, about, sample.system, history), answer]
                [turn] = render_turns(reader, Chat(messages, [len(messages) - 1], None))
                yield turn._replace(ends=ends)
            elif given.strip():
                prompt = reader.render_instruction(asked, about, sample.system, history)
                yield Turn(prompt, reader.template.escape_message(answer)["content"], ends=ends)
            history.append((asked, answer["content"]))

    def _next_turns(self, going: list[_Work]) -> Iterator[list[tuple[_Work, Turn]]]:
        batch, size = [], 0
        for work in going:
            try:
                turn = next(work.turns, None)
            except InputError as error:
                raise InputError(f"{work.where}: {error}") from None
            if turn:
                batch.append((work, turn))
                size += len(turn.prompt.text) + len(turn.answer)
            if batch and (size > _SLICE or work is going[-1]):
                yield batch
                batch, size = [], 0

    def _answer(self, batch: list[tuple[_Work, Turn]]) -> None:
        """A conversation is one example, unless the template rewrites earlier turns."""
        tokenizer, pairs = (
            self.reader.need_tokenizer(),
            [(t.prompt.text, t.answer) for _, t in batch],
        )
        prompts = tokenizer.encode_batch([prompt for prompt, _ in pairs])
        answers = tokenizer.encode_sequels(pairs)
        for (work, turn), prompt, answer in zip(batch, prompts, answers, strict=True):
            if turn.prompt.add_special_tokens:
                prompt = tokenizer.with_start(prompt)
            if self.options.data_type == "gpt4all" and isinstance(work.sample, Pair):
                half = max(self.reader.context // 2, 2)
                prompt = prompt[:-1][: half - 1] + prompt[-1:]
            answer = self._finished(turn, answer)
            earlier, found = b"", work.found
            if found and prompt[: len(found[-1].ids)] == found[-1].ids:
                earlier = found.pop().counted
            found.append(
                Whole(prompt + answer, earlier.ljust(len(prompt), b"\0") + b"\1" * len(answer))
            )

    def _is_past_cutoff(self, work: _Work) -> bool:
        return self.options.truncate == "right" and len(work.found[-1].ids) > self.reader.context

    def _tokenize_texts(self, every: list[_Work]) -> None:
        texts = []
        for work in every:
            if isinstance(sample := work.sample, Tokens):
                work.found = [Whole(sample.ids, bytes(sample.counted))]
            elif isinstance(sample, Text) and sample.text.strip():
                texts.append((work, _slices(sample.text)))
        while texts:
            tokenizer = self.reader.need_tokenizer()
            sizes = accumulate(len(slices[0]) for _, slices in texts)
            count = sum(size <= _SLICE for size in sizes)
            batch, texts = texts[:count], texts[count:]
            firsts = tokenizer.encode_batch([slices[0] for _, slices in batch])
            for (work, slices), ids in zip(batch, firsts, strict=True):
                for pair in pairwise(slices):
                    ids += tokenizer.encode_sequels([pair])[0]
                work.found = self._windows(self._ended(tokenizer.with_start(ids)))

    def _windows(self, ids: list[int]) -> list[Whole]:
        """A long text is not cut but divided. Windows overlap by a token, so each is predicted."""
        cutoff = self.reader.context
        windows = (ids[start : start + cutoff] for start in range(0, len(ids) - 1, cutoff - 1))
        return [Whole(window, b"\1" * len(window)) for window in windows]

    def _finished(self, turn: Turn, ids: list[int]) -> list[int]:
        """What a template writes after its end marker belongs to the next turn."""
        for place in reversed(range(len(ids) if turn.rendered else 0)):
            if ids[place] in self.reader.end_tokens:
                return ids[: place + (turn.ends is not False)]
        return self._ended(ids, turn.ends, turn.end_token)

    def _ended(self, ids: list[int], ends: bool | None = None, end: int | None = None) -> list[int]:
        end = self._end_token if end is None else end
        ends = self.options.use_eos_token if ends is None else ends
        return [*ids, end] if ends and end is not None and ids[-1:] != [end] else ids

    @cached_property
    def _end_token(self) -> int | None:
        tokenizer = self.reader.need_tokenizer()
        own = tokenizer.token_id(self.reader.format.named_tokens.get("eos_token"))
        known = (end for end in (own, tokenizer.end_token) if end is not None)
        return next(known, min(self.reader.end_tokens, default=None))

    def _add(self, work: _Work, encoded: Encoded) -> None:
        before = len(encoded.lengths)
        for whole in work.found:
            self._check_ids(work.where, whole)
            if (fitted := self._fit(whole)).ids:
                encoded.add(fitted)
        if len(encoded.lengths) == before:
            encoded.skipped.append(work.where)
        elif any(len(ids) > self.reader.context for ids, _ in work.found):
            encoded.cut.append(work.where)

    def _check_ids(self, where: str, whole: Whole) -> None:
        try:
            self.reader.check_ids(whole.ids)
        except InputError as error:
            raise InputError(f"{where}: {error}") from None

    def _fit(self, whole: Whole) -> Whole:
        (ids, counted), cutoff, options = whole, self.reader.context, self.options
        if options.train_on_prompt and options.data_type != "gpt4all":
            counted = b"\1" * len(ids)
        dropped = max(len(ids) - cutoff, 0) if options.truncate == "left" else 0
        return self._cut(Whole(ids, counted), dropped)

    def _cut(self, whole: Whole, dropped: int) -> Whole:
        """Without that many tokens after the start token, and then those past the cutoff."""
        (ids, counted), cutoff = whole, self.reader.context
        if dropped:
            tokenizer = self.reader.tokenizer
            start = int(tokenizer is not None and ids[0] == tokenizer.start_token)
            rest = slice(start + dropped, None)
            ids, counted = ids[:start] + ids[rest], counted[:start] + counted[rest]
        # Nothing is learned from what follows the last target.
        counted = (b"\0" + counted[1:cutoff]).rstrip(b"\0")
        return Whole(ids[: len(counted)], counted)


def _slices(text: str) -> list[str]:
    slices, start = [], 0
    while start < len(text):
        stop = start + _SLICE
        if stop < len(text):
            stop = text.rfind("\n", start + _SLICE // 2, stop) + 1 or stop
        slices.append(text[start:stop])
        start = stop
    return slices


def sample_hash(sample: NamedTuple) -> bytes:
    """Checkpoints depend on it, so it leaves out empty fields, which a later release may add."""
    fields = {name: value for name, value in zip(sample._fields, sample, strict=True) if value}
    return hashlib.sha256(_as_json(fields).encode()).digest()[:HASH_BYTES]


def report(encoded: Encoded, cutoff: int) -> None:
    """Say what became of the rows. Raises if nothing is left of them."""
    cut = encoded.cut
    skips = {why: rows for why, rows in encoded.skipped_by_cause(cutoff).items() if rows}
    if not encoded.lengths:
        raise InputError(f"Nothing is left to learn: every row has {', or '.join(skips)}.")
    counted = encoded.counted.count(1)
    share = f", of which {counted} count in the loss" if counted else ""
    log.info(
        "%d rows give %s of %d tokens%s.", encoded.rows, encoded.outcome, len(encoded.tokens), share
    )
    if cut:
        log.warning("%d row(s) were cut to %d tokens. The first: %s.", len(cut), cutoff, cut[0])
    for why, skipped in skips.items():
        log.warning("%d row(s) were skipped for %s. The first: %s.", len(skipped), why, skipped[0])
