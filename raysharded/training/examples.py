"""Turn rows into tokens. A prompt gets exactly the tokens that generation would give it."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import datetime
from typing import NamedTuple

import numpy as np

from raysharded.config import TrainOptions
from raysharded.engine.prompts import PromptReader
from raysharded.engine.templates import alpaca
from raysharded.errors import InputError
from raysharded.terminal import OnProgress
from raysharded.training.rows import Chat, Instruction, Pair, Row, Sample, Text, Tokens
from raysharded.training.turns import render_turn

log = logging.getLogger(__name__)

_SLICE = 2**18


class Example(NamedTuple):
    tokens: np.ndarray
    counted: np.ndarray
    """Per token: whether predicting it counts in the loss. Never so for the first."""


def count_targets(examples: list[Example]) -> int:
    return sum(int(example.counted.sum()) for example in examples)


@dataclass
class Encoded:
    examples: list[Example] = field(default_factory=list)
    cut: list[str] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    """Where those rows are."""


class Encoder:
    def __init__(
        self,
        reader: PromptReader,
        end_tokens: frozenset[int],
        options: TrainOptions,
        today: datetime,
    ) -> None:
        """The reader's context is the cutoff."""
        self._reader, self._end_tokens, self._options = reader, end_tokens, options
        self._cutoff, self._today = reader.context, today

    def encode(self, rows: list[Row], on_progress: OnProgress | None = None) -> Encoded:
        encoded = Encoded()
        for done, (where, sample) in enumerate(rows, 1):
            try:
                whole = list(self._whole(sample))
            except InputError as error:
                raise InputError(f"{where}: {error}") from None
            kept = [example for example in map(self._fit, whole) if example.counted.any()]
            encoded.examples += kept
            if not kept:
                encoded.skipped.append(where)
            elif any(len(ids) > self._cutoff for ids, _ in whole):
                encoded.cut.append(where)
            if on_progress and done % 64 == 0:
                on_progress(done, len(rows))
        return encoded

    def _fit(self, whole: Tokens) -> Example:
        tokens, counted = np.array(whole.ids, np.int32), np.array(whole.counted, bool)
        if self._options.train_on_prompt and self._options.data_type != "gpt4all":
            counted[:] = True
        kept: slice | np.ndarray = slice(self._cutoff)
        if self._options.truncate == "left" and len(tokens) > self._cutoff:
            tokenizer = self._reader.tokenizer
            start = int(tokenizer is not None and tokens[0] == tokenizer.start_token)
            kept = np.r_[:start, len(tokens) - self._cutoff + start : len(tokens)]
        tokens, counted = tokens[kept], counted[kept]
        counted[:1] = False
        # Nothing is learned from what follows the last target.
        length = np.flatnonzero(counted).max(initial=-1) + 1
        return Example(tokens[:length].copy(), counted[:length].copy())

    def _whole(self, sample: Sample) -> Iterator[Tokens]:
        match sample:
            case Tokens(ids, _):
                self._reader.check_ids(ids)
                yield sample
                return
            case Instruction(instruction, context, output) if output.strip():
                prompt = alpaca(instruction, context, self._options.template == "llmtune")
                found = [self._answered(prompt, output)]
            case Pair(prompt, completion) if completion.strip():
                gpt4all = self._options.data_type == "gpt4all"
                found = [(self._gpt4all if gpt4all else self._answered)(prompt, completion)]
            case Text(text) if text.strip():
                found = self._windows(text)
            case Chat():
                found = self._turns(sample)
            case _:
                return
        for tokens in found:
            self._reader.check_ids(tokens.ids)
            yield tokens

    def _answered(self, prompt: str, answer: str) -> Tokens:
        before = self._encode(prompt, special_tokens=True)
        return _joined(before, self._ended(self._after(prompt, before, answer, True)))

    def _gpt4all(self, prompt: str, answer: str) -> Tokens:
        before = self._encode(f"{prompt}\n", special_tokens=True)
        after = self._ended(self._after(f"{prompt}\n", before, answer, True))
        if len(before) > (half := max(self._cutoff // 2, 2)):
            before = before[: half - 1] + before[-1:]
        return _joined(before, after)

    def _windows(self, text: str) -> list[Tokens]:
        """A long text is not cut but divided. Windows overlap by a token, so each is predicted."""
        ids: list[int] = []
        at = 0
        while at < len(text):  # Tokenizing takes hundreds of bytes per character.
            stop = at + _SLICE
            if stop < len(text):
                stop = text.rfind("\n", at + _SLICE // 2, stop) + 1 or stop
            ids += self._alone(text[at:stop]) if at else self._encode(text[:stop], True)
            at = stop
        ids = self._ended(ids)
        starts = range(0, len(ids) - 1, self._cutoff - 1)
        return [_joined([], ids[start : start + self._cutoff]) for start in starts]

    def _turns(self, chat: Chat) -> list[Tokens]:
        """One example, unless the template rewrites earlier turns, as when it drops thinking."""
        tokenizer, found = self._reader.need_tokenizer(), list[Tokens]()
        for turn in chat.answers:
            prompt, answer, rendered = render_turn(tokenizer, chat, turn, self._today)
            before = self._encode(prompt, special_tokens=False)
            after = self._after(prompt, before, answer, special_tokens=False)
            ends = [place for place, token in enumerate(after) if token in self._end_tokens]
            after = after[: ends[-1] + 1] if ends and rendered else self._ended(after)
            tokens = _joined(before, after)
            if found and before[: len(found[-1].ids)] == found[-1].ids:
                earlier = found.pop().counted
                tokens.counted[: len(earlier)] = earlier
            found.append(tokens)
            if len(tokens.ids) > self._cutoff and self._options.truncate == "right":
                break
        return found

    def _after(
        self, prompt: str, before: list[int], answer: str, special_tokens: bool
    ) -> list[int]:
        together = self._encode(prompt + answer, special_tokens)
        return together[len(before) :] if together[: len(before)] == before else self._alone(answer)

    def _alone(self, text: str) -> list[int]:
        """Without the space that some tokenizers put before a text."""
        anchor, both = (self._encode(f"\n{each}", False) for each in ("", text))
        return both[len(anchor) :] if both[: len(anchor)] == anchor else self._encode(text, False)

    def _ended(self, ids: list[int]) -> list[int]:
        own = self._reader.need_tokenizer().end_token
        end = min(self._end_tokens, default=None) if own is None else own
        if end is None or not self._options.use_eos_token or ids[-1:] == [end]:
            return ids
        return [*ids, end]

    def _encode(self, text: str, special_tokens: bool) -> list[int]:
        return self._reader.need_tokenizer().encode(text, special_tokens)


def _joined(prompt: list[int], answer: list[int]) -> Tokens:
    return Tokens(prompt + answer, [False] * len(prompt) + [True] * len(answer))


def report(encoded: Encoded, rows: int, cutoff: int) -> None:
    """Say what became of the rows. Raises if nothing is left of them."""
    cut, skipped = encoded.cut, encoded.skipped
    why = f"no answer, or none within the --cutoff-len of {cutoff} tokens"
    if not encoded.examples:
        raise InputError(f"Nothing is left to learn: every row has {why}.")
    tokens = sum(len(example.tokens) for example in encoded.examples)
    log.info(
        "%d rows give %d examples of %d tokens, of which %d count in the loss.",
        *(rows, len(encoded.examples), tokens, count_targets(encoded.examples)),
    )
    if cut:
        log.warning("%d row(s) were cut to %d tokens. The first: %s.", len(cut), cutoff, cut[0])
    if skipped:
        log.warning("%d row(s) were skipped for %s. The first: %s.", len(skipped), why, skipped[0])
