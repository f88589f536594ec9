"""A depthwise causal convolution with SiLU, which keeps each sequence's last inputs."""

import triton
import triton.language as tl
from torch import Tensor

from raysharded.kernels.cuda.overlap import OVERLAP, await_predecessor
from raysharded.kernels.gated_delta import StateMetadata

_BLOCK_TOKENS, _BLOCK_CHANNELS = 16, 128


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
    BLOCK_TOKENS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
) -> None:
    """Only a sequence's first tile reads its history, so that program may also replace it.
    `row_stride` counts tokens of history."""
    await_predecessor()
    sequence = first_sequence + tl.program_id(2)
    first = tl.load(query_starts + sequence).to(tl.int64)
    length = tl.load(query_starts + sequence + 1) - first.to(tl.int32)
    if tl.program_id(1) * BLOCK_TOKENS >= length:
        return
    channel = tl.program_id(0) * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS)[None, :]
    inside, lane = channel < CHANNELS, tl.arange(0, BLOCK_TOKENS)[:, None]
    position = tl.load(first_positions + sequence)
    own = x + first * TOKEN_STRIDE + channel
    past = history + (tl.load(rows + sequence).to(tl.int64) * row_stride + TAPS - 1) * CHANNELS
    past += channel

    for start in range(tl.program_id(1) * BLOCK_TOKENS, length, tl.num_programs(1) * BLOCK_TOKENS):
        token = start + lane
        live = inside & (token < length)
        total = tl.zeros((BLOCK_TOKENS, BLOCK_CHANNELS), tl.float32)
        for tap in tl.static_range(TAPS):
            at = token + tap + 1 - TAPS
            values = _inputs_at(own, past, at, live, position, TOKEN_STRIDE, CHANNELS)
            gain = tl.load(weight + tap * CHANNELS + channel, inside, 0.0)
            total += values.to(tl.float32) * gain.to(tl.float32)
        tl.store(out + (first + token) * CHANNELS + channel, total * tl.sigmoid(total), live)

    if tl.program_id(1) == 0:
        drafts = tl.load(num_drafts + sequence)
        kept = inside & (lane < TAPS - 1 + drafts)
        last = length - drafts + 1 - TAPS + lane
        latest = _inputs_at(own, past, last, kept, position, TOKEN_STRIDE, CHANNELS)
        tl.debug_barrier()
        tl.store(past + (lane + 1 - TAPS) * CHANNELS, latest, kept)


def causal_conv(x: Tensor, weight: Tensor, history: Tensor, batch: StateMetadata) -> Tensor:
    """`weight` is [taps, channels], and `history` as in `DeltaState`."""
    assert history.shape[1] <= _BLOCK_TOKENS
    (taps, channels), out = weight.shape, x.new_empty(x.shape)
    stepwise, tiles = batch.num_stepwise, -(-batch.longest_query // _BLOCK_TOKENS)
    for first, count, programs in ((0, stepwise, 1), (stepwise, len(batch.rows) - stepwise, tiles)):
        if count:
            _causal_conv[(-(-channels // _BLOCK_CHANNELS), programs, count)](
                *(x, weight, history, out),
                *(batch.query_starts, batch.rows, batch.first_positions, batch.num_drafts),
                *(first, history.stride(0) // channels, x.stride(0), channels, taps),
                *(_BLOCK_TOKENS, _BLOCK_CHANNELS),
                launch_pdl=OVERLAP,
            )
    return out
