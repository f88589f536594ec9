"""Decide which tokens go into each step."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass, replace
from typing import Generic, TypeVar

from raysharded.engine.kv_cache_manager import KVCacheManager
from raysharded.engine.sequence import Sequence
from raysharded.stage.limits import CHEAP_ROWS, Limits, Pools

# Shorter chunks lose more to dequantizing than they gain from overlapping.
_LEAST_PREFILL_CHUNK = 256

S = TypeVar("S", bound=Sequence)


@dataclass(frozen=True)
class ScheduledRequest(Generic[S]):
    """A sequence's tokens in one step."""

    sequence: S
    start: int
    stop: int
    epoch: int
    draft_tokens: tuple[int, ...] = ()
    """Its last tokens, which are accepted as far as the model then samples the same."""

    @property
    def current(self) -> bool:
        return self.epoch == self.sequence.epoch


class Scheduler(Generic[S]):
    """Continuous batching with chunked prefill, first come, first served.

    When blocks run out, the youngest sequence is preempted, and is later replayed from its tokens.
    The pools hold a whole context, so the oldest always ends.
    """

    def __init__(
        self, limits: Limits, depth: int, prefix_cache: bool = True, max_drafts: int | None = None
    ) -> None:
        """`depth` is the number of steps in flight. `max_drafts` is for each sequence."""
        self._max_drafts = CHEAP_ROWS if max_drafts is None else max_drafts
        self.limits, self._depth, self._prefix_cache = limits, depth, prefix_cache
        self.cache = KVCacheManager(limits, self.capacity, prefix_cache)
        self.waiting: deque[S] = deque()
        self.running: list[S] = []
        self.preemptions = self.prompt_tokens = self.cached_tokens = 0

    @property
    def capacity(self) -> int:
        """The most sequences that run at once."""
        most = self.limits.step_sequences * self._depth
        return min(most, self.limits.pools.states or most)

    def add(self, sequence: S) -> None:
        self.waiting.append(sequence)

    def remove(self, sequence: S) -> None:
        (self.running if sequence.is_running else self.waiting).remove(sequence)
        self.cache.free(sequence)
        sequence.num_computed_tokens = sequence.num_hashed_blocks = 0
        sequence.has_prefix_hit = False
        sequence.epoch += 1
        sequence.release()

    def distrust_cache(self) -> None:
        """After a step went wrong, any shared block may be spoilt. Sequences that had a prefix hit
        start over without the cache."""
        for sequence in [each for each in reversed(self.running) if each.has_prefix_hit]:
            sequence.reads_prefix_cache = False
            self._preempt(sequence)
        self.cache.reset_prefix_cache()

    def resize(self, pools: Pools) -> None:
        """Whatever runs is replayed into the new pools."""
        self.restart(replace(self.limits, pools=pools), self._depth)

    def restart(self, limits: Limits, depth: int) -> None:
        """For another executor."""
        for sequence in self.running[::-1]:
            self._preempt(sequence)
        self.limits, self._depth = limits, depth
        self.cache = KVCacheManager(limits, self.capacity, self._prefix_cache)

    @property
    def outgrown(self) -> S | None:
        """A sequence that blocks the queue for good, since training has shrunk the pools."""
        first = self.waiting[0] if self.waiting else None
        return first if first and self.cache.room_if_short(len(first.tokens)) else None

    def audit(self) -> None:
        self.cache.audit(self.running)

    def schedule(self) -> list[ScheduledRequest[S]]:
        """The next step, with single tokens first. Empty if nothing can run now."""
        self._extend_running()
        self._admit()
        limits = self.limits
        prefills = [sequence for sequence in self.running if sequence.pending > 1]
        decodes = [sequence for sequence in self.running if sequence.pending == 1]

        decodes = decodes[: self._decodes_per_step(len(self.running) - len(prefills))]
        if prefills and limits.whole_images:  # Or decodes could keep an image waiting for ever.
            decodes = decodes[
                : limits.step_tokens - self._chunk(prefills[0], 1, limits.step_tokens)
            ]
        spare = 0 if prefills else self._room_for_drafts(len(decodes))
        spans = [self._take(s, 1, self._drafts(s, spare)) for s in decodes]
        backlog = sum(sequence.pending for sequence in prefills)
        even = max(-(-backlog // self._depth), _LEAST_PREFILL_CHUNK)
        room = min(left := limits.step_tokens - len(spans), even)
        for sequence in prefills[: limits.step_sequences - len(spans)]:
            if room > 0:
                # What this very step computes is cached too, so prompts that come together share.
                if spans and self._take_cached_prefix(sequence):
                    self.cache.allocate(sequence, len(sequence.tokens))
                most = min(sequence.pending, left, self.cache.chunk_limit(sequence))
                if (count := self._chunk(sequence, min(room, most), most)) > 0:
                    spans.append(self._take(sequence, count))
                    room, left = room - count, left - count
        return sorted(spans, key=lambda span: span.stop - span.start > 1)

    def schedule_async(self, spans: list[ScheduledRequest[S]]) -> list[ScheduledRequest[S]]:
        """The step after one in flight, with the tokens that it is yet to sample. Empty if there
        is any reason to wait and `schedule` instead."""
        latest = (
            s.sequence for s in spans if s.current and s.stop == s.sequence.num_computed_tokens
        )
        going = [s for s in latest if s.num_computed_tokens == len(s.tokens) and s.tokens_left > 1]
        if not going or len(going) > self._decodes_per_step(len(self.running)):
            return []
        self._admit()
        if self.outgrown or any(
            s.pending > 0 or s.suspect or not s.supports_async for s in self.running
        ):
            return []
        # Draft tokens gain more, and can be proposed only once the token is known.
        if self._room_for_drafts(len(going)) and any(s.propose(1) for s in going):
            return []
        if not all(self.cache.allocate(s, s.num_computed_tokens + 1) for s in going):
            return []
        return [self._take(sequence, 1) for sequence in going]

    def settle_drafts(self, span: ScheduledRequest[S]) -> None:
        """Once its draft tokens have been checked. The next step overwrites the rejected ones."""
        if span.current:
            span.sequence.num_computed_tokens = len(span.sequence.tokens) - 1

    def take_suspect(self, sequence: S) -> list[ScheduledRequest[S]]:
        """For a step of its own. It is running, and has nothing else pending."""
        self._extend_running()
        if not sequence.is_running:
            return []
        left = max(sequence.suspect.stop - sequence.num_computed_tokens, 1)
        most = self.limits.step_tokens
        return [self._take(sequence, self._chunk(sequence, min(left, most), most))]

    def _chunk(self, sequence: S, wanted: int, most: int) -> int:
        """How many tokens to take next. An image that must stay whole is finished if `most` allows
        it, and otherwise left for a later step."""
        start = sequence.num_computed_tokens
        if self.limits.whole_images and (image := sequence.image_across(start + wanted)):
            return image.stop - start if image.stop - start <= most else image.start - start
        return wanted

    def _decodes_per_step(self, decodes: int) -> int:
        """Each of the steps in flight should take about as long as the others."""
        return min(-(-decodes // self._depth), self.limits.step_sequences)

    def _room_for_drafts(self, decodes: int) -> int:
        """For each of a step's decodes."""
        rows = min(CHEAP_ROWS, self.limits.step_sequences, self.limits.step_tokens)
        return min(max(rows // max(decodes, 1) - 1, 0), self._max_drafts)

    def _drafts(self, sequence: S, room: int) -> tuple[int, ...]:
        if not room or sequence.suspect:
            return ()
        drafts = tuple(sequence.propose(min(room, sequence.tokens_left - 1)))
        return drafts if self.cache.allocate(sequence, len(sequence.tokens) + len(drafts)) else ()

    def _extend_running(self) -> None:
        # Preempting shortens the list from its end, behind the loop's position.
        for sequence in self.running:
            if sequence.pending > 1:
                self._take_cached_prefix(sequence)
            while not self.cache.allocate(sequence, len(sequence.tokens)):
                self._preempt(youngest := self.running[-1])
                self.preemptions += 1
                if youngest is sequence:
                    return

    def _admit(self) -> None:
        while self.waiting and len(self.running) < self.capacity:
            sequence = self.waiting[0]
            if (skipped := self.cache.admit(sequence, self.running)) is None:
                return
            self._count_cached(sequence, skipped)
            self.running.append(self.waiting.popleft())
            self.prompt_tokens += 0 if sequence.epoch else len(sequence.tokens)

    def _take_cached_prefix(self, sequence: S) -> bool:
        self._count_cached(sequence, skipped := self.cache.take_cached_prefix(sequence))
        return skipped > 0

    def _count_cached(self, sequence: S, skipped: int) -> None:
        if not sequence.epoch:
            sequence.cached_tokens += skipped
            self.cached_tokens += skipped

    def _take(self, sequence: S, count: int, drafts: tuple[int, ...] = ()) -> ScheduledRequest[S]:
        start = sequence.num_computed_tokens
        stop = sequence.num_computed_tokens = start + count + len(drafts)
        self.cache.cache_blocks(sequence, start, stop)
        return ScheduledRequest(sequence, start, stop, sequence.epoch, drafts)

    def _preempt(self, sequence: S) -> None:
        self.remove(sequence)
        self.waiting.appendleft(sequence)
