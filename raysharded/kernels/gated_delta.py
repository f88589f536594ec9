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

    def select(self, tokens: slice) -> DeltaInputs:
        return DeltaInputs(*(each[tokens] for each in self))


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
