"""All that a replica's front can ask of its engine."""

from __future__ import annotations

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from prometheus_client import Metric

from raysharded.chat.messages import Json
from raysharded.config import ServeOptions
from raysharded.isolation import run_cancellable
from raysharded.runtime import Runtime
from raysharded.serving.backend import figures
from raysharded.serving.backend.answers import LiveAnswers
from raysharded.serving.backend.fine_tuning import FineTuning
from raysharded.serving.backend.jobs import Job, LiveJob
from raysharded.serving.backend.lora_registry import LoraRegistry
from raysharded.serving.backend.served_models import ServedModels
from raysharded.serving.channel import Channel
from raysharded.serving.engine_protocol import CANCEL_JOB_SECONDS, Delivery, EngineState, Method
from raysharded.serving.notes import Notes
from raysharded.serving.parsing.adapters import LoadRequest
from raysharded.serving.parsing.generation import Parsed
from raysharded.training.snapshots import ADAPTER_FILES


class EngineServer:
    """Its coroutines run on `loop`, which reads the channel. What blocks goes to a thread."""

    def __init__(
        self,
        runtime: Runtime,
        options: ServeOptions,
        notes: Notes,
        channel: Channel,
        loop: asyncio.AbstractEventLoop,
    ) -> None:
        """Blocks while it restores the adapters. Then it tells the front that it is loaded."""
        self._runtime, self._channel, self._loop = runtime, channel, loop
        self._answers = LiveAnswers(runtime, options.max_queue)
        root = Path(options.adapter_root).expanduser().resolve() if options.adapter_root else None
        self.registry = LoraRegistry(notes, self._ask_peers, root)
        self.registry.restore(runtime, options.names)
        self._models = ServedModels(runtime, options.names, self.registry, root)
        self._fine_tuning = FineTuning(runtime, self._models, self._ask_peers)
        self._jobs, self._job_reader = self._fine_tuning.jobs, ThreadPoolExecutor(1)
        # Many threads, since an unload waits for requests and a cancellation for its job.
        self._on_thread = partial(loop.run_in_executor, ThreadPoolExecutor(96))
        self._publishing = threading.Lock()
        self._state, self._waiting = EngineState(), 0
        channel.handler, channel.before_reply = self, lambda: self._publish([])
        runtime.engine.after_delivery = lambda: self._publish(self._answers.take())
        self._publish([])
        channel.notify("loaded")

    @property
    def draining(self) -> bool:
        return self._fine_tuning.draining

    # Answers

    async def generate(self, numbers: range, parsed: Parsed, salt: bytes) -> None:
        """Returns once they are queued. Their pieces come with the updates."""
        await self._answers.generate(numbers, parsed, salt)

    async def score(self, numbers: range, parsed: Parsed, salt: bytes) -> None:
        self._answers.score(numbers, parsed, salt)

    def cancel(self, numbers: range) -> None:
        """A notification. It comes for every request that did not finish, a refused one too."""
        self._answers.cancel(numbers)

    # Figures

    async def ping(self) -> None:
        """Brings the front's copy of the state up to date."""

    async def status(self) -> Json:
        return figures.status(self._runtime)

    async def metrics(self) -> list[Metric]:
        return list(figures.metrics(self._runtime))

    # Adapters

    async def models(self) -> list[str]:
        return self._models.names

    async def check_model(self, name: str) -> None:
        self._models.check(name)

    async def recall_adapter(self, name: str) -> None:
        await self._on_thread(self._models.recall, name)

    async def load_adapter(self, request: LoadRequest) -> None:
        await self._on_thread(self._models.load, request.lora_name, request.lora_path)

    async def unload_adapter(self, name: str) -> None:
        await self._on_thread(self.registry.unload, self._runtime, name)

    async def follow_adapter(self, name: str) -> str | None:
        return await self._on_thread(self.registry.follow, self._runtime, name)

    async def adapter_reservations(self) -> int:
        return self._runtime.adapters.reservations

    # Jobs. A job runs on the replica that accepted it. Unless it is `recorded`, which reads its
    # record, the other replicas answer None.

    async def create_job(self, body: bytes) -> Json:
        return await run_cancellable(self._job_reader, partial(self._fine_tuning.create, body))

    async def list_jobs(self, recorded_but: set[str] | None = None) -> list[Json]:
        if recorded_but is None:
            return [job.describe() for job in self._jobs.newest_first]
        return await self._on_thread(self._jobs.describe_recorded, recorded_but)

    async def describe_job(self, identity: str, recorded: bool, after: int) -> Json | None:
        job = await self._job(identity, recorded)
        return await self._on_thread(job.describe, after) if job else None

    async def job_events(
        self, identity: str, recorded: bool, after: str | None, limit: int
    ) -> Json | None:
        job = await self._job(identity, recorded)
        return job.events(after, limit) if job else None

    async def cancel_job(self, identity: str, recorded: bool) -> Json | None:
        """Answers once the job has saved, unless that takes long."""
        if isinstance(job := await self._job(identity, recorded), LiveJob):
            job.cancel()
            await self._on_thread(job.ended.wait, CANCEL_JOB_SECONDS)
        return job.describe() if job else None

    async def job_files(self, identity: str, recorded: bool) -> dict[str, Path] | None:
        if not (job := await self._job(identity, recorded)):
            return None
        return {name: job.folder / name for name in ADAPTER_FILES if job.status == "succeeded"}

    async def is_training(self) -> bool:
        return self._jobs.unfinished

    # Ending

    async def drain(self) -> None:
        """Each job saves a checkpoint, and has then ended."""
        self._fine_tuning.drain()

    async def abort(self, reason: str) -> None:
        """Fail the answers under way."""
        await self._on_thread(self._runtime.engine.close, reason)

    async def close(self) -> None:
        self._fine_tuning.close()
        await self._on_thread(self._runtime.close)

    async def _job(self, identity: str, recorded: bool) -> Job | None:
        if recorded:
            return await self._on_thread(self._jobs.recorded, identity)
        return self._jobs.get(identity)

    def _ask_peers(self, method: Method, *arguments: Any, seconds: float) -> list[Any]:
        asking = self._channel.call("ask_peers", method, arguments, seconds)
        return asyncio.run_coroutine_threadsafe(asking, self._loop).result()

    def _publish(self, deliveries: list[Delivery]) -> None:
        """One message, unless there is nothing new."""
        engine = self._runtime.engine
        with self._publishing:  # Or an older state could overtake a newer one.
            state = EngineState(
                context=self._runtime.plan.limits.context,
                adapters=self._runtime.adapters.formats.copy(),
                trouble=engine.trouble,
                refuses=bool(engine.failure or engine.outage),
                failed=bool(engine.failure),
            )
            waiting, changed = engine.waiting, state != self._state
            if deliveries or changed or waiting != self._waiting:
                self._state, self._waiting = state, waiting
                self._channel.notify("update", deliveries, waiting, state if changed else None)
