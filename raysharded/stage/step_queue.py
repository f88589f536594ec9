"""Run a stage's steps in order, each as soon as what it needs has come.

Nothing here waits, neither for a message nor for the device. So a step is launched while the one
before it still runs, and a transport only has to pass messages in and outputs on.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import suppress
from typing import NamedTuple

import torch

from raysharded.errors import RayShardedError
from raysharded.protocol import (
    ExpertCacheStats,
    Feedback,
    LateMasks,
    ModelOutput,
    SchedulerOutput,
    StageInput,
    StepMessage,
    StepStats,
)
from raysharded.stage.input_batch import InputBatch
from raysharded.stage.model_runner import ModelRunner
from raysharded.stage.pending_output import PendingOutput
from raysharded.stage.request_table import RunningRequest
from raysharded.stage.stopwatch import Stopwatch

StageOutput = StageInput | ModelOutput | RayShardedError
"""An error passes down the stages in place of its step's activations."""

_MOST_LAUNCHED = 2


class _Launched(NamedTuple):
    stopwatch: Stopwatch
    read: Callable[[], StageInput | ModelOutput]
    stats: tuple[StepStats, ...]
    """Of the earlier stages."""
    output: PendingOutput | None = None
    """On the last stage, unless the step is empty."""
    read_experts: Callable[[], ExpertCacheStats] | None = None

    @property
    def is_plain(self) -> bool:
        return self.output is None or self.output.is_plain


class StepQueue:
    def __init__(self, runner: ModelRunner, blame: Callable[[Exception], RayShardedError]) -> None:
        self._runner, self._blame = runner, blame
        self._steps: deque[tuple[int, Generator[None, None, _Launched | RayShardedError]]] = deque()
        self._inputs: dict[int, StageInput | RayShardedError] = {}
        self._masks: dict[int, LateMasks] = {}
        self._launched: deque[tuple[int, _Launched | RayShardedError]] = deque()
        self.is_mid_step = False
        """Whether a forward pass has been launched, and its sampler waits for masks or drafts."""
        self._has_read_ahead = False
        """Whether the tokens of the one launched step have been taken, and its drafts have not."""

    @property
    def is_busy(self) -> bool:
        """Whether the device is working, so that `advance` will have more to give."""
        return bool(self._launched)

    def put(self, number: int, message: StepMessage | RayShardedError) -> None:
        if isinstance(message, SchedulerOutput):
            self._steps.append((number, self._launch(number, message)))
        elif isinstance(message, Feedback):
            self._runner.requests.record(number, message)
        elif isinstance(message, LateMasks):
            self._masks[number] = message
        else:
            self._inputs[number] = message

    def advance(self) -> Iterator[tuple[int, StageOutput]]:
        """Launch all that can be launched, and give the outputs that are ready."""
        while True:
            if self._launched and self._has_finished(self._launched[0][1]):
                yield self._collect()
            elif not (self._steps and len(self._launched) < _MOST_LAUNCHED and self._resume()):
                return

    def finish_launched(self) -> Iterator[tuple[int, StageOutput]]:
        """This waits for the device."""
        while self._launched:
            yield self._collect()

    def drain(self) -> Iterator[tuple[int, StageOutput]]:
        """All that can be done without another message. This waits for the device."""
        yield from self.advance()
        while self._launched:
            yield self._collect()
            yield from self.advance()

    def _resume(self) -> bool:
        """Whether the next step could be launched whole."""
        number, launching = self._steps[0]
        try:
            with torch.inference_mode():
                next(launching)
        except StopIteration as stop:
            self._steps.popleft()
            self._launched.append((number, stop.value))
            return True
        return False

    def _launch(
        self, number: int, step: SchedulerOutput
    ) -> Generator[None, None, _Launched | RayShardedError]:
        """It yields while a message is missing. A step that fails still takes its messages."""
        runner, config = self._runner, self._runner.config
        outcome: _Launched | RayShardedError | None = None
        try:
            requests = runner.update(step)
            if not self._has_input(number, step, requests):
                runner.prepare(step, requests)
        except Exception as error:
            requests, outcome = [], self._blame(error)
        given = yield from self._await_input(number, step, requests)
        decodes = requests[: step.num_decodes]
        on_device = config.is_first and any(request.num_unread for request in decodes)
        if requests and (config.is_first or config.is_last):
            runner.requests.expect(number, [requests[sequence] for sequence in step.sampled])
        if isinstance(given, RayShardedError):
            outcome = given
        elif outcome is None:
            try:
                batch = runner.batch_of(step, requests, given)
                batch.num_unread = len(decodes) * on_device
                outcome = yield from self._compute(number, batch)
            except Exception as error:
                outcome = self._blame(error)
        if config.is_last and step.awaits_masks:
            yield from self._await_masks(number)
            del self._masks[number]
        return outcome

    def _await_input(
        self, number: int, step: SchedulerOutput, requests: list[RunningRequest]
    ) -> Generator[None, None, StageInput | RayShardedError]:
        while not self._has_input(number, step, requests):
            yield
        if not self._runner.config.is_first:
            return self._inputs.pop(number)
        if not requests:
            return StageInput(step.spans[0, :0], step.spans[:, :0])
        return self._runner.requests.take_tokens(step, requests)

    def _has_input(
        self, number: int, step: SchedulerOutput, requests: list[RunningRequest]
    ) -> bool:
        if not self._runner.config.is_first:
            return number in self._inputs
        decodes = requests[: step.num_decodes]
        if not any(request.num_unread for request in decodes):
            return True
        return self._feeds_itself(decodes) or self._read_ahead()

    def _read_ahead(self) -> bool:
        """A drafter's passes then hide the time that the host takes to launch the next step."""
        if self._runner.takes_unread_tokens and len(self._launched) == 1:
            [(_, launched)] = self._launched
            if isinstance(launched, _Launched) and launched.output:
                with suppress(RuntimeError):  # The device has failed, which collecting reports.
                    self._has_read_ahead = launched.output.read_ahead()
        return self._has_read_ahead

    def _feeds_itself(self, decodes: list[RunningRequest]) -> bool:
        """Whether their positions are certain, and their tokens will be on this device in time."""
        return (
            self._runner.takes_unread_tokens
            and all(isinstance(each, _Launched) and each.is_plain for _, each in self._launched)
            and not any(request.drafts for request in decodes)
        )

    def _await_masks(self, number: int) -> Generator[None, None, LateMasks]:
        while number not in self._masks:
            self.is_mid_step = True
            yield
        self.is_mid_step = False
        return self._masks[number]

    def _await_drafts(self, batch: InputBatch) -> Generator[None, None, None]:
        while self._has_read_ahead:
            self.is_mid_step = True
            yield
        self.is_mid_step = False
        batch.read_drafts()

    def _compute(self, number: int, batch: InputBatch) -> Generator[None, None, _Launched]:
        runner, step, stats = self._runner, batch.step, batch.input.stats
        stopwatch = Stopwatch(runner.device)
        if step.is_empty:
            stopwatch.stop()
            nothing = ModelOutput() if runner.config.is_last else batch.input
            return _Launched(stopwatch, lambda: nothing, stats)
        if self._has_read_ahead:
            batch.find_unread_drafts()
        hidden, ctx = runner.forward(batch)
        experts = runner.offloaded.stats() if runner.offloaded else None
        if not (head := runner.head):
            read = runner.pass_on(batch, hidden)
            stopwatch.stop()
            return _Launched(stopwatch, read, stats, read_experts=experts)
        logits, masks = head.logits(batch, ctx, hidden), step.masks
        yield from self._await_drafts(batch)
        if step.awaits_masks:
            masks = masks | (yield from self._await_masks(number)).masks
        output = PendingOutput(
            batch, runner.requests, *head.sample(batch, ctx, hidden, logits, masks)
        )
        stopwatch.stop()
        return _Launched(stopwatch, output.read, stats, output, experts)

    def _has_finished(self, launched: _Launched | RayShardedError) -> bool:
        try:
            return isinstance(launched, RayShardedError) or launched.stopwatch.has_stopped()
        except RuntimeError:  # The device has failed, which collecting reports.
            return True

    def _collect(self) -> tuple[int, StageOutput]:
        (number, launched), self._has_read_ahead = self._launched.popleft(), False
        if isinstance(launched, _Launched):
            try:
                seconds, read_experts = launched.stopwatch.seconds(), launched.read_experts
                experts = read_experts() if read_experts else None
                stats = StepStats(seconds, self._runner.memory.read(), experts)
                output = launched.read()
                output.stats = (*launched.stats, stats)
                return number, output
            except Exception as error:
                launched = self._blame(error)
        if self._runner.config.is_last:
            self._runner.requests.record(number, Feedback())
        return number, launched
