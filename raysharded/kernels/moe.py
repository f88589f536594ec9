"""What a mixture of experts asks of a set of kernels.

A **pair** is a token and one of its experts, numbered `token * top_k + rank`. Between the launches,
activations have a row per pair, in that order. Only the list of tiles is sorted by expert.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, NamedTuple, Protocol

from torch import Tensor

from raysharded.kernels.quantized import QuantizedWeight

if TYPE_CHECKING:
    from raysharded.kernels.interface import LowRank
    from raysharded.kernels.moe_training import MoeTrainingKernels

Stack = Tensor | QuantizedWeight
"""The same matrix of every expert: [experts, outputs, inputs], with any stride between them."""


@dataclass(frozen=True)
class RoutingRule:
    num_experts: int
    top_k: int
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    renormalize: bool = True
    """Whether a token's weights are made to sum to 1."""
    scale: float = 1.0
    num_groups: int = 1
    top_groups: int = 1
    """Experts are chosen within this many groups, which are ranked by their best two."""

    def __post_init__(self) -> None:
        if self.top_groups >= self.num_groups:
            return
        size, rest = divmod(self.num_experts, max(self.num_groups, 1))
        if rest or size < 2 or self.top_k > size * self.top_groups:
            raise ValueError(
                f"{self.top_k} of {self.num_experts} experts cannot be chosen from "
                f"{self.top_groups} of {self.num_groups} groups"
            )


class Activation(NamedTuple):
    """What joins the gate, which is the first half of a row, with the second half."""

    kind: Literal["silu", "gelu_tanh", "clamped_swiglu"]
    alpha: float = 1.0
    limit: float = 0.0
    """`clamped_swiglu` is `gate * sigmoid(alpha * gate) * (up + 1)`, with the gate at most this
    and `up` at most this far from 0."""


class Tiles(NamedTuple):
    """The step's pairs, in tiles of one expert each. All tensors are int32.

    A CUDA graph's grid is fixed, so there are as many slots as any routing could fill.
    """

    topk_ids: Tensor
    """[tokens, top_k]"""
    slots: Tensor
    """[slots, 2]: an expert and its number of pairs here, which is 0 in an empty slot."""
    pairs: Tensor
    """[slots, tile height]"""
    num_experts: int
    matrices: Tensor | None = None
    """[slots]: where the stacks have each one's expert, if they are a cache. Biases and act-orders
    still go by the expert."""


class MoeKernels(Protocol):
    """They run all routed experts at once, without asking the device which those are.

    `reads` is int64 [experts + 1]. A step adds 1 for each expert that it uses, and 1 at the end.
    """

    @property
    def training(self) -> MoeTrainingKernels: ...

    def router_logits(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """In float32."""

    def route(
        self,
        logits: Tensor,
        rule: RoutingRule,
        correction_bias: Tensor | None,
        expert_scales: Tensor | None,
        reads: Tensor,
        lengths: Tensor | None = None,
    ) -> tuple[Tiles, Tensor]:
        """With the weights, [tokens, top_k]. They and the logits are float32. A token whose
        entry in `lengths` is 0 is padding. It takes the first token's experts, to add none."""

    def sort(self, topk_ids: Tensor, reads: Tensor) -> Tiles:
        """For experts that are already chosen."""

    def can_fold(self, x: Tensor, stack: Stack, shared: Stack, tiles: Tiles) -> bool:
        """Whether `up` or `down` can take that matrix of a shared expert, with activations like
        `x`. Its rows, one per token, then follow the pairs'."""

    def up(
        self,
        x: Tensor,
        stack: Stack,
        tiles: Tiles,
        bias: Tensor | None = None,
        activation: Activation | None = None,
        shared: Stack | None = None,
    ) -> Tensor:
        """From a row per token to a row per pair. `bias` is [experts, outputs]."""

    def down(
        self,
        rows: Tensor,
        stack: Stack,
        tiles: Tiles,
        bias: Tensor | None = None,
        shared: Stack | None = None,
    ) -> Tensor:
        """From a row per pair to a row per pair. It must follow an `up` with the same tiles."""

    def add_low_rank(
        self,
        out: Tensor,
        x: Tensor,
        update: LowRank,
        adapters: Tensor,
        tiles: Tiles,
        activation: Activation | None = None,
    ) -> Tensor:
        """Add to each pair's row of `out` the update that its token's slot in `adapters` has for
        its expert, and then apply the `activation`. It overwrites `out`, and must follow the `up`
        or `down` that made that from `x`."""

    def combine(
        self,
        rows: Tensor,
        topk_weights: Tensor,
        shared: Tensor | None = None,
        shared_gate: tuple[Tensor, Tensor] | None = None,
    ) -> Tensor:
        """Each token's weighted sum, in the order of its ranks, plus `shared`. That is weighted by
        the sigmoid of a linear with one output, whose input and weight are `shared_gate`."""
