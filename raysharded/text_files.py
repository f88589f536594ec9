"""Read a text file, however its editor saved it."""

from __future__ import annotations

import codecs
import logging
import os
from pathlib import Path

from raysharded.config import existing_path
from raysharded.errors import InputError
from raysharded.terminal import format_bytes

log = logging.getLogger(__name__)

MAX_TEXT_BYTES = 32 * 2**20

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",  # Before UTF-16's, with which it begins.
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}


def read_text(name: str, most_bytes: int = MAX_TEXT_BYTES) -> str:
    """Without a byte-order mark, and with every line ending as a newline."""
    try:
        with (existing_path(name) or Path(name)).open("rb") as file:
            size = os.fstat(file.fileno()).st_size  # A pipe has none.
            data = file.read(most_bytes + 1) if size <= most_bytes else b""
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read {name}: {getattr(error, 'strerror', error)}.") from None
    if max(size, len(data)) > most_bytes:
        raise InputError(f"{name} is larger than {format_bytes(most_bytes)}. Give a part of it.")
    marked = next((encoding for mark, encoding in _MARKS.items() if data.startswith(mark)), None)
    marked = marked or _unmarked_utf16(data)
    for encoding in [marked] if marked else ["utf-8", "cp1252"]:
        try:
            text = data.decode(encoding)
        except UnicodeDecodeError as error:
            if encoding == "utf-8" and _is_mostly_utf8(data):
                line = data.count(b"\n", 0, error.start) + 1
                raise InputError(
                    f"{name}, line {line}: a byte is not UTF-8, as the rest is."
                ) from None
            continue
        if "\0" not in text:
            if encoding == "cp1252":
                log.warning("%s is not UTF-8, so it is read as Windows-1252.", name)
            return text.replace("\r\n", "\n").replace("\r", "\n")
    raise InputError(f"{name} is not a text file. Save it as UTF-8.")


def _is_mostly_utf8(data: bytes) -> bool:
    """Read as Windows-1252, all of its other letters would be garbled."""
    text = data.decode(errors="ignore")
    letters, dropped = (
        len(text) - len(text.encode("ascii", "ignore")),
        len(data) - len(text.encode()),
    )
    return letters >= dropped


def _unmarked_utf16(start: bytes) -> str | None:
    """Told by a beginning in ASCII, of which every other byte is 0."""
    even, odd = start[:16:2], start[1:16:2]
    for encoding, letters, zeros in (("utf-16-le", even, odd), ("utf-16-be", odd, even)):
        if zeros and all(letters) and not any(zeros):
            return encoding
    return None
