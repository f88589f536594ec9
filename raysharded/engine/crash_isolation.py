"""Find out whether it is a request that kills the stages.

Whatever was in the pipeline at a loss is suspect, and is next run with nothing beside it. Only a
loss while it runs alone counts against a request, so its neighbours in a batch are never blamed.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from raysharded.engine.executor import PipelineDownError
from raysharded.engine.request import Request
from raysharded.engine.scheduler import ScheduledRequest

MOST_SETBACKS = 8


@dataclass
class _Record:
    setbacks: int = 0
    """Losses since it last gained a token in an ordinary step, or a culprit was found."""
    killed: list[int | None] = field(default_factory=list)
    """Stages that were lost while its suspect tokens ran alone."""


class CrashIsolator:
    def __init__(self) -> None:
        self._records: dict[Request, _Record] = {}
        self.culprits = 0

    @property
    def open(self) -> bool:
        """Whether a request has yet to be tried. Any thread may ask."""
        return any(request.suspect for request in self._records.copy())

    def charge(
        self, spans: list[ScheduledRequest[Request]], loss: PipelineDownError
    ) -> Iterator[tuple[Request, str]]:
        """Given what was in flight, the requests that must fail, each with the reason."""
        # A decode that ran ahead has no tokens but the last known one to be blamed for.
        spans = [
            replace(span, start=min(span.start, known - 1), stop=min(span.stop, known))
            for span in spans
            if (known := len(span.sequence.tokens))
        ]
        # What precedes the suspect tokens has run before without harm.
        replaying = all(s.sequence.suspect and s.stop <= s.sequence.suspect.start for s in spans)
        for span in spans:
            earlier = span.sequence.suspect or range(span.start, span.stop)
            span.sequence.suspect = range(
                min(earlier.start, span.start), max(earlier.stop, span.stop)
            )
        involved = dict.fromkeys(span.sequence for span in spans)
        for request in involved:
            record = self._records.setdefault(request, _Record())
            record.setbacks += 1
            if len(involved) == 1 and not replaying:
                record.killed.append(loss.stage)
            if record.killed.count(loss.stage) > 1:
                self.culprits += 1
                for each in self._records.values():
                    each.setbacks = 0  # They are explained now.
                yield request, f"A stage was lost twice while it ran only this request. {loss}"
            elif record.setbacks >= MOST_SETBACKS:
                yield request, f"This request was replayed {MOST_SETBACKS} times in vain. {loss}"

    def next_suspect(self) -> Request | None:
        """A running request that has been replayed up to its suspect tokens."""
        if not self._records:
            return None
        running = [request for request in self._records if request.suspect and request.is_running]
        # The likely culprit goes last, so that the others need not be tried again after it.
        unproven = [request for request in running if not self._records[request].killed]
        return next((request for request in unproven or running if request.pending <= 0), None)

    def note_success(self, spans: list[ScheduledRequest[Request]], trial: bool) -> None:
        for span in spans if self._records else ():
            request = span.sequence
            if not (span.current and request in self._records):
                continue
            if trial and span.stop >= request.suspect.stop:
                request.suspect = range(0)
                self._records[request].killed.clear()
            elif not trial and span.stop >= len(request.tokens):
                self.dismiss(request)

    def dismiss(self, request: Request) -> None:
        self._records.pop(request, None)
