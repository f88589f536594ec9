"""The bases of the JSON objects that clients send."""

from __future__ import annotations

from itertools import islice
from typing import Any, ClassVar

from pydantic import ConfigDict

from raysharded.config.schema import Schema

_MOST_NOTED = 32
_unknown: set[str] = set()


class Body(Schema):
    """A JSON object, in which null means the same as absent."""

    def __init__(self, /, **values: Any) -> None:
        super().__init__(**{name: value for name, value in values.items() if value is not None})


class EchoedBody(Body):
    """Clients send earlier answers back with whatever their libraries added to them."""

    model_config = ConfigDict(extra="ignore")


class OpenBody(EchoedBody):
    """Clients add fields faster than servers learn them, so an unknown one is only noted."""

    without_effect: ClassVar[frozenset[str]] = frozenset()
    """Known fields that cannot change the answer."""

    def __init__(self, /, **values: Any) -> None:
        known = {field.alias or name for name, field in type(self).model_fields.items()}
        names = values.keys() - known - self.without_effect
        _unknown.update(name[:80] for name in islice(names, _MOST_NOTED - len(_unknown)))
        super().__init__(**values)


def take_unknown_fields() -> list[str]:
    """Those that this process has met since the last call."""
    names = sorted(_unknown)
    _unknown.clear()
    return names
