"""Fine-tuning jobs on disk, where they outlast a replica and the server.

A record is JSON Lines: the job as it was created, a line for each step, and a line for its end.
Lines are only appended, so a kill can tear the last one alone. The replica that runs the job holds
a lock on the file, which tells a running job from an interrupted one.
"""

from __future__ import annotations

import fcntl
import json
import logging
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from raysharded.errors import summary
from raysharded.serving.parsing.jobs import FOLDER_NAME
from raysharded.training.snapshots import LogEntry

log = logging.getLogger(__name__)

RECORD_VERSION = 2
STATE_FOLDER = ".raysharded"
"""Under the adapter root. No job's folder can have this name."""

_IDENTITY = re.compile(r"ftjob-[0-9a-f]{24}")
_INTERRUPTED = (
    "The server or its replica stopped before the job ended. Create it again with the same name "
    'and examples and "resume": true, to go on from its last checkpoint.'
)


class Labels(BaseModel):
    """What is known of a job when it is created. Clients get the other fields too."""

    model_config = ConfigDict(extra="allow")

    name: str = Field(pattern=FOLDER_NAME)
    created_at: int


class Ending(BaseModel):
    status: Literal["succeeded", "failed", "cancelled"]
    finished_at: int
    error: dict[str, str | None] | None = None


class _Step(BaseModel):
    loss: float
    tokens: int


class Record(BaseModel):
    labels: Labels
    log: list[LogEntry]
    times: dict[int, int] = Field(default_factory=dict)
    """When a step ended, by its place in the log. An earlier job's steps have none."""
    ending: Ending | None = None

    def time_of(self, index: int) -> int:
        return self.times.get(index, self.labels.created_at)


class RecordWriter:
    """A job goes on if its record cannot be written."""

    def __init__(self, path: Path, record: Record) -> None:
        self._path, self._record, self._steps = path, record, 0
        self._file: IO[str] | None = None
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            self._file = path.open("x")
            with suppress(OSError):  # Some network file systems have no locks.
                fcntl.flock(self._file, fcntl.LOCK_EX)
            self._append([{"version": RECORD_VERSION, "job": record.labels.model_dump()}])
        except OSError as error:
            self._give_up(error)
        self.write_steps()

    def write_steps(self) -> None:
        record, first = self._record, self._steps
        steps = list(enumerate(record.log[first:], first))
        self._steps += len(steps)
        self._append([{"step": step, "at": record.time_of(index)} for index, step in steps])

    def close(self, ending: Ending) -> None:
        self._append([{"end": ending.model_dump()}], sync=True)
        self._close()

    def _append(self, lines: list[dict[str, Any]], sync: bool = False) -> None:
        if self._file is None:
            return
        try:
            self._file.writelines(json.dumps(line) + "\n" for line in lines)
            self._file.flush()
            if sync:
                os.fsync(self._file.fileno())
        except OSError as error:
            self._give_up(error)

    def _give_up(self, error: OSError) -> None:
        log.warning("Cannot write %s: %s. A restart loses this job.", self._path, error.strerror)
        self._close()

    def _close(self) -> None:
        file, self._file = self._file, None
        if file:
            with suppress(OSError):
                file.close()


class JobRecords:
    def __init__(self, root: Path) -> None:
        self.root, self._folder = root, root / STATE_FOLDER / "jobs"
        self._damaged: set[str] = set()

    def create(self, identity: str, record: Record) -> RecordWriter:
        return RecordWriter(self._folder / f"{identity}.jsonl", record)

    def newest_first(self) -> list[str]:
        """Job ids, the most recently changed first."""
        times = {}
        for path in self._folder.glob("*.jsonl"):
            with suppress(OSError):
                times[path.stem] = path.stat().st_mtime
        return sorted(times, key=times.__getitem__, reverse=True)

    def read(self, identity: str) -> Record | None:
        """None if there is none, or it is damaged."""
        if not _IDENTITY.fullmatch(identity):
            return None
        path = self._folder / f"{identity}.jsonl"
        try:
            return _read(path)
        except FileNotFoundError:
            return None
        except (OSError, ValueError, LookupError, TypeError) as error:
            if identity not in self._damaged:
                log.warning("The job record %s is left out: %s", path, summary(error))
            self._damaged.add(identity)
            return None


def _read(path: Path) -> Record | None:
    with path.open("rb") as file:
        running = _is_locked(file)  # Before reading, since the job may end meanwhile.
        *whole, _torn = file.read().split(b"\n")
        changed = int(os.fstat(file.fileno()).st_mtime)
    if not whole:
        return None
    first, *rest = map(json.loads, whole)
    if first["version"] not in range(1, RECORD_VERSION + 1):
        raise ValueError(
            f"it has version {first['version']!r:.20}; this release reads up to {RECORD_VERSION}"
        )
    ending = rest.pop()["end"] if rest and "end" in rest[-1] else None
    record = Record(
        labels=first["job"] if first["version"] > 1 else _from_version_1(first["job"]),
        log=[line["step"] for line in rest],
        times={index: line["at"] for index, line in enumerate(rest) if "at" in line},
        ending=ending,
    )
    for step in record.log:
        _Step.model_validate(step, strict=True)
    if not (record.ending or running):
        error = {"code": "interrupted", "message": _INTERRUPTED, "param": None}
        record.ending = Ending(status="failed", finished_at=changed, error=error)
    return record


def _from_version_1(labels: dict[str, Any]) -> dict[str, Any]:
    """Its jobs were supervised, had no validation file, and did not note their steps' times."""
    supervised = {"hyperparameters": labels["hyperparameters"]}
    method = {"type": "supervised", "supervised": supervised}
    return labels | {"method": method, "validation_file": None}


def _is_locked(file: IO[bytes]) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
