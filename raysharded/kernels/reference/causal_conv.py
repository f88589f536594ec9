"""A depthwise causal convolution that keeps each sequence's last inputs, in plain PyTorch."""

from __future__ import annotations

import torch
from torch import Tensor

from raysharded.kernels.interface import Packing
from raysharded.kernels.recurrent import MAX_DRAFT_TOKENS, Conv, StateMetadata


def convolve(x: Tensor, conv: Conv, history: Tensor) -> Tensor:
    """Some tokens of one sequence, in float32. Autograd can differentiate it."""
    window = torch.cat((history[: conv.reach], x)).float()
    out = window[: len(x)] * conv.weight[0]
    for tap in range(1, len(conv.weight)):
        out = out.addcmul(window[tap * conv.dilation :][: len(x)], conv.weight[tap])
    return torch.nn.functional.silu(out) if conv.silu else out


def remember(x: Tensor, conv: Conv, history: Tensor, drafts: int) -> None:
    kept = conv.reach + drafts
    history[:kept] = torch.cat((history[: conv.reach], x[-kept:]))[-kept:]


def causal_conv(x: Tensor, conv: Conv, history: Tensor, batch: StateMetadata) -> Tensor:
    out = x.new_empty(x.shape)
    for tokens, row, position, drafts in batch.sequences():
        if position == 0:
            history[row].zero_()
        out[tokens] = convolve(x[tokens], conv, history[row])
        remember(x[tokens], conv, history[row], drafts)
    return out


def packed_conv(x: Tensor, conv: Conv, packing: Packing) -> Tensor:
    history = x.new_zeros(conv.reach, x.shape[1])
    return torch.cat([convolve(own, conv, history).to(x.dtype) for own in x.split(packing.lengths)])


def accept_drafts(history: Tensor, accepted: Tensor) -> None:
    reach = history.shape[2] - MAX_DRAFT_TOKENS
    for row, count in accepted.tolist():
        history[row, :, :reach] = history[row, :, count : count + reach].clone()
