"""What all settings share: field types, and errors that read as one short message."""

from __future__ import annotations

import os
import re
from itertools import takewhile
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from raysharded.errors import SettingError

GIB = 2**30

_SIZE = re.compile(r"(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(i?)b?|(b))?", re.IGNORECASE)


def _to_gib(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    match = _SIZE.fullmatch(value.strip())
    if match is None:
        raise ValueError(f"{value!r} is not a size; write it like 10, 9.5GiB or 3500MiB")
    number, prefix, binary, plain_bytes = match.groups()
    if prefix:
        return (
            float(number) * (1024 if binary else 1000) ** ("kmgt".index(prefix.lower()) + 1) / GIB
        )
    return float(number) / GIB if plain_bytes else float(number)


def _to_text(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _check_adapter_name(name: str) -> str:
    if not (0 < len(name) <= 200 and name.isprintable()):
        raise ValueError(f"{name[:40]!r} is not a name of 1 to 200 printable characters")
    return name


def to_adapters(value: Any, beside: Path | None = None) -> Any:
    """From `DIR` or `NAME=DIR`, or a list of those. A bare folder gives its own name."""
    if isinstance(value, str | os.PathLike):
        value = [value]
    if not isinstance(value, list | tuple):
        return value
    adapters: dict[str, str] = {}
    for item in map(str, value):
        name, separator, where = item.partition("=")
        if not separator or "/" in name or existing_path(item, beside):
            name, where = Path(os.path.normpath(existing_path(item, beside) or item)).name, item
        if adapters.setdefault(name, where) != where:
            raise ValueError(f"two adapters are called {name!r}; name them as NAME=DIR")
    return adapters


AdapterName = Annotated[str, AfterValidator(_check_adapter_name)]
Gibibytes = Annotated[float, Field(gt=0, le=2**20), BeforeValidator(_to_gib)]
Location = Annotated[str, Field(min_length=1), BeforeValidator(_to_text)]
Count = Annotated[int, Field(ge=1)]


def existing_path(name: str | os.PathLike[str], beside: Path | None = None) -> Path | None:
    """The absolute path, or None for a name that is absent or could be no path at all."""
    try:
        path = (beside or Path()) / Path(name).expanduser()
        return path.absolute() if path.exists() else None
    except (OSError, RuntimeError, ValueError):
        return None


class Schema(BaseModel):
    """Immutable settings whose validation errors read as one short message."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    def __init__(self, /, **values: Any) -> None:
        for name, field in type(self).model_fields.items():
            # YAML reads `yes` as True, which would pass for the number 1.
            if isinstance(values.get(name), bool) and field.annotation is not bool:
                raise setting_error(name, f"{name}: takes a value, not {values[name]}")
        try:
            super().__init__(**values)
        except ValidationError as error:
            problems = error.errors()[:3]
            first = next((str(part)[:80] for part in problems[0]["loc"]), None)
            raise setting_error(first, "; ".join(map(_describe, problems))) from None


def setting_error(name: str | None, message: str) -> SettingError:
    error = SettingError(message)
    error.setting = name
    return error


def _describe(problem: Any) -> str:
    message = problem["msg"].removeprefix("Value error, ")
    if not problem["loc"]:
        return message
    name = str(problem["loc"][0])[:80]
    if problem["type"] == "extra_forbidden":
        return f"{name!r} is not a known setting"
    if problem["type"] == "missing":
        return f"{name} is required"
    if isinstance(problem.get("ctx", {}).get("error"), SettingError):  # In a list's entry.
        name += "".join(f"[{i}]" for i in takewhile(lambda i: type(i) is int, problem["loc"][1:]))
    if problem["type"] == "value_error":
        return f"{name}: {message}"
    return f"{name}: {message[0].lower()}{message[1:]} (got {repr(problem['input'])[:60]})"
