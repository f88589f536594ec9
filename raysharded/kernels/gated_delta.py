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

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

CHUNK = 64
"""Tokens of a prompt that are solved together."""
MAX_DRAFT_TOKENS = 7
"""Of one request in one step. Each takes about 1% of a state's size."""
L2_EPSILON = 1e-6


@dataclass(eq=False)
class StateMetadata:
    """Where a step's sequences keep their recurrent state. Tensors are int32, per sequence."""

    query_starts: Tensor
    """And one more: its first token in this step. Padding has no tokens."""
    rows: Tensor
    first_positions: Tensor
    """A sequence that starts at 0 ignores what its row holds."""
    num_drafts: Tensor
    """Its last tokens, which do not change the state yet."""
    num_stepwise: int
    """How many leading sequences go token by token. Unless all do, each has just one."""
    longest_query: int


class DeltaInputs(NamedTuple):
    """Each is [tokens, its width], and may be some columns of a wider matrix."""

    qkv: Tensor
    gate: Tensor
    beta: Tensor
    """Before its sigmoid."""
    time_step: Tensor
    """Before its bias and softplus."""


class DeltaWeights(NamedTuple):
    conv: Tensor
    """[taps, channels]"""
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
    """[taps - 1 + drafts, channels]: the convolution's last inputs, then the draft tokens'."""
    matrix: Tensor
    """[value heads, key size, value size]"""
    draft_keys: Tensor
    """[drafts, key heads, key size]"""
    draft_deltas: Tensor
    """[drafts, value heads, value size]"""
    draft_log_decays: Tensor
    """[drafts, value heads]"""
