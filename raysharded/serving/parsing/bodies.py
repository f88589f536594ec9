"""What every parser starts from: the JSON object, and the models that are served."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from raysharded.config import Schema
from raysharded.errors import InputError, summary
from raysharded.tokenization.prompts import PromptReader

Json = dict[str, Any]


class Body(Schema):
    """A JSON object, in which null means the same as absent."""

    def __init__(self, /, **values: Any) -> None:
        super().__init__(**{name: value for name, value in values.items() if value is not None})


class NotLoadedError(InputError):
    """Its argument is the name of a model that the parser was not told of."""


@dataclass(frozen=True)
class Models:
    base: str
    readers: Mapping[str, PromptReader]

    def find(self, model: str | None) -> tuple[str | None, PromptReader]:
        """The adapter's name, or None for the base model, and how it is asked."""
        name = self.base if model is None else model
        if name not in self.readers:
            raise NotLoadedError(name[:256])
        return None if name == self.base else name, self.readers[name]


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
