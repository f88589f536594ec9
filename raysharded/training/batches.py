"""Which examples each step takes, and how they are packed. All of it follows from the seed and the
step's number, through NumPy's frozen `RandomState`, so those two are a run's whole position."""

from __future__ import annotations

import hashlib
import math
from dataclasses import dataclass
from heapq import heappop, heappush
from typing import Generic, TypeVar

import numpy as np

from raysharded.config import TrainOptions
from raysharded.errors import InputError
from raysharded.stage.train_commands import NO_TARGET, MicroBatch
from raysharded.training.examples import Example

# What a micro-batch costs whatever its size, to dequantize and to launch, in tokens.
_FIXED_COST_TOKENS = {"cuda": 512, "cpu": 48}
_COUNTS_TRIED = 8
_SPLIT, _ORDER, _NOISE = range(3)

_Item = TypeVar("_Item")


def hold_out(examples: list[_Item], size: float, seed: int) -> tuple[list[_Item], list[_Item]]:
    """Split the examples into a training set and a validation set."""
    count = int(size) if size >= 1 else math.ceil(round(size * len(examples), 9))
    if count >= len(examples):
        raise InputError(
            f"--val-set-size {size:g} leaves none of the {len(examples)} example(s) to train on."
        )
    held = set(np.random.RandomState([seed, _SPLIT]).permutation(len(examples))[:count].tolist())
    kept = [example for index, example in enumerate(examples) if index not in held]
    return kept, [examples[index] for index in sorted(held)]


def fingerprint(examples: list[Example]) -> str:
    digest = hashlib.sha256()
    for tokens, counted in examples:
        digest.update(b"%d:" % len(tokens) + tokens.astype("<i4").tobytes() + counted.tobytes())
    return digest.hexdigest()


class Batches(Generic[_Item]):
    """Each epoch has a new order, and ends with a short batch if the examples do not divide."""

    def __init__(self, examples: list[_Item], size: int, seed: int) -> None:
        self._examples, self._size, self._seed = examples, size, seed
        self.per_epoch = -(-len(examples) // size)
        self._epoch, self._order = -1, np.empty(0, int)

    def __getitem__(self, step: int) -> list[_Item]:
        """Counted from 0."""
        epoch, place = divmod(step, self.per_epoch)
        if epoch != self._epoch:
            chance = np.random.RandomState([self._seed, _ORDER, epoch])
            self._epoch, self._order = epoch, chance.permutation(len(self._examples))
        return [self._examples[i] for i in self._order[place * self._size :][: self._size]]


def dropout_noise(
    examples: list[Example], options: TrainOptions, step: int
) -> list[np.ndarray] | None:
    """Per example, an odd number per token."""
    if not options.lora_dropout:
        return None
    chance = np.random.RandomState([options.seed, _NOISE, step])
    return [chance.randint(-(2**31), 2**31, len(e.tokens), np.int32) | 1 for e in examples]


def micro_batch(
    examples: list[Example], noise: list[np.ndarray] | None, group: list[int]
) -> MicroBatch:
    """Of the examples with those indices."""
    own = [examples[index] for index in group]
    targets = (np.append(np.where(c, t, NO_TARGET)[1:], NO_TARGET) for t, c in own)
    return MicroBatch(
        np.concatenate([tokens for tokens, _ in own]),
        np.concatenate(list(targets)),
        [len(tokens) for tokens, _ in own],
        None if noise is None else np.concatenate([noise[index] for index in group]),
    )


@dataclass(frozen=True)
class Packer:
    stages: int
    device_kind: str
    most_tokens: int
    most_examples: int | None

    def pack(self, examples: list[Example], noise: list[np.ndarray] | None) -> list[MicroBatch]:
        groups = self.group([len(tokens) for tokens, _ in examples])
        return [micro_batch(examples, noise, group) for group in groups]

    def group(self, lengths: list[int]) -> list[list[int]]:
        """More groups leave stages idle for less of a step, but each has its fixed cost."""
        total, fixed = sum(lengths), _FIXED_COST_TOKENS[self.device_kind]
        least = max(
            -(-total // self.most_tokens), -(-len(lengths) // (self.most_examples or total))
        )
        # The best count if examples could be divided. Near it, some count comes out even.
        ideal = math.sqrt((self.stages - 1) * total / fixed)
        first = min(max(least, math.floor(ideal / 2)), len(lengths))
        last = min(max(first, math.ceil(1.5 * ideal)), len(lengths))

        def time(groups: list[list[int]]) -> int:
            longest = max(sum(lengths[index] for index in group) for group in groups)
            return (len(groups) + self.stages - 1) * (fixed + longest)

        counts = range(first, last + 1, (last - first) // _COUNTS_TRIED + 1)
        return min((self._spread(lengths, count) for count in counts), key=time)

    def _spread(self, lengths: list[int], count: int) -> list[list[int]]:
        """Each example, longest first, joins the shortest group, or a new one if that is full."""
        groups: list[list[int]] = [[] for _ in range(count)]
        shortest = [(0, place) for place in range(count)]
        for index in sorted(range(len(lengths)), key=lambda i: -lengths[i]):
            if shortest and shortest[0][0] + lengths[index] <= self.most_tokens:
                size, place = heappop(shortest)
            else:
                size, place = 0, len(groups)
                groups.append([])
            groups[place].append(index)
            if len(groups[place]) != self.most_examples:
                heappush(shortest, (size + lengths[index], place))
        return groups
