"""Decide which tokens go into each step."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from raysharded.engine.blocks import BlockPool
from raysharded.kernels.interface import blocks_for
from raysharded.stage.stage import Limits

# Shorter chunks lose more to dequantizing than they gain from overlapping.
_LEAST_PREFILL_CHUNK = 256


@dataclass(eq=False)
class Sequence:
    tokens: list[int]
    blocks: list[int] = field(default_factory=list, init=False)
    submitted: int = field(default=0, init=False)
    """Tokens that have entered the pipeline. Their keys are in place before any later step."""
    epoch: int = field(default=0, init=False)
    """Rises when the sequence loses its blocks, which voids its steps in flight."""

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.submitted


S = TypeVar("S", bound=Sequence)


@dataclass(frozen=True)
class Span(Generic[S]):
    """A sequence's share of one step."""

    sequence: S
    start: int
    stop: int
    epoch: int

    @property
    def current(self) -> bool:
        return self.epoch == self.sequence.epoch


class Scheduler(Generic[S]):
    """First come, first served. When blocks run out the youngest sequence gives its own up, and
    is later replayed from its tokens. The pool holds a whole context, so the oldest always ends."""

    def __init__(self, limits: Limits, depth: int) -> None:
        self._limits, self._depth = limits, depth
        self.pool = BlockPool(limits.kv_blocks)
        self.waiting: deque[S] = deque()
        self.running: list[S] = []
        self.preemptions = 0

    def add(self, sequence: S) -> None:
        self.waiting.append(sequence)

    def remove(self, sequence: S) -> None:
        (self.running if sequence.blocks else self.waiting).remove(sequence)
        self._reset(sequence)

    def audit(self) -> None:
        held = sum(len(sequence.blocks) for sequence in self.running)
        if held + self.pool.free != self.pool.size:
            raise AssertionError(f"{held} held + {self.pool.free} free != {self.pool.size} blocks")

    def schedule(self) -> list[Span[S]]:
        """The next step, with single tokens first. Empty if nothing can run now."""
        self._extend_running()
        self._admit()
        limits = self._limits
        prefills = [sequence for sequence in self.running if sequence.pending > 1]
        decodes = [sequence for sequence in self.running if sequence.pending == 1]

        # Each of the steps in flight should take about as long as the others.
        share = -(-(len(self.running) - len(prefills)) // self._depth)
        spans = [self._take(s, 1) for s in decodes[: min(share, limits.step_sequences)]]
        backlog = sum(sequence.pending for sequence in prefills)
        even = max(-(-backlog // self._depth), _LEAST_PREFILL_CHUNK)
        room = min(limits.step_tokens - len(spans), even)
        for sequence in prefills[: limits.step_sequences - len(spans)]:
            if room > 0:
                count = min(sequence.pending, room)
                spans.append(self._take(sequence, count))
                room -= count
        return sorted(spans, key=lambda span: span.stop - span.start > 1)

    def _extend_running(self) -> None:
        # Pre-empting shortens the list from its end, behind the loop's position.
        for sequence in self.running:
            while not self.pool.grow(sequence.blocks, len(sequence.tokens)):
                youngest = self.running.pop()
                self._reset(youngest)
                self.waiting.appendleft(youngest)
                self.preemptions += 1
                if youngest is sequence:
                    return

    def _admit(self) -> None:
        while self.waiting and len(self.running) < self._limits.step_sequences * self._depth:
            sequence = self.waiting[0]
            # A spare block for each one running, or the newcomer would soon be pre-empted.
            if blocks_for(len(sequence.tokens)) + len(self.running) > self.pool.free:
                return
            self.pool.grow(sequence.blocks, len(sequence.tokens))
            self.running.append(self.waiting.popleft())

    def _take(self, sequence: S, count: int) -> Span[S]:
        sequence.submitted += count
        return Span(sequence, sequence.submitted - count, sequence.submitted, sequence.epoch)

    def _reset(self, sequence: S) -> None:
        self.pool.release(sequence.blocks)
        sequence.submitted = 0
        sequence.epoch += 1
