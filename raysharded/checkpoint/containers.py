"""One weight file, safetensors or PyTorch's: its table of tensors, and rows of them.

Rows are read at their offsets rather than through a mapping, whose pages would pile up in the
process.
"""

from __future__ import annotations

import json
import logging
import pickle
import re
import struct
import tempfile
import warnings
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from raysharded.checkpoint.locate import check_file
from raysharded.errors import InputError, summary
from raysharded.layers.row_orders import RowOrder

log = logging.getLogger(__name__)

SAFETENSORS_DTYPES = {
    **{"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16},
    **{"I64": torch.int64, "I32": torch.int32, "I16": torch.int16, "I8": torch.int8},
    **{"U32": torch.uint32, "U16": torch.uint16, "U8": torch.uint8, "BOOL": torch.bool},
    **{"F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2},
    "F8_E8M0": torch.float8_e8m0fnu,
}
_LONGEST_HEADER = 100_000_000  # The format's own limit.
_WRAPPERS = ("state_dict", "model_state_dict", "model", "module")


@dataclass(frozen=True)
class Entry:
    file: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    """In bytes, from the start of the file; or with `whole`, of that tensor."""
    whole: str | None = None
    """The tensor's name, in a file that can only be unpickled whole."""

    def slice(self, start: int, stop: int) -> Entry:
        """Along the first dimension."""
        offset = self.offset + start * self.strides[0] * self.dtype.itemsize
        shape = (min(stop, self.shape[0]) - start, *self.shape[1:])
        return Entry(self.file, self.dtype, shape, self.strides, offset, self.whole)

    def transposed(self, first: int, second: int) -> Entry:
        order = list(range(len(self.shape)))
        order[first], order[second] = order[second], order[first]
        shape, strides = (tuple(each[i] for i in order) for each in (self.shape, self.strides))
        return replace(self, shape=shape, strides=strides)

    def row(self, index: int) -> Entry:
        """Without the first dimension."""
        one = self.slice(index, index + 1)
        return replace(one, shape=one.shape[1:], strides=one.strides[1:])

    def repeated(self, times: int) -> Entry:
        """Along a new first dimension."""
        return replace(self, shape=(times, *self.shape), strides=(0, *self.strides))

    def stored(self) -> list[Entry]:
        """Where its values lie."""
        return [self]

    def assemble(self, read: Read) -> Tensor:
        """Its values. `read` gives those of an entry that lies in one file."""
        return read(self)

    @property
    def span(self) -> int:
        """Elements from its first to its last."""
        steps = zip(self.shape, self.strides, strict=True)
        return 0 if 0 in self.shape else 1 + sum((size - 1) * stride for size, stride in steps)

    @property
    def extent(self) -> range:
        """Its bytes in the file."""
        return range(self.offset, self.offset + self.span * self.dtype.itemsize)


Read = Callable[[Entry], Tensor]


@dataclass(frozen=True, kw_only=True)
class Joined(Entry):
    """A tensor that is stored in pieces, which may be in several files."""

    dim: int
    pieces: tuple[Entry, ...]

    @classmethod
    def of(cls, pieces: list[Entry], dim: int) -> Entry:
        first = pieces[0]
        if len(pieces) == 1:
            return first
        shape = (*first.shape[:dim], sum(p.shape[dim] for p in pieces), *first.shape[dim + 1 :])
        return cls(first.file, first.dtype, shape, (), 0, dim=dim, pieces=tuple(pieces))

    def slice(self, start: int, stop: int) -> Entry:
        if self.dim:
            return Joined.of([piece.slice(start, stop) for piece in self.pieces], self.dim)
        parts, first = [], 0
        for piece in self.pieces:
            if start < first + piece.shape[0] and first < stop:
                parts.append(piece.slice(max(start - first, 0), stop - first))
            first += piece.shape[0]
        return Joined.of(parts, 0)

    def transposed(self, first: int, second: int) -> Entry:
        first, second = first % len(self.shape), second % len(self.shape)
        dim = {first: second, second: first}.get(self.dim, self.dim)
        return Joined.of([piece.transposed(first, second) for piece in self.pieces], dim)

    def row(self, index: int) -> Entry:
        if self.dim:
            return Joined.of([piece.row(index) for piece in self.pieces], self.dim - 1)
        return self.slice(index, index + 1).row(0)

    def stored(self) -> list[Entry]:
        return [each for piece in self.pieces for each in piece.stored()]

    def assemble(self, read: Read) -> Tensor:
        return torch.cat([piece.assemble(read) for piece in self.pieces], self.dim)


@dataclass(frozen=True, kw_only=True)
class _Derived(Entry):
    """Some rows of a tensor that is made from others as it is read. It can only be sliced."""

    sources: tuple[Entry, ...]
    first: int = 0

    def slice(self, start: int, stop: int) -> Entry:
        shape = (min(stop, self.shape[0]) - start, *self.shape[1:])
        return replace(self, shape=shape, first=self.first + start)

    def stored(self) -> list[Entry]:
        return [each for source in self.sources for each in source.stored()]


@dataclass(frozen=True, kw_only=True)
class Reordered(_Derived):
    """Its row `i` is the source's row `order.places()[i]`."""

    order: RowOrder

    @classmethod
    def of(cls, source: Entry, order: RowOrder) -> Entry:
        return cls(source.file, source.dtype, source.shape, (), 0, sources=(source,), order=order)

    def assemble(self, read: Read) -> Tensor:
        [source] = self.sources
        wanted = self.order.places(source.shape[0])[self.first : self.first + self.shape[0]]
        rows, places = wanted.sort()
        runs = rows.tensor_split((rows.diff() > 1).nonzero().flatten() + 1)
        pieces = [source.slice(int(run[0]), int(run[-1]) + 1).assemble(read) for run in runs]
        return torch.cat(pieces)[places.argsort()]


@dataclass(frozen=True, kw_only=True)
class Computed(_Derived):
    """`function` makes `fanout` rows from each row of the sources, or all rows from no source."""

    function: Callable[..., Tensor]
    fanout: int

    @classmethod
    def of(
        cls,
        function: Callable[..., Tensor],
        *sources: Entry,
        file: str,
        dtype: torch.dtype,
        shape: tuple[int, ...],
    ) -> Entry:
        fanout = shape[0] // (sources[0].shape[0] if sources else 1)
        return cls(file, dtype, shape, (), 0, sources=sources, function=function, fanout=fanout)

    def assemble(self, read: Read) -> Tensor:
        start, skipped = divmod(self.first, self.fanout)
        stop = -(-(self.first + self.shape[0]) // self.fanout)
        rows = self.function(*(each.slice(start, stop).assemble(read) for each in self.sources))
        return rows.reshape(-1, *self.shape[1:])[skipped : skipped + self.shape[0]]


def read_entries(path: Path) -> dict[str, Entry]:
    """The kind of file is told from its first bytes, not its name."""
    check_file(path)
    with _reading(path):
        with path.open("rb") as file:
            start = file.read(9)
        pickled = start.startswith((b"PK\3\4", b"\x80")) and start[8:9] != b"{"
        return _pickle_entries(path) if pickled else _safetensors_entries(path, path)


def read_tensor(path: Path, entry: Entry) -> Tensor:
    with _reading(path):
        if entry.whole is not None:
            tensor = _unpickled_whole(path, path.stat().st_mtime_ns)[entry.whole]
            offset = tensor.storage_offset() + entry.offset // entry.dtype.itemsize
            return tensor.as_strided(entry.shape, entry.strides, offset).clone()
        flat = torch.empty(entry.span, dtype=entry.dtype)
        with path.open("rb") as file:
            file.seek(entry.offset)
            if flat.numel() and file.readinto(flat.view(torch.uint8).numpy().data) != flat.nbytes:
                raise _damaged(path, "it ends inside a tensor")
    return flat.as_strided(entry.shape, entry.strides).contiguous()


def header_size(start: bytes) -> int | None:
    """The bytes before the first tensor, if this is the start of a safetensors file."""
    length = int.from_bytes(start[:8], "little")
    return 8 + length if start[8:9] == b"{" and length <= _LONGEST_HEADER else None


def entries_from_header(path: Path, header: bytes, file_size: int) -> dict[str, Entry]:
    """Of a safetensors file that is not at `path` yet."""
    # The library checks only files, so it gets one with a hole in place of the tensors.
    with _reading(path), tempfile.NamedTemporaryFile() as hollow:
        hollow.write(header)
        hollow.truncate(file_size)
        return _safetensors_entries(path, Path(hollow.name))


def tensor_from_bytes(entry: Entry, content: bytes) -> Tensor:
    flat = torch.empty(entry.span, dtype=entry.dtype)
    flat.view(torch.uint8).numpy().data[:] = content
    return flat.as_strided(entry.shape, entry.strides).contiguous()


def forget_whole_files() -> None:
    _unpickled_whole.cache_clear()


def _safetensors_entries(path: Path, readable: Path) -> dict[str, Entry]:
    try:
        with safe_open(readable, framework="numpy"):  # Checks the header against the file.
            pass
    except SafetensorError as error:
        raise _damaged(path, summary(error)) from None
    with readable.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(length))
    header.pop("__metadata__", None)
    entries = {}
    for name, stored in header.items():
        if (dtype := SAFETENSORS_DTYPES.get(stored["dtype"])) is None:
            raise InputError(f"{path} stores {name} as {stored['dtype']}, which is not supported.")
        shape = tuple(stored["shape"])
        strides = torch.empty(shape, device="meta").stride()
        offset = 8 + length + stored["data_offsets"][0]
        entries[name] = Entry(path.name, dtype, shape, strides, offset)
    return entries


def _pickle_entries(path: Path) -> dict[str, Entry]:
    if records := _plain_records(path):
        entries = {}
        for name, tensor in _unpickle(path, "meta").items():
            start = getattr(tensor.untyped_storage(), "_checkpoint_offset", None) or 0
            skipped = int(tensor.storage_offset()) * tensor.itemsize
            entry = Entry(
                path.name, tensor.dtype, (*tensor.shape,), tensor.stride(), start + skipped
            )
            # PyTorch works offsets out as if it had written the archive itself.
            if skipped + entry.span * tensor.itemsize > records.get(start, -1):
                break
            entries[name] = entry
        else:
            return entries
    tensors = _unpickled_whole(path, path.stat().st_mtime_ns)
    log.warning(
        "%s is compressed or older than PyTorch 1.6, so it is read into memory whole.", path
    )
    return {
        name: Entry(path.name, tensor.dtype, (*tensor.shape,), tensor.stride(), 0, whole=name)
        for name, tensor in tensors.items()
    }


def _plain_records(path: Path) -> dict[int, int]:
    """The size of each record of an uncompressed archive, by its offset."""
    with path.open("rb") as file:
        if file.read(2) != b"PK":
            return {}
        try:
            records = zipfile.ZipFile(file).infolist()
        except zipfile.BadZipFile as error:
            raise _damaged(path, summary(error)) from None
        sizes = {}
        for record in records:
            if record.compress_type != zipfile.ZIP_STORED:
                return {}
            file.seek(record.header_offset + 26)
            name_and_extra = sum(struct.unpack("<HH", file.read(4)))
            sizes[record.header_offset + 30 + name_and_extra] = record.file_size
        return sizes


@lru_cache(maxsize=1)
def _unpickled_whole(path: Path, modified: int) -> dict[str, Tensor]:
    return _unpickle(path, "cpu")


def _unpickle(path: Path, device: str) -> dict[str, Tensor]:
    try:
        with warnings.catch_warnings(action="ignore"), path.open("rb") as file:
            content: Any = torch.load(file, map_location=device, weights_only=True)
    except pickle.UnpicklingError as error:
        if found := re.search(r"GLOBAL (\S+)", str(error)):
            raise InputError(
                f"{path} holds code ({found[1][:100]}) and not only tensors, so it was not "
                "loaded. Use a plain state dict or a safetensors file."
            ) from None
        raise _damaged(path, "its pickle is not a plain state dict") from None
    except Exception as error:
        raise _damaged(path, summary(error)[:120]) from None
    for key in _WRAPPERS:
        if isinstance(content, dict) and isinstance(content.get(key), dict):
            content = content[key]
    if not isinstance(content, dict):
        raise InputError(f"{path} holds a {type(content).__name__}, not tensors by name.")
    for name, value in content.items():
        # Early bitsandbytes gives as text what later releases give as a tensor.
        if str(name).endswith(".weight_format") and isinstance(value, str) and value != "row":
            raise InputError(f"{name} in {path} is one GPU's tiling; only rows are supported.")
    return {
        str(name): value.detach()
        for name, value in content.items()
        if isinstance(value, Tensor) and value.layout == torch.strided
    }


def _damaged(path: Path, why: str) -> InputError:
    return InputError(
        f"{path} is truncated or is not a weight file ({why}). Download or copy it again."
    )


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except struct.error as error:
        raise _damaged(path, summary(error)) from None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {summary(error)}") from None
