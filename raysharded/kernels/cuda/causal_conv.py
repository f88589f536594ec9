"""A depthwise causal convolution that keeps each sequence's last inputs."""

import triton
import triton.language as tl
from torch import Tensor

from raysharded.kernels.cuda.overlap import OVERLAP, await_predecessor
from raysharded.kernels.recurrent import MAX_DRAFT_TOKENS, Conv, StateMetadata

_STEP_TILE, _PROMPT_TILE = (1, 512), (16, 128)
"""Tokens and channels."""


@triton.jit
def _inputs_at(
    x: tl.tensor,
    history: tl.tensor,
    token: tl.tensor,
    wanted: tl.tensor,
    position: tl.tensor,
    TOKEN_STRIDE: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> tl.tensor:
    """Token 0 is at `position` in its sequence, and earlier ones lie before `history`."""
    new = tl.load(x + token * TOKEN_STRIDE, wanted & (token >= 0), 0.0)
    return new + tl.load(
        history + token * CHANNELS, wanted & (token < 0) & (token >= -position), 0.0
    )


@triton.jit(do_not_specialize=["first_sequence", "row_stride"])
def _causal_conv(
    x: tl.tensor,
    weight: tl.tensor,
    history: tl.tensor,
    out: tl.tensor,
    query_starts: tl.tensor,
    rows: tl.tensor,
    first_positions: tl.tensor,
    num_drafts: tl.tensor,
    first_sequence: int,
    row_stride: int,
    TOKEN_STRIDE: tl.constexpr,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    DILATION: tl.constexpr,
    SILU: tl.constexpr,
    BLOCK_HISTORY: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
) -> None:
    """Only a sequence's first tile reads its history, so that program may also replace it.
    `row_stride` counts tokens of history."""
    REACH: tl.constexpr = (TAPS - 1) * DILATION
    sequence = first_sequence + tl.program_id(2)
    first = tl.load(query_starts + sequence).to(tl.int64)
    length = tl.load(query_starts + sequence + 1) - first.to(tl.int32)
    position, drafts = tl.load(first_positions + sequence), tl.load(num_drafts + sequence)
    channel = tl.program_id(0) * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS)[None, :]
    inside, own = channel < CHANNELS, x + first * TOKEN_STRIDE + channel
    past = history + (tl.load(rows + sequence).to(tl.int64) * row_stride + REACH) * CHANNELS
    past += channel
    await_predecessor()
    if length == 0 and sequence >= first:  # Padding has as many sequences as tokens, or more.
        tl.store(out + sequence * CHANNELS + channel, 0.0, inside)
    if tl.program_id(1) * BLOCK_TOKENS >= length:
        return
    lane = tl.arange(0, BLOCK_HISTORY)[:, None]
    kept, settled = inside & (lane < tl.where(tl.program_id(1) == 0, REACH, 0)), length - drafts
    latest = _inputs_at(own, past, settled - REACH + lane, kept, position, TOKEN_STRIDE, CHANNELS)

    for start in range(tl.program_id(1) * BLOCK_TOKENS, length, tl.num_programs(1) * BLOCK_TOKENS):
        token = start + tl.arange(0, BLOCK_TOKENS)[:, None]
        live = inside & (token < length)
        total = tl.zeros((BLOCK_TOKENS, BLOCK_CHANNELS), tl.float32)
        for tap in tl.static_range(TAPS):
            at = token + tap * DILATION - REACH
            values = _inputs_at(own, past, at, live, position, TOKEN_STRIDE, CHANNELS)
            gain = tl.load(weight + tap * CHANNELS + channel, inside, 0.0)
            total += values.to(tl.float32) * gain.to(tl.float32)
        if SILU:
            total *= tl.sigmoid(total)
        tl.store(out + (first + token) * CHANNELS + channel, total, live)

    if tl.program_id(1) == 0:
        tl.debug_barrier()
        tl.store(past + (lane - REACH) * CHANNELS, latest, kept)
        for draft in range(drafts):
            drafted = tl.load(own + (settled + draft) * TOKEN_STRIDE, inside)
            tl.store(past + draft * CHANNELS, drafted, inside)


def causal_conv(x: Tensor, conv: Conv, history: Tensor, batch: StateMetadata) -> Tensor:
    assert conv.reach <= _PROMPT_TILE[0]
    (taps, channels), out = conv.weight.shape, x.new_empty(x.shape)
    stepwise, tiles = batch.num_stepwise, -(-batch.longest_query // _PROMPT_TILE[0])
    for first, count, programs, tile in (
        (0, stepwise, 1, _STEP_TILE),
        (stepwise, len(batch.rows) - stepwise, tiles, _PROMPT_TILE),
    ):
        if count:
            _causal_conv[(-(-channels // tile[1]), programs, count)](
                *(x, conv.weight, history, out),
                *(batch.query_starts, batch.rows, batch.first_positions, batch.num_drafts),
                *(first, history.stride(0) // channels, x.stride(0), channels, taps),
                *(conv.dilation, conv.silu, triton.next_power_of_2(conv.reach), *tile),
                launch_pdl=OVERLAP,
            )
    return out


@triton.jit
def _accept_drafts(
    history: tl.tensor,
    accepted: tl.tensor,
    LENGTH: tl.constexpr,
    REACH: tl.constexpr,
    CHANNELS: tl.constexpr,
    BLOCK_HISTORY: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
) -> None:
    row, count = (
        tl.load(accepted + 2 * tl.program_id(2)),
        tl.load(accepted + 2 * tl.program_id(2) + 1),
    )
    channel = tl.program_id(0) * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS)[None, :]
    lane, stack = tl.arange(0, BLOCK_HISTORY)[:, None], row.to(tl.int64) * tl.num_programs(1)
    own = history + ((stack + tl.program_id(1)) * LENGTH + lane) * CHANNELS + channel
    inside = (lane < REACH) & (channel < CHANNELS)
    latest = tl.load(own + count * CHANNELS, inside)
    tl.debug_barrier()
    tl.store(own, latest, inside)


def accept_drafts(history: Tensor, accepted: Tensor) -> None:
    _, layers, length, channels = history.shape
    reach, block = length - MAX_DRAFT_TOKENS, _STEP_TILE[1]
    _accept_drafts[(-(-channels // block), layers, len(accepted))](
        history, accepted, length, reach, channels, triton.next_power_of_2(reach), block
    )
