"""The operands of the gated delta rule.

For each value head and token, with a query and a key of unit length:

    state *= decay
    delta = beta * (value - key @ state)
    state += outer(key, delta)
    output = query @ state / sqrt(key size)

Queries, keys and values first pass through a short causal convolution, and the output through an
RMS norm with a gate.
"""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor

from raysharded.kernels.recurrent import Conv

CHUNK = 64
"""Tokens of a prompt that are solved together."""
L2_EPSILON = 1e-6


class DeltaInputs(NamedTuple):
    """Each is [tokens, its width], and may be some columns of a wider matrix."""

    qkv: Tensor
    gate: Tensor
    beta: Tensor
    """Before its sigmoid."""
    time_step: Tensor
    """Before its bias and softplus."""

    @classmethod
    def of(cls, qkvz: Tensor, ba: Tensor, weights: DeltaWeights) -> DeltaInputs:
        """From the two projections' outputs."""
        channels = weights.conv.weight.shape[1]
        return cls(*qkvz.split_with_sizes([channels, qkvz.shape[1] - channels], 1), *ba.chunk(2, 1))

    def select(self, tokens: slice) -> DeltaInputs:
        return DeltaInputs(*(each[tokens] for each in self))


class DeltaSizes(NamedTuple):
    key_heads: int
    heads: int
    key_size: int
    value_size: int


class DeltaWeights(NamedTuple):
    conv: Conv
    decay_rates: Tensor
    """float32 and negative, per value head. Times the time step, it is the log of the decay."""
    time_step_bias: Tensor
    norm: Tensor
    eps: float
    num_key_heads: int
    gate_is_silu: bool = True
    """If not, it is a sigmoid."""

    @property
    def sizes(self) -> DeltaSizes:
        heads, value_size = self.decay_rates.shape[0], self.norm.shape[0]
        key_size = (self.conv.weight.shape[1] - heads * value_size) // (2 * self.num_key_heads)
        return DeltaSizes(self.num_key_heads, heads, key_size, value_size)


class DeltaState(NamedTuple):
    """Each has a leading dimension of rows. All but `history` are float32.

    Draft tokens leave their updates beside the state, and `accept_drafts` applies those that stay.
    """

    history: Tensor
    """Of the convolution."""
    matrix: Tensor
    """[value heads, key size, value size]"""
    draft_keys: Tensor
    """[drafts, key heads, key size]"""
    draft_deltas: Tensor
    """[drafts, value heads, value size]"""
    draft_log_decays: Tensor
    """[drafts, value heads]"""
