"""Drive the stages through a batch, on the 1F1B (one forward, one backward) schedule."""

from __future__ import annotations

import math
import threading
from collections import deque
from collections.abc import Iterable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from raysharded.engine.core import Engine
from raysharded.engine.executor import Executor
from raysharded.engine.request import Request
from raysharded.errors import RayShardedError
from raysharded.layers.lora import Kind, Matrices
from raysharded.planning.plan import Plan
from raysharded.stage import train_commands

# How long a stage trains before it looks at its queue: while there are requests, and otherwise.
_SHARED_TURN_SECONDS, _TURN_SECONDS = 0.03, 1.0
_STOP_SECONDS = 0.1


class StoppedError(RayShardedError):
    def __init__(self, message: str = "The run was stopped, or its model closed.") -> None:
        super().__init__(message)


class Pass(NamedTuple):
    backward: bool
    micro_batch: int


def one_forward_one_backward(stage: int, stages: int, count: int) -> list[Pass]:
    """A stage's passes over `count` micro-batches. On the last stage, forward includes backward."""
    forwards = [Pass(False, index) for index in range(count)]
    ahead = stages - 1 - stage
    if not ahead:
        return forwards
    passes = forwards[:ahead]
    for index in range(count):
        passes += [*forwards[index + ahead : index + ahead + 1], Pass(True, index)]
    return passes


class PipelineSchedule:
    """A pass is sent only once its input exists and its stage is free. Stages take calls in
    order, so one that waited there would hold up generation."""

    def __init__(
        self, executor: Executor, engine: Engine, plan: Plan, stop: threading.Event
    ) -> None:
        self._executor, self._engine, self._stop = executor, engine, stop
        self._stage_of = {
            name: index
            for index, stage in enumerate(plan.stages)
            for linear in plan.footprint.spec.linears(stage.config.layers)
            for name in linear.lora_names
        }
        self._stages = len(plan.stages)
        self._rooms = [stage.pass_room for stage in plan.stages]

    def begin(self, command: train_commands.Begin) -> None:
        self._ask({stage: replace(command, room=room) for stage, room in enumerate(self._rooms)})

    def run(
        self,
        batches: list[train_commands.MicroBatch],
        weight: float | None,
        losses: Sequence[train_commands.TokenLoss] | None = None,
        reference: bool = False,
    ) -> list[np.ndarray]:
        """Each micro-batch's log-probabilities of its targets. With a `weight`, each adds that
        much of its loss's gradient; see `train_commands.Forward`."""
        stages, forwards = self._stages, [Pass(False, index) for index in range(len(batches))]
        queues = [
            deque(forwards if weight is None else one_forward_one_backward(s, stages, len(batches)))
            for s in range(stages)
        ]
        inputs: dict[tuple[int, Pass], Any] = {(0, each): None for each in forwards}
        working: dict[int, tuple[Future[train_commands.Progress], Any]] = {}
        found = []
        while any(queues):
            if self._stop.is_set():
                raise StoppedError
            for stage, queue in enumerate(queues):
                if queue and (stage, queue[0]) in inputs:
                    backward, index = queue[0]
                    loss = losses[index] if losses and stage == stages - 1 else None
                    start = (
                        train_commands.Backward(index)
                        if backward
                        else train_commands.Forward(index, batches[index], weight, loss, reference)
                    )
                    working[stage] = self._work(stage, start, inputs.pop((stage, queue[0])))
            self._wait(answer for answer, _ in working.values())
            for stage in [stage for stage, (answer, _) in working.items() if answer.done()]:
                answer, passed_on = working.pop(stage)
                finished, logprobs, stats = answer.result()
                self._engine.record_stats(stage, stats)
                if not finished:
                    working[stage] = self._work(stage, None, None)
                    continue
                if logprobs is not None:
                    found.append(logprobs)
                backward, index = queues[stage].popleft()
                backward = backward or stage == stages - 1
                if not backward or (stage and weight is not None):
                    inputs[stage + (-1 if backward else 1), Pass(backward, index)] = passed_on
        return found

    def generate(self, requests: Sequence[Request], answers: Iterable[Future[Any]]) -> None:
        """Run them until all their answers are there. None outlives this call."""
        pending = set(answers)
        try:
            self._engine.submit(*requests)
            while pending:
                pending = wait(pending, _STOP_SECONDS).not_done
                if self._stop.is_set():
                    raise StoppedError
                self._executor.check()
                self._engine.check()
        finally:
            self._engine.cancel(*requests)

    def gradient_norm(self) -> float:
        return math.sqrt(sum(self.tell(train_commands.Measure())))

    def read(self, kind: Kind, names: Iterable[str]) -> Matrices:
        shares = self._by_stage(names).items()
        found = self._ask({stage: train_commands.Read(kind, own) for stage, own in shares})
        return {name: pair for share in found for name, pair in share.items()}

    def write(self, kind: Kind, matrices: Matrices) -> None:
        self._ask(
            {
                stage: train_commands.Write(kind, {name: matrices[name] for name in own})
                for stage, own in self._by_stage(matrices).items()
            }
        )

    def tell(self, command: train_commands.TrainCommand) -> list[Any]:
        """Send the command to every stage, and return their answers."""
        return self._ask(dict.fromkeys(range(self._stages), command))

    def _by_stage(self, names: Iterable[str]) -> dict[int, list[str]]:
        shares: dict[int, list[str]] = {}
        for name in names:
            shares.setdefault(self._stage_of[name], []).append(name)
        return shares

    def _ask(self, each: dict[int, train_commands.TrainCommand]) -> list[Any]:
        answers = [self._send(stage, command, None)[0] for stage, command in each.items()]
        for answer in answers:
            self._wait([answer])
        return [answer.result() for answer in answers]

    def _work(
        self,
        stage: int,
        start: train_commands.Forward | train_commands.Backward | None,
        carried: Any,
    ) -> tuple[Future[train_commands.Progress], Any]:
        seconds = _SHARED_TURN_SECONDS if self._engine.busy else _TURN_SECONDS
        return self._send(stage, train_commands.Work(start, seconds), carried)

    def _send(
        self, stage: int, command: train_commands.TrainCommand, carried: Any
    ) -> tuple[Future[Any], Any]:
        self._executor.check()
        self._engine.check()
        return self._executor.train(stage, command, carried)

    def _wait(self, answers: Iterable[Future[Any]]) -> None:
        """Wait for the first answer. The engine detects a silent stage or a closed model."""
        pending = list(answers)
        while not wait(pending, _TURN_SECONDS, FIRST_COMPLETED).done:
            self._executor.check()
            self._engine.check()
