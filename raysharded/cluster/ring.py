"""The coordinator's end of the links that join a pipeline's stages."""

from __future__ import annotations

import itertools
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any

from raysharded import protocol
from raysharded.cluster import wire
from raysharded.cluster.links import LARGEST_MESSAGE, Address, Inbox, Outbox
from raysharded.cluster.worker import Neighbours
from raysharded.engine.executor import PipelineDownError
from raysharded.protocol import SchedulerOutput

# Past this, the object store is the faster way.
_LARGEST_HIDDEN = 2**20
_QUIET_MILLISECONDS = 250


class Ring:
    """Its futures give what came back, even if that is an error."""

    def __init__(self, host: str, stages: list[Address], on_quiet: Callable[[], None]) -> None:
        """A link does not tell that its peer has died, so `on_quiet` is called every so often
        while answers are awaited and none comes."""
        self._inbox, self._addresses, self._on_quiet = Inbox(host), stages, on_quiet
        self._stages = [Outbox(address) for address in stages]
        self._awaited: dict[int, Future[Any]] = {}
        self._probes = itertools.count(-1, -1)
        self._sending = threading.Lock()
        self._closed: PipelineDownError | None = None
        threading.Thread(target=self._listen, name="raysharded-ring", daemon=True).start()

    def neighbours(self, stage: int) -> Neighbours:
        following = (stage + 1) % len(self._addresses)
        return Neighbours(self._inbox.address, self._addresses[following], not stage, not following)

    def offer(self, number: int, step: SchedulerOutput, hidden_bytes: int) -> Future[Any] | None:
        """Send a step, unless it is too large. `hidden_bytes` are those of one token."""
        travelling = len(step.token_ids) * hidden_bytes * (len(self._stages) > 1)
        if step.logits_for or travelling > _LARGEST_HIDDEN:
            return None
        data = wire.encode(number, step)
        return self._send(0, number, data) if len(data) < LARGEST_MESSAGE // 2 else None

    def silent_stages(self, seconds: float) -> list[int]:
        pings = [self._probe(stage, protocol.Ping()) for stage in range(len(self._stages))]
        wait(pings, seconds)
        return [stage for stage, ping in enumerate(pings) if not ping.done()]

    def time_round(self, hidden_bytes: int, seconds: float) -> float | None:
        """From the first stage to the first stage. None if that takes longer than `seconds`."""
        times = []
        for message in (protocol.Ping(), protocol.Echo(bytes(hidden_bytes))):
            began = time.perf_counter()
            if not wait([self._probe(0, message)], seconds).done:
                return None
            times.append(time.perf_counter() - began)
        return max(times[1] - times[0], 0)

    def close(self, cause: PipelineDownError) -> None:
        with self._sending:
            if self._closed:
                return
            self._closed = cause
            for stage in self._stages:
                stage.send(0, protocol.Closed())
                stage.close()
            awaited, self._awaited = self._awaited, {}
        for answer in awaited.values():
            answer.set_exception(cause)

    def _probe(self, stage: int, message: wire.Message) -> Future[Any]:
        number = next(self._probes)
        return self._send(stage, number, wire.encode(number, message))

    def _send(self, stage: int, number: int, data: bytes) -> Future[Any]:
        answer: Future[Any] = Future()
        with self._sending:
            if self._closed:
                answer.set_exception(self._closed)
            else:
                self._awaited[number] = answer
                self._stages[stage].send_encoded(data)
        return answer

    def _listen(self) -> None:
        while not self._closed:
            if self._inbox.socket.poll(_QUIET_MILLISECONDS):
                number, message = self._inbox.receive()
                with self._sending:
                    answer = self._awaited.pop(number, None)
                if answer:
                    answer.set_result(message)
            elif self._awaited:
                self._on_quiet()
        self._inbox.close()
