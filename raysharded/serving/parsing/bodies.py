"""What every parser starts from: the JSON object, and the models that are served."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass

from raysharded.chat.messages import Json
from raysharded.errors import InputError, summary
from raysharded.tokenization.prompts import PromptReader


class NotLoadedError(InputError):
    """Its argument is the name of a model that the parser was not told of."""


@dataclass(frozen=True)
class Models:
    names: tuple[str, ...]
    """The base model's."""
    readers: Mapping[str, PromptReader]

    @property
    def base(self) -> str:
        return self.names[0]

    def find(self, model: str | None) -> tuple[str | None, PromptReader]:
        """The adapter's name, or None for the base model, and how it is asked."""
        name = self.base if model is None else model
        if name not in self.readers:
            raise NotLoadedError(name[:256])
        return None if name in self.names else name, self.readers[name]


def parse_object(text: bytes, what: str = "The body") -> Json:
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{what} is not valid JSON: {summary(error)}.") from None
    if not isinstance(content, dict):
        raise InputError(f"{what} must be a JSON object.")
    return content


def parse_fields(body: bytes) -> Json:
    return {name: value for name, value in parse_object(body).items() if value is not None}
