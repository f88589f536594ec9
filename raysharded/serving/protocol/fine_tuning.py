"""`/v1/fine_tuning/jobs`: OpenAI's jobs, but with the examples in the request."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from pydantic import Field, StrictStr

from raysharded.config import TrainOptions, setting_error
from raysharded.errors import InputError
from raysharded.serving.job_records import FOLDER_NAME
from raysharded.serving.jobs import Job, LiveJob
from raysharded.serving.protocol.adapters import check_name, need_root
from raysharded.serving.protocol.exchange import Body, Json, parse_fields
from raysharded.serving.service import Service
from raysharded.training.files import numbered
from raysharded.training.recipe import Wishes
from raysharded.training.rows import check_rows
from raysharded.tuning import Tuning

CANCEL_SECONDS = 30

T = TypeVar("T")

_FolderName = Annotated[StrictStr, Field(pattern=FOLDER_NAME)]
_Number = Annotated[float, Field(gt=0)] | Literal["auto"]


class _Hyperparameters(Body):
    n_epochs: _Number = "auto"
    batch_size: _Number = "auto"
    learning_rate_multiplier: _Number = "auto"

    @property
    def settings(self) -> Json:
        factor = self.learning_rate_multiplier
        rate = factor if factor == "auto" else factor * TrainOptions().lr
        given = {"epochs": self.n_epochs, "batch_size": self.batch_size, "lr": rate}
        return {name: value for name, value in given.items() if value != "auto"}


class _JobRequest(Body):
    """Less the training settings."""

    examples: list[Any] | None = None
    model: StrictStr | None = None
    name: _FolderName | None = None
    suffix: _FolderName | None = None
    hyperparameters: _Hyperparameters = _Hyperparameters()
    training_file: Annotated[StrictStr, Field(max_length=512)] = ""
    metadata: dict[str, Annotated[StrictStr, Field(max_length=512)]] | None = Field(
        None, max_length=16
    )


def create(body: bytes, service: Service) -> Json:
    root, runtime, identity = need_root(service), service.working(), service.jobs.new_id()
    fields = parse_fields(body)
    settings = {name: fields.pop(name) for name in fields.keys() & TrainOptions.model_fields}
    request = _JobRequest(**fields)
    options = TrainOptions.layered(request.hyperparameters.settings, settings)
    if not request.examples:
        raise setting_error("examples", "Put the rows in 'examples': this server stores no files.")
    name = request.name or request.suffix or identity
    check_name(service, name, "name")
    if (root / name).is_symlink():
        raise setting_error("name", f"{name!r} is a link under the --adapter-root.")
    if 0 < runtime.adapters.vacancies <= sum(service.peers.ask(_reservations, seconds=5)):
        raise InputError(
            "Other jobs will take the room that is left for adapters. Unload one, or raise "
            "--max-adapters."
        )
    start = service.adapter(request.model)
    wishes = Wishes(options, start=start and runtime.adapters.sources.get(start))
    rows = check_rows(numbered(request.examples, "examples"))
    labels = {"name": name, "model": start or service.options.name}
    labels |= request.model_dump(include={"training_file", "metadata"})
    everywhere = partial(service.roster.load, runtime)
    begin = partial(Tuning.of, runtime, wishes, rows, root / name, name, load=everywhere)
    job = service.jobs.start(identity, labels, begin)
    if service.draining:  # It began meanwhile.
        job.cancel()
    return job.describe()


def _reservations(service: Service) -> int | None:
    return service.runtime.adapters.reservations if service.runtime else None


# A job lives on the replica that took it, and the others ask it these. Then they read its record.


def list_jobs(service: Service) -> list[Json]:
    return [job.describe() for job in service.jobs.newest_first]


def of_live_job(
    service: Service, identity: str, question: Callable[..., T], *more: int
) -> T | None:
    job = service.jobs.get(identity)
    return question(job, *more) if job else None


def describe(job: Job, after: int) -> Json:
    return job.describe(after)


def cancel(job: Job) -> Json:
    """Answers once the job has saved, unless that takes long."""
    if isinstance(job, LiveJob):
        job.cancel()
        job.ended.wait(CANCEL_SECONDS)
    return job.describe()


def outcome(job: Job) -> tuple[str, Path]:
    return job.status, job.folder
