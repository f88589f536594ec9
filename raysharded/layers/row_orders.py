"""Rows that are loaded in another order than they are stored, so that one kernel suits them all."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor


class RowOrder(Protocol):
    def places(self, rows: int) -> Tensor:
        """For each stored row, which output it becomes."""


@dataclass(frozen=True)
class InterleavedQKV:
    """Each KV head is stored with its queries, key and value."""

    num_kv_heads: int
    head_dim: int

    def places(self, rows: int) -> Tensor:
        keys = self.num_kv_heads * self.head_dim
        pieces = torch.arange(rows).split([rows - 2 * keys, keys, keys])
        return torch.cat([piece.view(self.num_kv_heads, -1) for piece in pieces], dim=1).flatten()


@dataclass(frozen=True)
class PartialRotary:
    """Heads of which only the first `rotary_dim` channels rotate.

    The kernels pair each channel with the one half a head further. The rotating channels are moved
    to the start of each half, and the other pairs get an angle of 0. Queries and keys move alike,
    so their products stay the same.
    """

    head_dim: int
    rotary_dim: int
    gated: bool = False
    """Whether each head is stored with an output gate after it. All gates then come first."""

    def places(self, rows: int) -> Tensor:
        pairs, half = self.rotary_dim // 2, self.head_dim // 2
        first, second = torch.arange(self.head_dim).split(half)
        channels = torch.cat((first[:pairs], second[:pairs], first[pairs:], second[pairs:]))
        if not self.gated:
            return torch.arange(rows).view(-1, self.head_dim)[:, channels].flatten()
        gates, heads = torch.arange(rows).view(2, -1, self.head_dim)
        return torch.cat((heads[:, channels], gates), dim=1).flatten()


@dataclass(frozen=True)
class InterleavedRotary:
    """Heads whose last `rotary_dim` channels rotate in neighbouring pairs. Each pair's first
    channel moves to the first half of those, and its second to the second half."""

    head_dim: int
    rotary_dim: int

    def places(self, rows: int) -> Tensor:
        heads = torch.arange(rows).view(-1, self.head_dim)
        still, rotating = heads.split([self.head_dim - self.rotary_dim, self.rotary_dim], 1)
        return torch.cat((still, torch.stack(rotating.chunk(2, 1), 2).flatten(1)), 1).flatten()
