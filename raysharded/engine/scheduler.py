"""Decide which tokens go into each step."""

from __future__ import annotations

from bisect import bisect_left, insort
from collections import deque
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Generic, TypeVar

from raysharded.engine.kv_cache_manager import KVCacheManager
from raysharded.engine.prefill import PrefillBudget, fair_share, with_tail
from raysharded.engine.sequence import Sequence
from raysharded.protocol import SchedulerOutput
from raysharded.stage.limits import CHEAP_ROWS, MOST_REREAD_TOKENS, Limits, Pools

S = TypeVar("S", bound=Sequence)

_LONGEST_WAITING_FIRST = attrgetter("last_step")
_IS_ROLLOUT = attrgetter("is_rollout")
_ROLLOUT_SHARE = 0.25
"""Of the running sequences, that rollouts keep while other requests wait."""


@dataclass(eq=False, slots=True)
class ScheduledRequest(Generic[S]):
    """A sequence's tokens in one step. For a decode, `start` and `stop` are upper bounds."""

    sequence: S
    start: int
    stop: int
    epoch: int
    is_new: bool
    """Whether the stages have yet to learn of it."""
    is_decode: bool
    sample: int = 0
    """Which of the sequence's `samples_sent` this is, from 1; 0 if its prompt goes on."""

    @property
    def current(self) -> bool:
        return self.epoch == self.sequence.epoch


class Scheduler(Generic[S]):
    """Continuous batching with chunked prefill. Each step has decodes, and then a fair share of
    what is left for each prompt.

    When blocks run out, the youngest sequence is preempted, and is later replayed from its tokens.
    The pools hold a whole context, so the oldest always ends.

    A training run's rollouts count as the youngest, and make way for requests that wait.

    With `Limits.streamed_tokens`, a step with prompts is slow however short it is. Prompts then
    take few and full steps, and decodes get as much time in steps of their own.
    """

    def __init__(
        self, limits: Limits, depth: int, lookahead: int = 0, prefix_cache: bool = True
    ) -> None:
        """`depth` is the number of steps that the devices run at once. With a `lookahead` of 1,
        a decode is scheduled while the step that samples its token is still in flight."""
        self.limits, self._depth, self._lookahead = limits, depth, lookahead
        self._prefix_cache = prefix_cache
        self.cache = KVCacheManager(limits, prefix_cache)
        self.prefill_budget = PrefillBudget()
        self.waiting: deque[S] = deque()
        self.waiting_rollouts: deque[S] = deque()
        self.running: list[S] = []
        """From the oldest to the youngest, with the rollouts last."""
        self.preemptions = self.prompt_tokens = self.cached_tokens = 0
        self.max_drafts = 0
        """What the load leaves room for, for each sequence of the latest step."""
        self.speculates, self.fixes_drafts = True, False
        """Measurements switch these."""
        self._steps = 0
        self._owed_seconds = 0.0
        """To decodes, for the streaming steps that they have waited for."""

    @property
    def capacity(self) -> int:
        return self.limits.max_running

    @property
    def most_in_flight(self) -> int:
        return max(self._depth * (1 + self._lookahead), self.limits.stages)

    def add(self, sequence: S) -> None:
        self._queue_of(sequence).append(sequence)

    def remove(self, sequence: S) -> None:
        (self.running if sequence.is_running else self._queue_of(sequence)).remove(sequence)
        self.cache.free(sequence)
        sequence.num_computed_tokens = sequence.num_hashed_blocks = 0
        sequence.has_prefix_hit = sequence.is_decoding = False
        sequence.last_step, sequence.samples_settled = -1, sequence.samples_sent
        sequence.epoch += 1
        sequence.release()

    def preempt(self, sequence: S) -> None:
        self.remove(sequence)
        self._queue_of(sequence).appendleft(sequence)

    def _queue_of(self, sequence: S) -> deque[S]:
        return self.waiting_rollouts if sequence.is_rollout else self.waiting

    def distrust_cache(self) -> None:
        """After a step went wrong, any shared block may be spoilt. Sequences that had a prefix hit
        start over without the cache."""
        for sequence in [each for each in reversed(self.running) if each.has_prefix_hit]:
            sequence.reads_prefix_cache = False
            self.preempt(sequence)
        self.cache.reset_prefix_cache()

    def resize(self, pools: Pools) -> None:
        """Whatever runs is replayed into the new pools."""
        self.restart(replace(self.limits, pools=pools), self._depth, self._lookahead)

    def restart(self, limits: Limits, depth: int, lookahead: int) -> None:
        """For another executor."""
        for sequence in self.running[::-1]:
            self.preempt(sequence)
        self.limits, self._depth, self._lookahead = limits, depth, lookahead
        self.cache = KVCacheManager(limits, self._prefix_cache)
        self._owed_seconds = 0.0

    @property
    def outgrown(self) -> S | None:
        """A sequence that blocks the queue for good, since training has shrunk the pools."""
        first = self.waiting[0] if self.waiting else None
        return first if first and self.cache.room_if_short(len(first.tokens)) else None

    def audit(self) -> None:
        self.cache.audit(self.running)

    def schedule(self, is_idle: bool = False) -> list[ScheduledRequest[S]]:
        """The next step, in the order that `SchedulerOutput` wants. Empty if nothing can run.
        `is_idle` says that no step is in flight."""
        self._extend_running()
        self._admit()
        limits = self.limits
        decoding = [each for each in self.running if each.is_decoding]
        prompts = [each for each in self.running if not each.is_decoding and each.pending > 0]
        if not decoding:
            self._owed_seconds = 0.0
        # Devices do not stand idle for decodes that cannot run, as behind a slow grammar.
        if self._owed_seconds and (not is_idle or self._due(decoding, can_fill_otherwise=False)):
            prompts = []
        waiting_longest = min(prompts, key=_LONGEST_WAITING_FIRST, default=None)

        # Each of the steps that run at once should take about as long as the others.
        most = min(-(-len(decoding) // self._depth), limits.step_sequences, limits.step_tokens)
        if waiting_longest and limits.whole_images:  # Or an image could wait for ever.
            most = min(
                most, limits.step_tokens - self._chunk(waiting_longest, 1, limits.step_tokens)
            )
        if prompts and limits.streamed_tokens:  # Or decodes could push a tail into another step.
            room = self._room_for_prompts(prompts, 0, is_anyone_decoding=bool(decoding))
            most = min(most, limits.step_tokens - min(room, sum(each.pending for each in prompts)))
        decodes = self._due(decoding, can_fill_otherwise=bool(prompts))[:most]
        self.max_drafts = 0 if prompts else self._room_for_drafts(decodes)
        spans = [span for each in decodes if (span := self._take_decode(each))]
        if prompts:
            chunks = self._take_prompts(prompts, len(spans), is_anyone_decoding=bool(decoding))
            spans += sorted(chunks, key=lambda span: span.stop - span.start > 1)
        self._steps += bool(spans)
        return spans

    def settle(self, span: ScheduledRequest[S], num_tokens: int) -> None:
        """Its sequence has got that many tokens. The next step overwrites rejected drafts."""
        sequence = span.sequence
        sequence.samples_settled = span.sample
        if span.is_decode:
            sequence.num_computed_tokens -= span.stop - span.start - num_tokens

    def record_time(self, step: SchedulerOutput, seconds: float) -> None:
        """Of a step that has ended, before any of its spans is settled."""
        self.prefill_budget.record(step, seconds)
        if not self.limits.streamed_tokens:
            return
        if step.spans.shape[1] == step.num_decodes:
            self._owed_seconds = max(self._owed_seconds - seconds, 0.0)
        elif any(each.is_decoding and each.samples_settled for each in self.running):
            self._owed_seconds += seconds

    def take_suspect(self, sequence: S) -> list[ScheduledRequest[S]]:
        """For a step of its own. It is running, and has nothing else pending."""
        self._extend_running()
        if not sequence.is_running:
            return []
        left = max(sequence.suspect.stop - sequence.num_computed_tokens, 1)
        most, self.max_drafts = self.limits.step_tokens, 0
        return [self._take(sequence, self._chunk(sequence, min(left, most), most))]

    def _due(self, decoding: list[S], can_fill_otherwise: bool) -> list[S]:
        """Those to decode next. A step cannot start before all that it depends on have ended, so
        it takes nobody from the latest steps while there is other work."""
        ready = [each for each in decoding if each.pending == 1 or self._can_run_ahead(each)]
        ready.sort(key=_LONGEST_WAITING_FIRST)
        ended = self._steps - self._depth
        due = [each for each in ready if each.last_step <= ended or each.pending == 1]
        if due or can_fill_otherwise:
            return due
        return [each for each in ready if each.last_step == ready[0].last_step]

    def _can_run_ahead(self, sequence: S) -> bool:
        return (
            0 < sequence.samples_sent - sequence.samples_settled <= self._lookahead
            and sequence.runs_ahead
            and sequence.tokens_ahead > 1 - sequence.pending
        )

    def _room_for_drafts(self, decodes: list[S]) -> int:
        """For each of a step's decodes. The busier the device, the more a wrong draft costs."""
        limits = self.limits
        if not (decodes and limits.max_drafts and self.speculates):
            return 0
        rows = min(limits.checked_tokens, limits.step_sequences, limits.step_tokens)
        if (room := rows // len(decodes) - 1) <= 0:
            return 0
        affordable = MOST_REREAD_TOKENS // sum(len(each.tokens) for each in decodes)
        return min(room, max(affordable, CHEAP_ROWS // len(decodes) - 1), limits.max_drafts)

    def _take_decode(self, sequence: S) -> ScheduledRequest[S] | None:
        """Only one that runs ahead can lack a block. It then waits, rather than preempt."""
        start, drafts = sequence.num_computed_tokens, 0
        if self.max_drafts and sequence.takes_drafts:
            drafts = min(self.max_drafts, sequence.tokens_ahead + sequence.pending - 2)
            # A proposer with a cache of its own also writes past the step's tokens.
            stop = min(start + 1 + drafts + self.max_drafts, self.limits.context)
            drafts *= self.cache.allocate(sequence, stop)
        if not self.cache.allocate(sequence, start + 1):
            return None
        count = self.cache.room(sequence, 1 + drafts) if drafts or self.cache.window else 1
        return self._take(sequence, count) if count > 0 else None

    def _room_for_prompts(self, prompts: list[S], decodes: int, is_anyone_decoding: bool) -> int:
        limits, budget = self.limits, self.prefill_budget
        whole = sum(len(each.tokens) - each.cached_tokens for each in prompts)
        room = budget.to_overlap(whole, self._depth)
        if is_anyone_decoding:
            room = min(room, budget.beside(decodes))
        left, streamed = limits.step_tokens - decodes, limits.streamed_tokens
        need = sum(each.pending for each in prompts)
        return with_tail(min(max(room, streamed), left), need, left, streamed)

    def _take_prompts(
        self, prompts: list[S], decodes: int, is_anyone_decoding: bool
    ) -> list[ScheduledRequest[S]]:
        """`prompts` are in the order of their arrival."""
        cache, limits, streamed = self.cache, self.limits, self.limits.streamed_tokens
        left = limits.step_tokens - decodes
        room = self._room_for_prompts(prompts, decodes, is_anyone_decoding)

        # Of prompts with one beginning, the oldest computes it and the others find it cached.
        computing = {cache.next_shared_block(each): each for each in reversed(prompts)}

        def is_twin(sequence: S) -> bool:
            block = cache.next_shared_block(sequence)
            return block is not None and computing.get(block, sequence) is not sequence

        share = fair_share([each.pending for each in prompts if not is_twin(each)], room)
        share = max(share, streamed)
        spans: list[ScheduledRequest[S]] = []
        for sequence in sorted(prompts, key=lambda each: (not each.open_image, each.last_step)):
            if room <= 0 or decodes + len(spans) == limits.step_sequences:
                break
            # What this very step computes is cached too.
            if spans and self._take_cached_prefix(sequence):
                cache.allocate(sequence, len(sequence.tokens))
            most = min(sequence.pending, left, cache.chunk_limit(sequence))
            wanted = _to_image_end(sequence, share, streamed) if len(prompts) > 1 else share
            wanted = with_tail(min(wanted, room, most), sequence.pending, most, streamed)
            if (overhang := cache.overhang(sequence, wanted)) < wanted or spans:
                wanted -= overhang
            count = 0 if is_twin(sequence) else self._chunk(sequence, wanted, most)
            if count > 0:
                spans.append(self._take(sequence, count))
                computing[cache.next_shared_block(sequence)] = sequence
                room, left = room - count, left - count
        return spans

    def _chunk(self, sequence: S, wanted: int, most: int) -> int:
        """How many tokens to take next. An image that must stay whole is finished if `most` allows
        it, and otherwise left for a later step."""
        start = sequence.num_computed_tokens
        if self.limits.whole_images and (image := sequence.image_across(start + wanted)):
            return image.stop - start if image.stop - start <= most else image.start - start
        return wanted

    def _extend_running(self) -> None:
        # Preempting shortens the list from its end, behind the loop's position.
        for sequence in self.running:
            if sequence.pending > 1:
                self._take_cached_prefix(sequence)
            while not self.cache.allocate(sequence, len(sequence.tokens)):
                self.preempt(youngest := self.running[-1])
                self.preemptions += 1
                if youngest is sequence:
                    return

    def _admit(self) -> None:
        running = self.running
        while self.waiting or self.waiting_rollouts:
            rollouts = len(running) - bisect_left(running, True, key=_IS_ROLLOUT)
            share = _ROLLOUT_SHARE * len(running)
            if self.waiting_rollouts and (rollouts < share or not self.waiting):
                if not self._admit_first(self.waiting_rollouts):
                    return
            elif not self._admit_first(self.waiting):
                if rollouts - 1 < share or self.cache.awaits_state(self.waiting[0], running):
                    return
                self.preempt(running[-1])

    def _admit_first(self, queue: deque[S]) -> bool:
        sequence = queue[0]
        if len(self.running) >= self.capacity:
            return False
        if (skipped := self.cache.admit(sequence, self.running)) is None:
            return False
        self._count_cached(sequence, skipped)
        insort(self.running, queue.popleft(), key=_IS_ROLLOUT)
        sequence.prepare()
        self.prompt_tokens += 0 if sequence.epoch else len(sequence.tokens)
        return True

    def _take_cached_prefix(self, sequence: S) -> bool:
        self._count_cached(sequence, skipped := self.cache.take_cached_prefix(sequence))
        return skipped > 0

    def _count_cached(self, sequence: S, skipped: int) -> None:
        if not sequence.epoch:
            sequence.cached_tokens += skipped
            self.cached_tokens += skipped

    def _take(self, sequence: S, count: int) -> ScheduledRequest[S]:
        start = sequence.num_computed_tokens
        stop = sequence.num_computed_tokens = start + count
        is_new, sequence.last_step = sequence.last_step < 0, self._steps
        span = ScheduledRequest(sequence, start, stop, sequence.epoch, is_new, sequence.is_decoding)
        if stop >= len(sequence.tokens):
            sequence.is_decoding = True
            span.sample = sequence.samples_sent = sequence.samples_sent + 1
        self.cache.cache_blocks(sequence, start, stop)
        return span


def _to_image_end(sequence: Sequence, share: int, least: int) -> int:
    """Prompts compute their images one after another. The first stage keeps the embeddings of only
    a few, so images that took turns would be encoded anew for every chunk."""
    start = sequence.num_computed_tokens
    image = sequence.open_image
    if not image or image.stop - start < least:
        image = sequence.image_across(start + share)
    return image.stop - start if image else share
