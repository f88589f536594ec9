"""Read from and write to several residual streams, each in one launch."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from raysharded.kernels.cuda.overlap import OVERLAP, await_predecessor


@triton.jit
def _inject_and_norm(
    streams: tl.tensor,
    update: tl.tensor,
    gates: tl.tensor,
    gains: tl.tensor,
    normed: tl.tensor,
    total: tl.tensor,
    eps: float,
    COUNT: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token, stream, column = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, BLOCK)
    inside, at = column < WIDTH, (token * COUNT + stream) * WIDTH + column
    gain = tl.load(gains + stream * WIDTH + column, inside, 0.0)
    await_predecessor()
    x = tl.load(streams + at, inside, 0.0)
    if update is not None:
        weight = 2 * tl.sigmoid(tl.load(gates + token * COUNT + stream).to(tl.float32) / COUNT)
        added = weight * tl.load(update + token * WIDTH + column, inside, 0.0).to(tl.float32)
        x = (x + added).to(x.dtype)
        tl.store(total + at, x, inside)
    wide = x.to(tl.float32)
    tl.store(normed + at, wide * tl.rsqrt(tl.sum(wide * wide) / WIDTH + eps) * gain, inside)


def inject_and_norm(
    streams: Tensor, update: Tensor | None, gates: Tensor | None, gains: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    (count, width), normed = gains.shape, torch.empty_like(streams)
    total = streams if update is None else torch.empty_like(streams)
    _inject_and_norm[(len(streams), count)](
        *(streams, update, gates, gains, normed, total, eps),
        *(count, width, triton.next_power_of_2(width)),
        launch_pdl=OVERLAP,
    )
    return normed, total


@triton.jit
def _mix_streams(
    streams: tl.tensor,
    gates: tl.tensor,
    out: tl.tensor,
    COUNT: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside, total = column < WIDTH, tl.zeros((BLOCK,), tl.float32)
    await_predecessor()
    for stream in tl.static_range(COUNT):
        at = (token * COUNT + stream) * WIDTH + column
        gate = tl.sigmoid(tl.load(gates + at, inside, 0.0).to(tl.float32))
        total += gate * tl.load(streams + at, inside, 0.0).to(tl.float32)
    tl.store(out + token * WIDTH + column, total / COUNT, inside)


def mix_streams(streams: Tensor, gates: Tensor, count: int) -> Tensor:
    width, block = streams.shape[1] // count, 1024
    out = streams.new_empty(len(streams), width)
    _mix_streams[(len(out), -(-width // block))](
        streams, gates, out, count, width, block, launch_pdl=OVERLAP
    )
    return out
