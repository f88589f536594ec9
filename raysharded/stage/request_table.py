"""What a stage keeps for each running request, by the request's row."""

from __future__ import annotations

import copy

from raysharded.layers.context import RequestState, SequenceSlice
from raysharded.protocol import SchedulerOutput


class RequestTable:
    def __init__(self) -> None:
        self._states: dict[int, RequestState] = {}

    def __len__(self) -> int:
        return len(self._states)

    def update(self, step: SchedulerOutput) -> None:
        for source, target in step.state_copies:
            self._states[target] = copy.deepcopy(self._states.get(source, RequestState()))
        for row in step.freed:
            self._states.pop(row, None)

    def sequences(self, step: SchedulerOutput) -> list[SequenceSlice]:
        sequences, first = [], 0
        for row, start, count in zip(step.rows, *step.spans[:2].tolist(), strict=True):
            if start == 0 or row not in self._states:
                self._states[row] = RequestState()
            sequences.append(
                SequenceSlice(slice(first, first := first + count), self._states[row], start)
            )
        return sequences
