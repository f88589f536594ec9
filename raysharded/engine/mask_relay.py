"""Bring grammars' masks to the sampler, without letting one slow grammar hold up the others.

With a lookahead, a step is sent before its masks are known, and only its sampler waits for them.
Without one, the next step waits. Either wait is bounded.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import NamedTuple, cast

from raysharded.engine.executor import Executor
from raysharded.engine.matchers import Mask
from raysharded.engine.request import Generation, Request
from raysharded.engine.scheduler import ScheduledRequest, Scheduler
from raysharded.engine.steps import Spans
from raysharded.protocol import LateMasks, SchedulerOutput

_GRACE_SECONDS = (0.01, 0.05)
"""By the lookahead. With one, a mask that is late costs its request a replay."""


class _Arrived(NamedTuple):
    span: ScheduledRequest[Request]
    masks: list[Mask]
    accept: Callable[[], None]


class MaskRelay:
    def __init__(self, scheduler: Scheduler[Request], lookahead: int) -> None:
        self._scheduler, self._lookahead = scheduler, lookahead
        self._deadlines: dict[ScheduledRequest[Request], float] = {}
        """For the masks that follow each span's last token; the earliest first."""
        self._awaiting: dict[int, dict[int, ScheduledRequest[Request]]] = {}
        """By the number of a step, and by sequence: the spans that it lacks masks for."""
        self._arrived: dict[Request, _Arrived] = {}

    def restart(self, lookahead: int) -> None:
        """Forget the steps of a pipeline that has gone."""
        self._lookahead, self._deadlines, self._awaiting, self._arrived = lookahead, {}, {}, {}

    @property
    def holds_next_step(self) -> bool:
        """A step that was made now would lack these requests, and so split the batch."""
        held = (span.sequence for span in self._deadlines if span.current)
        return any(request.runs_ahead or not self._lookahead for request in held)

    @property
    def deadline(self) -> float | None:
        return next(iter(self._deadlines.values()), None)

    def attach(self, step: SchedulerOutput, spans: Spans) -> None:
        """Give a new step the masks that are known."""
        late = {}
        for index in step.sampled:
            if _generation(span := spans[index]).has_grammar:
                if self._has_masks(span):
                    step.masks[index] = self._take_masks(span)
                else:
                    late[index] = span
        if late:
            step.awaits_masks, self._awaiting[step.number] = True, late

    def expect(self, span: ScheduledRequest[Request]) -> None:
        self._deadlines[span] = time.monotonic() + _GRACE_SECONDS[self._lookahead]

    def receive(
        self, span: ScheduledRequest[Request], masks: list[Mask], accept: Callable[[], None]
    ) -> None:
        """`accept` gives the request its token. `relay` calls it once the masks are on their way,
        since the device waits for those and not for the token's text."""
        if self._deadlines.pop(span, None):
            _generation(span).mask_pace.note_on_time()
        if span.current:
            self._arrived[span.sequence] = _Arrived(span, masks, accept)

    def expire(self) -> None:
        """A step that waits for a late mask goes on without that request. Its recurrent state may
        have advanced already, so the request is replayed."""
        while (deadline := self.deadline) and deadline <= time.monotonic():
            del self._deadlines[span := next(iter(self._deadlines))]
            if span.current:
                _generation(span).mask_pace.note_late()
                if span.sequence.samples_sent > span.sample:
                    self._scheduler.preempt(span.sequence)

    def relay(self, executor: Executor) -> None:
        """Send the masks of every step that has all of them."""
        waiting = len(self._awaiting)
        for number, spans in list(self._awaiting.items()):
            if all(not span.current or self._has_masks(span) for span in spans.values()):
                del self._awaiting[number]
                masks = {i: self._take_masks(span) for i, span in spans.items() if span.current}
                executor.send_masks(number, LateMasks(masks))
        if self._arrived and (len(self._awaiting) < waiting or not self.holds_next_step):
            arrived, self._arrived = self._arrived, {}
            for each in arrived.values():
                each.accept()

    def _has_masks(self, span: ScheduledRequest[Request]) -> bool:
        return span.sequence.samples_settled == span.sample - 1 or bool(self._arrived_for(span))

    def _arrived_for(self, span: ScheduledRequest[Request]) -> list[Mask] | None:
        own = self._arrived.get(span.sequence)
        return (
            own.masks if own and own.span.current and own.span.sample == span.sample - 1 else None
        )

    def _take_masks(self, span: ScheduledRequest[Request]) -> list[bytes | None]:
        return _generation(span).take_masks(self._arrived_for(span))


def _generation(span: ScheduledRequest[Request]) -> Generation:
    return cast(Generation, span.sequence)
