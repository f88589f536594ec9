"""What writing an output folder safely takes, for a run and for an export."""

from __future__ import annotations

import fcntl
import json
import os
from pathlib import Path
from typing import Any

from raysharded.errors import summary


def try_lock(handle: int) -> bool:
    """False if another process holds the folder. Closing the handle frees it."""
    try:
        fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:  # Some network file systems lock no folders.
        pass
    return True


def sync(path: Path) -> None:
    handle = os.open(path, os.O_RDONLY)
    try:
        os.fsync(handle)
    except OSError:
        if not path.is_dir():  # Not every file system can do so for a folder.
            raise
    finally:
        os.close(handle)


def write_json(path: Path, content: dict[str, Any], indent: int | None = 2) -> None:
    path.write_text(json.dumps(content, indent=indent) + "\n")


def cause_of(error: Exception) -> str:
    """Without the error number and the path, which the message gives itself."""
    return getattr(error, "strerror", None) or summary(error)
