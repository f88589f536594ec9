"""What travels down the pipeline and what comes back. A stage remembers nothing but its KV pool,
so a step says everything that is needed to run it."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from raysharded.kernels.interface import blocks_for


class Penalties(NamedTuple):
    repetition: float
    presence: float
    frequency: float
    history: np.ndarray
    prompt_length: int


class SamplingMetadata(NamedTuple):
    """Choose the token that follows one of the step's sequences."""

    sequence: int
    position: int
    seed: int = 0
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    logprobs: int | None = None
    penalties: Penalties | None = None
    banned: tuple[int, ...] = ()
    bias: dict[int, float] | None = None
    allowed: bytes | None = None
    """A bit per token id, lowest first."""
    forced: int | None = None
    """Take this token whatever the logits say, so as to learn its log-probability."""
    back: int = 0
    """How many of the sequence's tokens in the step come after the one that this follows."""


class Score(NamedTuple):
    """Give the log-probability of a target after each of a sequence's tokens in the step."""

    sequence: int
    targets: list[int]
    alternatives: int


class StepStats(NamedTuple):
    """A stage's account of one step."""

    seconds: float
    memory_bytes: int


@dataclass
class SchedulerOutput:
    """The next tokens of some sequences; those with a single token come first."""

    token_ids: np.ndarray
    """Of all sequences, end to end."""
    spans: np.ndarray
    """Rows, per sequence: position of its first token here, tokens here, length of its prompt."""
    blocks: np.ndarray
    """Block tables, end to end, each just long enough."""
    sampling: list[SamplingMetadata] = field(default_factory=list)
    logits_for: list[int] = field(default_factory=list)
    """Sequences for whose every token the logits are wanted."""
    scores: list[Score] = field(default_factory=list)
    adapters: np.ndarray | None = None
    """Per sequence: its adapter, or 0. None if no sequence has one."""
    hidden: np.ndarray | None = None
    """The previous stage's output, as bytes."""
    stats: tuple[StepStats, ...] = ()
    """Of the stages so far."""
    follows: int = 0
    """Unless 0, the tokens are being drawn this many steps earlier, and `token_ids` are the
    indices of those draws."""

    @classmethod
    def empty(cls) -> SchedulerOutput:
        """Computes nothing; coming back, it shows that every stage is alive."""
        return cls(np.empty(0, np.int32), np.empty((3, 0), np.int32), np.empty(0, np.int32))

    def given(self, drawn: list[int]) -> SchedulerOutput:
        """With the tokens of the step that it follows. `NOT_FINITE` ends a request anyway."""
        token_ids = np.array([max(drawn[draw], 0) for draw in self.token_ids.tolist()], np.int32)
        return replace(self, token_ids=token_ids, follows=0)

    def sampled_rows(self) -> list[int]:
        """Per draw: the token whose logits it takes."""
        ends = self.spans[1].cumsum().tolist()
        return [ends[draw.sequence] - 1 - draw.back for draw in self.sampling]

    def token_by_token(self) -> SchedulerOutput:
        """The same work shaped as a decode step, with each token a sequence of its own."""
        starts, lengths, prompt_lengths = self.spans
        if len(self.token_ids) == len(lengths):
            return self
        owner, ends = np.arange(len(lengths)).repeat(lengths), lengths.cumsum()
        positions = np.arange(len(owner)) + (starts + lengths - ends)[owner]
        sizes = blocks_for(starts + lengths)
        firsts = (sizes.cumsum() - sizes)[owner]
        stops = firsts + blocks_for(positions + 1)
        return replace(
            self,
            spans=np.stack((positions, np.ones_like(positions), prompt_lengths[owner])),
            blocks=np.concatenate([self.blocks[a:b] for a, b in zip(firsts, stops, strict=True)]),
            sampling=[
                draw._replace(sequence=row, back=0)
                for draw, row in zip(self.sampling, self.sampled_rows(), strict=True)
            ],
            adapters=None if self.adapters is None else self.adapters[owner],
        )


@dataclass(frozen=True)
class Logprob:
    """Under the model's own distribution, before penalties, temperature and filters."""

    logprob: float
    top: dict[int, float]


NOT_FINITE = -1
"""In place of a token whose logits held NaN or infinity."""


@dataclass
class ModelOutput:
    tokens: list[int]
    """One per draw."""
    logprobs: dict[int, Logprob]
    """By index of the draw."""
    logits: list[np.ndarray] = field(default_factory=list)
    """One per entry of `logits_for`."""
    scores: list[list[Logprob]] = field(default_factory=list)
    stats: tuple[StepStats, ...] = ()
