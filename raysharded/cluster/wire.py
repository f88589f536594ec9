"""Messages and errors as bytes. Activations follow their message raw, so no encoder copies them."""

from __future__ import annotations

import struct

import numpy as np
from msgspec.structs import replace

from raysharded import protocol
from raysharded.engine.executor import PipelineDownError
from raysharded.errors import InputError, RayShardedError, StageError
from raysharded.protocol import Failure, SchedulerOutput, StageInput

Message = protocol.Message | RayShardedError


_LENGTH = struct.Struct("<Q")


def encode(number: int, message: Message) -> bytes:
    return b"".join(encode_parts(number, message))


def encode_parts(number: int, message: Message) -> list[bytes | memoryview]:
    activations = []
    if isinstance(message, StageInput) and message.hidden is not None:
        activations, message = [message.hidden.ravel().data], replace(message, hidden=None)
    if isinstance(message, RayShardedError):
        text = str(message).encode(errors="replace").decode()  # It may quote a user's surrogates.
        if isinstance(message, PipelineDownError):
            message = Failure("down", text, message.stage)
        else:
            message = Failure("input" if isinstance(message, InputError) else "stage", text)
    encoded = protocol.encode(number, message)
    return [_LENGTH.pack(len(encoded)), encoded, *activations]


def encode_step(step: SchedulerOutput, stages: int) -> list[bytes]:
    """For each stage. Only the first gets the pixels of images."""
    first = encode(step.number, step)
    later = encode(step.number, replace(step, images=[])) if step.images else first
    return [first, *[later] * (stages - 1)]


def decode(data: bytes | bytearray | memoryview) -> tuple[int, Message]:
    end = _LENGTH.size + _LENGTH.unpack_from(data)[0]
    number, message = protocol.decode(memoryview(data)[_LENGTH.size : end])
    if isinstance(message, StageInput) and end < len(data):
        hidden = np.frombuffer(data, np.uint8, offset=end)
        message.hidden = hidden.reshape(len(message.token_ids), -1)
    if not isinstance(message, Failure):
        return number, message
    if message.kind == "down":
        return number, PipelineDownError(message.text, message.stage)
    return number, (InputError if message.kind == "input" else StageError)(message.text)
