"""What a stage keeps for each running request, by the request's row."""

from __future__ import annotations

import copy
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from torch import Tensor

from raysharded.layers.context import RequestState, SequenceSlice
from raysharded.protocol import Feedback, SchedulerOutput, StageInput


class UnreadDrafts(NamedTuple):
    """One request's, while a drafter makes them."""

    on_device: Tensor
    on_host: Tensor
    """Read it only after their step has finished."""


@dataclass(eq=False)
class RunningRequest:
    row: int
    tokens: list[int]
    """Only the first and the last stage learn of those that are sampled."""
    prompt_length: int
    adapter: int
    drafts: list[int] = field(default_factory=list)
    """For its next step. They are zeros while there are `unread_drafts`."""
    unread_drafts: UnreadDrafts | None = None
    num_unread: int = 0
    """Its steps that have been launched, and whose tokens have not come back."""
    mask: bytes = b""
    """The last that its grammar sent."""


class RequestTable:
    def __init__(self, lookbehind: int) -> None:
        self._lookbehind = lookbehind
        self._requests: dict[int, RunningRequest] = {}
        self._unread: dict[int, list[RunningRequest]] = {}
        """By the step's number: those that it samples for. Their rows may have new owners since."""
        self._states: dict[int, RequestState] = {}
        """Of transformers' recurrent layers."""

    def __len__(self) -> int:
        return len(self._states)

    def update(self, step: SchedulerOutput) -> list[RunningRequest]:
        """Returns the step's requests."""
        for row in step.freed:
            self._requests.pop(row, None)
        for row, tokens, prompt_length, adapter, _ in step.new:
            self._requests[row] = RunningRequest(row, tokens.tolist(), prompt_length, adapter)
        for source, target in step.state_copies:
            self._states[target] = copy.deepcopy(self._states.get(source, RequestState()))
        for row in step.freed:
            self._states.pop(row, None)
        return [self._requests[row] for row in step.spans[0].tolist()]

    def take_tokens(self, step: SchedulerOutput, requests: list[RunningRequest]) -> StageInput:
        """On the first stage. A token that is still unread is given as 0."""
        token_ids: list[int] = []
        spans = []
        for request, start, most in zip(requests, *step.spans[1:].tolist(), strict=True):
            known = len(request.tokens)
            start = min(start, known - 1 + request.num_unread)
            own = request.tokens[start : start + most] or [0]
            drafts, request.drafts = request.drafts[: most - len(own)], []
            token_ids += own
            token_ids += drafts
            spans.append((start, len(own) + len(drafts), len(drafts)))
        given = StageInput(np.array(token_ids, np.int32), np.array(spans, np.int32).T)
        if count := self._lookbehind:
            before = (
                [-1] * count + request.tokens[max(start - count, 0) : start]
                for request, (start, *_) in zip(requests, spans, strict=True)
            )
            given.preceding = np.array([each[-count:] for each in before], np.int32)
        return given

    def expect(self, number: int, requests: list[RunningRequest]) -> None:
        """That step samples tokens for them."""
        if requests:
            self._unread[number] = requests
        for request in requests:
            request.num_unread += 1

    def record(self, number: int, feedback: Feedback) -> None:
        """A request whose step failed has ended, but steps in flight still need a token for it."""
        if not (requests := self._unread.pop(number, None)):
            return
        for request, tokens in zip(requests, feedback.tokens or [[0]] * len(requests), strict=True):
            request.tokens += [max(token, 0) for token in tokens]
            request.num_unread -= 1
        for index, drafts in feedback.drafts.items():
            requests[index].drafts = drafts

    def sequences(self, rows: np.ndarray, spans: np.ndarray) -> list[SequenceSlice]:
        sequences, first = [], 0
        for row, start, count in zip(rows.tolist(), *spans[:2].tolist(), strict=True):
            if start == 0 or row not in self._states:
                self._states[row] = RequestState()
            sequences.append(
                SequenceSlice(slice(first, first := first + count), self._states[row], start)
            )
        return sequences
