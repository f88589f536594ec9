"""What training through a mixture asks of grouped kernels, beyond those of kernels/moe.py."""

from __future__ import annotations

from typing import Protocol

from torch import Tensor

from raysharded.kernels.moe import Activation, RoutingRule, Stack, Tiles


class MoeTrainingKernels(Protocol):
    """Results have a row per pair. Operands have that too, or a row per token, which its pairs
    share. The tiles are those of `MoeKernels.sort`, and every sum has a fixed order."""

    def choose(
        self,
        logits: Tensor,
        rule: RoutingRule,
        correction_bias: Tensor | None,
        expert_scales: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        """The experts and their weights, as `MoeKernels.route` gives them."""

    def choose_backward(
        self,
        gradient: Tensor,
        logits: Tensor,
        topk_ids: Tensor,
        rule: RoutingRule,
        expert_scales: Tensor | None,
    ) -> Tensor:
        """From the weights' gradient to the logits'."""

    def activate(self, gate_up: Tensor, activation: Activation) -> Tensor: ...

    def activate_backward(
        self, gradient: Tensor, gate_up: Tensor, weights: Tensor, activation: Activation
    ) -> tuple[Tensor, Tensor, Tensor]:
        """For the activated rows times their `weights`: the activated rows again, and the
        gradients of `gate_up` and of the weights."""

    def linear_backward(
        self, gradient: Tensor, stack: Stack, tiles: Tiles, out: Tensor | None = None
    ) -> Tensor:
        """The gradient of the stack's input, in natural order. It is added to `out`, if given."""

    def product(
        self, rows: Tensor, matrices: Tensor, tiles: Tiles, scale: float, out: Tensor | None = None
    ) -> Tensor:
        """`scale * row @ matrices[expert]`. It is added to `out`, if given."""

    def add_outer(
        self, totals: Tensor, wide: Tensor, narrow: Tensor, tiles: Tiles, scale: float
    ) -> None:
        """Add `scale * wide.T @ narrow` of each expert's pairs to float32 `totals[expert]`."""
