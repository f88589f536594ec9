"""A chat as a Python program gives it: in OpenAI's format, but images may be local."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from os import PathLike
from typing import Any

from PIL import Image as pil

from raysharded.chat import images
from raysharded.chat.messages import ChatRequest, Image
from raysharded.chat.openai_format import Conversation
from raysharded.config import setting_error


def read_request(messages: Sequence[Mapping[str, Any]], options: Mapping[str, Any]) -> ChatRequest:
    for name in options.keys() - Conversation.model_fields.keys():
        raise setting_error(name, f"{name!r} is not an option of a chat. Is it one of Sampling?")
    if not isinstance(messages, list | tuple) or not all(isinstance(m, Mapping) for m in messages):
        raise setting_error("messages", "Give one conversation, as a list of messages.")
    return Conversation(messages=list(map(_with_images_read, messages)), **options).read()


def _with_images_read(message: Mapping[str, Any]) -> dict[str, Any]:
    content = message.get("content")
    parts = list(map(_read_image, content)) if isinstance(content, list | tuple) else content
    return {**message, "content": parts}


def _read_image(part: Any) -> Any:
    match part:
        case {"type": "image", "image": bytes(data)}:
            return Image(data)
        case {"type": "image", "image": pil.Image() as image}:
            return images.from_pil(image)
        case {"type": "image", "image": str() | PathLike() as path}:
            return images.from_file(path)
    return part
