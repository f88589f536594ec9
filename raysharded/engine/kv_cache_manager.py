"""Which blocks and which row each request holds, in every cache group, and the prefix cache.

There are three policies, each with a pool of its own. The full group keeps every block. The window
group gives up the blocks behind the window as a request advances. The recurrent group keeps one
state, in the request's row, and another request can resume only from a snapshot of it.

A block enters the prefix cache as soon as the step that fills it is made: steps run in order, and
within one, every key is stored before any is read.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Iterator

from raysharded.engine import snapshots
from raysharded.engine.block_pool import BlockPool
from raysharded.engine.sequence import BlockTable, Sequence
from raysharded.kernels.interface import BLOCK_TOKENS, blocks_for
from raysharded.layers.caches import first_block, window_blocks
from raysharded.protocol import NewBlocks
from raysharded.stage.limits import Limits


class PagedGroup:
    def __init__(self, size: int, window: int | None, step_tokens: int) -> None:
        self.pool, self.window = BlockPool(size), window
        self._most = window_blocks(window, step_tokens) if window else None

    def table(self, sequence: Sequence) -> BlockTable:
        return sequence.window_table if self.window else sequence.block_table

    def needed(self, computed: int, num_tokens: int) -> range:
        """The indices of the blocks to hold after `computed` tokens, on the way to `num_tokens`."""
        first, stop = first_block(computed, self.window), blocks_for(num_tokens)
        return range(first, min(stop, first + self._most) if self._most else stop)

    def holds(self, num_tokens: int) -> bool:
        return len(self.needed(0, num_tokens)) <= self.pool.size

    def drop_before(self, table: BlockTable, first: int) -> None:
        if first > table.first:
            self.pool.release(table.blocks[: first - table.first])
            table.first, table.blocks = first, table.blocks[first - table.first :]

    def hit_range(self, sequence: Sequence, hit: int) -> range:
        """The blocks that it takes from the cache, to resume after `hit` blocks."""
        own = sequence.num_computed_tokens // BLOCK_TOKENS
        return range(max(first_block(hit * BLOCK_TOKENS, self.window), own), hit)

    def cached_blocks(self, sequence: Sequence, hit: int) -> list[int]:
        wanted = self.hit_range(sequence, hit)
        return self.pool.find(sequence.block_hashes(wanted.start, wanted.stop))

    def take_hit(self, sequence: Sequence, hit: int) -> None:
        table, cached = self.table(sequence), self.cached_blocks(sequence, hit)
        self.pool.share(cached)
        self.drop_before(table, first_block(hit * BLOCK_TOKENS, self.window))
        replaced = slice(hit - len(cached) - table.first, hit - table.first)
        self.pool.release(table.blocks[replaced])
        table.blocks[replaced] = cached
        table.num_sent = min(table.num_sent, hit - len(cached))


class KVCacheManager:
    def __init__(self, limits: Limits, prefix_cache: bool) -> None:
        pools, self._prefix_cache = limits.pools, prefix_cache and limits.shares_prefixes
        self.full = PagedGroup(pools.full, None, 0) if pools.full else None
        self.window = (
            PagedGroup(pools.window, limits.window, limits.step_tokens) if pools.window else None
        )
        self.groups = [group for group in (self.full, self.window) if group]
        self.is_recurrent, self._whole_images = pools.states > 0, limits.whole_images
        self._streamed_tokens = limits.streamed_tokens
        self.rows = BlockPool(limits.rows)
        """A row that no request holds may hold a snapshot, as a free block holds a prefix."""
        self._state_copies: list[tuple[int, int]] = []
        self._freed: set[int] = set()
        self._last_blocks: dict[int, bytes] = {}
        """The hashes of the blocks in which sequences have ended."""

    @property
    def size(self) -> int:
        return sum(pool.size for pool in self._reported_pools)

    @property
    def used(self) -> int:
        return sum(pool.used for pool in self._reported_pools)

    @property
    def cached(self) -> int:
        return sum(pool.cached for pool in self._reported_pools)

    @property
    def _reported_pools(self) -> list[BlockPool]:
        return [group.pool for group in self.groups] or [self.rows]

    def room_if_short(self, num_tokens: int) -> int | None:
        """The most tokens that one request can have, if that is fewer than these."""
        sizes = [group.pool.size for group in self.groups if not group.holds(num_tokens)]
        return min(sizes) * BLOCK_TOKENS if sizes else None

    def _caches(self, sequence: Sequence) -> bool:
        return self._prefix_cache or sequence.has_twins

    def match(self, sequence: Sequence) -> int:
        """The most leading blocks after which every group can resume, or 0 if that gains nothing.
        The very last token must run, for its logits."""
        if not (self._caches(sequence) and sequence.reads_prefix_cache):
            return 0
        own, hit = (
            sequence.num_computed_tokens // BLOCK_TOKENS,
            (len(sequence.tokens) - 1) // BLOCK_TOKENS,
        )
        if self.full and hit > own:
            hit = own + len(self.full.cached_blocks(sequence, hit))
        hashes = sequence.block_hashes(0, hit) if self.window or self.is_recurrent else []
        while hit > own:
            if self._whole_images and (image := sequence.image_across(hit * BLOCK_TOKENS)):
                hit = image.start // BLOCK_TOKENS
                continue
            if self.is_recurrent and hashes[hit - 1] not in self.rows:
                hit -= 1
                continue
            if not (window := self.window):
                return hit
            wanted = reversed(window.hit_range(sequence, hit))
            if (gap := next((i for i in wanted if hashes[i] not in window.pool), None)) is None:
                return hit
            hit = gap
        return 0

    def admit(self, sequence: Sequence, running: Collection[Sequence]) -> int | None:
        """Give it a row and its blocks, unless it has to wait. Returns its cached tokens."""
        if self._streamed_tokens:  # So that it shares a step with the one whose state it awaits.
            for each in running:
                if not each.is_decoding:
                    self._save_state(each, each.num_computed_tokens, each.num_computed_tokens + 1)
        if self.awaits_state(sequence, running):
            return None
        hit = self.match(sequence)
        for group in self.groups:
            needed = len(group.needed(hit * BLOCK_TOKENS, len(sequence.tokens)))
            shared = group.pool.count_held(group.cached_blocks(sequence, hit))
            # A spare block for each one running, or the newcomer would soon be preempted.
            if needed - shared + len(running) > group.pool.free:
                return None
        if not self.rows.free:
            return None
        if self.is_recurrent and self._caches(sequence):
            snapshots.plan(sequence, hit, self._branch(sequence))
        skipped = self._take_hit(sequence, hit)
        self.allocate(sequence, len(sequence.tokens))
        return skipped

    def awaits_state(self, sequence: Sequence, running: Collection[Sequence]) -> bool:
        """Whether it waits for the snapshot of a prefix that a running sequence computes."""
        if not (self.is_recurrent and self._caches(sequence) and sequence.reads_prefix_cache):
            return False
        hit = self.match(sequence)
        return any(snapshots.awaits(sequence, hit, each, self._streamed_tokens) for each in running)

    def _branch(self, sequence: Sequence) -> int:
        """After how many blocks it parts from a cached sequence; 0 if it only continues one."""
        hashes = sequence.block_hashes(0, (sequence.prompt_length - 1) // BLOCK_TOKENS)
        found = self.full.pool.find(hashes) if self.full else []
        continues = found and self._last_blocks.get(found[-1]) == hashes[len(found) - 1]
        return 0 if continues else len(found)

    def take_cached_prefix(self, sequence: Sequence) -> int:
        """For a running sequence. Returns the number of tokens that it skips."""
        return self._take_hit(sequence, self.match(sequence))

    def _take_hit(self, sequence: Sequence, hit: int) -> int:
        # Looked up first, since taking a row may evict the snapshot. Its state is still there.
        saved = self.rows.find(sequence.block_hashes(hit - 1, hit)) if hit else []
        if sequence.row is None:
            [sequence.row] = self.rows.allocate(1)
        if not hit:
            return 0
        for group in self.groups:
            group.take_hit(sequence, hit)
        for snapshot in saved:
            self._copy_state(snapshot, sequence.row)
            # Other conversations start from the system prompt, so it outlasts this one's turns.
            first = min(snapshots.first_turn(sequence), hit) or hit
            for used in (snapshot, *self.rows.find(sequence.block_hashes(first - 1, first))):
                self.rows.touch(used)
        skipped = hit * BLOCK_TOKENS - sequence.num_computed_tokens
        sequence.num_computed_tokens += skipped
        sequence.num_hashed_blocks, sequence.has_prefix_hit = hit, True
        return skipped

    def allocate(self, sequence: Sequence, num_tokens: int) -> bool:
        """In all groups or in none. The window group holds one step's worth ahead at most."""
        if not self.window and num_tokens <= len(sequence.block_table.blocks) * BLOCK_TOKENS:
            return True
        # Draft tokens in flight count as computed, but may yet be rejected.
        computed = min(sequence.num_computed_tokens, len(sequence.tokens) - 1)
        missing = []
        for group in self.groups:
            table, needed = group.table(sequence), group.needed(computed, num_tokens)
            group.drop_before(table, needed.start)
            if (count := needed.stop - table.stop) > 0:
                if count > group.pool.free:
                    return False
                missing.append((group, table, count))
        for group, table, count in missing:
            table.blocks += group.pool.allocate(count)
        return True

    def room(self, sequence: Sequence, wanted: int) -> int:
        """For how many of that many next tokens it has blocks."""
        for group in self.groups:
            stop = group.table(sequence).stop * BLOCK_TOKENS
            wanted = min(wanted, stop - sequence.num_computed_tokens)
        return wanted

    def chunk_limit(self, sequence: Sequence) -> int:
        """The most tokens of a prompt that its next step may have."""
        length = len(sequence.tokens)
        stop = min(snapshots.next_stop(sequence, self._streamed_tokens) or length, length)
        return self.room(sequence, stop - sequence.num_computed_tokens)

    def overhang(self, sequence: Sequence, count: int) -> int:
        """By how many tokens a chunk should be shorter, to end where a snapshot can be taken."""
        stop = sequence.num_computed_tokens + count
        aligns = self._streamed_tokens and sequence.snapshots and stop < len(sequence.tokens)
        return min(stop % BLOCK_TOKENS, count) if aligns else 0

    def next_shared_block(self, sequence: Sequence) -> bytes | None:
        """The hash of the block that a prompt computes next, if a twin could take it from there."""
        index = sequence.num_computed_tokens // BLOCK_TOKENS
        shares = self._caches(sequence) and sequence.reads_prefix_cache and not self.is_recurrent
        if shares and index < (len(sequence.tokens) - 1) // BLOCK_TOKENS:
            return sequence.block_hashes(index, index + 1)[0]
        return None

    def cache_blocks(self, sequence: Sequence, start: int, stop: int) -> None:
        """For a step that is about to compute these tokens."""
        if not self._caches(sequence):
            return
        first, last = sequence.num_hashed_blocks, min(stop, len(sequence.tokens)) // BLOCK_TOKENS
        if first < last:
            sequence.num_hashed_blocks = last
            hashes = sequence.block_hashes(0, last)
            for group in self.groups:
                table = group.table(sequence)
                for index in range(max(first, table.first), last):
                    group.pool.cache(hashes[index], table.blocks[index - table.first])
        self._save_state(sequence, start, stop)

    def _save_state(self, sequence: Sequence, start: int, stop: int) -> None:
        if sequence.snapshots and snapshots.is_due(sequence, start, stop, self._streamed_tokens):
            [key] = sequence.block_hashes(start // BLOCK_TOKENS - 1, start // BLOCK_TOKENS)
            if key not in self.rows and self.rows.free and sequence.row is not None:
                [snapshot] = self.rows.allocate(1)
                self._copy_state(sequence.row, snapshot)
                self.rows.cache(key, snapshot)
                self.rows.release([snapshot])

    def free(self, sequence: Sequence) -> None:
        if self.is_recurrent and self.full and (hashed := sequence.num_hashed_blocks):
            [key] = sequence.block_hashes(hashed - 1, hashed)
            self._last_blocks.update(dict.fromkeys(self.full.pool.find([key]), key))
        for group in self.groups:
            group.pool.release(group.table(sequence).blocks)
        if sequence.row is not None:
            self.rows.release([sequence.row])
            self._freed.add(sequence.row)
        sequence.block_table, sequence.window_table, sequence.row = BlockTable(), BlockTable(), None

    def reset_prefix_cache(self) -> None:
        """After a failed step, whose updates the later stages may have missed too."""
        for pool in (self.rows, *(group.pool for group in self.groups)):
            pool.reset_cache()
        self._freed.update(self.rows.unheld())

    def take_updates(self) -> tuple[list[tuple[int, int]], list[int]]:
        """The state copies and the freed rows since the last step."""
        updates = self._state_copies, sorted(self._freed)
        self._state_copies, self._freed = [], set()
        return updates

    def take_new_blocks(self, sequence: Sequence) -> Iterator[NewBlocks]:
        """What has changed in its tables since the last call."""
        for group in self.groups:
            if (table := group.table(sequence)).num_sent < table.stop:
                assert sequence.row is not None
                first, table.num_sent = max(table.num_sent, table.first), table.stop
                blocks = table.blocks[first - table.first :]
                yield NewBlocks(group is self.window, sequence.row, first, blocks)

    def _copy_state(self, source: int, target: int) -> None:
        self._freed.discard(target)
        if source != target:
            self._state_copies.append((source, target))

    def audit(self, running: Iterable[Sequence]) -> None:
        running = list(running)
        self.rows.audit(Counter(each.row for each in running if each.row is not None))
        for group in self.groups:
            group.pool.audit(Counter(b for each in running for b in group.table(each).blocks))
