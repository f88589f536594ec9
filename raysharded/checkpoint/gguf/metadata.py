"""An architecture's keys in a GGUF header, each checked as it is read."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from raysharded.checkpoint.gguf.header import Header
from raysharded.errors import InputError

_LARGEST_SIZE = 2**20


class Metadata:
    """Keys are given without the architecture's name. One without a default is required."""

    def __init__(self, header: Header, architecture: str) -> None:
        self._header, self._prefix = header, f"{architecture}."

    def __contains__(self, key: str) -> bool:
        return self._prefix + key in self._header.metadata

    def size(
        self, key: str, default: int | None = None, *, least: int = 1, most: int = _LARGEST_SIZE
    ) -> int:
        """An array with one value for all layers counts as that value."""
        value = self._get(key, default)
        if isinstance(value, list) and value and value.count(value[0]) == len(value):
            value = value[0]
        if type(value) is not int or not least <= value <= most:
            raise self.refusal(key, f"a whole number from {least} to {most:,} is needed")
        return value

    def sizes(self, key: str, count: int, *, most: int = _LARGEST_SIZE) -> list[int]:
        """The first `count` of an array, where a single value stands for all."""
        value = self._get(key, None)
        values = value[:count] if isinstance(value, list) else [value] * count
        if len(values) < count or not all(isinstance(x, int) and 0 <= x <= most for x in values):
            raise self.refusal(key, f"{count} whole numbers up to {most:,} are needed")
        return values

    def number(self, key: str, default: float | None = None) -> float:
        def is_valid(value: Any) -> bool:
            return type(value) in (int, float) and 0 <= value < math.inf

        return float(self._checked(key, default, is_valid, "a finite number, 0 or more,"))

    def flag(self, key: str, default: bool) -> bool:
        return bool(self._checked(key, default, lambda x: x in (0, 1), "true or false"))

    def choice(self, key: str, *supported: Any) -> Any:
        """The first is the default."""
        names = " or ".join(map(repr, supported))
        return self._checked(key, supported[0], supported.__contains__, names)

    def is_array(self, key: str) -> bool:
        return isinstance(self._header.metadata.get(self._prefix + key), list)

    def refusal(self, key: str, why: str) -> InputError:
        value = self._header.metadata.get(self._prefix + key)
        value = value[:8] if isinstance(value, list) else value
        found = f"{value!r:.80}" if key in self else "absent"
        return InputError(
            f"{self._header.path} cannot be run: {self._prefix}{key} is {found}, but {why}."
        )

    def _checked(self, key: str, default: Any, is_valid: Callable[[Any], bool], what: str) -> Any:
        if not is_valid(value := self._get(key, default)):
            raise self.refusal(key, f"{what} is needed")
        return value

    def _get(self, key: str, default: Any) -> Any:
        return self._header.metadata.get(self._prefix + key, default)
