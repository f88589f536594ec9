"""The server's fine-tuning jobs."""

from __future__ import annotations

import logging
import math
import threading
import time
import uuid
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from raysharded.config import TrainOptions
from raysharded.serving.api_errors import ApiError
from raysharded.serving.backend.job_events import list_events
from raysharded.serving.backend.job_records import Ending, JobRecords, Labels, Record, RecordWriter
from raysharded.serving.parsing.jobs import METHODS, usual_rate
from raysharded.training.pipeline_schedule import StoppedError
from raysharded.training.snapshots import LogEntry
from raysharded.training.trainer import OnStep, Trained
from raysharded.tuning import Tuning

log = logging.getLogger(__name__)

MAX_UNFINISHED_JOBS = 8
_LISTED_JOBS = 100


class Job:
    """A job's state, as stored in its record."""

    def __init__(self, identity: str, record: Record, root: Path) -> None:
        self.id, self._record, self.folder = identity, record, root / record.labels.name

    @property
    def status(self) -> str:
        ending = self._record.ending
        return ending.status if ending else "running" if self._started else "queued"

    @property
    def _started(self) -> bool:
        return bool(self._record.log)

    def describe(self, after: int | None = None) -> dict[str, Any]:
        """OpenAI's job object. With `after`, it also has the steps after that step."""
        status, record = self.status, self._record
        ending, log = record.ending, record.log[:]
        described: dict[str, Any] = record.labels.model_dump() | {
            "id": self.id,
            "object": "fine_tuning.job",
            "status": status,
            "finished_at": ending and ending.finished_at,
            "fine_tuned_model": record.labels.name if status == "succeeded" else None,
            "error": ending and ending.error,
            "trained_tokens": sum(entry["tokens"] for entry in log),
            "step": len(log),
            "organization_id": "raysharded",
            "result_files": [],
            "estimated_finish": None if ending else self._estimated_finish(log),
        }
        if after is not None:
            described |= {"losses": [entry["loss"] for entry in log[after:]], "log": log[after:]}
        return described

    def events(self, after: str | None, limit: int) -> dict[str, Any]:
        return list_events(self.id, self._record, after, limit)

    def _estimated_finish(self, log: list[LogEntry]) -> int | None:
        """Known once the job has taken a step of its own."""
        resumed = getattr(self._record.labels, "resumed_step", 0)
        if len(log) <= resumed or (left := log[-1].get("seconds_left")) is None:
            return None
        return self._record.time_of(len(log) - 1) + math.ceil(left)


class LiveJob(Job):
    """A job that this replica has accepted."""

    def __init__(
        self,
        identity: str,
        labels: dict[str, Any],
        start: Callable[[OnStep], Tuning],
        records: JobRecords,
    ) -> None:
        record = Record(labels=Labels(**labels, created_at=int(time.time())), log=[])
        super().__init__(identity, record, records.root)
        self.ended, self._recording = threading.Event(), threading.Lock()
        with self._recording:  # The first step waits for the record.
            tuning = start(self._add_step)
            recipe, options = tuning.recipe, tuning.recipe.options
            record.log += recipe.earlier_log
            record.labels = record.labels.model_copy(
                update={
                    "seed": options.seed,
                    **_as_method(options),
                    "settings": recipe.settings,
                    "steps": recipe.steps,
                    "resumed_step": len(recipe.earlier_log),
                    "examples": recipe.rows,
                    "cut": len(recipe.encoded.cut),
                    "skipped": len(recipe.encoded.skipped),
                }
            )
            self._writer: RecordWriter = records.create(identity, record)
        self._tuning: Tuning | None = tuning
        tuning.result.add_done_callback(self._end)

    @property
    def _started(self) -> bool:
        tuning = self._tuning
        return tuning is None or tuning.started

    def cancel(self) -> None:
        if tuning := self._tuning:
            tuning.stop()

    def _add_step(self, entry: LogEntry) -> None:
        with self._recording:
            self._record.times[len(self._record.log)] = int(time.time())
            self._record.log.append(entry)
            self._writer.write_steps()

    def _end(self, result: Future[Trained]) -> None:
        error, now = result.exception(), int(time.time())
        ending = Ending(status="cancelled" if error else "succeeded", finished_at=now)
        if isinstance(error, Exception) and not isinstance(error, StoppedError):
            refusal = ApiError.of(error)
            told = {"code": "failed", "message": str(refusal), "param": refusal.param}
            ending = Ending(status="failed", finished_at=now, error=told)
            log.error("Job %s failed: %r", self.id, str(refusal))
        self._writer.close(ending)
        self._record.ending = ending
        self._tuning = None  # This also frees the examples.
        self.ended.set()


def _as_method(options: TrainOptions) -> dict[str, Any]:
    """The settings under OpenAI's names. Its `n_epochs` is a whole number."""
    epochs = None if options.steps else options.epochs or 1
    shared = {
        "n_epochs": int(epochs) if epochs and epochs % 1 == 0 else "auto",
        "batch_size": options.batch_size,
        "learning_rate_multiplier": round(options.lr / usual_rate(options.objective), 9),
    }
    method = METHODS[options.objective]
    own = shared | {"beta": options.beta} if method == "dpo" else shared
    return {"hyperparameters": shared, "method": {"type": method, method: {"hyperparameters": own}}}


class Jobs:
    def __init__(self, root: Path | None) -> None:
        self._jobs: dict[str, LiveJob] = {}
        self._records = JobRecords(root) if root else None
        self._summaries: dict[str, dict[str, Any]] = {}
        """Cached for ended jobs on disk, so that a listing does not read every step again."""

    @property
    def newest_first(self) -> list[LiveJob]:
        return list(self._jobs.values())[::-1]

    def new_id(self) -> str:
        if sum(not job.ended.is_set() for job in self.newest_first) >= MAX_UNFINISHED_JOBS:
            message = f"{MAX_UNFINISHED_JOBS} jobs are waiting or running. Try again later."
            raise ApiError(429, message, "queue_full")
        return f"ftjob-{uuid.uuid4().hex[:24]}"

    def start(
        self, identity: str, labels: dict[str, Any], start: Callable[[OnStep], Tuning]
    ) -> LiveJob:
        assert self._records
        job = self._jobs[identity] = LiveJob(identity, labels, start, self._records)
        for old in self.newest_first[_LISTED_JOBS:]:
            if old.ended.is_set():
                del self._jobs[old.id]
        return job

    def get(self, identity: str) -> LiveJob | None:
        return self._jobs.get(identity)

    def recorded(self, identity: str) -> Job | None:
        """A job from its record, whichever replica or earlier run of the server accepted it."""
        record = self._records and self._records.read(identity)
        return Job(identity, record, self._records.root) if self._records and record else None

    def describe_recorded(self, but: set[str]) -> list[dict[str, Any]]:
        """The latest recorded jobs, except those in `but`."""
        latest = self._records.newest_first()[:_LISTED_JOBS] if self._records else []
        found = {each: self._summary(each) for each in latest if each not in but}
        self._summaries = {each: job for each, job in found.items() if job and job["finished_at"]}
        return [job for job in found.values() if job]

    def _summary(self, identity: str) -> dict[str, Any] | None:
        if known := self._summaries.get(identity):
            return known
        job = self.recorded(identity)
        return job.describe() if job else None

    def cancel_all(self) -> None:
        """Each saves a checkpoint, and has then ended."""
        for job in self.newest_first:
            job.cancel()

    @property
    def unfinished(self) -> bool:
        return not all(job.ended.is_set() for job in self.newest_first)
