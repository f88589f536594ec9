"""The one thread on which a stage works, whether the work comes through Ray or over its link."""

from __future__ import annotations

import logging
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

from raysharded import protocol
from raysharded.cluster import wire
from raysharded.cluster.links import Address, Inbox, Outbox
from raysharded.errors import RayShardedError
from raysharded.protocol import Feedback, StepMessage
from raysharded.stage.step_queue import StageOutput, StepQueue

log = logging.getLogger(__name__)

T = TypeVar("T")


class Neighbours(NamedTuple):
    coordinator: Address
    following: Address
    """For the last stage, that is the first."""
    is_first: bool
    is_last: bool


class Worker:
    def __init__(self, new_queue: Callable[[], StepQueue], alert_seconds: float = 0) -> None:
        """For `alert_seconds` after a step, a linked worker polls instead of sleeping: a core that
        has slept takes a third of a millisecond longer."""
        self._new_queue, self._alert_seconds = new_queue, alert_seconds
        self._jobs: deque[tuple[Callable[[], Any], Future[Any]]] = deque()
        self._has_jobs = threading.Event()
        self._link: _Link | None = None
        threading.Thread(target=self._work, name="raysharded-stage", daemon=True).start()

    def call(self, job: Callable[[], T]) -> T:
        """Between two steps."""
        answer: Future[T] = Future()
        self._jobs.append((job, answer))
        self._has_jobs.set()
        if link := self._link:
            link.inbox.wake()
        return answer.result()

    def run(self, messages: Iterable[tuple[int, wire.Message]]) -> tuple[int, StageOutput]:
        """One step that comes through Ray, with all that it needs."""

        def job() -> tuple[int, StageOutput]:
            queue = self._new_queue()
            for number, message in messages:
                assert isinstance(message, StepMessage | RayShardedError)
                queue.put(number, message)
            [output] = queue.drain()
            return output

        return self.call(job)

    def listen(self, host: str) -> Address:
        """For a new pipeline."""

        def relink() -> Address:
            self._unlink()
            self._link = _Link(Inbox(host), self._new_queue, self._alert_seconds)
            return self._link.inbox.address

        return self.call(relink)

    def connect(self, neighbours: Neighbours) -> None:
        self.call(lambda: self._link.connect(neighbours) if self._link else None)

    def unlink(self) -> None:
        """Drop whatever steps an earlier pipeline has left."""
        self.call(self._unlink)

    def _work(self) -> None:
        while True:
            try:
                self._go_round()
            except Exception:  # The coordinator's deadline does the rest.
                log.exception("The stage's link failed")
                self._unlink()

    def _go_round(self) -> None:
        """Steps and jobs take turns, so that neither training nor generation starves."""
        if not self._link:
            if not self._jobs:
                self._has_jobs.wait()
            self._has_jobs.clear()
        elif not self._link.work(may_sleep=not self._jobs or self._link.is_mid_step):
            self._unlink()
        if self._jobs and not (self._link and self._link.is_mid_step):
            if self._link:
                self._link.finish_launched()
            job, answer = self._jobs.popleft()
            try:
                answer.set_result(job())
            except Exception as error:
                answer.set_exception(error)

    def _unlink(self) -> None:
        link, self._link = self._link, None
        if link:
            link.close()


class _Link:
    """A stage's place in one pipeline's ring."""

    def __init__(
        self, inbox: Inbox, new_queue: Callable[[], StepQueue], alert_seconds: float
    ) -> None:
        self.inbox, self._new_queue = inbox, new_queue
        self._alert_seconds, self._alert_until = alert_seconds, 0.0
        self._outboxes: list[Outbox] = []
        self._has_steps = False
        self._has_traffic = False
        """Whether the latest step was more than a heartbeat."""

    @cached_property
    def _queue(self) -> StepQueue:
        """Made with the first step, since links are also timed before anything is loaded."""
        self._has_steps = True
        return self._new_queue()

    @property
    def is_mid_step(self) -> bool:
        return self._has_steps and self._queue.is_mid_step

    def connect(self, neighbours: Neighbours) -> None:
        self._is_first, self._is_last = neighbours.is_first, neighbours.is_last
        self._outboxes = [Outbox(neighbours.coordinator), Outbox(neighbours.following)]
        self._coordinator, self._following = self._outboxes

    def work(self, may_sleep: bool) -> bool:
        """Take what has come, and do what can be done. Tells whether the link is still wanted."""
        polls = (self._has_steps and self._queue.is_busy) or time.monotonic() < self._alert_until
        received = self.inbox.receive(None if may_sleep and not polls else 0)
        if not all(self._take(*wire.decode(data)) for data in received):
            return False
        if self._has_steps:
            self._send(self._queue.advance())
        if polls and not received:
            os.sched_yield()
        return True

    def finish_launched(self) -> None:
        if self._has_steps:
            self._send(self._queue.finish_launched())

    def close(self) -> None:
        self.inbox.close()
        for outbox in self._outboxes:
            outbox.close()

    def _take(self, number: int, message: wire.Message) -> bool:
        if isinstance(message, StepMessage | RayShardedError):
            self._queue.put(number, message)
            if isinstance(message, protocol.SchedulerOutput):
                self._has_traffic = not message.is_empty
                self._stay_alert()
        elif isinstance(message, protocol.Ping):
            self._coordinator.send(wire.encode(number, message))
        elif isinstance(message, protocol.Echo):
            self._following.send(wire.encode(number, protocol.Ping() if self._is_last else message))
        return not isinstance(message, protocol.Closed)

    def _send(self, outputs: Iterable[tuple[int, StageOutput]]) -> None:
        for number, output in outputs:
            if self._is_last and not self._is_first:
                self._following.send(wire.encode(number, Feedback.of(output)))
            outbox = self._coordinator if self._is_last else self._following
            outbox.send(*wire.encode_parts(number, output))
            self._stay_alert()

    def _stay_alert(self) -> None:
        if self._has_traffic:
            self._alert_until = time.monotonic() + self._alert_seconds
