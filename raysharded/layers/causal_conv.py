"""A short depthwise convolution over each sequence's tokens."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from raysharded.kernels.interface import Kernels
from raysharded.kernels.recurrent import MAX_DRAFT_TOKENS, Conv
from raysharded.layers.context import ForwardContext, PagedContext
from raysharded.layers.recurrent import RecurrentLayer, StateTensor
from raysharded.layers.training_context import TrainingContext
from raysharded.layers.weights import TensorSpec, WeightLoader, WeightSpec


class CausalConv(RecurrentLayer):
    """With a weight of that `name`, it ends in SiLU. Without one, it is a moving average."""

    def __init__(self, name: str | None, channels: int, taps: int, dilation: int = 1) -> None:
        super().__init__(StateTensor(((taps - 1) * dilation + MAX_DRAFT_TOKENS, channels)))
        self._name, self._shape, self._dilation = name, (channels, 1, taps), dilation

    def weights(self) -> list[WeightSpec]:
        return [TensorSpec(f"{self._name}.weight", self._shape)] if self._name else []

    def load(self, loader: WeightLoader) -> None:
        if self._name:
            weight = loader.tensor(TensorSpec(f"{self._name}.weight", self._shape))
        else:
            weight = torch.full(self._shape, 1 / self._shape[2], device=loader.device)
        self._conv = Conv(weight[:, 0].T.contiguous(), self._dilation, silu=bool(self._name))

    def forward(self, x: Tensor, ctx: ForwardContext) -> Tensor:
        if isinstance(ctx, PagedContext):
            assert ctx.states is not None
            return ctx.kernels.causal_conv(x, self._conv, self.state[0], ctx.states)
        assert isinstance(ctx, TrainingContext)
        return ctx.kernels.packed_conv(x, self._conv, ctx.packing)

    @staticmethod
    def accept_drafts(state: Sequence[Tensor], accepted: Tensor, kernels: Kernels) -> None:
        kernels.accept_conv_drafts(state[0], accepted)
