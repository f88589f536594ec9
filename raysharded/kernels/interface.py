"""What the model asks of a set of kernels."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

from torch import Tensor

from raysharded.kernels.quantized import QuantizedWeight

BLOCK_TOKENS = 16
"""Tokens in one block of the KV pool."""

FUSED_ROWS = 128
"""Up to this many rows, the Triton matmul reads packed weights directly."""

SLAB_BYTES = 128 * 2**20
"""The most of one matrix that the Triton kernels hold dequantized."""


KernelSet = Literal["Triton", "AVX2", "PyTorch"]


class GpuTraits(NamedTuple):
    processors: int
    shared_memory: int
    """Bytes on each processor."""


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)


@dataclass(eq=False)
class Batch:
    """Where a step's tokens sit in their sequences and in the KV pool. All tensors are int32.

    The tokens of all sequences lie end to end, and so do their block tables.
    """

    slots: Tensor
    """Per token: its place in the pool, or -1 for padding."""
    query_starts: Tensor
    """Per sequence, and one more: its first token in this step."""
    context_lengths: Tensor
    """Per sequence: its length including this step's tokens; 0 for padding."""
    table_starts: Tensor
    """Per sequence: where its block table begins in `blocks`."""
    blocks: Tensor
    decodes: int
    """How many leading sequences have a single token."""
    longest_query: int


class Kernels(Protocol):
    """A layer's `cache` is [2, KV heads, slots, head size]: keys, then values."""

    def linear(self, x: Tensor, weight: QuantizedWeight) -> Tensor: ...

    def add_norm(
        self, x: Tensor, residual: Tensor | None, weight: Tensor, eps: float
    ) -> tuple[Tensor, Tensor]:
        """The RMS norm of `x + residual`, and that sum."""

    def gated_silu(self, gate_up: Tensor) -> Tensor: ...

    def rotate_and_store(
        self, qkv: Tensor, cos: Tensor, sin: Tensor, cache: Tensor, slots: Tensor
    ) -> Tensor:
        """Rotate queries and keys, write keys and values to the cache, and return the queries.

        `qkv` is [tokens, heads + 2 * KV heads, head size] and may be overwritten.
        """

    def attention(self, queries: Tensor, cache: Tensor, batch: Batch) -> Tensor:
        """Causal attention of [tokens, heads, head size] over each sequence's cached context."""
