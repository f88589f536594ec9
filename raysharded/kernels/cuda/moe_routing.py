"""From a router's logits to the list of tiles: top-k and the sort by expert.

The sort has a program per expert, and no program waits for another. Each counts the pairs of the
experts before it, which tells it where its own tiles go: see `first_slot`.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from raysharded.kernels.cuda.overlap import OVERLAP, await_predecessor
from raysharded.kernels.moe import RoutingRule, Tiles

_SIZE_CLASSES = (1, 8, 16, 32, 64, 128, 2048)
_TAKEN = tl.constexpr(-(2**31))
_DROPPED = tl.constexpr(-(2**31) + 1)


def size_class(tokens: int) -> int:
    """Kernels are compiled for these sizes alone, each of which a stage's warm-up meets."""
    return next((size for size in _SIZE_CLASSES if tokens <= size), _SIZE_CLASSES[-1])


def tile_height(tokens: int, top_k: int, num_experts: int) -> int:
    """Most experts' pairs should fit one tile, since each tile reads the expert's weights."""
    size = size_class(tokens)
    mean = size * top_k / num_experts
    return 8 if size <= 8 or mean <= 4 else 16 if mean <= 16 else 128


def first_slot(pairs_before: int, expert: int, height: int) -> int:
    """Each term grows by at least an expert's tiles from it to the next, so none overlap."""
    return min(pairs_before, pairs_before // height + expert)


@triton.jit
def _sort_keys(values: tl.tensor) -> tl.tensor:
    """Integers in the floats' order. A warp finds their maximum in one instruction, and a NaN is
    a key like any other, so that a token always gets distinct experts that exist."""
    bits = values.to(tl.int32, bitcast=True)
    return tl.maximum(bits ^ ((bits >> 31) & 0x7FFFFFFF), _DROPPED + 1)


@triton.jit
def _best(keys: tl.tensor, expert: tl.tensor) -> tl.tensor:
    """Of each row, the first expert with the largest key."""
    is_best = keys == tl.max(keys, 1, keep_dims=True)
    return tl.min(tl.where(is_best, expert, keys.shape[1]), 1, keep_dims=True)


@triton.jit
def _in_top_groups(
    merits: tl.tensor,
    expert: tl.tensor,
    SIZE: tl.constexpr,
    GROUPS: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
) -> tl.tensor:
    group, keys = expert // SIZE, _sort_keys(merits)
    group_keys = tl.full(merits.shape, _TAKEN, tl.int32)
    for index in range(GROUPS):
        own = group == index
        others = own & (expert != _best(tl.where(own, keys, _TAKEN), expert))
        first = tl.max(tl.where(own, merits, -float("inf")), 1, keep_dims=True)
        second = tl.max(tl.where(others, merits, -float("inf")), 1, keep_dims=True)
        group_keys = tl.where(own, _sort_keys(first + second), group_keys)
    for _ in range(TOP_GROUPS):
        group_keys = tl.where(group == _best(group_keys, expert) // SIZE, _TAKEN, group_keys)
    return group_keys == _TAKEN


@triton.jit
def _claim_slots(
    slots: tl.tensor, reads: tl.tensor, before: tl.tensor, count: tl.tensor, height: int
) -> tl.tensor:
    """Fill this program's expert's slots, and give the first: see `first_slot`."""
    expert = tl.program_id(0)
    first = tl.minimum(before, before // height + expert)
    stop = tl.minimum(before + count, (before + count) // height + expert + 1)
    for slot in range(first, stop):
        left = count - (slot - first) * height
        tl.store(slots + 2 * slot, expert)
        tl.store(slots + 2 * slot + 1, tl.minimum(tl.maximum(left, 0), height))
    # Atomic only because that does not wait for a load.
    tl.atomic_add(reads + expert, 1, count > 0, sem="relaxed")
    tl.atomic_add(reads + tl.num_programs(0), 1, expert == 0, sem="relaxed")
    return first


@triton.jit(do_not_specialize=["height"])
def _route(
    logits: tl.tensor,
    lengths: tl.tensor,
    correction_bias: tl.tensor,
    expert_scales: tl.tensor,
    topk_ids: tl.tensor,
    topk_weights: tl.tensor,
    slots: tl.tensor,
    pairs: tl.tensor,
    reads: tl.tensor,
    height: int,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    SOFTMAX: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    SCALE: tl.constexpr,
    GROUPS: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    ONLY_TOKEN: tl.constexpr,
    BLOCK_EXPERTS: tl.constexpr,
) -> None:
    """A program takes one token. The `ONLY_TOKEN` needs no sort, since each pair is a tile."""
    token = tl.program_id(0)
    expert = tl.arange(0, BLOCK_EXPERTS)[None, :]
    exists = expert < EXPERTS
    if correction_bias is not None:
        correction = tl.load(correction_bias + expert, exists, 0.0)
    row = token
    if lengths is not None:
        row = tl.where(tl.load(lengths + token) == 0, 0, token)
    await_predecessor()
    scores = tl.load(logits + row * EXPERTS + expert, exists, 0.0)
    scores = tl.where(exists, scores, -float("inf"))
    if SOFTMAX:
        scores = tl.exp(scores - tl.max(scores, 1, keep_dims=True))
        scores /= tl.sum(scores, 1, keep_dims=True)
    else:
        scores = tl.sigmoid(scores)
    merits = scores
    if correction_bias is not None:
        merits += correction
    keys = _sort_keys(merits)
    if TOP_GROUPS < GROUPS:
        kept = _in_top_groups(merits, expert, EXPERTS // GROUPS, GROUPS, TOP_GROUPS)
        keys = tl.where(kept, keys, _DROPPED)
    keys = tl.where(exists, keys, _TAKEN)

    rank = tl.full(keys.shape, -1, tl.int32)
    for index in range(TOP_K):
        is_next = expert == _best(keys, expert)
        rank, keys = tl.where(is_next, index, rank), tl.where(is_next, _TAKEN, keys)
    chosen = rank >= 0

    if ONLY_TOKEN:
        tl.store(slots + 2 * rank, expert, chosen)
        tl.store(slots + 2 * rank + 1, 1, chosen)
        tl.store(pairs + rank * height, rank, chosen)
        tl.atomic_add(reads + expert, 1, chosen, sem="relaxed")
        tl.atomic_add(reads + EXPERTS, 1, sem="relaxed")
    if RENORMALIZE:
        scores /= tl.sum(tl.where(chosen, scores, 0.0), 1, keep_dims=True) + 1e-20
    if expert_scales is not None:
        scores *= tl.load(expert_scales + expert, exists, 0.0)
    tl.store(topk_ids + token * TOP_K + rank, expert, chosen)
    tl.store(topk_weights + token * TOP_K + rank, scores * SCALE, chosen)


@triton.jit
def _load_ids(topk_ids: tl.tensor, pair: tl.tensor, num_pairs: int) -> tl.tensor:
    """Past the end, an expert after all others. A faulty id cannot leave a slot unwritten."""
    ids = tl.load(topk_ids + pair, pair < num_pairs, 0)
    ids = tl.minimum(tl.maximum(ids, 0), tl.num_programs(0) - 1)
    return tl.where(pair < num_pairs, ids, tl.num_programs(0))


@triton.jit(do_not_specialize=["num_pairs", "height"])
def _sort(
    topk_ids: tl.tensor,
    slots: tl.tensor,
    pairs: tl.tensor,
    reads: tl.tensor,
    num_pairs: int,
    height: int,
    BLOCK: tl.constexpr,
) -> None:
    expert, lane = tl.program_id(0), tl.arange(0, BLOCK)
    before, count = tl.zeros((BLOCK,), tl.int32), tl.zeros((BLOCK,), tl.int32)
    await_predecessor()
    for start in range(0, num_pairs, BLOCK):
        ids = _load_ids(topk_ids, start + lane, num_pairs)
        before += (ids < expert).to(tl.int32)
        count += (ids == expert).to(tl.int32)
    first = _claim_slots(slots, reads, tl.sum(before), tl.sum(count), height)
    # A row's result does not depend on its place in a tile, so each lane writes a run of its own.
    place = first * height + tl.cumsum(count, 0) - count
    for start in range(0, num_pairs, BLOCK):
        is_own = _load_ids(topk_ids, start + lane, num_pairs) == expert
        tl.store(pairs + place, start + lane, is_own)
        place += is_own.to(tl.int32)


def route(
    logits: Tensor,
    rule: RoutingRule,
    correction_bias: Tensor | None,
    expert_scales: Tensor | None,
    reads: Tensor,
    lengths: Tensor | None = None,
) -> tuple[Tiles, Tensor]:
    tokens = len(logits)
    tiles = _empty_tiles(logits.new_empty(tokens, rule.top_k, dtype=torch.int32), rule.num_experts)
    operands = (logits, rule, correction_bias, expert_scales, tiles.topk_ids)
    if tokens == 1:
        return tiles, _choose(
            *operands, None, (tiles.slots, tiles.pairs, reads, tiles.pairs.shape[1])
        )
    topk_weights = _choose(*operands, lengths)
    return _sorted(tiles, reads), topk_weights


def choose(
    logits: Tensor, rule: RoutingRule, correction_bias: Tensor | None, expert_scales: Tensor | None
) -> tuple[Tensor, Tensor]:
    topk_ids = logits.new_empty(len(logits), rule.top_k, dtype=torch.int32)
    return topk_ids, _choose(logits, rule, correction_bias, expert_scales, topk_ids, None)


def _choose(
    logits: Tensor,
    rule: RoutingRule,
    correction_bias: Tensor | None,
    expert_scales: Tensor | None,
    topk_ids: Tensor,
    lengths: Tensor | None,
    tiling: tuple[Tensor, Tensor, Tensor, int] | None = None,
) -> Tensor:
    """The weights. An only token also fills the `tiling`: slots, pairs, reads, and their height."""
    topk_weights = torch.empty_like(topk_ids, dtype=torch.float32)
    _route[(len(logits),)](
        logits,
        lengths,
        correction_bias,
        expert_scales,
        topk_ids,
        topk_weights,
        *(tiling or (None, None, None, 0)),
        rule.num_experts,
        rule.top_k,
        rule.scoring == "softmax",
        rule.renormalize,
        float(rule.scale),
        rule.num_groups,
        rule.top_groups,
        tiling is not None,
        max(triton.next_power_of_2(rule.num_experts), 32),
        num_warps=1,
        launch_pdl=OVERLAP,
    )
    return topk_weights


def sort(topk_ids: Tensor, reads: Tensor) -> Tiles:
    return _sorted(_empty_tiles(topk_ids.int().contiguous(), len(reads) - 1), reads)


def _empty_tiles(topk_ids: Tensor, num_experts: int) -> Tiles:
    height = tile_height(len(topk_ids), topk_ids.shape[1], num_experts)
    count = first_slot(topk_ids.numel(), num_experts, height)
    slots, pairs = topk_ids.new_empty(count, 2), topk_ids.new_empty(count, height)
    return Tiles(topk_ids, slots, pairs, num_experts)


def _sorted(tiles: Tiles, reads: Tensor) -> Tiles:
    block, warps = (256, 4) if size_class(len(tiles.topk_ids)) <= 128 else (2048, 8)
    _sort[(len(reads) - 1,)](
        tiles.topk_ids,
        tiles.slots,
        tiles.pairs,
        reads,
        tiles.topk_ids.numel(),
        tiles.pairs.shape[1],
        block,
        num_warps=warps,
        launch_pdl=OVERLAP,
    )
    return tiles
