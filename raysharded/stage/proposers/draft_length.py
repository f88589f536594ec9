"""How many tokens to draft for a request, from how many of its drafts have been accepted."""

from __future__ import annotations

from dataclasses import dataclass, replace
from weakref import WeakKeyDictionary

from raysharded.stage.config import StageConfig
from raysharded.stage.input_batch import InputBatch
from raysharded.stage.limits import DRAFTED_SEQUENCES
from raysharded.stage.request_table import RunningRequest

_PRIOR_HITS, _PRIOR_MISSES, _DECAY = 2.0, 1.0, 0.9
_WAITING_COST = 0.1
"""In plain steps. After a step with drafts, the next cannot be launched ahead."""
_FIRST_REST, _LONGEST_REST, _LONGEST_INHERITED_REST = 16, 512, 128


def draft_cost(config: StageConfig, decodes: int) -> float:
    """Of one more draft for each of that many decodes, in plain steps of them all."""
    if not config.limits.streamed_tokens:
        return config.draft_cost
    # Every token fetches its own experts, so the larger the batch, the more of a step that is.
    return decodes * config.draft_cost / (1 + (decodes - 1) * config.draft_cost)


def best_length(rate: float, cost: float, most: int) -> int:
    """That with the most tokens for its time, if `rate` of the drafts that are reached hold."""
    best, best_speed, tokens = 0, 1.0, 1.0
    for count in range(1, most + 1):
        tokens += rate**count
        if (speed := tokens / (1 + _WAITING_COST + count * cost)) > best_speed:
            best, best_speed = count, speed
    return best


@dataclass
class DraftLength:
    """It takes the length with the most tokens for its time. If none pays, it rests for some
    steps and then probes with one draft. Each probe that fails makes the next rest longer."""

    cost: float
    """Of making and checking one draft, in plain steps."""
    hits: float = _PRIOR_HITS
    misses: float = _PRIOR_MISSES
    rest: int = _FIRST_REST
    resting: int = 0
    """Steps left."""
    checking: range = range(0)
    """The positions of the drafts in its last step."""

    def observe(self, start: int, num_drafts: int) -> None:
        """Where a decode starts shows how many of the step before's drafts were accepted."""
        if (checked := self.checking) and start <= checked.stop:
            self._judge(start - checked.start, len(checked))
        self.checking = range(start + 1, start + 1 + num_drafts)

    def choose(self, most: int) -> int:
        if count := self._best(most):
            return count
        if self.resting:
            self.resting -= 1
            return 0
        self.resting, self.rest = self.rest, min(4 * self.rest, _LONGEST_REST)
        return 1

    def _judge(self, accepted: int, checked: int) -> None:
        if accepted and not self._best(1):
            if best_length(_PRIOR_HITS / (_PRIOR_HITS + _PRIOR_MISSES), self.cost, 1):
                self.hits, self.misses = _PRIOR_HITS, _PRIOR_MISSES
                return
            if best_length(1.0, self.cost, 1):  # Only a run of hits shows that such drafts pay.
                self.resting = 0
        self.hits = _DECAY * self.hits + accepted
        self.misses = _DECAY * self.misses + (accepted < checked)
        if accepted == checked:
            self.rest = max(self.rest // 2, _FIRST_REST)

    def _best(self, most: int) -> int:
        return best_length(self.hits / (self.hits + self.misses), self.cost, most)


class DraftLengths:
    """A new request starts from what the latest has learnt, so that a drafter that never pays is
    not tried afresh for each."""

    def __init__(self, config: StageConfig) -> None:
        self._config, self._latest = config, DraftLength(config.draft_cost)
        self._by_request: WeakKeyDictionary[RunningRequest, DraftLength] = WeakKeyDictionary()

    def choose(self, batch: InputBatch) -> dict[int, int]:
        """By sequence, for the decodes that are to get any. A prompt's first token does not wait
        for drafts."""
        step, counts = batch.step, {}
        most = step.max_drafts * (step.num_decodes <= DRAFTED_SEQUENCES)
        if not (most or batch.num_drafts.any()):
            return {}
        spans = zip(batch.requests, batch.starts.tolist(), batch.num_drafts.tolist(), strict=True)
        for sequence, (request, start, drafts) in zip(range(step.num_decodes), spans, strict=False):
            own = self._latest = self._by_request.get(request) or self._inherited()
            self._by_request[request] = own
            own.cost = draft_cost(self._config, step.num_decodes)
            own.observe(start, drafts)
            if count := most if step.fixes_drafts else most and own.choose(most):
                counts[sequence] = count
        return counts

    def _inherited(self) -> DraftLength:
        resting = min(self._latest.resting, _LONGEST_INHERITED_REST)
        return replace(self._latest, resting=resting, checking=range(0))
