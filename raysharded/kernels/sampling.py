"""What the sampler keeps on a device, and what its two implementations are given for a step."""

from __future__ import annotations

from enum import IntEnum
from typing import NamedTuple, Protocol

import numpy as np
from torch import Tensor

from raysharded.config.sampling import MAX_LOGPROBS, MAX_TOKEN_IDS

NOT_FINITE = -1
"""As in the protocol, which kernels cannot import."""

SETTINGS = np.dtype(
    [
        ("seed", "i8"),
        ("temperature", "f4"),  # 0 is greedy.
        ("top_k", "i4"),  # 0 keeps all.
        ("top_p", "f4"),
        ("min_p", "f4"),
        ("repetition", "f4"),
        ("presence", "f4"),
        ("frequency", "f4"),
        ("banned_until", "i4"),
        ("has_entries", "i4"),  # If not, its row of `entries` is never read or written.
        ("has_biases", "i4"),
    ]
)
"""Of one request."""

# The bits of an entry, lowest first: an index into the request's biases (0 for none), two flags,
# and how often the token occurs in the answer.
BANNED = 1 << MAX_TOKEN_IDS.bit_length()
BIAS_MASK = BANNED - 1
IN_PROMPT = 2 * BANNED
COUNT_SHIFT = IN_PROMPT.bit_length()
COUNT_MASK = 2 ** (32 - COUNT_SHIFT) - 1

RECORD_WORDS = 1 + 2 * MAX_LOGPROBS
"""A token's log-probability, those of the likeliest tokens, and their ids."""


class SamplerTables(NamedTuple):
    settings: Tensor
    """[rows, bytes of `SETTINGS`], as int32."""
    entries: Tensor
    """int32 [rows, vocabulary]."""
    biases: Tensor
    """float32 [rows, 1 + MAX_TOKEN_IDS]. The first of each row is 0."""
    last_tokens: Tensor


class Column(IntEnum):
    """Of a step's jobs, one for each row of logits. From `SEQUENCE` on, zeros ask for a token and
    nothing else."""

    ROW = 0
    POSITION = 1
    SEQUENCE = 2
    LENGTH = 3
    """How many jobs the sequence has. 0 commits nothing, and always gives a valid id."""
    DEPTH = 4
    """How many of them come before this one."""
    DRAFT = 5
    """Where `DEPTH` is not 0: the draft token that these logits follow."""
    FORCED = 6
    """One more than the token to take."""
    MASK = 7
    """One more than the index of its mask."""
    RECORD = 8
    """One more than the index of its record of log-probabilities."""
    ALTERNATIVES = 9
    FINISHED = 10
    """The kernels count here how many of the sequence's jobs are done."""


def mask_words(vocab_size: int) -> int:
    return -(-vocab_size // 32)


GROUP_TOKENS, TILE_GROUPS, GROUP_SUMMARIES = 64, 32, 7


class FusedScratch(NamedTuple):
    """The sizes of what the Triton kernels pass to each other."""

    slots: int
    """Rows of logits per launch."""
    tokens: int
    groups: int

    @classmethod
    def of(cls, rows: int, vocab_size: int) -> FusedScratch:
        """With room for a few drafts per row, up to what fills a large GPU."""
        groups = -(-vocab_size // GROUP_TOKENS)
        padded = max(1 << (groups - 1).bit_length(), TILE_GROUPS)
        return cls(slots=min(4 * rows, 256), tokens=groups * GROUP_TOKENS, groups=padded)

    @property
    def nbytes(self) -> int:
        return 4 * self.slots * (self.tokens + (GROUP_SUMMARIES + 1) * self.groups)


class SamplerKernels(Protocol):
    def sample(self, logits: Tensor, jobs: np.ndarray, inputs: Tensor, outputs: Tensor) -> None:
        """`inputs` holds `jobs` and then the masks. Into `outputs` go each job's token, each
        sequence's number of accepted drafts, and the records. Both are flat and int32."""

    def draft(self, logits: Tensor, jobs: Tensor) -> Tensor: ...
