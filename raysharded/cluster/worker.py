"""The one thread on which a stage works, whether the work comes through Ray or over its link.

With links, a pipeline numbers its steps. They run in that order, by whichever way they came.
"""

from __future__ import annotations

import logging
import os
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any, NamedTuple, TypeVar

import zmq

from raysharded import protocol
from raysharded.cluster import wire
from raysharded.cluster.links import Address, Inbox, Outbox
from raysharded.errors import RayShardedError, StageError
from raysharded.protocol import ModelOutput, SchedulerOutput

log = logging.getLogger(__name__)

T = TypeVar("T")
Passing = SchedulerOutput | ModelOutput | RayShardedError

# More than can be in flight, which is two for each stage.
_REMEMBERED_STEPS = 1024


class Neighbours(NamedTuple):
    coordinator: Address
    following: Address
    """For the last stage, that is the first."""
    is_first: bool
    is_last: bool


class _Turn(NamedTuple):
    work: SchedulerOutput | RayShardedError | Callable[[], Any]
    answer: Future[Any] | None
    """Without one, the output goes on over the link."""


class Worker:
    def __init__(self, run: Callable[[SchedulerOutput], Passing], alert_seconds: float = 0) -> None:
        """`run` returns its errors. For `alert_seconds` after a step, a linked worker polls
        instead of sleeping: a core that has slept takes a third of a millisecond longer."""
        self._run, self._alert_seconds, self._alert_until = run, alert_seconds, 0.0
        self._jobs: deque[tuple[Callable[[], Any], Future[Any]]] = deque()
        self._bell, self._bell_push = os.pipe()
        self._poller = zmq.Poller()
        self._poller.register(self._bell, zmq.POLLIN)
        self._link: _Link | None = None
        threading.Thread(target=self._work, name="raysharded-stage", daemon=True).start()

    def call(self, job: Callable[[], T]) -> T:
        """Between two steps."""
        answer: Future[T] = Future()
        self._jobs.append((job, answer))
        os.write(self._bell_push, b"!")
        return answer.result()

    def in_turn(
        self, number: int | None, work: SchedulerOutput | RayShardedError | Callable[[], Any]
    ) -> Any:
        """After the steps with lower numbers."""
        if number is None:
            return self.call(partial(_perform, self._run, work))
        answer: Future[Any] = Future()

        def enqueue() -> None:
            if self._link:
                self._link.turns[number] = _Turn(work, answer)
            else:
                answer.set_result(StageError(_GIVEN_UP))

        self.call(enqueue)
        return answer.result()

    def listen(self, host: str) -> Address:
        """For a new pipeline."""

        def relink() -> Address:
            self._unlink()
            self._link = link = _Link(Inbox(host), self._run_and_stay_alert)
            self._poller.register(link.inbox.socket, zmq.POLLIN)
            return link.inbox.address

        return self.call(relink)

    def connect(self, neighbours: Neighbours) -> None:
        self.call(lambda: self._link.connect(neighbours) if self._link else None)

    def _run_and_stay_alert(self, step: SchedulerOutput) -> Passing:
        output = self._run(step)
        if len(step.token_ids):  # Not after a heartbeat.
            self._alert_until = time.monotonic() + self._alert_seconds
        return output

    def _wait_for_input(self) -> list[tuple[Any, int]]:
        while time.monotonic() < self._alert_until:
            if ready := self._poller.poll(0):
                return ready
            os.sched_yield()
        return self._poller.poll()

    def _work(self) -> None:
        while True:
            try:
                self._go_round()
            except Exception:  # The coordinator's deadline does the rest.
                log.exception("The stage's link failed")
                self._unlink()

    def _go_round(self) -> None:
        """Steps and jobs take turns, so that neither training nor generation starves."""
        busy = self._jobs or (self._link and self._link.has_work)
        for source, _ in self._poller.poll(0) if busy else self._wait_for_input():
            if source == self._bell:
                os.read(self._bell, 4096)
            elif self._link and not self._link.receive():
                self._unlink()
        while self._link and self._link.has_work:
            self._link.take_turn()
        if self._jobs:
            job, answer = self._jobs.popleft()
            try:
                answer.set_result(job())
            except Exception as error:
                answer.set_exception(error)

    def _unlink(self) -> None:
        if link := self._link:
            self._link = None
            self._poller.unregister(link.inbox.socket)
            link.close()


class _Link:
    """A stage's place in one pipeline's ring."""

    def __init__(self, inbox: Inbox, run: Callable[[SchedulerOutput], Passing]) -> None:
        self.inbox, self._run = inbox, run
        self.turns: dict[int, _Turn] = {}
        self._next = 0
        self._drawn: dict[int, list[int]] = {}
        self._outboxes: list[Outbox] = []

    def connect(self, neighbours: Neighbours) -> None:
        self._is_last, self._alone = neighbours.is_last, neighbours.is_first and neighbours.is_last
        self._outboxes = [Outbox(neighbours.coordinator), Outbox(neighbours.following)]
        self._coordinator, self._following = self._outboxes

    def receive(self) -> bool:
        """Take all that has come, and tell whether the link is still wanted."""
        while (wanted := self._take(*self.inbox.receive())) and self.inbox.socket.poll(0):
            pass
        return wanted

    def _take(self, number: int, message: wire.Message) -> bool:
        if isinstance(message, SchedulerOutput | RayShardedError):
            self.turns[number] = _Turn(message, None)
        elif isinstance(message, protocol.SampledTokens):
            self._remember(number, message.tokens)
        elif isinstance(message, protocol.Ping):
            self._coordinator.send(number, message)
        elif isinstance(message, protocol.Echo):
            self._following.send(number, protocol.Ping() if self._is_last else message)
        return not isinstance(message, protocol.Closed)

    @property
    def has_work(self) -> bool:
        if not (turn := self.turns.get(self._next)):
            return False
        follows = turn.work.follows if isinstance(turn.work, SchedulerOutput) else 0
        return not follows or self._next - follows in self._drawn

    def take_turn(self) -> None:
        number = self._next
        work, answer = self.turns[number]
        if isinstance(work, SchedulerOutput) and work.follows:
            tokens = self._drawn[number - work.follows]
            work = work.given(tokens) if tokens else StageError("The step before it failed.")
        output = _perform(self._run, work)
        if self._is_last and not callable(work):
            tokens = output.tokens if isinstance(output, ModelOutput) else []
            if self._alone:
                self._remember(number, tokens)
            else:
                self._following.send(number, protocol.SampledTokens(tokens))
        if answer:
            answer.set_result(output)
        else:
            (self._coordinator if self._is_last else self._following).send(number, output)
        del self.turns[number]
        self._next += 1

    def close(self) -> None:
        self.inbox.close()
        for outbox in self._outboxes:
            outbox.close()
        for _, answer in self.turns.values():
            if answer:
                answer.set_result(StageError(_GIVEN_UP))

    def _remember(self, number: int, tokens: list[int]) -> None:
        self._drawn[number] = tokens
        if len(self._drawn) > _REMEMBERED_STEPS:
            del self._drawn[next(iter(self._drawn))]


_GIVEN_UP = "The pipeline has been given up."


def _perform(
    run: Callable[[SchedulerOutput], Passing],
    work: SchedulerOutput | RayShardedError | Callable[[], Any],
) -> Any:
    if isinstance(work, RayShardedError):
        return work
    return run(work) if isinstance(work, SchedulerOutput) else work()
