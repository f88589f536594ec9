"""Several residual streams that lie side by side, in plain PyTorch, which autograd can follow."""

from __future__ import annotations

from torch import Tensor
from torch.nn.functional import rms_norm


def inject(streams: Tensor, update: Tensor, gates: Tensor) -> Tensor:
    """`gates` is [tokens, streams], before its sigmoid."""
    weights = 2 * (gates.float() / gates.shape[1]).sigmoid()
    return (streams + (weights[:, :, None] * update[:, None]).flatten(1)).to(streams.dtype)


def norm_each(streams: Tensor, gains: Tensor, eps: float) -> Tensor:
    """`gains` is float32 [streams, hidden size]."""
    apart = streams.float().unflatten(1, gains.shape)
    return (rms_norm(apart, gains.shape[1:], eps=eps) * gains).flatten(1).to(streams.dtype)


def inject_and_norm(
    streams: Tensor, update: Tensor | None, gates: Tensor | None, gains: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    if update is not None and gates is not None:
        streams = inject(streams, update, gates)
    return norm_each(streams, gains, eps), streams


def mix_streams(streams: Tensor, gates: Tensor, count: int) -> Tensor:
    return (gates.sigmoid() * streams).unflatten(1, (count, -1)).mean(1)
