"""`/v1/fine_tuning/jobs`: OpenAI's jobs, but with the examples in the request."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TypeVar

from raysharded.chat.messages import Json
from raysharded.config import TrainOptions, setting_error
from raysharded.errors import InputError
from raysharded.isolation import Cancellation
from raysharded.serving.apis.adapters import check_name, need_root
from raysharded.serving.jobs import Job, LiveJob
from raysharded.serving.parsing.jobs import JobReader, JobRequest
from raysharded.serving.service import Service
from raysharded.training.recipe import Tokenize, TrainRequest
from raysharded.tuning import Tuning

CANCEL_SECONDS = 30
_READ_SECONDS = 900

T = TypeVar("T")


def create(body: bytes, service: Service, cancellation: Cancellation) -> Json:
    """The rows are read and tokenized in a worker, which ends if the client leaves."""
    identity, worker = service.jobs.new_id(), service.parse_pool.job_worker()
    call = partial(worker.call, seconds=_READ_SECONDS)
    try:
        with cancellation.covering(worker):
            request, options = call(JobReader.read, body)
            return _start(service, identity, request, options, partial(call, JobReader.encode))
    finally:
        worker.kill()


def _start(
    service: Service, identity: str, request: JobRequest, options: TrainOptions, tokenize: Tokenize
) -> Json:
    root, runtime = need_root(service), service.working()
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
    train_request = TrainRequest(options, start=start and runtime.adapters.sources.get(start))
    labels = {"name": name, "model": request.model or service.options.name}
    labels |= request.model_dump(include={"training_file", "metadata"})
    everywhere = partial(service.lora_registry.load, runtime)
    begin = partial(Tuning.of, runtime, train_request, tokenize, root / name, name, load=everywhere)
    job = service.jobs.start(identity, labels, begin)
    if service.draining:  # It began meanwhile.
        job.cancel()
    return job.describe()


def _reservations(service: Service) -> int | None:
    return service.runtime.adapters.reservations if service.runtime else None


# A job runs on the replica that accepted it. Other replicas call these functions there, and
# otherwise read the job's record.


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
