"""Decide which tokens go into each step."""

from __future__ import annotations

from array import array
from collections import Counter, deque
from dataclasses import dataclass, field
from hashlib import blake2b
from typing import Generic, TypeVar

from raysharded.engine.block_pool import BlockPool
from raysharded.kernels.interface import BLOCK_TOKENS, blocks_for
from raysharded.stage.model_runner import CHEAP_ROWS, Limits

# Shorter chunks lose more to dequantizing than they gain from overlapping.
_LEAST_PREFILL_CHUNK = 256


@dataclass(eq=False)
class Sequence:
    tokens: list[int]
    cache_salt: bytes = b""
    """Stands for whatever decides the sequence's KV besides its tokens."""
    reads_prefix_cache: bool = True
    """Whether it may skip tokens whose blocks another sequence has filled."""
    blocks: list[int] = field(default_factory=list, init=False)
    num_computed_tokens: int = field(default=0, init=False)
    """Tokens that have entered the pipeline, guessed and unknown ones too. Their keys are in place
    before any later step."""
    num_hashed_blocks: int = field(default=0, init=False)
    """Leading blocks that the prefix cache has been told of."""
    epoch: int = field(default=0, init=False)
    """Rises when the sequence loses its blocks, which voids its steps in flight."""
    has_prefix_hit: bool = field(default=False, init=False)
    cached_tokens: int = field(default=0, init=False)
    """Of its prompt, that it never had to compute."""
    suspect: range = field(default=range(0), init=False)
    """Its tokens that were in the pipeline when a stage was lost. They are next run alone."""
    _keys: list[bytes] = field(default_factory=list, init=False)

    @property
    def pending(self) -> int:
        """Tokens that may go into a step with others'."""
        return (self.suspect.start if self.suspect else len(self.tokens)) - self.num_computed_tokens

    @property
    def supports_async(self) -> bool:
        """Whether a step can be described before its last token is known."""
        return False

    @property
    def tokens_left(self) -> int:
        """The most that it can yet gain."""
        return 0

    def propose(self, room: int) -> list[int]:
        """Up to that many tokens that may well come next."""
        return []

    def release(self) -> None:
        """It no longer runs. Give up whatever a replay can make again."""

    def keys(self, start: int, stop: int) -> list[bytes]:
        """Of those full blocks. The hash is a strong one, since users choose the tokens."""
        keys = self._keys
        for first in range(len(keys) * BLOCK_TOKENS, stop * BLOCK_TOKENS, BLOCK_TOKENS):
            tokens = array("i", self.tokens[first : first + BLOCK_TOKENS]).tobytes()
            before = keys[-1] if keys else self.cache_salt
            keys.append(blake2b(tokens + before, digest_size=32).digest())
        return keys[start:stop]


S = TypeVar("S", bound=Sequence)


@dataclass(frozen=True)
class ScheduledRequest(Generic[S]):
    """A sequence's share of one step."""

    sequence: S
    start: int
    stop: int
    epoch: int
    draft_tokens: tuple[int, ...] = ()
    """Its last tokens, which count only as far as the model then draws the same."""

    @property
    def current(self) -> bool:
        return self.epoch == self.sequence.epoch


class Scheduler(Generic[S]):
    """First come, first served. When blocks run out the youngest sequence gives its own up, and
    is later replayed from its tokens. The pool holds a whole context, so the oldest always ends.

    A block is shared as soon as the step that fills it is made: steps run in order, and within
    one, every key is stored before any is read. So prompts that arrive together share too.
    """

    def __init__(self, limits: Limits, depth: int, prefix_cache: bool = True) -> None:
        self._limits, self._depth, self._prefix_cache = limits, depth, prefix_cache
        self.pool = BlockPool(limits.kv_blocks)
        self.waiting: deque[S] = deque()
        self.running: list[S] = []
        self.preemptions = self.prompt_tokens = self.cached_tokens = 0

    @property
    def capacity(self) -> int:
        """The most that run at once."""
        return self._limits.step_sequences * self._depth

    def add(self, sequence: S) -> None:
        self.waiting.append(sequence)

    def remove(self, sequence: S) -> None:
        (self.running if sequence.blocks else self.waiting).remove(sequence)
        self._reset(sequence)

    def distrust_cache(self) -> None:
        """After a step went wrong, any shared block may be spoilt. Borrowers start over alone."""
        self.pool.forget()
        for sequence in [
            sequence for sequence in reversed(self.running) if sequence.has_prefix_hit
        ]:
            sequence.reads_prefix_cache = False
            self._preempt(sequence)

    def resize(self, blocks: int) -> None:
        """Whatever runs is replayed into the new pool."""
        for sequence in self.running[::-1]:
            self._preempt(sequence)
        self.pool = BlockPool(blocks)

    def restart(self, limits: Limits, depth: int) -> None:
        """For another pipeline."""
        self._limits, self._depth = limits, depth
        self.resize(limits.kv_blocks)

    @property
    def outgrown(self) -> S | None:
        """One that holds up the queue for good, since training has left the pool too small."""
        first = self.waiting[0] if self.waiting else None
        return first if first and blocks_for(len(first.tokens)) > self.pool.size else None

    def audit(self) -> None:
        self.pool.audit(Counter(block for sequence in self.running for block in sequence.blocks))

    def schedule(self) -> list[ScheduledRequest[S]]:
        """The next step, with single tokens first. Empty if nothing can run now."""
        self._extend_running()
        self._admit()
        limits = self._limits
        prefills = [sequence for sequence in self.running if sequence.pending > 1]
        decodes = [sequence for sequence in self.running if sequence.pending == 1]

        decodes = decodes[: self._share(len(self.running) - len(prefills))]
        spare = 0 if prefills else self._room_for_drafts(len(decodes))
        spans = [self._take(s, 1, self._drafts(s, spare)) for s in decodes]
        backlog = sum(sequence.pending for sequence in prefills)
        even = max(-(-backlog // self._depth), _LEAST_PREFILL_CHUNK)
        room = min(limits.step_tokens - len(spans), even)
        for sequence in prefills[: limits.step_sequences - len(spans)]:
            if room > 0:
                self._borrow(sequence, self._published(sequence))
                if (count := min(sequence.pending, room)) > 0:
                    spans.append(self._take(sequence, count))
                    room -= count
        return sorted(spans, key=lambda span: span.stop - span.start > 1)

    def follow(self, spans: list[ScheduledRequest[S]]) -> list[ScheduledRequest[S]]:
        """The step after one in flight, with the tokens that it is yet to draw. Empty if there is
        any reason to wait and `schedule` instead."""
        drawing = (
            s.sequence for s in spans if s.current and s.stop == s.sequence.num_computed_tokens
        )
        going = [s for s in drawing if s.num_computed_tokens == len(s.tokens) and s.tokens_left > 1]
        if not going or len(going) > self._share(len(self.running)):
            return []
        self._admit()
        if self.outgrown or any(
            s.pending > 0 or s.suspect or not s.supports_async for s in self.running
        ):
            return []
        # Guesses gain more, and can be made only once the token is known.
        if self._room_for_drafts(len(going)) and any(s.propose(1) for s in going):
            return []
        if not all(self.pool.grow(s.blocks, s.num_computed_tokens + 1) for s in going):
            return []
        return [self._take(sequence, 1) for sequence in going]

    def settle(self, span: ScheduledRequest[S]) -> None:
        """Once its guesses have been judged. The next step overwrites the wrong ones' keys."""
        if span.current:
            span.sequence.num_computed_tokens = len(span.sequence.tokens) - 1

    def take_suspect(self, sequence: S) -> ScheduledRequest[S]:
        """For a step of its own. It is running, and has nothing else pending."""
        left = max(sequence.suspect.stop - sequence.num_computed_tokens, 1)
        return self._take(sequence, min(left, self._limits.step_tokens))

    def _share(self, decodes: int) -> int:
        """Each of the steps in flight should take about as long as the others."""
        return min(-(-decodes // self._depth), self._limits.step_sequences)

    def _room_for_drafts(self, decodes: int) -> int:
        """For each of a step's decodes."""
        rows = min(CHEAP_ROWS, self._limits.step_sequences, self._limits.step_tokens)
        return max(rows // max(decodes, 1) - 1, 0)

    def _drafts(self, sequence: S, room: int) -> tuple[int, ...]:
        if not room or sequence.suspect:
            return ()
        draft_tokens = tuple(sequence.propose(min(room, sequence.tokens_left - 1)))
        fits = self.pool.grow(sequence.blocks, len(sequence.tokens) + len(draft_tokens))
        return draft_tokens if fits else ()

    def _extend_running(self) -> None:
        # Pre-empting shortens the list from its end, behind the loop's position.
        for sequence in self.running:
            while not self.pool.grow(sequence.blocks, len(sequence.tokens)):
                self._preempt(youngest := self.running[-1])
                self.preemptions += 1
                if youngest is sequence:
                    return

    def _admit(self) -> None:
        while self.waiting and len(self.running) < self.capacity:
            sequence = self.waiting[0]
            published = self._published(sequence)
            needed = blocks_for(len(sequence.tokens)) - self.pool.count_held(published)
            # A spare block for each one running, or the newcomer would soon be pre-empted.
            if needed + len(self.running) > self.pool.free:
                return
            self._borrow(sequence, published)
            self.pool.grow(sequence.blocks, len(sequence.tokens))
            self.running.append(self.waiting.popleft())
            self.prompt_tokens += 0 if sequence.epoch else len(sequence.tokens)

    def _published(self, sequence: S) -> list[int]:
        """Blocks that hold its next tokens. The very last must run, for its logits."""
        if not (self._prefix_cache and sequence.reads_prefix_cache):
            return []
        start, stop = sequence.num_computed_tokens, len(sequence.tokens) - 1
        return self.pool.find(sequence.keys(start // BLOCK_TOKENS, stop // BLOCK_TOKENS))

    def _borrow(self, sequence: S, published: list[int]) -> None:
        if not published:
            return
        first = sequence.num_computed_tokens // BLOCK_TOKENS
        replaced = slice(first, first + len(published))
        self.pool.share(published)
        self.pool.release(sequence.blocks[replaced])
        sequence.blocks[replaced] = published
        skipped = replaced.stop * BLOCK_TOKENS - sequence.num_computed_tokens
        sequence.num_computed_tokens += skipped
        sequence.num_hashed_blocks = replaced.stop
        sequence.has_prefix_hit = True
        if not sequence.epoch:
            sequence.cached_tokens += skipped
            self.cached_tokens += skipped

    def _take(
        self, sequence: S, count: int, draft_tokens: tuple[int, ...] = ()
    ) -> ScheduledRequest[S]:
        start = sequence.num_computed_tokens
        span = ScheduledRequest(
            sequence, start, start + count + len(draft_tokens), sequence.epoch, draft_tokens
        )
        sequence.num_computed_tokens = span.stop
        first, stop = (
            sequence.num_hashed_blocks,
            min(span.stop, len(sequence.tokens)) // BLOCK_TOKENS,
        )
        if self._prefix_cache and first < stop:
            sequence.num_hashed_blocks = stop
            filled = sequence.blocks[first:stop]
            for key, block in zip(sequence.keys(first, stop), filled, strict=True):
                self.pool.publish(key, block)
        return span

    def _preempt(self, sequence: S) -> None:
        self.remove(sequence)
        self.waiting.appendleft(sequence)

    def _reset(self, sequence: S) -> None:
        self.pool.release(sequence.blocks)
        sequence.blocks, sequence.num_computed_tokens, sequence.has_prefix_hit = [], 0, False
        sequence.num_hashed_blocks = 0
        sequence.epoch += 1
        sequence.release()
