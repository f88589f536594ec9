"""Find and fetch a layer's missing experts on the GPU. kernels/expert_cache.py has the policy."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from raysharded.kernels.cuda.overlap import OVERLAP, await_predecessor
from raysharded.kernels.expert_cache import MAX_AGE, NONE, Access, CacheTables

_NONE, _MAX_AGE = tl.constexpr(NONE), tl.constexpr(MAX_AGE)
_DECODE, _AHEAD = tl.constexpr(Access.DECODE.value), tl.constexpr(Access.AHEAD.value)
# 256 KiB in flight fill a PCIe 5 link, and leave most processors to a prompt's matmuls.
_FETCHING_PROGRAMS, _FETCHED_WORDS = 32, 2048


@triton.jit
def _load_wanted(
    wanted: tl.tensor, slot_of: tl.tensor, entry: tl.tensor, entries: int
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Each entry's expert, its slot, and whether the entry is the first to want that expert."""
    exists = entry < entries
    expert = tl.load(wanted + 2 * entry, exists, 0)
    is_wanted = tl.load(wanted + 2 * entry + 1, exists, 0) > 0
    previous = tl.load(wanted + 2 * entry - 2, exists & (entry > 0), _NONE)
    return expert, tl.load(slot_of + expert, is_wanted, 0), is_wanted & (expert != previous)


@triton.jit
def _choose_victims(
    owners: tl.tensor,
    last_used: tl.tensor,
    chosen: tl.tensor,
    count: tl.tensor,
    now: tl.tensor,
    layer: int,
    spared: int,
    slots: int,
    LAYERS: tl.constexpr,
    EXPERTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    slot = tl.arange(0, BLOCK)
    held = tl.load(owners + slot, slot < slots, layer * EXPERTS)
    owner = held // EXPERTS
    age = now - tl.load(last_used + slot, slot < slots, 0) - (owner > layer).to(tl.int32)
    keys = tl.minimum(tl.maximum(age, 0), _MAX_AGE - 1) * LAYERS
    keys += tl.where(owner > layer, owner - layer, owner - layer + LAYERS)
    keys = tl.where((owner == layer) | (owner == spared), -1, keys)
    keys = tl.where(held == _NONE, _MAX_AGE * LAYERS, keys)
    for index in range(count):
        victim = tl.min(tl.where(keys == tl.max(keys), slot, BLOCK))
        tl.store(chosen + 2 * index, victim)
        keys = tl.where(slot == victim, -1, keys)


@triton.jit(do_not_specialize=["entries", "layer", "access", "spared", "slots"])
def _look_up(
    wanted: tl.tensor,
    found: tl.tensor,
    all_slots_of: tl.tensor,
    owners: tl.tensor,
    last_used: tl.tensor,
    clock: tl.tensor,
    counts: tl.tensor,
    misses: tl.tensor,
    entries: int,
    layer: int,
    access: int,
    spared: int,
    slots: int,
    LAYERS: tl.constexpr,
    EXPERTS: tl.constexpr,
    BLOCK_SLOTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program. If all are hits, it ends after one pass over the entries."""
    slot_of, lane = all_slots_of + layer * EXPERTS, tl.arange(0, BLOCK)
    counts, misses = counts + 3 * layer, misses + (1 + 2 * EXPERTS) * layer
    await_predecessor()
    now = tl.load(clock) + ((access == _DECODE) & (layer == 0)).to(tl.int32)
    tally = tl.zeros((BLOCK,), tl.int32)  # Misses count in its upper half.
    for start in range(0, entries, BLOCK):
        expert, slot, is_first = _load_wanted(wanted, slot_of, start + lane, entries)
        tl.store(found + start + lane, slot, start + lane < entries)
        if access == _DECODE:
            tl.store(last_used + slot, now, is_first & (slot != _NONE))
        tally += tl.where(is_first, tl.where(slot == _NONE, 1 << 16, 1), 0)
    total = tl.sum(tally)  # It is also a barrier, after every thread has read the clock.
    count = total >> 16
    tl.store(clock, now)
    tl.store(misses, count)
    # Atomic only because that does not wait for a load.
    tl.atomic_add(counts, (total & 0xFFFF).to(tl.int64), access != _AHEAD, sem="relaxed")
    if count > 0:
        tl.atomic_add(counts + tl.where(access == _AHEAD, 2, 1), count.to(tl.int64), sem="relaxed")
        _choose_victims(
            owners, last_used, misses + 2, count, now, layer, spared, slots,
            LAYERS, EXPERTS, BLOCK_SLOTS,
        )  # fmt: skip
        tl.debug_barrier()
        stamp, listed = tl.where(access == _DECODE, now, now - _MAX_AGE), 0
        for start in range(0, entries, BLOCK):
            expert, slot, is_first = _load_wanted(wanted, slot_of, start + lane, entries)
            is_miss = is_first & (slot == _NONE)
            pair = misses + 2 * (listed + tl.cumsum(is_miss.to(tl.int32), 0)) - 1
            listed += tl.sum(is_miss.to(tl.int32))
            victim = tl.load(pair + 1, is_miss, 0)
            evicted = tl.load(owners + victim, is_miss, _NONE)
            tl.debug_barrier()
            tl.store(all_slots_of + evicted, _NONE, evicted != _NONE)
            tl.store(owners + victim, layer * EXPERTS + expert, is_miss)
            tl.store(last_used + victim, stamp, is_miss)
            tl.store(slot_of + expert, victim, is_miss)
            tl.store(pair, expert, is_miss)
            tl.debug_barrier()
            _, slot, _ = _load_wanted(wanted, slot_of, start + lane, entries)
            tl.store(found + start + lane, slot, start + lane < entries)


@triton.jit(do_not_specialize_on_alignment=["misses"])
def _fetch(
    records: tl.tensor,
    cache: tl.tensor,
    misses: tl.tensor,
    RECORD_WORDS: tl.constexpr,
    SLOT_WORDS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """The programs read pinned host memory, piece by piece in turn."""
    PIECES: tl.constexpr = (RECORD_WORDS + BLOCK - 1) // BLOCK
    await_predecessor()
    for piece in range(tl.program_id(0), tl.load(misses) * PIECES, tl.num_programs(0)):
        pair, word = (
            misses + 1 + 2 * (piece // PIECES),
            piece % PIECES * BLOCK + tl.arange(0, BLOCK),
        )
        expert, slot = tl.load(pair).to(tl.int64), tl.load(pair + 1).to(tl.int64)
        words = tl.load(records + expert * RECORD_WORDS + word, word < RECORD_WORDS)
        tl.store(cache + slot * SLOT_WORDS + word, words, word < RECORD_WORDS)


def look_up(tables: CacheTables, layer: int, wanted: Tensor, access: Access, spared: int) -> Tensor:
    found, slots = wanted.new_empty(len(wanted)), len(tables.owners)
    block_slots = max(triton.next_power_of_2(slots), 128)
    warps = min(max(block_slots // 1024, 4), 16)
    _look_up[(1,)](
        wanted,
        found,
        *tables,
        len(wanted),
        layer,
        access.value,
        spared,
        slots,
        *tables.slot_of.shape,
        block_slots,
        32 * warps,
        num_warps=warps,
        launch_pdl=OVERLAP,
    )
    return found


def fetch(records: Tensor, cache: Tensor, misses: Tensor, beside_others: bool) -> None:
    records, cache = records.view(torch.int32), cache.view(torch.int32)
    _fetch[(_FETCHING_PROGRAMS,)](
        records,
        cache,
        misses,
        records.shape[1],
        cache.shape[1],
        _FETCHED_WORDS,
        launch_pdl=OVERLAP and not beside_others,
    )
