"""The output folder. Its files appear only when all of them are whole."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from raysharded.errors import InputError, RayShardedError
from raysharded.folders import cause_of, sync, try_lock
from raysharded.terminal import format_bytes

_SMALL_FILES_BYTES = 2**26


@contextmanager
def new_folder(output: Path) -> Iterator[Path]:
    """Yields an empty folder whose files become the output's. What a killed export left is
    removed."""
    try:
        # An existing folder may be a mount point, which no rename can replace.
        scratch = (output if output.exists() else output.parent) / f".{output.name}.partial"
        if output.exists() and not output.is_dir():
            raise InputError(f"{output} is a file. The output is a folder.")
        if output.is_symlink() and not output.exists():
            raise InputError(f"{output} is a link to {output.readlink()}, which does not exist.")
        if output.exists() and any(child != scratch for child in output.iterdir()):
            raise InputError(f"{output} is not empty. Empty it, or choose another --output.")
        scratch.mkdir(parents=True, exist_ok=True)
        handle = _lock(scratch, output)
    except OSError as error:
        raise InputError(f"Cannot make the folder {output}: {cause_of(error)}.") from None
    try:
        shutil.rmtree(folder := scratch / "new", ignore_errors=True)
        folder.mkdir()
        yield folder
        _publish(folder, output)
    except OSError as error:
        raise RayShardedError(f"Cannot write to {output}: {cause_of(error)}.") from None
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
        os.close(handle)


def check_disk(folder: Path, tensor_bytes: int) -> None:
    needed, free = tensor_bytes + _SMALL_FILES_BYTES, shutil.disk_usage(folder).free
    if needed > free:
        raise InputError(
            f"The export needs {format_bytes(needed)}, and the disk of --output has "
            f"{format_bytes(free)} free."
        )


def _lock(scratch: Path, output: Path) -> int:
    handle = os.open(scratch, os.O_RDONLY)
    if not try_lock(handle):
        os.close(handle)
        raise InputError(f"Another export is writing to {output}.")
    return handle


def _publish(folder: Path, output: Path) -> None:
    for path in filter(Path.is_file, folder.rglob("*")):
        sync(path)
    if not output.exists():
        folder.rename(output)
        return
    # Without its config, no program takes the folder for a model.
    for path in sorted(folder.iterdir(), key=lambda path: path.name == "config.json"):
        path.rename(output / path.name)
