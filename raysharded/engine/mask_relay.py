"""Bring grammars' masks to the sampler, without letting one slow grammar hold up the others.

With a lookahead, a step is sent before its masks are known, and only its sampler waits for them.
Without one, the next step waits. Either wait is bounded.
"""

from __future__ import annotations

import time
from typing import cast

from raysharded.engine.executor import Executor
from raysharded.engine.request import Generation, Request
from raysharded.engine.scheduler import ScheduledRequest, Scheduler
from raysharded.engine.steps import Spans
from raysharded.protocol import LateMasks, SchedulerOutput

_GRACE_SECONDS = (0.01, 0.05)
"""By the lookahead. With one, a mask that is late costs its request a replay."""


class MaskRelay:
    def __init__(self, scheduler: Scheduler[Request]) -> None:
        self._scheduler = scheduler
        self._deadlines: dict[ScheduledRequest[Request], float] = {}
        """For the masks that follow each span's last token; the earliest first."""
        self._awaiting: dict[int, dict[int, ScheduledRequest[Request]]] = {}
        """By the number of a step, and by sequence: the spans that it lacks masks for."""

    @property
    def are_due(self) -> bool:
        return bool(self._deadlines)

    @property
    def deadline(self) -> float | None:
        return next(iter(self._deadlines.values()), None)

    def attach(self, step: SchedulerOutput, spans: Spans) -> None:
        """Give a new step the masks that are known."""
        late = {}
        for index in step.sampled:
            if (request := _generation(spans[index])).has_grammar:
                if _has_masks(spans[index]):
                    step.masks[index] = request.take_masks()
                else:
                    late[index] = spans[index]
        if late:
            step.awaits_masks, self._awaiting[step.number] = True, late

    def expect(self, span: ScheduledRequest[Request], lookahead: int) -> None:
        self._deadlines[span] = time.monotonic() + _GRACE_SECONDS[lookahead]

    def arrived(self, span: ScheduledRequest[Request]) -> None:
        if self._deadlines.pop(span, None):
            _generation(span).mask_pace.note_on_time()

    def expire(self) -> None:
        """A step that waits for a late mask goes on without that request. Its recurrent state may
        have advanced already, so the request is replayed."""
        while (deadline := self.deadline) and deadline <= time.monotonic():
            del self._deadlines[span := next(iter(self._deadlines))]
            if span.current:
                _generation(span).mask_pace.note_late()
                if span.sequence.samples_sent > span.sample:
                    self._scheduler.preempt(span.sequence)

    def send_ready(self, executor: Executor) -> None:
        for number, spans in list(self._awaiting.items()):
            if all(_has_masks(span) or not span.current for span in spans.values()):
                del self._awaiting[number]
                masks = {i: _generation(s).take_masks() for i, s in spans.items() if s.current}
                executor.send_masks(number, LateMasks(masks))


def _generation(span: ScheduledRequest[Request]) -> Generation:
    return cast(Generation, span.sequence)


def _has_masks(span: ScheduledRequest[Request]) -> bool:
    return span.sequence.samples_settled == span.sample - 1
