"""A run's folder. A kill or a full disk at any moment leaves what was saved before intact."""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Self

from raysharded.errors import InputError, RayShardedError
from raysharded.folders import cause_of, sync, try_lock
from raysharded.training.snapshots import ADAPTER_FILES, STATE_FILE

LOG_FILE, SAMPLES_FILE, BOARD_FOLDER = "log.jsonl", "samples.jsonl", "runs"

_SCRATCH = ".partial"
_UNFINISHED = ".unfinished"
"""Tells a run that has no checkpoint yet from someone else's folder."""


def _check_unused(path: Path) -> None:
    if path.exists() and not path.is_dir():
        raise InputError(f"{path} is a file. The output is a folder.")
    if path.exists() and any(child.name != _SCRATCH for child in path.iterdir()):
        raise InputError(
            f"{path} already exists and is not empty. Go on from it with --resume, replace it "
            "with --overwrite, or choose another output."
        )


class Output:
    """Holds the folder against other runs until it is closed."""

    def __init__(self, where: str | os.PathLike[str], resume: bool, overwrite: bool) -> None:
        try:
            self.path = Path(where).expanduser().absolute()
            if not (resume or overwrite) or self.path.is_file():
                _check_unused(self.path)
            self._made_here = not self.path.exists()
            self.path.mkdir(parents=True, exist_ok=True)
            self._handle: int | None = os.open(self.path, os.O_RDONLY)
        except InputError:
            raise
        except (OSError, ValueError, RuntimeError) as error:
            raise InputError(f"Cannot make the folder {where}: {cause_of(error)}.") from None
        try:
            self._claim(self._handle)
            ours = self.checkpoints or (self.path / _UNFINISHED).exists()
            if any(self.path.iterdir()) and not (ours or overwrite):
                raise InputError(
                    f"{self.path} has no checkpoint of raysharded to resume from, and is not "
                    "empty. Choose another output, or replace it with --overwrite."
                )
        except BaseException:
            self.close()
            raise

    def _claim(self, handle: int) -> None:
        if not try_lock(handle):
            self._made_here = False
            raise InputError(f"Another run is writing to {self.path}.")
        try:
            with self._scratch():
                pass
        except OSError as error:
            raise InputError(f"Cannot write to {self.path}: {cause_of(error)}.") from None

    @property
    def checkpoints(self) -> list[Path]:
        """The checkpoints that raysharded wrote here, oldest first."""
        named = (
            p for p in self.path.glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", p.name)
        )
        return sorted((path for path in named if (path / STATE_FILE).is_file()), key=_step_of)

    @property
    def by_step(self) -> dict[int, Path]:
        return {_step_of(path): path for path in self.checkpoints}

    def can_link(self) -> bool:
        """Whether its file system has hard links."""
        with self.writing(), self._scratch() as scratch:
            (scratch / "file").touch()
            with suppress(OSError):
                os.link(scratch / "file", scratch / "link")
            return (scratch / "link").exists()

    @property
    def advice(self) -> str:
        """A hint to append to an error message."""
        if not (kept := self.checkpoints):
            return "No checkpoint had been saved yet."
        return f"{kept[-1]} is intact, and --resume goes on from it."

    @contextmanager
    def writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise RayShardedError(
                f"Cannot write to {self.path}: {cause_of(error)}. {self.advice}"
            ) from None

    def begin(self, step: int | None) -> None:
        """From the checkpoint of that step. Later ones belong to a run that this one replaces."""
        with self.writing():
            (self.path / _UNFINISHED).touch()
            if not step:
                (self.path / SAMPLES_FILE).unlink(missing_ok=True)
        self._remove([path for path in self.checkpoints if step is None or _step_of(path) > step])

    @contextmanager
    def new_checkpoint(self, step: int, keep: int, best: int | None) -> Iterator[Path]:
        """An empty folder, which gets its name once it is whole. Then only the `best` and the last
        `keep` checkpoints are left, and that of step 0 is not one of the last."""
        with self.writing():
            with self._scratch() as scratch:
                (folder := scratch / "new").mkdir()
                yield folder
                for path in (*folder.iterdir(), folder):
                    sync(path)
                if (target := self.path / f"checkpoint-{step}").exists():
                    target.rename(scratch / "old")
                folder.rename(target)
                sync(self.path)
            found = self.by_step
            kept = {step, best, *[each for each in found if each][-keep:]}
            self._remove([path for each, path in found.items() if each not in kept])

    @contextmanager
    def new_adapter(self) -> Iterator[Path]:
        with self.writing(), self._scratch() as scratch:
            yield scratch
            for name in ADAPTER_FILES:
                sync(scratch / name)
            for name in ADAPTER_FILES:
                (scratch / name).replace(self.path / name)
            (self.path / _UNFINISHED).unlink(missing_ok=True)
            sync(self.path)

    def _remove(self, checkpoints: list[Path]) -> None:
        """Each is renamed first, so that a half-deleted checkpoint is never found."""
        with self.writing(), self._scratch() as scratch:
            for checkpoint in checkpoints:
                checkpoint.rename(scratch / checkpoint.name)

    def close(self) -> None:
        if self._handle is not None:
            if self._made_here:
                with suppress(OSError):  # Unless it is empty.
                    self.path.rmdir()
            os.close(self._handle)
            self._handle = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @contextmanager
    def _scratch(self) -> Iterator[Path]:
        scratch = self.path / _SCRATCH
        shutil.rmtree(scratch, ignore_errors=True)
        scratch.mkdir()
        try:
            yield scratch
        finally:
            shutil.rmtree(scratch, ignore_errors=True)


def _step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("checkpoint-"))
