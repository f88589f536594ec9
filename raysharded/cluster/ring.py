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
from raysharded.cluster.links import Address, Inbox, Outbox
from raysharded.cluster.worker import Neighbours
from raysharded.engine.executor import PipelineDownError
from raysharded.protocol import LateMasks, SchedulerOutput

_QUIET_SECONDS = 0.25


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

    def submit(self, step: SchedulerOutput) -> Future[Any]:
        """To every stage at once."""
        return self._send(step.number, dict(enumerate(wire.encode_step(step, len(self._stages)))))

    def send_masks(self, number: int, masks: LateMasks) -> None:
        with self._sending:
            self._stages[-1].send(wire.encode(number, masks))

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
                stage.send(wire.encode(0, protocol.Closed()))
                stage.close()
            awaited, self._awaited = self._awaited, {}
        self._inbox.wake()
        for answer in awaited.values():
            answer.set_exception(cause)

    def _probe(self, stage: int, message: wire.Message) -> Future[Any]:
        number = next(self._probes)
        return self._send(number, {stage: wire.encode(number, message)})

    def _send(self, number: int, by_stage: dict[int, bytes]) -> Future[Any]:
        answer: Future[Any] = Future()
        with self._sending:
            if self._closed:
                answer.set_exception(self._closed)
            else:
                self._awaited[number] = answer
                for stage, data in by_stage.items():
                    self._stages[stage].send(data)
        return answer

    def _listen(self) -> None:
        while not self._closed:
            received = self._inbox.receive(_QUIET_SECONDS)
            for number, message in map(wire.decode, received):
                with self._sending:
                    answer = self._awaited.pop(number, None)
                if answer:
                    answer.set_result(message)
            if self._awaited and not received:
                self._on_quiet()
        self._inbox.close()
