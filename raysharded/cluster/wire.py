"""What goes over a link, as MessagePack. Both ends run the same release."""

from __future__ import annotations

from typing import Any, NamedTuple

import msgpack
import numpy as np

from raysharded.engine.pipeline import PipelineDownError
from raysharded.errors import InputError, RayShardedError, StageError
from raysharded.stage.messages import Draw, Effort, Logprob, Penalties, Step, StepResult


class Drawn(NamedTuple):
    """From the last stage to the first: a step's tokens, or none if it failed."""

    tokens: list[int]


class Ping(NamedTuple):
    """A stage returns it to the coordinator."""


class Echo(NamedTuple):
    """It goes round the stages, and from the last to the first as a ping."""

    ballast: bytes


class Closed(NamedTuple):
    """The pipeline has been given up."""


Message = Step | StepResult | RayShardedError | Drawn | Ping | Echo | Closed

_PLAIN = {kind.__name__: kind for kind in (Drawn, Ping, Echo, Closed)}


def fits(step: Step) -> bool:
    """Whether it and its result can be encoded."""
    return not (step.logits_for or step.scores)


def encode(number: int, message: Message) -> bytes:
    fields: tuple[Any, ...]
    if isinstance(message, Step):
        s = message
        arrays = (s.token_ids, s.spans, s.blocks, s.adapters)
        hidden = None if s.hidden is None else s.hidden.tobytes()
        fields = ("Step", arrays, hidden, s.draws, s.efforts, s.follows)
    elif isinstance(message, StepResult):
        logprobs = {draw: (entry.logprob, entry.top) for draw, entry in message.logprobs.items()}
        fields = ("StepResult", message.tokens, logprobs, message.efforts)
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
        tokens, logprobs, efforts = fields
        entries = {draw: Logprob(*entry) for draw, entry in logprobs.items()}
        return number, StepResult(tokens, entries, efforts=_efforts(efforts))
    errors = {error.__name__: error for error in (PipelineDownError, InputError, StageError)}
    return number, (errors.get(kind) or _PLAIN[kind])(*fields)


def _step(
    arrays: list[Any], hidden: bytes | None, draws: list[Any], efforts: list[Any], follows: int
) -> Step:
    token_ids, spans, blocks = map(_int32_array, arrays[:3])
    step = Step(token_ids, spans.reshape(3, -1), blocks, [_draw(each) for each in draws])
    step.efforts, step.follows = _efforts(efforts), follows
    if arrays[3] is not None:
        step.adapters = _int32_array(arrays[3])
    if hidden is not None:
        step.hidden = np.frombuffer(hidden, np.uint8).reshape(len(token_ids), -1)
    return step


def _draw(fields: list[Any]) -> Draw:
    draw = Draw(*fields)
    if draw.penalties is None:
        return draw
    penalties = Penalties(*draw.penalties)
    return draw._replace(penalties=penalties._replace(history=_int32_array(penalties.history)))


def _efforts(fields: list[Any]) -> tuple[Effort, ...]:
    return tuple(map(Effort._make, fields))


def _int32_bytes(array: np.ndarray) -> bytes:
    return array.astype(np.int32, copy=False).tobytes()


def _int32_array(data: Any) -> np.ndarray:
    return np.frombuffer(data, np.int32)
