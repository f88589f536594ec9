"""Sample a token from each row of 16-bit logits, as `stage/sampler.py` does, in one launch."""

import numpy as np
import triton
import triton.language as tl
from torch import Tensor

SETTINGS = np.dtype(
    [("seed", "u8"), ("temperature", "f4"), ("top_k", "f4"), ("top_p", "f4"), ("min_p", "f4")]
)
"""Of one row. A temperature of 0 is greedy."""


@triton.jit
def _mix(state: tl.tensor) -> tl.tensor:
    state = (state ^ (state >> 30)) * 0xBF58476D1CE4E5B9
    state = (state ^ (state >> 27)) * 0x94D049BB133111EB
    return state ^ (state >> 31)


@triton.jit
def _gumbel(stream: tl.tensor, token: tl.tensor) -> tl.tensor:
    bits = _mix(stream + (token + 1).to(tl.uint64) * 0x9E3779B97F4A7C15) & 0xFFFFFFFFFFFF
    u = tl.minimum((bits.to(tl.float32) + 0.5) * 3.552713678800501e-15, 0.99999994)  # 2 ** -48
    series = u * (1 + u * (0.5 + u * (1 / 3 + u * (0.25 + u * (0.2 + u / 6)))))
    return -tl.log(tl.where(u < 0.0625, series, -tl.log(1 - u)))


@triton.jit
def _tile(
    logits: tl.tensor, first: int, SIZE: tl.constexpr, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Token ids, their logits, and 16-bit integers in the same order as those."""
    token = first + tl.arange(0, BLOCK)
    values = tl.load(logits + token, token < SIZE, -float("inf"))
    bits = values.to(tl.int16, bitcast=True).to(tl.int32)
    return token, values.to(tl.float32), tl.where(bits < 0, -(bits & 0x7FFF), bits)


@triton.jit
def _weigh(
    logits: tl.tensor,
    floor: int,
    peak: float,
    rate: float,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """The mass of the logits that rank at `floor` or above; without a `rate`, their number."""
    total = tl.zeros((BLOCK,), tl.float32)
    for first in range(0, SIZE, BLOCK):
        _, values, rank = _tile(logits, first, SIZE, BLOCK)
        weight = 1.0 if rate is None else tl.exp((values - peak) * rate)
        total += tl.where(rank >= floor, weight, 0.0)
    return tl.sum(total)


@triton.jit
def _highest_floor(
    logits: tl.tensor,
    wanted: float,
    peak: float,
    rate: float,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """That leaves the wanted weight. Sixteen halvings cost far less than a sort."""
    floor = tl.full((), -(2**15), tl.int32)
    for bit in range(16):
        higher = floor + (2**15 >> bit)
        floor = tl.where(_weigh(logits, higher, peak, rate, SIZE, BLOCK) >= wanted, higher, floor)
    return floor


@triton.jit
def _draw(
    logits: tl.tensor,
    settings: tl.tensor,
    positions: tl.tensor,
    tokens: tl.tensor,
    NOT_FINITE: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    logits += row.to(tl.int64) * SIZE
    floats = settings.to(tl.pointer_type(tl.float32)) + 6 * row + 2
    temperature = tl.load(floats)

    best, winners = tl.full((BLOCK,), -float("inf"), tl.float32), tl.zeros((BLOCK,), tl.int32)
    for first in range(0, SIZE, BLOCK):
        token, values, _ = _tile(logits, first, SIZE, BLOCK)
        values = tl.where(values == values, values, float("inf"))
        best, winners = tl.maximum(best, values), tl.where(values > best, token, winners)
    peak = tl.max(best)
    finite = tl.abs(peak) < float("inf")

    if finite & (temperature > 0):
        top_k, top_p, min_p = tl.load(floats + 1), tl.load(floats + 2), tl.load(floats + 3)
        floor, rate = tl.full((), -(2**15), tl.int32), 1 / temperature
        if (top_k > 0) & (top_k < SIZE):
            floor = _highest_floor(logits, top_k, peak, None, SIZE, BLOCK)
        if top_p < 1:
            mass = tl.maximum(top_p * _weigh(logits, floor, peak, rate, SIZE, BLOCK), 1.0)
            floor = tl.maximum(floor, _highest_floor(logits, mass, peak, rate, SIZE, BLOCK))
        seed = tl.load(settings.to(tl.pointer_type(tl.uint64)) + 3 * row)
        position = (tl.load(positions + row) + 1).to(tl.uint64)
        stream = _mix(_mix(seed) + position * 0x9E3779B97F4A7C15)
        best = tl.full((BLOCK,), -float("inf"), tl.float32)
        for first in range(0, SIZE, BLOCK):
            token, values, rank = _tile(logits, first, SIZE, BLOCK)
            values = (values - peak) * rate
            kept = (rank >= floor) & (values >= tl.log(min_p))
            values = tl.where(kept, values + _gumbel(stream, token), -float("inf"))
            best, winners = tl.maximum(best, values), tl.where(values > best, token, winners)

    winner = tl.min(tl.where(best == tl.max(best), winners, SIZE))
    tl.store(tokens + row, tl.where(finite, winner, NOT_FINITE))


def sample(
    logits: Tensor, settings: Tensor, positions: Tensor, tokens: Tensor, not_finite: int
) -> None:
    """Into `tokens`. `settings` has the bytes of `SETTINGS`, and `positions` are those of the
    tokens that gave the logits."""
    rows, size = logits.shape
    block = min(triton.next_power_of_2(size), 8192)
    warps = max(block // 256, 1)
    _draw[(rows,)](logits, settings, positions, tokens, not_finite, size, block, num_warps=warps)
