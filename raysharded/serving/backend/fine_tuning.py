"""Start fine-tuning jobs: OpenAI's, but with the examples in the request."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from raysharded.chat.messages import Json
from raysharded.config import setting_error
from raysharded.errors import InputError
from raysharded.isolation import Cancellation, ForkServer
from raysharded.runtime import Runtime
from raysharded.serving.backend.jobs import Jobs
from raysharded.serving.backend.lora_registry import AskPeers
from raysharded.serving.backend.served_models import ServedModels
from raysharded.serving.parsing.jobs import TRAINING, VALIDATION, JobReader, JobRequest
from raysharded.training.eval_dataset import EvalDataset
from raysharded.training.recipe import Tokenize, TrainRequest
from raysharded.tuning import Tuning

_READ_SECONDS = 900
_WORKER_BYTES = 4 * 2**30


class FineTuning:
    def __init__(self, runtime: Runtime, models: ServedModels, ask_peers: AskPeers) -> None:
        self._runtime, self._models, self._ask_peers = runtime, models, ask_peers
        self.jobs, self.draining = Jobs(models.root), False
        self._readers: ForkServer | None = None

    def create(self, body: bytes, cancellation: Cancellation) -> Json:
        """For one thread at a time. The rows are read and tokenized in a worker, which ends if
        the client leaves."""
        identity = self.jobs.new_id()
        self._readers = self._readers or ForkServer(
            JobReader, task="Reading the examples", memory=_WORKER_BYTES
        )
        worker = self._readers.fork()
        call = partial(worker.call, seconds=_READ_SECONDS)
        try:
            with cancellation.covering(worker):
                request, options, validates = call(JobReader.read, body)
                training, validation = (
                    partial(call, JobReader.encode, name) for name in (TRAINING, VALIDATION)
                )
                held_out = EvalDataset(VALIDATION, validation) if validates else None
                train_request = TrainRequest(options, eval_dataset=held_out)
                return self._start(identity, request, train_request, training)
        finally:
            worker.kill()

    def drain(self) -> None:
        self.draining = True
        self.jobs.cancel_all()

    def close(self) -> None:
        self.draining = True
        if self._readers:
            self._readers.close()

    def _start(
        self, identity: str, request: JobRequest, train_request: TrainRequest, tokenize: Tokenize
    ) -> Json:
        runtime, models, root = self._runtime, self._models, self._models.root
        assert root
        runtime.engine.check()
        name = request.name or request.suffix or identity
        models.check_new_name(name, "name")
        if (root / name).is_symlink():
            raise setting_error("name", f"{name!r} is a link under the --adapter-root.")
        if (
            0
            < runtime.adapters.vacancies
            <= sum(self._ask_peers("adapter_reservations", seconds=5))
        ):
            raise InputError(
                "Other jobs will take the room that is left for adapters. Unload one, or raise "
                "--max-adapters."
            )
        start = models.recall(request.model)
        train_request = replace(train_request, start=start and runtime.adapters.sources.get(start))
        labels = {"name": name, "model": request.model or models.base_names[0]}
        labels |= request.model_dump(include={"training_file", "validation_file", "metadata"})
        load = partial(models.registry.load, runtime)
        begin = partial(Tuning.of, runtime, train_request, tokenize, root / name, name, load=load)
        job = self.jobs.start(identity, labels, begin)
        if self.draining:  # It began meanwhile.
            job.cancel()
        return job.describe()
