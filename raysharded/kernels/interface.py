"""What the model asks of a set of kernels."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple, Protocol, TypeVar

import numpy as np
import torch
from torch import Tensor

from raysharded.kernels.adamw import AdamWBuffers, AdamWStep
from raysharded.kernels.expert_cache import Access, CacheTables
from raysharded.kernels.gated_delta import DeltaInputs, DeltaState, DeltaWeights
from raysharded.kernels.moe import MoeKernels
from raysharded.kernels.quantized import QuantizedWeight
from raysharded.kernels.recurrent import Conv, StateMetadata

BLOCK_TOKENS = 16
"""Tokens in one block of the KV pool."""

FUSED_ROWS = 128
"""Up to this many rows, the Triton matmul reads packed weights directly."""

HOPPER_FUSED_ROWS = 3072
"""The same for the wgmma matmul, which needs compute capability 9.0 and no scratch memory."""

WARM_UP_ROWS = (8, 16, 32, 64, FUSED_ROWS, HOPPER_FUSED_ROWS + 1)
"""These row counts, each cut down to the largest step, compile every variant of the matmuls."""

EXPANDED_KEYS = 2048
"""How many latents the Triton kernels turn into keys and values at a time."""

SCORED_AT_ONCE = 256
"""Tokens. In an indexer, each has a float32 score for every group of keys in its context."""

TRAINED_HEAD_SIZE = 512
"""Larger heads train in PyTorch's attention, an example at a time."""

RANK_BLOCK = 16
"""Kernels take this many of an adapter's ranks at a time."""

KernelSet = Literal["Triton", "AVX2", "PyTorch"]


class GpuTraits(NamedTuple):
    processors: int
    shared_memory: int
    """Bytes on each processor."""

    @property
    def is_roomy(self) -> bool:
        """Whether tiles may take 227 KB, as on an H100. All others must fit in 99 KB."""
        return self.shared_memory >= 227 * 1024

    @classmethod
    def of(cls, device: torch.device) -> GpuTraits:
        gpu = torch.cuda.get_device_properties(device)
        return cls(gpu.multi_processor_count, gpu.shared_memory_per_multiprocessor)


_Counts = TypeVar("_Counts", int, np.ndarray)


def blocks_for(tokens: _Counts) -> _Counts:
    return -(-tokens // BLOCK_TOKENS)


class Prefill(NamedTuple):
    tokens: int
    context: int
    table_start: int


@dataclass(eq=False)
class AttentionMetadata:
    """Where a step's tokens sit in their sequences and in the KV pool. All tensors are int32.

    The tokens of all sequences lie end to end, and so do their block tables.
    """

    slot_mapping: Tensor
    """Per token: its place in the pool, or -1 for padding."""
    query_starts: Tensor
    """Per sequence, and one more: its first token in this step."""
    context_lengths: Tensor
    """Per sequence: its length including this step's tokens; 0 for padding."""
    table_starts: Tensor
    """Per sequence: where its block table begins in `blocks`. Under a window, a table lacks
    the blocks that no query sees, and this is where they would begin."""
    blocks: Tensor
    decodes: int
    """How many leading sequences have a single token."""
    longest_query: int
    longest_context: int
    """An upper bound."""
    page_tokens: int = BLOCK_TOKENS
    """Of each entry in `blocks`. An indexer's tables have smaller pages."""
    last_visible: Tensor | None = None
    """Per token: the last position that it sees, where an image attends both ways. It is within
    the context and never decreases along a sequence. None stands for each token's own."""

    @cached_property
    def prefills(self) -> list[Prefill]:
        """The sequences after the decodes. Asking waits for the device."""
        columns = torch.stack((self.query_starts.diff(), self.context_lengths, self.table_starts))
        return [Prefill(*row) for row in columns.T[self.decodes :].tolist()]


class ChosenGroups(NamedTuple):
    table: Tensor
    """bool [tokens, groups]: which groups of its example's keys a token sees, up to its own key."""
    size: int


class Packing(NamedTuple):
    """Whole examples that lie end to end."""

    lengths: list[int]
    starts: Tensor
    """int32, per example and one more."""
    chosen: ChosenGroups | None = None
    """If an indexer chose among the keys."""


class Norm(NamedTuple):
    """An RMS norm or, with a bias, a layer norm."""

    weight: Tensor
    bias: Tensor | None
    eps: float


class Sandwich(NamedTuple):
    """Between two blocks: `(residual + rms_norm(output)) * scale`, and the norms of that."""

    after: Tensor
    """[1, width]. A block of two branches has two more rows, which norm each before their sum."""
    eps: float
    scale: Tensor | None = None
    """One value."""
    before: Tensor | None = None
    """[inputs, width]: a weight for each input of the next block."""


class ScoreOptions(NamedTuple):
    """What attention does to its scores before the softmax."""

    scale: float | None = None
    """By default, one over the root of the head size."""
    softcap: float | None = None
    sinks: Tensor | None = None
    """Per head: the score of one more key, whose value is zero."""


PLAIN_SCORES = ScoreOptions()


def rank_width(inputs: int, parts: Sequence[int]) -> int:
    """Values per rank of an adapter's update to a linear, padded so that each rank is aligned."""
    return -(-(len(parts) * inputs + sum(parts)) // 16) * 16


def split_update(matrix: Tensor, inputs: int, parts: Sequence[int]) -> tuple[Tensor, Tensor]:
    """From [..., rank, `rank_width`] to A [..., rank, parts, inputs] and the scaled B [..., rank,
    outputs]. A part's outputs use that part of A."""
    middle = len(parts) * inputs
    lora_a, lora_b = matrix[..., :middle], matrix[..., middle : middle + sum(parts)]
    return lora_a.unflatten(-1, (-1, inputs)), lora_b


class LowRank(NamedTuple):
    """The updates of all adapters to one linear. Slots count from 1.

    An update is [rank, `width`]. A stack has one for each expert, with one part. Any other linear
    counts as one expert.
    """

    values: Tensor
    """The flat buffer that holds every adapter of the stage."""
    table: Tensor
    """int64 [slots, experts, 2]: where in `values` each update starts, and its rank, which may be
    0. Kernels read it as they run, so a CUDA graph serves adapters that are loaded later."""
    extents: Mapping[int, Sequence[Sequence[int]]]
    """The same on the host, without the slots that change nothing here."""
    max_rank: int
    """No slot's rank is higher. It is a multiple of `RANK_BLOCK`."""
    inputs: int
    parts: tuple[int, ...]
    width: int
    """See `rank_width`."""

    def matrices(self, slot: int, expert: int = 0) -> tuple[Tensor, Tensor]:
        """See `split_update`."""
        start, rank = self.extents[slot][expert]
        matrix = self.values[start : start + rank * self.width].view(rank, self.width)
        return split_update(matrix, self.inputs, self.parts)


class PreRope(NamedTuple):
    """An int8 cache with this holds `(key - offsets) / gains` of each key before its rotation.

    A key's bias or a norm's weight can make a few channels a hundred times the rest, and the head's
    scale would follow those. Rotation mixes channels, so they can be evened out only before it.
    Attention restores each key as it reads it, and rotates it.
    """

    offsets: Tensor
    """float32 [KV heads, head size]"""
    gains: Tensor
    """float32 [head size]"""
    angles: Tensor
    """[slots, head size]: each token's cosines, then its sines. A stage's layers share it."""

    @staticmethod
    def angle_dtype(activations: torch.dtype) -> torch.dtype:
        """bfloat16 would spend its bits on a range that angles do not need."""
        return torch.float32 if activations == torch.float32 else torch.float16


class Int8Cache(NamedTuple):
    codes: Tensor
    scales: Tensor
    """float32, one for each head of each slot."""
    pre_rope: PreRope | None = None


Cache = Tensor | Int8Cache
"""A layer's is [2, KV heads, slots, head size]: keys, then values."""


def unpack_cache(cache: Cache) -> tuple[Tensor, Tensor | None, PreRope | None]:
    return cache if isinstance(cache, Int8Cache) else (cache, None, None)


class LatentCache(NamedTuple):
    """What latent attention keeps of a token for all its heads."""

    latents: Tensor
    """[slots, rank]"""
    rotary_keys: Tensor
    """[slots, rotating channels]. They are a ninth of the cache, and never int8."""
    scales: Tensor | None = None
    """float32 [slots], for int8 latents."""

    @property
    def rank(self) -> int:
        return self.latents.shape[1]

    @property
    def rope_dim(self) -> int:
        return self.rotary_keys.shape[1]


class UpProjection(NamedTuple):
    """`kv_b_proj`. Head by head, it makes a key's `nope_dim` channels and then a value."""

    weight: Tensor | QuantizedWeight
    nope_dim: int
    value_dim: int
    lora: LowRank | None = None
    adapters: Tensor | None = None
    """Per token."""


class Kernels(Protocol):
    @property
    def moe(self) -> MoeKernels | None:
        """Without them, experts run one by one."""

    def look_up_experts(
        self, tables: CacheTables, layer: int, wanted: Tensor, access: Access, spared: int
    ) -> Tensor:
        """The slot in the cache for each entry of `wanted`, which is like `Tiles.slots`. Misses
        get slots, none of them the `spared` layer's, and are listed for `fetch_experts`."""

    def fetch_experts(
        self, records: Tensor, cache: Tensor, misses: Tensor, beside_others: bool
    ) -> None:
        """Copy a layer's listed records to their slots. `beside_others` is for a stream of its
        own."""

    def linear(self, x: Tensor, weight: QuantizedWeight) -> Tensor: ...

    def dense_linear(self, x: Tensor, weight: Tensor) -> Tensor: ...

    def joined_linear(self, x: Tensor, weights: Sequence[Tensor | QuantizedWeight]) -> Tensor:
        """The products with several matrices, side by side."""

    def embedding(self, table: QuantizedWeight, token_ids: Tensor, dtype: torch.dtype) -> Tensor:
        """Rows of a packed table."""

    def add_low_rank(self, out: Tensor, x: Tensor, update: LowRank, adapters: Tensor) -> None:
        """Add to each row of `out` the update in that row's slot, or none for slot 0."""

    def adapted_linear(
        self, x: Tensor, weight: QuantizedWeight, update: LowRank, adapters: Tensor
    ) -> Tensor:
        """`linear`, and then `add_low_rank`."""

    def add_norm(self, x: Tensor, residual: Tensor | None, norm: Norm) -> tuple[Tensor, Tensor]:
        """The norm of `x + residual`, and that sum."""

    def sandwich_norm(
        self, branches: Sequence[Tensor], residual: Tensor, sandwich: Sandwich
    ) -> tuple[Sequence[Tensor], Tensor]:
        """The next block's inputs, and the new residual."""

    def norm_across_heads(self, qkv: Tensor, q_norm: Norm, k_norm: Norm) -> Tensor:
        """One RMS norm of all queries in a row and one of all keys. It may overwrite `qkv`."""

    def gated_silu(self, gate_up: Tensor) -> Tensor: ...

    def gated_gelu(self, gate_up: Tensor) -> Tensor:
        """With GELU's tanh approximation."""

    def rotate_and_store(
        self,
        qkv: Tensor,
        angles: tuple[Tensor, Tensor],
        cache: Cache,
        slots: Tensor,
        norm: Norm | None = None,
    ) -> Tensor:
        """Rotate queries and keys, write keys and values to the cache, and return the queries.

        `qkv` is [tokens, heads + 2 * KV heads, head size] and may be overwritten. `angles` are
        cosines and sines. `norm` comes first, per head; its weight has a row each for queries
        and keys.
        """

    def norm_rotate_and_store(
        self,
        x: Tensor,
        heads: int,
        angles: tuple[Tensor, Tensor],
        cache: Cache,
        slots: Tensor,
        norm: Norm,
    ) -> Tensor:
        """As `rotate_and_store`, but values are normed too, without a weight.

        `x` may end after the keys, which then serve as values too, or after its `heads` queries.
        """

    def rotate_heads(self, queries: Tensor, keys: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        """Both, rotated and side by side, as [tokens, heads + KV heads, head size]. The angles
        are [tokens, head size], as transformers has them."""

    def store_kv(self, keys: Tensor, values: Tensor, cache: Cache, slots: Tensor) -> None:
        """Write [tokens, KV heads, head size] to a cache without `PreRope`."""

    def attention(
        self,
        queries: Tensor,
        cache: Cache,
        batch: AttentionMetadata,
        window: int | None = None,
        options: ScoreOptions = PLAIN_SCORES,
    ) -> Tensor:
        """Causal attention of [tokens, heads, head size] over each sequence's cached context.

        With a `window`, a token sees that many keys, its own included. It also sees all later
        keys up to `batch.last_visible`, whatever the window.
        """

    def rotate_and_store_latent(
        self,
        queries: Tensor,
        compressed: Tensor,
        angles: tuple[Tensor, Tensor],
        cache: LatentCache,
        slots: Tensor,
        norm: Norm,
    ) -> None:
        """Rotate the last channels of each query in place. A row of `compressed`, which may be
        overwritten, has a latent and a rotary key: norm one, rotate the other, and cache both."""

    def latent_attention(
        self,
        queries: Tensor,
        cache: LatentCache,
        batch: AttentionMetadata,
        up: UpProjection,
        scale: float,
    ) -> Tensor:
        """As `attention`. A head's key is its projection of the latent, then the rotary key."""

    def store_index_keys(
        self,
        queries: Tensor,
        keys: Tensor,
        angles: tuple[Tensor, Tensor],
        norm: Norm,
        cache: Tensor,
        slots: Tensor,
        size: int,
    ) -> Tensor:
        """Norm and rotate both, cache the key of each token that ends a group of that `size`, and
        return the queries. `angles` has the queries' rows, and then the keys'."""

    def select_groups(
        self, queries: Tensor, cache: Tensor, batch: AttentionMetadata, size: int, count: int
    ) -> tuple[Tensor, Tensor]:
        """For each token: a table of up to `count` whole groups and its own incomplete one, as
        pages of the KV pool, and the number of keys in them."""

    def inject_and_norm(
        self,
        streams: Tensor,
        update: Tensor | None,
        gates: Tensor | None,
        gains: Tensor,
        eps: float,
    ) -> tuple[Tensor, Tensor]:
        """`add_norm` for several residual streams, each of which takes a gated share."""

    def mix_streams(self, streams: Tensor, gates: Tensor, count: int) -> Tensor:
        """Their mean, with each value weighted by the sigmoid of its gate."""

    def causal_conv(self, x: Tensor, conv: Conv, history: Tensor, batch: StateMetadata) -> Tensor:
        """It advances each sequence's history."""

    def gated_delta(
        self, inputs: DeltaInputs, weights: DeltaWeights, state: DeltaState, batch: StateMetadata
    ) -> Tensor:
        """From the convolution to the gated norm. It advances each sequence's state."""

    def accept_conv_drafts(self, history: Tensor, accepted: Tensor) -> None:
        """Advance histories over their first drafts. `history` is [rows, layers, ...], and
        `accepted` is int32 [requests, 2]: a row, and how many of its drafts stay."""

    def accept_delta_drafts(self, state: DeltaState, accepted: Tensor) -> None:
        """Likewise, for the history and the matrices of the delta rule."""

    def linear_backward(self, gradient: Tensor, weight: QuantizedWeight) -> Tensor:
        """Like the other backward kernels, it gives the input's gradient: weights are frozen."""

    def adamw(self, buffers: AdamWBuffers, step: AdamWStep) -> None:
        """It also clears the gradients."""

    def add_norm_backward(
        self, gradient: Tensor, bypassing: Tensor | None, total: Tensor, norm: Norm
    ) -> Tensor:
        """`bypassing` is the gradient that reaches `total` by way of the residual."""

    def gated_silu_backward(self, gradient: Tensor, gate_up: Tensor) -> Tensor: ...

    def gated_gelu_backward(self, gradient: Tensor, gate_up: Tensor) -> Tensor: ...

    def rotate(self, qkv: Tensor, angles: tuple[Tensor, Tensor], heads: int) -> Tensor:
        """A copy with that many leading heads rotated. With negated sines it is its backward."""

    def norm_heads(self, qkv: Tensor, heads: int, norm: Norm, norm_values: bool) -> Tensor:
        """A copy with the norm of `rotate_and_store`, which autograd can differentiate. Values are
        normed without a weight, or not at all. There may be no KV heads."""

    def packed_attention(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        packing: Packing,
        window: int | None,
        options: ScoreOptions = PLAIN_SCORES,
    ) -> Tensor:
        """Causal attention within each example, which autograd can differentiate. Values may have
        a head size of their own."""

    def packed_conv(self, x: Tensor, conv: Conv, packing: Packing) -> Tensor:
        """Likewise `causal_conv`. Each example starts without a history."""

    def packed_gated_delta(
        self, qkvz: Tensor, ba: Tensor, weights: DeltaWeights, packing: Packing
    ) -> Tensor:
        """Likewise `gated_delta`, of `DeltaInputs.of` these. Each example starts with no state."""
