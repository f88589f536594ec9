"""Read a text file of bounded size."""

from __future__ import annotations

import json
import os
from pathlib import Path

from raysharded.config import existing_path
from raysharded.errors import InputError
from raysharded.terminal import format_bytes

MAX_TEXT_BYTES = 32 * 2**20


def read_text(name: str, most_bytes: int = MAX_TEXT_BYTES, encoding: str | None = None) -> str:
    """Without a byte-order mark, and with every line ending as a newline.

    The file is in `encoding`, or else in UTF-8, UTF-16 or UTF-32. A legacy encoding is never
    guessed, because the same bytes are valid in many of them.
    """
    try:
        with (existing_path(name) or Path(name)).open("rb") as file:
            size = os.fstat(file.fileno()).st_size  # A pipe has none.
            data = file.read(most_bytes + 1) if size <= most_bytes else b""
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read {name}: {getattr(error, 'strerror', error)}.") from None
    if max(size, len(data)) > most_bytes:
        raise InputError(f"{name} is larger than {format_bytes(most_bytes)}. Give a part of it.")
    encoding = encoding or json.detect_encoding(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"{name}, line {line}: not text in {encoding}. Save the file as UTF-8 text, or "
            "name its encoding, as in --encoding cp1252, cp1251 or gbk."
        ) from None
    except (LookupError, ValueError):
        raise InputError(
            f"--encoding {encoding!r:.40} is not a known text encoding, such as cp1252 or gbk."
        ) from None
    if "\0" in text:
        raise InputError(
            f"{name} is not a text file: it holds a NUL character. Save it as UTF-8 text, or name "
            "its encoding with --encoding."
        )
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
