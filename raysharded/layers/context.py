"""What a layer gets besides its input: the step's tokens, and the operations to run on them.

Layers are written once, against `ForwardContext`. Serving gives them a `PagedContext`, and training
a `TrainingContext`.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from torch import Tensor

from raysharded.kernels.interface import (
    PLAIN_SCORES,
    AttentionMetadata,
    Kernels,
    LowRank,
    Norm,
    Sandwich,
    ScoreOptions,
    UpProjection,
)
from raysharded.kernels.moe import Activation
from raysharded.kernels.recurrent import StateMetadata

if TYPE_CHECKING:
    from raysharded.layers.attention import Attention
    from raysharded.layers.linear import Linear
    from raysharded.layers.mla import LatentAttention
    from raysharded.layers.moe import Experts, RowwiseFunction

_LONGEST_DECODE = 16

Angles = tuple[Tensor, Tensor]
"""Cosines and sines."""
FeedForward = Callable[[Tensor, "ForwardContext"], Tensor]


@dataclass
class RequestState:
    """What recurrent layers keep for one request."""

    num_tokens: int = 0
    value: Any = None


class SequenceSlice(NamedTuple):
    """One sequence's tokens in the step."""

    tokens: slice
    state: RequestState | None
    """None in training, where a sequence is whole."""
    start: int = 0
    """The position of the first."""


class ImageRows(NamedTuple):
    """The step's tokens that stand for images."""

    rows: Tensor
    """int64: their indices in the step."""
    embeddings: Tensor


@dataclass
class ForwardContext(ABC):
    """Its tensors are int32, with an entry per token."""

    kernels: Kernels
    token_ids: Tensor
    positions: Tensor
    rotary_lengths: Tensor
    """0 for padding."""
    sequences: list[SequenceSlice]
    """Only for models with recurrent layers."""
    _: KW_ONLY
    images: ImageRows | None = None
    """Only on the first stage."""
    shifted_positions: Tensor | None = None
    """Under M-RoPE, an image takes fewer positions than tokens, which shifts the text after it."""
    grid_positions: Tensor | None = None
    """In their place, in a step with such an image; see `SchedulerOutput.grid_positions`."""

    def rope_positions(self, lookback: int = 0) -> Tensor:
        """By which each token rotates or, with the model's `rope_lookback`, an earlier token of its
        sequence. They are [tokens], or [tokens, 3] where M-RoPE's axes differ."""
        if self.grid_positions is not None:
            return self.grid_positions[:, 3:] if lookback else self.grid_positions[:, :3]
        own = self.positions if self.shifted_positions is None else self.shifted_positions
        return own - lookback if lookback else own

    @property
    def lengths(self) -> list[int]:
        """Of the `sequences`."""
        return [each.tokens.stop - each.tokens.start for each in self.sequences]

    @property
    def has_prompts(self) -> bool:
        """Whether any sequence is longer than a decode with its drafts."""
        return True

    def needing_outputs(self) -> Self:
        """For a layer whose backward pass reads its last linear's output; see `Linear.forward`."""
        return self

    def feed_forward(self, block: FeedForward, x: Tensor) -> Tensor:
        """A block that takes each token by itself, and whose last linear `ends_layer`."""
        return block(x, self)

    def select(self, rows: Tensor | slice) -> Self:
        """For some of the tokens, in operations that take each token by itself."""
        return replace(
            self,
            token_ids=self.token_ids[rows],
            positions=self.positions[rows],
            rotary_lengths=self.rotary_lengths[rows],
        )

    def routed_experts(
        self,
        experts: Experts,
        x: Tensor,
        topk_ids: Tensor,
        topk_weights: Tensor,
        activation: Activation | RowwiseFunction,
        finish: RowwiseFunction | None,
    ) -> Tensor:
        """`Experts.forward` with a backward pass."""
        raise NotImplementedError

    def lora_of(self, linear: Linear) -> LowRank | None:
        """What served adapters may add to its output in this step."""
        return None

    def add_lora(self, linear: Linear, x: Tensor, out: Tensor) -> Tensor:
        """Add that to `out`, for a linear whose `plain_weight` another kernel has applied."""
        return out

    @abstractmethod
    def linear(self, linear: Linear, x: Tensor, ends_layer: bool) -> Tensor: ...

    def add_norm(self, x: Tensor, residual: Tensor | None, norm: Norm) -> tuple[Tensor, Tensor]:
        return self.kernels.add_norm(x, residual, norm)

    def sandwich_norm(
        self, branches: Sequence[Tensor], residual: Tensor, sandwich: Sandwich
    ) -> tuple[Sequence[Tensor], Tensor]:
        return self.kernels.sandwich_norm(branches, residual, sandwich)

    def norm_across_heads(self, qkv: Tensor, q_norm: Norm, k_norm: Norm) -> Tensor:
        return self.kernels.norm_across_heads(qkv, q_norm, k_norm)

    def soft_cap(self, x: Tensor, cap: float) -> Tensor:
        """It may overwrite `x`."""
        return x.div_(cap).tanh_().mul_(cap)

    def gated_gelu(self, gate_up: Tensor) -> Tensor:
        return self.kernels.gated_gelu(gate_up)

    def gated_silu(self, gate_up: Tensor) -> Tensor:
        return self.kernels.gated_silu(gate_up)

    def rotary_attention(
        self,
        layer: Attention,
        qkv: Tensor,
        angles: Angles,
        qk_norm: Norm | None,
        options: ScoreOptions = PLAIN_SCORES,
    ) -> Tensor:
        """Norm, rotation and attention. `qkv` is [tokens, heads + 2 * KV heads, head size]."""
        raise NotImplementedError

    @abstractmethod
    def attention(
        self, layer: Attention, queries: Tensor, keys: Tensor, values: Tensor, options: ScoreOptions
    ) -> Tensor:
        """Each is [tokens, its heads, head size]."""

    def norm_and_rotate(
        self, layer: Attention, x: Tensor, angles: Angles, norm: Norm
    ) -> tuple[Tensor, Tensor | None]:
        """See `Kernels.norm_rotate_and_store`. It returns the queries and, unless they went to
        the layer's cache, the keys and values side by side."""
        raise NotImplementedError

    def attend(
        self, layer: Attention, queries: Tensor, kv: Tensor | None, options: ScoreOptions
    ) -> Tensor:
        """Over the keys and values of `norm_and_rotate`, which several layers may share."""
        raise NotImplementedError

    def latent_attention(
        self, layer: LatentAttention, queries: Tensor, compressed: Tensor, angles: Angles
    ) -> Tensor:
        """From each token's latent and rotary key, before their norm and rotation."""
        raise NotImplementedError


@dataclass
class PagedContext(ForwardContext):
    adapters: Tensor | None
    """Each token's slot. 0 stands for the base model; None means that every token is for it."""
    full: AttentionMetadata
    window: AttentionMetadata
    states: StateMetadata | None = None
    """For a model with `RecurrentLayer`s."""
    rows: Tensor | None = None
    """Per token: its request's row in the stage's tables."""

    @property
    def has_prompts(self) -> bool:
        return self.full.longest_query > _LONGEST_DECODE

    def select(self, rows: Tensor | slice) -> Self:
        selected = super().select(rows)
        selected.adapters = None if self.adapters is None else self.adapters[rows]
        return selected

    def lora_of(self, linear: Linear) -> LowRank | None:
        return None if self.adapters is None else linear.lora

    def add_lora(self, linear: Linear, x: Tensor, out: Tensor) -> Tensor:
        if linear.lora is not None and self.adapters is not None:
            self.kernels.add_low_rank(out, x, linear.lora, self.adapters)
        return out

    def linear(self, linear: Linear, x: Tensor, ends_layer: bool) -> Tensor:
        if linear.lora is None or self.adapters is None:
            return linear.base_output(x, self.kernels)
        return linear.adapted_output(x, self.kernels, linear.lora, self.adapters)

    def rotary_attention(
        self,
        layer: Attention,
        qkv: Tensor,
        angles: Angles,
        qk_norm: Norm | None,
        options: ScoreOptions = PLAIN_SCORES,
    ) -> Tensor:
        slots = self._metadata(layer).slot_mapping
        queries = self.kernels.rotate_and_store(qkv, angles, layer.kv_cache, slots, qk_norm)
        return self.attend(layer, queries, None, options)

    def attention(
        self, layer: Attention, queries: Tensor, keys: Tensor, values: Tensor, options: ScoreOptions
    ) -> Tensor:
        self.kernels.store_kv(keys, values, layer.kv_cache, self._metadata(layer).slot_mapping)
        if queries.stride()[1:] != (queries.shape[2], 1):
            queries = queries.contiguous()
        return self.attend(layer, queries, None, options)

    def norm_and_rotate(
        self, layer: Attention, x: Tensor, angles: Angles, norm: Norm
    ) -> tuple[Tensor, Tensor | None]:
        heads, slots = layer.spec.num_heads, self._metadata(layer).slot_mapping
        return self.kernels.norm_rotate_and_store(
            x, heads, angles, layer.kv_cache, slots, norm
        ), None

    def attend(
        self, layer: Attention, queries: Tensor, kv: Tensor | None, options: ScoreOptions
    ) -> Tensor:
        metadata, window = self._metadata(layer), layer.spec.window
        return self.kernels.attention(queries, layer.kv_cache, metadata, window, options)

    def latent_attention(
        self, layer: LatentAttention, queries: Tensor, compressed: Tensor, angles: Angles
    ) -> Tensor:
        cache, slots, norm = layer.latent_cache, self.full.slot_mapping, layer.kv_a_layernorm.norm
        self.kernels.rotate_and_store_latent(queries, compressed, angles, cache, slots, norm)
        [weight], lora, shape = layer.kv_b_proj.matrices, layer.kv_b_proj.lora, layer.shape
        up = UpProjection(weight, shape.nope_dim, shape.value_dim, lora, self.adapters)
        return self.kernels.latent_attention(queries, cache, self.full, up, layer.scale)

    def _metadata(self, layer: Attention) -> AttentionMetadata:
        return self.window if layer.spec.window else self.full
