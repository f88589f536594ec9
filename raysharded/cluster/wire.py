"""Errors as messages, so that they travel in the protocol's encoding too."""

from __future__ import annotations

from msgspec.structs import replace

from raysharded import protocol
from raysharded.engine.executor import PipelineDownError
from raysharded.errors import InputError, RayShardedError, StageError
from raysharded.protocol import Failure, SchedulerOutput

Message = protocol.Message | RayShardedError


def encode(number: int, message: Message) -> bytes:
    if isinstance(message, RayShardedError):
        text = str(message).encode(errors="replace").decode()  # It may quote a user's surrogates.
        if isinstance(message, PipelineDownError):
            message = Failure("down", text, message.stage)
        else:
            message = Failure("input" if isinstance(message, InputError) else "stage", text)
    return protocol.encode(number, message)


def encode_step(step: SchedulerOutput, stages: int) -> list[bytes]:
    """For each stage. Only the first gets the pixels of images."""
    first = encode(step.number, step)
    later = encode(step.number, replace(step, images=[])) if step.images else first
    return [first, *[later] * (stages - 1)]


def decode(data: bytes | bytearray | memoryview) -> tuple[int, Message]:
    number, message = protocol.decode(data)
    if not isinstance(message, Failure):
        return number, message
    if message.kind == "down":
        return number, PipelineDownError(message.text, message.stage)
    return number, (InputError if message.kind == "input" else StageError)(message.text)
