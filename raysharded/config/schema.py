"""What all settings share: field types, and errors that read as one short message."""

from __future__ import annotations

import math
import os
import re
from functools import cache
from itertools import takewhile
from pathlib import Path
from typing import Annotated, Any, NamedTuple, get_args

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    TypeAdapter,
    ValidationError,
)
from pydantic.fields import FieldInfo

from raysharded.errors import SettingError

GIB = 2**30


class _Size(ByteSize):
    # pydantic's own pattern passes over whatever follows the unit.
    byte_string_re = re.compile(r"(\d+\.?\d*|\.\d+)\s*([a-z]+)$")


_BYTES = TypeAdapter(_Size)


def _to_gib(value: Any) -> Any:
    """A bare number is GiB."""
    if not isinstance(value, str) or not value.strip()[-1:].isalpha():
        return value
    try:
        # Written as `10G` or `10Gi`, a unit is read as if it ended in B.
        return _BYTES.validate_python(value.strip().lower().removesuffix("b") + "b") / GIB
    except ValidationError:
        raise ValueError(f"{value!r} is not a size; write it like 10, 9.5GiB or 3500MiB") from None


def _to_tokens(value: Any) -> Any:
    """`k` is 1,024 tokens and `m` is 1,024 k, in either case."""
    if not isinstance(value, str) or not re.search(r"[^\W\d_]", value):
        return value
    if not (match := re.fullmatch(r"([0-9]{1,9})([km])", value.strip().lower())):
        raise ValueError(f"{value[:40]!r} is not a number of tokens; write it like 4096, 32k or 1m")
    return int(match[1]) * (2**10 if match[2] == "k" else 2**20)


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
GibibytesOrZero = Annotated[float, Field(ge=0, le=2**20), BeforeValidator(_to_gib)]
Location = Annotated[str, Field(min_length=1), BeforeValidator(_to_text)]
Count = Annotated[int, Field(ge=1)]
ContextLength = Annotated[int, Field(ge=2), BeforeValidator(_to_tokens)]


def existing_path(name: str | os.PathLike[str], beside: Path | None = None) -> Path | None:
    """The absolute path, or None for a name that is absent or could be no path at all."""
    try:
        path = (beside or Path()) / Path(name).expanduser()
        return path.absolute() if path.exists() else None
    except (OSError, RuntimeError, ValueError):
        return None


class _Field(NamedTuple):
    is_switch: bool
    most_items: float


@cache
def _fields(schema: type[BaseModel]) -> dict[str, _Field]:
    def describe(field: FieldInfo) -> _Field:
        lengths = (each.max_length for each in field.metadata if hasattr(each, "max_length"))
        is_switch = bool in (field.annotation, *get_args(field.annotation))
        return _Field(is_switch, min(lengths, default=math.inf))

    return {field.alias or name: describe(field) for name, field in schema.model_fields.items()}


class Schema(BaseModel):
    """Immutable settings whose validation errors read as one short message."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    def __init__(self, /, **values: Any) -> None:
        fields = _fields(type(self))
        # Before pydantic, which would describe each of a million faults.
        for name, value in values.items():
            if (known := fields.get(name)) is None:
                if self.model_config["extra"] == "forbid":
                    raise setting_error(name[:80], f"{name[:80]!r} is not a known setting")
            # YAML reads `yes` as True, which would pass for the number 1.
            elif isinstance(value, bool) and not known.is_switch:
                raise setting_error(name, f"{name}: takes a value, not {value}")
            elif isinstance(value, list | tuple | dict) and len(value) > known.most_items:
                limit = f"should have at most {known.most_items} items"
                raise setting_error(name, f"{name}: {limit}, not {len(value)}")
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
    if problem["type"] == "missing":
        return f"{name} is required"
    if isinstance(problem.get("ctx", {}).get("error"), SettingError):  # In a list's entry.
        name += "".join(f"[{i}]" for i in takewhile(lambda i: type(i) is int, problem["loc"][1:]))
    if problem["type"] == "value_error":
        return f"{name}: {message}"
    return f"{name}: {message[0].lower()}{message[1:]} (got {repr(problem['input'])[:60]})"
