"""The messages between the engine and the stages, and their one encoding on every route.

A step goes to every stage at once, and carries only what has changed. Whatever a stage holds is a
cache of the coordinator's tokens, so recovery is a replay.
"""

from __future__ import annotations

import struct
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec
import numpy as np

POLICY = -1
"""The number of the adapter that is being trained, for its run's rollouts."""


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


class NewBlocks(NamedTuple):
    """Entries of a row's block table."""

    windowed: bool
    """Whether it is the table of the window pool."""
    row: int
    first: int
    blocks: list[int]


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


class ExpertCacheStats(NamedTuple):
    hits: int = 0
    misses: int = 0
    """Like hits, they count each layer's distinct experts, unless the step streams all of them."""
    fetched_bytes: int = 0


class StepStats(NamedTuple):
    """What one step cost one stage."""

    seconds: float
    memory_bytes: int
    experts: ExpertCacheStats | None = None
    """If the stage offloads any: what has been added since its last report."""


@dataclass(frozen=True)
class Logprob:
    """Under the model's own distribution, before penalties, temperature and filters."""

    logprob: float
    top: dict[int, float]


NOT_FINITE = -1
"""In place of a token whose logits held NaN or infinity."""


class _Message(msgspec.Struct, tag=True, array_like=True):
    pass


Masks = dict[int, list[bytes | None]]
"""By sequence: a bit for each token id that may be sampled, lowest first. There is a mask for its
next token, and one after each draft that the grammar allows. None repeats its last first mask."""


class SchedulerOutput(_Message):
    """The next tokens of some sequences: decodes first, then other single tokens, then the rest.

    A decode may be scheduled before the step that samples its token has ended. Its start and its
    length are upper bounds, which the first stage makes exact.
    """

    spans: np.ndarray
    """[3, sequences]: each one's row, the position of its first token here, and its tokens here."""
    number: int = 0
    """The other messages of the step carry it too."""
    num_decodes: int = 0
    sampled: list[int] = []
    """The sequences after whose tokens a new one is sampled."""
    max_drafts: int = 0
    """How many draft tokens the last stage may then propose for each."""
    fixes_drafts: bool = False
    """Whether a drafter must propose that many, however few are accepted."""
    state_copies: list[tuple[int, int]] = []
    """Recurrent states to copy from row to row, in this order, before anything else."""
    freed: list[int] = []
    """Rows whose requests have ended or were preempted. They are cleared after the copies."""
    new: list[NewRequest] = []
    new_blocks: list[NewBlocks] = []
    forced: dict[int, dict[int, int]] = {}
    """By sequence and position: tokens to take whatever the logits say."""
    masks: Masks = {}
    awaits_masks: bool = False
    """Whether the sampler must wait for `LateMasks` too."""
    logits_for: list[int] = []
    """Sequences for whose every token the logits are wanted."""
    scores: list[Score] = []
    images: list[ImageChunk] = []
    """Only for the first stage."""
    last_visible: np.ndarray | None = None
    """Per token, in a step with a bidirectional image: the last position that it attends to."""
    position_shifts: np.ndarray | None = None
    """Per sequence, under M-RoPE: what the images before these tokens add to their positions."""
    grid_positions: np.ndarray | None = None
    """In their place, in a step with an image's tokens. Per token: its time, row and column, and
    then those of the token that is the model's `rope_lookback` before it."""

    @classmethod
    def empty(cls) -> SchedulerOutput:
        """Computes nothing; coming back, it shows that every stage is alive."""
        return cls(np.empty((3, 0), np.int32))

    @property
    def is_empty(self) -> bool:
        return not self.spans.size


class LateMasks(_Message):
    """For the last stage: those of a step that was scheduled before its tokens were known."""

    masks: Masks


class StageInput(_Message):
    """What the first stage has made of a step, with the output of the stage before this one."""

    token_ids: np.ndarray
    """Of all sequences, end to end."""
    spans: np.ndarray
    """[3, sequences]: the exact starts and lengths, and how many of the last tokens are drafts."""
    preceding: np.ndarray | None = None
    """Per sequence: the last few tokens before these, or -1, if the model reads them."""
    hidden: np.ndarray | None = None
    """As bytes."""
    stats: tuple[StepStats, ...] = ()
    """Of the stages so far."""


class ModelOutput(_Message):
    tokens: list[list[int]] = []
    """For each of `sampled`: its accepted drafts, and one token more."""
    drafts: dict[int, list[int]] = {}
    """By index into `sampled`: the proposals for its next step."""
    logprobs: dict[int, list[Logprob]] = {}
    """By index into `sampled`."""
    num_checked_drafts: int = 0
    logits: list[np.ndarray] = []
    """One per entry of `logits_for`."""
    scores: list[list[Logprob]] = []
    stats: tuple[StepStats, ...] = ()


class Feedback(_Message):
    """From the last stage to the first: a step's new tokens, or none if it failed."""

    tokens: list[list[int]] = []
    drafts: dict[int, list[int]] = {}

    @classmethod
    def of(cls, output: object) -> Feedback:
        return cls(output.tokens, output.drafts) if isinstance(output, ModelOutput) else cls()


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


StepMessage = SchedulerOutput | LateMasks | StageInput | Feedback
Message = StepMessage | ModelOutput | Failure | Ping | Echo | Closed

_DTYPES = [np.dtype(each) for each in (np.int32, np.uint8, np.float32, np.int64)]
# The number of dimensions, the first and the last. No array has more than two.
_ARRAY_HEADER = struct.Struct("<QQQ")


def _encode_array(array: np.ndarray) -> msgspec.msgpack.Ext:
    header = _ARRAY_HEADER.pack(array.ndim, array.shape[0], array.shape[-1])
    data = header + np.ascontiguousarray(array).data
    return msgspec.msgpack.Ext(_DTYPES.index(array.dtype), data)


def _decode_array(code: int, data: memoryview) -> np.ndarray:
    ndim, *shape = _ARRAY_HEADER.unpack_from(data)
    return np.frombuffer(data, _DTYPES[code], offset=_ARRAY_HEADER.size).reshape(shape[:ndim])


_DECODER: Any = msgspec.msgpack.Decoder(tuple[int, Message], ext_hook=_decode_array)


def encode(number: int, message: Message) -> bytes:
    """`number` is the step's. Both ends run the same release."""
    return msgspec.msgpack.encode((number, message), enc_hook=_encode_array)


def decode(data: bytes | bytearray | memoryview) -> tuple[int, Message]:
    return _DECODER.decode(data)
