"""The start of a GGUF file: its metadata and its table of tensors.

The `gguf` package's reader takes seconds over a vocabulary, trusts the counts that a file claims,
and needs the whole file on disk.
"""

from __future__ import annotations

import struct
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from math import prod
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from gguf import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT, GGUFValueType

from raysharded.checkpoint.formats.ggml import BLOCKS
from raysharded.checkpoint.locate import check_file
from raysharded.errors import InputError, summary

T = TypeVar("T")
ReadSpan = Callable[[range], bytes]

MAGIC = b"GGUF"
_VERSIONS = (2, 3)
# Gemma 4 has the largest vocabulary so far: 1.3 million values in 16 MB.
_MOST_BYTES = 2**27
_MOST_VALUES = 2**22
_MOST_NAMES = 2**16
_MOST_DIMENSIONS = 4
_FIRST_READ = 2**18
_LENGTH = struct.Struct("<Q")
_CODES = {
    GGUFValueType[name]: code
    for name, code in {
        **{"UINT8": "B", "UINT16": "H", "UINT32": "I", "UINT64": "Q", "BOOL": "?"},
        **{"INT8": "b", "INT16": "h", "INT32": "i", "INT64": "q", "FLOAT32": "f", "FLOAT64": "d"},
    }.items()
}
_TYPE_NAMES = {kind.value: kind.name for kind in GGML_QUANT_SIZES}


class TensorInfo(NamedTuple):
    file: str
    """Relative to the folder or repository."""
    type: str
    """As `Q4_K`. One that the `gguf` package does not know is as `type 137`."""
    shape: tuple[int, ...]
    """In values, outermost first."""
    offset: int
    """In bytes, from the start of the file."""

    @property
    def nbytes(self) -> int:
        """0 for an unknown type, which whoever needs the tensor refuses."""
        values, size = BLOCKS.get(self.type, (1, 0))
        return prod(self.shape) // values * size


@dataclass(frozen=True)
class Header:
    path: Path
    """Of a split set, the first part."""
    metadata: dict[str, Any] = field(repr=False)
    """Python's own numbers and strings, and lists of them."""
    tensors: dict[str, TensorInfo] = field(repr=False)
    readers: dict[str, ReadSpan] = field(default_factory=dict, repr=False)
    """For each file, which may be on the hub."""

    def get(self, key: str, kind: type[T], default: T) -> T:
        value = self.metadata.get(key, default)
        if type(value) is not kind:
            raise _damaged(self.path, f"its {key} is {value!r:.40}")
        return value

    def get_list(self, key: str, *kinds: type) -> list[Any]:
        """Empty if it is absent."""
        values: list[Any] = self.get(key, list, [])
        if values and type(values[0]) not in kinds:
            raise _damaged(self.path, f"its {key} holds {values[0]!r:.40}")
        return values

    def read(self, name: str) -> bytes:
        """A small tensor's bytes, without downloading its file."""
        info = self.tensors[name]
        return self.readers[info.file](range(info.offset, info.offset + info.nbytes))


def read_header(path: Path, file: str | None = None) -> Header:
    """Of one file. `file` is its name in `TensorInfo`, if that is more than the path's last."""
    check_file(path)
    try:
        return parse_header(path, file or path.name, path.stat().st_size, partial(_read, path))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or summary(error)}.") from None


def _read(path: Path, span: range) -> bytes:
    with path.open("rb") as file:
        file.seek(span.start)
        return file.read(len(span))


def parse_header(path: Path, file: str, size: int, read: ReadSpan) -> Header:
    """Of a file of `size` bytes, of which `read` gives any span."""
    cursor = _Cursor(path, size, read)
    if size < len(MAGIC) or cursor.take(len(MAGIC)) != MAGIC:
        raise InputError(f"{path} is not a GGUF file. Download or copy it again.")
    _check_version(path, cursor.number("I"))
    num_tensors = cursor.count("tensors", _MOST_NAMES)
    metadata: dict[str, Any] = {}
    for _ in range(cursor.count("keys", _MOST_NAMES)):
        if (key := cursor.string()) in metadata:
            raise cursor.damaged(f"it has {key!r:.80} twice")
        metadata[key] = cursor.value()
    listed = [cursor.tensor() for _ in range(num_tensors)]

    alignment = metadata.get("general.alignment", GGUF_DEFAULT_ALIGNMENT)
    if type(alignment) is not int or alignment < 1 or alignment.bit_count() != 1:
        raise cursor.damaged(f"its alignment is {alignment!r:.20}")
    start = end = cursor.position + -cursor.position % alignment
    tensors: dict[str, TensorInfo] = {}
    for offset, name, kind, shape in sorted(listed):
        values, _ = BLOCKS.get(kind, (1, 0))
        if name in tensors:
            raise cursor.damaged(f"it has {name!r:.80} twice")
        if 0 in shape or shape[-1] % values or prod(shape) >= 2**63:
            raise cursor.damaged(f"{name!r:.80} cannot be {list(shape)} in {kind}")
        if start + offset < end or offset % alignment:
            raise cursor.damaged(f"{name!r:.80} is out of place")
        tensors[name] = TensorInfo(file, kind, shape, start + offset)
        end = start + offset + tensors[name].nbytes
    if tensors and end > size:
        raise cursor.damaged(f"its tensors need {end:,} bytes, and it has {size:,}")
    return Header(path, metadata, tensors, {file: read})


def _check_version(path: Path, version: int) -> None:
    if int.from_bytes(version.to_bytes(4, "little"), "big") in _VERSIONS:
        raise InputError(f"{path} is for big-endian machines. Use the usual, little-endian file.")
    if version not in _VERSIONS:
        raise InputError(
            f"{path} is in version {version} of GGUF, and only 2 and 3 are supported. "
            "Use another conversion of the model."
        )


def _damaged(path: Path, why: str) -> InputError:
    return InputError(f"{path} is truncated or damaged ({why}). Download or copy it again.")


class _Cursor:
    """Reads no further than the file goes, and allocates only for what it has read."""

    def __init__(self, path: Path, size: int, read: ReadSpan) -> None:
        self._path, self._size, self._read = path, size, read
        self._buffer = bytearray()
        self._values_left = _MOST_VALUES
        self.position = 0

    def damaged(self, why: str) -> InputError:
        return _damaged(self._path, why)

    def take(self, count: int) -> bytearray:
        start, self.position = self.position, self.position + count
        if self.position > len(self._buffer):
            self._fill()
        return self._buffer[start : self.position]

    def _fill(self) -> None:
        if self.position > _MOST_BYTES:
            raise self.damaged(f"its header claims {self.position:,} bytes or more")
        if self.position <= self._size:
            # Doubling keeps the requests to a server few.
            stop = max(self.position, 2 * len(self._buffer), _FIRST_READ)
            self._buffer += self._read(range(len(self._buffer), min(stop, self._size)))
        if self.position > len(self._buffer):
            raise self.damaged(f"it ends inside its header, after {self._size:,} bytes")

    def numbers(self, code: str, count: int) -> tuple[Any, ...]:
        return struct.unpack(f"<{count}{code}", self.take(count * struct.calcsize(f"<{code}")))

    def number(self, code: str) -> Any:
        return self.numbers(code, 1)[0]

    def count(self, what: str, most: int, code: str = "Q") -> int:
        claimed: int = self.number(code)
        if claimed > most:
            raise self.damaged(f"its header claims {claimed:,} {what}")
        return claimed

    def string(self) -> str:
        [length] = _LENGTH.unpack(self.take(_LENGTH.size))
        return self.take(length).decode(errors="replace")

    def value(self) -> Any:
        kind = self.number("I")
        if kind != GGUFValueType.ARRAY:
            return self._values(kind, 1)[0]
        kind, count = self.number("I"), self.count("values in an array", self._values_left)
        self._values_left -= count
        return self._values(kind, count)

    def _values(self, kind: int, count: int) -> list[Any]:
        if kind == GGUFValueType.STRING:
            return [self.string() for _ in range(count)]
        if kind not in _CODES:
            raise self.damaged(f"it has a value of type {kind}")
        return list(self.numbers(_CODES[kind], count))

    def tensor(self) -> tuple[int, str, str, tuple[int, ...]]:
        """Its offset among the tensors, name, type and shape."""
        name = self.string()
        shape = self.numbers("Q", self.count("dimensions", _MOST_DIMENSIONS, "I"))[::-1]
        kind = self.number("I")
        return self.number("Q"), name, _TYPE_NAMES.get(kind, f"type {kind}"), shape or (1,)
