"""How one program finds a row's token and log-probabilities from the summaries of its groups.

Each pass over the logits first lists the groups that can matter, and reads only those. `top_k`'s
threshold comes from a bisection. `top_p` needs none: the token with the best score stands unless
the likelier tokens already hold that much probability, and then only those compete again.
"""

import triton
import triton.language as tl

from raysharded.config import sampling
from raysharded.kernels.cuda.sampling_scan import (
    BEST_LOGIT,
    BEST_SCORE,
    GROUP,
    LOWEST,
    MASS,
    MIN_P,
    RAW_MASS,
    TEMPERATURE,
    TOP_K,
    TOP_P,
    gumbel,
    has_scores,
    load_float,
    noise_stream,
)

_MAX_LOGPROBS = tl.constexpr(sampling.MAX_LOGPROBS)
_TOP_GROUPS = tl.constexpr(triton.next_power_of_2(sampling.MAX_LOGPROBS))


@triton.jit
def _list_groups(listed: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    """Returns how many there are."""
    ones = wanted.to(tl.int32)
    tl.debug_barrier()
    tl.store(listed + tl.cumsum(ones, 0) - 1, tl.arange(0, wanted.shape[0]), wanted)
    tl.debug_barrier()
    return tl.sum(ones)


@triton.jit
def _tokens(
    listed: tl.tensor, first: int, count: int, CHUNK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The token ids of some of the listed groups, and which of them the list covers."""
    index = first + tl.arange(0, CHUNK)[:, None]
    group = tl.load(listed + index, index < count, 0)
    return group * GROUP + tl.arange(0, GROUP)[None, :], index < count


@triton.jit
def _pivot(low: float, high: float) -> tl.tensor:
    middle = low * 0.5 + high * 0.5
    return tl.where((middle > low) & (middle < high), middle, high)


@triton.jit
def _narrow(
    low: float, high: float, k: int, reached: tl.tensor, above: tl.tensor, below: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The bounds move to values that occur, so the bisection is exact and soon over."""
    count = tl.sum(reached)
    bound = tl.max(tl.where(count >= k, -above, below))
    low = tl.where(count >= k, -bound, low)
    return low, tl.where(count == k, low, tl.where(count > k, high, bound))


@triton.jit
def _kth_peak(peaks: tl.tensor, peak: float, k: int) -> tl.tensor:
    """Or `LOWEST`, if fewer are finite."""
    low, high = tl.full((), LOWEST, tl.float32), peak
    while low < high:
        reached = peaks >= _pivot(low, high)
        above = tl.where(reached, peaks, float("inf"))
        below = tl.where(reached, -float("inf"), peaks)
        low, high = _narrow(low, high, k, reached.to(tl.int32), above, below)
    return low


@triton.jit
def _kth_logit(
    shaped: tl.tensor, listed: tl.tensor, count: int, low: float, high: float, k: int
) -> tl.tensor:
    CHUNK: tl.constexpr = 128
    while low < high:
        pivot, reached = _pivot(low, high), tl.zeros((CHUNK, GROUP), tl.int32)
        above = tl.full((CHUNK, GROUP), float("inf"), tl.float32)
        below = -above
        for first in range(0, count, CHUNK):
            token, valid = _tokens(listed, first, count, CHUNK)
            values = tl.load(shaped + token, valid, -float("inf"))
            reached += (values >= pivot).to(tl.int32)
            above = tl.where(values >= pivot, tl.minimum(above, values), above)
            below = tl.where(values >= pivot, below, tl.maximum(below, values))
        low, high = _narrow(low, high, k, reached, above, below)
    return low


@triton.jit
def _mass(
    shaped: tl.tensor,
    listed: tl.tensor,
    count: int,
    floor: float,
    peak: float,
    rate: float,
    INCLUSIVE: tl.constexpr,
) -> tl.tensor:
    """Of the listed groups' logits above `floor`, where the peak's is 1."""
    CHUNK: tl.constexpr = 256
    total = tl.zeros((CHUNK, GROUP), tl.float32)
    for first in range(0, count, CHUNK):
        token, valid = _tokens(listed, first, count, CHUNK)
        values = tl.load(shaped + token, valid, -float("inf"))
        counted = values >= floor if INCLUSIVE else values > floor
        total += tl.where(counted, tl.exp((values - peak) * rate), 0.0)
    return tl.sum(total)


@triton.jit
def _best_token(
    shaped: tl.tensor,
    listed: tl.tensor,
    count: int,
    floor: float,
    rejected: float,
    peak: float,
    rate: float,
    stream: tl.tensor,
) -> tl.tensor:
    """By score, among the listed groups' logits that reach `floor` and exceed `rejected`."""
    CHUNK: tl.constexpr = 32
    best = tl.full((CHUNK, GROUP), -float("inf"), tl.float32)
    winners = tl.zeros((CHUNK, GROUP), tl.int32)
    for first in range(0, count, CHUNK):
        token, valid = _tokens(listed, first, count, CHUNK)
        values = tl.load(shaped + token, valid, -float("inf"))
        score = (values - peak) * rate + gumbel(stream, token)
        better = (values >= floor) & (values > rejected) & (score > best)
        best, winners = tl.where(better, score, best), tl.where(better, token, winners)
    return tl.min(tl.where(best == tl.max(best), winners, 2**31 - 1))


@triton.jit
def draw(
    shaped: tl.tensor,
    summaries: tl.tensor,
    listed: tl.tensor,
    peaks: tl.tensor,
    peak: float,
    job: tl.tensor,
    settings: tl.tensor,
) -> tl.tensor:
    """For a finite `peak` and a temperature above 0."""
    GROUPS: tl.constexpr = peaks.shape[0]
    temperature, top_p = load_float(settings + TEMPERATURE), load_float(settings + TOP_P)
    top_k, rate, stream = tl.load(settings + TOP_K), 1 / temperature, noise_stream(job, settings)
    scored = tl.where(has_scores(top_k), peaks, -float("inf")) > -float("inf")
    offsets = (peaks - peak) * rate
    scores = tl.load(summaries + BEST_SCORE * GROUPS, scored, 0.0) + offsets
    best_logits = tl.load(summaries + BEST_LOGIT * GROUPS, scored, -float("inf"))

    floor = peak + temperature * tl.log(load_float(settings + MIN_P))
    if top_k > 0:
        kth = _kth_peak(peaks, peak, top_k)
        count = _list_groups(listed, peaks >= kth)
        kth = _kth_logit(shaped, listed, count, kth, peak, top_k)
        total, floor = _mass(shaped, listed, count, kth, peak, rate, True), tl.maximum(floor, kth)
    else:
        total = tl.sum(tl.load(summaries + MASS * GROUPS, scored, 0.0) * tl.exp(offsets))

    token, rejected = tl.zeros((), tl.int32), tl.full((), -float("inf"), tl.float32)
    searching = tl.full((), True, tl.int1)
    while searching:
        # A group can hold the winner only if its best score reaches that of a token still kept.
        kept = (best_logits >= floor) & (best_logits > rejected)
        to_beat = tl.max(tl.where(kept, scores, -float("inf")))
        count = _list_groups(listed, (peaks >= floor) & (peaks > rejected) & (scores >= to_beat))
        token = _best_token(shaped, listed, count, floor, rejected, peak, rate, stream)
        rejected = tl.load(shaped + token)
        searching = (top_p < 1) & (rejected < peak)
        if searching:
            count = _list_groups(listed, peaks > rejected)
            searching = _mass(shaped, listed, count, rejected, peak, rate, False) >= top_p * total
    return token


@triton.jit
def record_logprobs(
    record: tl.tensor,
    logits: tl.tensor,
    size: int,
    summaries: tl.tensor,
    listed: tl.tensor,
    peaks: tl.tensor,
    peak: float,
    chosen: int,
    alternatives: int,
) -> None:
    """`peaks` and `peak` are those of the model's own logits."""
    GROUPS: tl.constexpr = peaks.shape[0]
    group, floats = tl.arange(0, GROUPS), record.to(tl.pointer_type(tl.float32))
    masses = tl.load(summaries + RAW_MASS * GROUPS, group * GROUP < size, 0.0)
    log_total = tl.log(tl.sum(masses * tl.exp(peaks - peak)))
    tl.store(floats, tl.maximum(tl.load(logits + chosen).to(tl.float32) - peak - log_total, LOWEST))

    # The likeliest tokens lie in as many groups with the highest peaks. What has been taken becomes
    # minus infinity, which is therefore kept for that.
    peaks = tl.where(group * GROUP < size, tl.maximum(peaks, LOWEST), -float("inf"))
    for _ in range(alternatives):
        peaks = tl.where(group == tl.argmax(peaks, 0), -float("inf"), peaks)
    count = _list_groups(listed, (group * GROUP < size) & (peaks < LOWEST))
    token, valid = _tokens(listed, 0, count, _TOP_GROUPS)
    valid &= token < size
    values = tl.load(logits + token, valid, 0.0).to(tl.float32)
    values = tl.where(valid, tl.maximum(values, LOWEST), -float("inf"))
    for rank in range(alternatives):
        highest = tl.max(values)
        taken = tl.min(tl.where(values == highest, token, size))
        tl.store(floats + 1 + rank, tl.maximum(highest - peak - log_total, LOWEST))
        tl.store(record + 1 + _MAX_LOGPROBS + rank, taken)
        values = tl.where(token == taken, -float("inf"), values)
