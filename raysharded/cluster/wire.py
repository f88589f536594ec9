"""What goes over a link, as MessagePack. Both ends run the same release."""

from __future__ import annotations

from typing import Any, NamedTuple

import msgpack
import numpy as np

from raysharded.engine.executor import PipelineDownError
from raysharded.errors import InputError, RayShardedError, StageError
from raysharded.protocol import (
    Logprob,
    ModelOutput,
    Penalties,
    SamplingMetadata,
    SchedulerOutput,
    StepStats,
)


class SampledTokens(NamedTuple):
    """From the last stage to the first: a step's tokens, or none if it failed."""

    tokens: list[int]


class Ping(NamedTuple):
    """A stage returns it to the coordinator."""


class Echo(NamedTuple):
    """It goes round the stages, and from the last to the first as a ping."""

    ballast: bytes


class Closed(NamedTuple):
    """The pipeline has been given up."""


Message = SchedulerOutput | ModelOutput | RayShardedError | SampledTokens | Ping | Echo | Closed

_PLAIN = {kind.__name__: kind for kind in (SampledTokens, Ping, Echo, Closed)}


def fits(step: SchedulerOutput) -> bool:
    """Whether it and its result can be encoded."""
    return not (step.logits_for or step.scores)


def encode(number: int, message: Message) -> bytes:
    fields: tuple[Any, ...]
    if isinstance(message, SchedulerOutput):
        s = message
        arrays = (s.token_ids, s.spans, s.blocks, s.adapters)
        hidden = None if s.hidden is None else s.hidden.tobytes()
        fields = ("Step", arrays, hidden, s.sampling, s.stats, s.follows)
    elif isinstance(message, ModelOutput):
        logprobs = {draw: (entry.logprob, entry.top) for draw, entry in message.logprobs.items()}
        fields = ("StepResult", message.tokens, logprobs, message.stats)
    elif isinstance(message, PipelineDownError):
        fields = ("PipelineDownError", str(message), message.stage)
    elif isinstance(message, RayShardedError):
        fields = ("InputError" if isinstance(message, InputError) else "StageError", str(message))
    else:
        fields = (type(message).__name__, *message)
    return msgpack.packb((number, *fields), default=_int32_bytes, unicode_errors="replace")


def decode(data: bytes) -> tuple[int, Message]:
    number, kind, *fields = msgpack.unpackb(data, strict_map_key=False)
    if kind == "Step":
        return number, _step(*fields)
    if kind == "StepResult":
        tokens, logprobs, stats = fields
        entries = {draw: Logprob(*entry) for draw, entry in logprobs.items()}
        return number, ModelOutput(tokens, entries, stats=_stats(stats))
    errors = {error.__name__: error for error in (PipelineDownError, InputError, StageError)}
    return number, (errors.get(kind) or _PLAIN[kind])(*fields)


def _step(
    arrays: list[Any], hidden: bytes | None, sampling: list[Any], stats: list[Any], follows: int
) -> SchedulerOutput:
    token_ids, spans, blocks = map(_int32_array, arrays[:3])
    step = SchedulerOutput(
        token_ids, spans.reshape(3, -1), blocks, [_draw(each) for each in sampling]
    )
    step.stats, step.follows = _stats(stats), follows
    if arrays[3] is not None:
        step.adapters = _int32_array(arrays[3])
    if hidden is not None:
        step.hidden = np.frombuffer(hidden, np.uint8).reshape(len(token_ids), -1)
    return step


def _draw(fields: list[Any]) -> SamplingMetadata:
    draw = SamplingMetadata(*fields)
    if draw.penalties is None:
        return draw
    penalties = Penalties(*draw.penalties)
    return draw._replace(penalties=penalties._replace(history=_int32_array(penalties.history)))


def _stats(fields: list[Any]) -> tuple[StepStats, ...]:
    return tuple(map(StepStats._make, fields))


def _int32_bytes(array: np.ndarray) -> bytes:
    return array.astype(np.int32, copy=False).tobytes()


def _int32_array(data: Any) -> np.ndarray:
    return np.frombuffer(data, np.int32)
