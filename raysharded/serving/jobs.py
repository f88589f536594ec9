"""The server's fine-tuning jobs."""

from __future__ import annotations

import threading
import time
import uuid
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from raysharded.serving.refusals import Refusal
from raysharded.training.crew import StoppedError
from raysharded.training.snapshots import LogEntry
from raysharded.training.trainer import OnStep, Trained
from raysharded.tuning import Tuning

MAX_UNFINISHED_JOBS = 8
_REMEMBERED_JOBS = 100


class Job:
    def __init__(
        self, identity: str, labels: dict[str, Any], start: Callable[[OnStep], Tuning]
    ) -> None:
        self.id, self._labels, self._created = identity, labels, int(time.time())
        self._finished: int | None = None
        self._error: Refusal | None = None
        self._ending: str | None = None
        self._log: list[LogEntry] = []
        tuning = start(self._log.append)
        recipe, options = tuning.recipe, tuning.recipe.options
        self._log[:0] = recipe.earlier_log
        self.folder, self.ended = recipe.output.path, threading.Event()
        self._labels |= {
            "seed": options.seed,
            "hyperparameters": {"batch_size": options.batch_size},
            "settings": recipe.settings,
            "steps": recipe.steps,
            "resumed_step": len(recipe.earlier_log),
            "examples": recipe.rows,
            "cut": len(recipe.encoded.cut),
            "skipped": len(recipe.encoded.skipped),
        }
        self._tuning: Tuning | None = tuning
        tuning.result.add_done_callback(self._end)

    @property
    def status(self) -> str:
        tuning = self._tuning
        return self._ending or ("running" if tuning and tuning.started else "queued")

    def cancel(self) -> None:
        if tuning := self._tuning:
            tuning.stop()

    def describe(self, after: int | None = None) -> dict[str, Any]:
        """As OpenAI does and, with `after`, the steps that follow that one."""
        status, error = self.status, self._error
        log = self._log[:]
        described: dict[str, Any] = self._labels | {
            "id": self.id,
            "object": "fine_tuning.job",
            "status": status,
            "created_at": self._created,
            "finished_at": self._finished,
            "fine_tuned_model": self._labels["name"] if status == "succeeded" else None,
            "error": error and {"code": "failed", "message": str(error), "param": error.param},
            "trained_tokens": sum(entry["tokens"] for entry in log),
            "step": len(log),
            "organization_id": "raysharded",
            "result_files": [],
            "validation_file": None,
        }
        if after is not None:
            described |= {"losses": [entry["loss"] for entry in log[after:]], "log": log[after:]}
        return described

    def _end(self, result: Future[Trained]) -> None:
        error, self._finished = result.exception(), int(time.time())
        if isinstance(error, Exception) and not isinstance(error, StoppedError):
            self._error = Refusal.of(error)
        self._ending = "failed" if self._error else "cancelled" if error else "succeeded"
        self._tuning = None  # With it go the examples.
        self.ended.set()


class Jobs:
    def __init__(self) -> None:
        self._jobs: dict[str, Job] = {}

    @property
    def newest_first(self) -> list[Job]:
        return list(self._jobs.values())[::-1]

    def new_id(self) -> str:
        if sum(not job.ended.is_set() for job in self.newest_first) >= MAX_UNFINISHED_JOBS:
            message = f"{MAX_UNFINISHED_JOBS} jobs are waiting or running. Try again later."
            raise Refusal(429, message, "queue_full")
        return f"ftjob-{uuid.uuid4().hex[:24]}"

    def add(self, job: Job) -> None:
        self._jobs[job.id] = job
        for old in self.newest_first[_REMEMBERED_JOBS:]:
            if old.ended.is_set():
                del self._jobs[old.id]

    def get(self, identity: str) -> Job | None:
        return self._jobs.get(identity)

    def cancel_all(self) -> None:
        """Each saves a checkpoint, and has then ended."""
        for job in self.newest_first:
            job.cancel()

    @property
    def unfinished(self) -> bool:
        return not all(job.ended.is_set() for job in self.newest_first)
