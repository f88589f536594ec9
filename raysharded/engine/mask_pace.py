"""Whether a request's masks come fast enough to be computed while its next step runs."""

from __future__ import annotations

_FIRST_PROBATION = 8


class MaskPace:
    """A late mask costs its request a replay, so each one makes the next try rarer."""

    def __init__(self) -> None:
        self._to_prove, self._probation = 1, _FIRST_PROBATION

    @property
    def keeps_up(self) -> bool:
        return not self._to_prove

    def note_on_time(self) -> None:
        self._to_prove = max(self._to_prove - 1, 0)

    def note_late(self) -> None:
        if self.keeps_up:
            self._to_prove, self._probation = self._probation, 4 * self._probation
