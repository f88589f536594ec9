"""The messages between the engine and the stages, and their one encoding on every route.

Whatever a stage holds is a cache of the coordinator's tokens, so recovery is a replay.
"""

from __future__ import annotations

import struct
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec
import numpy as np
from msgspec.structs import replace


class SamplingParams(NamedTuple):
    seed: int = 0
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    logprobs: int | None = None
    """How many alternatives to report with each token's log-probability."""
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    bias: dict[int, float] | None = None
    banned: tuple[int, ...] = ()
    banned_until: int = 0
    """The first position at which a `banned` token may stand."""


class NewRequest(NamedTuple):
    """A request that takes a row. After a preemption it comes again, with its answer so far."""

    row: int
    tokens: np.ndarray
    prompt_length: int
    adapter: int = 0
    sampling: SamplingParams | None = None
    """None if it only wants logits or scores."""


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


class ImageChunk(NamedTuple):
    """Those of an image's tokens that are in the step."""

    row: int
    """Of the first, in the step."""
    offset: int
    """Of the first, in the image."""
    length: int
    height: int
    width: int
    digest: bytes
    pixels: bytes
    """They come with every chunk, so the coordinator need not know what the stage has kept."""


class StepStats(NamedTuple):
    """What one step cost one stage."""

    seconds: float
    memory_bytes: int


@dataclass(frozen=True)
class Logprob:
    """Under the model's own distribution, before penalties, temperature and filters."""

    logprob: float
    top: dict[int, float]


NOT_FINITE = -1
"""In place of a token whose logits held NaN or infinity."""


class _Message(msgspec.Struct, tag=True, array_like=True):
    pass


class SchedulerOutput(_Message):
    """The next tokens of some sequences; those with a single token come first."""

    token_ids: np.ndarray
    """Of all sequences, end to end."""
    spans: np.ndarray
    """Rows, per sequence: position of its first token here, tokens here, length of its prompt."""
    blocks: np.ndarray | None = None
    """Block tables of the full pool, end to end, each just long enough."""
    window_blocks: np.ndarray | None = None
    """The same for the window pool. Each table starts at the first block that its tokens see."""
    rows: list[int] = []
    """Per sequence: its row in each stage's `RequestTable`, the same for as long as it runs."""
    state_copies: list[tuple[int, int]] = []
    """Recurrent states to copy from row to row, in this order, before anything else."""
    freed: list[int] = []
    """Rows whose requests have ended or were preempted. They are cleared after the copies."""
    sampling: list[SamplingMetadata] = []
    logits_for: list[int] = []
    """Sequences for whose every token the logits are wanted."""
    scores: list[Score] = []
    adapters: np.ndarray | None = None
    """Per sequence: its adapter, or 0. None if no sequence has one."""
    preceding: np.ndarray | None = None
    """Per sequence: the last few tokens before these, or -1, if the model reads them."""
    images: list[ImageChunk] = []
    """Only for the first stage."""
    last_visible: np.ndarray | None = None
    """Per token, in a step with a bidirectional image: the last position that it attends to."""
    position_shifts: np.ndarray | None = None
    """Per sequence, under M-RoPE: what the images before these tokens add to their positions."""
    grid_positions: np.ndarray | None = None
    """In their place, in a step with an image's tokens. Per token: its time, row and column, and
    then those of the token that is the model's `rope_lookback` before it."""
    hidden: np.ndarray | None = None
    """The previous stage's output, as bytes."""
    stats: tuple[StepStats, ...] = ()
    """Of the stages so far."""
    follows: int = 0
    """Unless 0, the tokens are being sampled this many steps earlier, and `token_ids` are indices
    into that step's `sampling`."""

    @classmethod
    def empty(cls) -> SchedulerOutput:
        """Computes nothing; coming back, it shows that every stage is alive."""
        return cls(np.empty(0, np.int32), np.empty((3, 0), np.int32))

    def given(self, sampled: list[int]) -> SchedulerOutput:
        """With the tokens of the step that it follows. `NOT_FINITE` ends a request anyway."""
        token_ids = np.array([max(sampled[i], 0) for i in self.token_ids.tolist()], np.int32)
        return replace(self, token_ids=token_ids, follows=0)

    def num_drafts(self) -> list[int]:
        """Per sequence: how many of its last tokens are draft tokens."""
        counts = [0] * self.spans.shape[1]
        for each in self.sampling:
            counts[each.sequence] = max(counts[each.sequence], each.back)
        return counts

    def sampled_rows(self) -> list[int]:
        """Per entry of `sampling`: the token whose logits it takes."""
        ends = self.spans[1].cumsum().tolist()
        return [ends[each.sequence] - 1 - each.back for each in self.sampling]


class ModelOutput(_Message):
    tokens: list[int]
    """One per entry of `sampling`."""
    logprobs: dict[int, Logprob]
    """By index into `sampling`."""
    logits: list[np.ndarray] = []
    """One per entry of `logits_for`."""
    scores: list[list[Logprob]] = []
    stats: tuple[StepStats, ...] = ()


class SampledTokens(_Message):
    """From the last stage to the first: a step's tokens, or none if it failed."""

    tokens: list[int]


class Failure(_Message):
    """An error, which passes down the stages in place of its step."""

    kind: str
    text: str
    stage: int | None = None


class Ping(_Message):
    """A stage returns it to the coordinator."""


class Echo(_Message):
    """It goes round the stages, and from the last to the first as a ping."""

    ballast: bytes


class Closed(_Message):
    """The executor has been given up."""


Message = SchedulerOutput | ModelOutput | SampledTokens | Failure | Ping | Echo | Closed

_DTYPES = [np.dtype(each) for each in (np.int32, np.uint8, np.float32, np.int64)]
# The number of dimensions, the first and the last. No array has more than two.
_ARRAY_HEADER = struct.Struct("<QQQ")


def _encode_array(array: np.ndarray) -> msgspec.msgpack.Ext:
    header = _ARRAY_HEADER.pack(array.ndim, array.shape[0], array.shape[-1])
    return msgspec.msgpack.Ext(_DTYPES.index(array.dtype), header + array.tobytes())


def _decode_array(code: int, data: memoryview) -> np.ndarray:
    ndim, *shape = _ARRAY_HEADER.unpack_from(data)
    return np.frombuffer(data, _DTYPES[code], offset=_ARRAY_HEADER.size).reshape(shape[:ndim])


_DECODER: Any = msgspec.msgpack.Decoder(tuple[int, Message], ext_hook=_decode_array)


def encode(number: int, message: Message) -> bytes:
    """`number` is the step's. Both ends run the same release."""
    return msgspec.msgpack.encode((number, message), enc_hook=_encode_array)


def decode(data: bytes) -> tuple[int, Message]:
    return _DECODER.decode(data)
