"""Gated DeltaNet: linear attention whose state is a matrix for each head."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from raysharded.kernels.gated_delta import (
    CHUNK,
    DeltaInputs,
    DeltaState,
    DeltaWeights,
)
from raysharded.kernels.interface import Kernels
from raysharded.kernels.recurrent import MAX_DRAFT_TOKENS, Conv
from raysharded.layers.context import ForwardContext, PagedContext
from raysharded.layers.linear import Linear, linear
from raysharded.layers.recurrent import RecurrentLayer, StateTensor
from raysharded.layers.training_context import TrainingContext
from raysharded.layers.weights import LinearSpec, TensorSpec, WeightLoader, WeightSpec

HEAD_SIZES = (16, 32, 64, 128)
"""Those that the GPU kernels take."""
MAX_TAPS = 8


class DeltaScratch(NamedTuple):
    """These fields of a model's `Scratch`."""

    per_token: int
    per_stage: int
    per_trained_token: int
    plain_per_trained_token: int
    per_backward_token: int


class GatedDeltaNet(RecurrentLayer):
    def __init__(
        self,
        prefix: str,
        hidden_size: int,
        *,
        num_key_heads: int,
        num_value_heads: int,
        key_size: int,
        value_size: int,
        taps: int,
        eps: float,
        gate_is_silu: bool = True,
    ) -> None:
        if num_key_heads < 1 or num_value_heads < 1 or num_value_heads % num_key_heads:
            raise ValueError(
                f"{num_value_heads} value heads cannot share {num_key_heads} key heads"
            )
        heads, values = num_value_heads, num_value_heads * value_size
        channels = 2 * num_key_heads * key_size + values
        super().__init__(  # As in `DeltaState`.
            StateTensor((taps - 1 + MAX_DRAFT_TOKENS, channels)),
            StateTensor((heads, key_size, value_size), torch.float32),
            StateTensor((MAX_DRAFT_TOKENS, num_key_heads, key_size), torch.float32),
            StateTensor((MAX_DRAFT_TOKENS, heads, value_size), torch.float32),
            StateTensor((MAX_DRAFT_TOKENS, heads), torch.float32),
        )
        self._settings = (eps, num_key_heads, gate_is_silu)
        self._specs = [
            TensorSpec(f"{prefix}.conv1d.weight", (channels, 1, taps)),
            TensorSpec(f"{prefix}.A_log", (heads,), torch.float32),
            TensorSpec(f"{prefix}.dt_bias", (heads,), torch.float32),
            TensorSpec(f"{prefix}.norm.weight", (value_size,)),
        ]
        qkv, z, b, a = (f"{prefix}.in_proj_{name}" for name in ("qkv", "z", "b", "a"))
        self.in_proj_qkvz = Linear(LinearSpec((qkv, z), (channels, values), hidden_size))
        # They are tiny, and their errors would build up in the state.
        self.in_proj_ba = Linear(LinearSpec((b, a), (heads, heads), hidden_size, quantizable=False))
        self.out_proj = linear(f"{prefix}.out_proj", hidden_size, values)

    def weights(self) -> list[WeightSpec]:
        return [*self._specs]

    def load(self, loader: WeightLoader) -> None:
        conv, a_log, dt_bias, norm = map(loader.tensor, self._specs)
        by_tap = Conv(conv[:, 0].T.contiguous())
        self._weights = DeltaWeights(by_tap, -a_log.exp(), dt_bias, norm, *self._settings)

    def forward(self, x: Tensor, ctx: ForwardContext) -> Tensor:
        qkvz, ba, weights = self.in_proj_qkvz(x, ctx), self.in_proj_ba(x, ctx), self._weights
        if isinstance(ctx, PagedContext):
            assert ctx.states is not None
            inputs, state = DeltaInputs.of(qkvz, ba, weights), DeltaState(*self.state)
            x = ctx.kernels.gated_delta(inputs, weights, state, ctx.states)
        else:
            assert isinstance(ctx, TrainingContext)
            x = ctx.kernels.packed_gated_delta(qkvz, ba, weights, ctx.packing)
        return self.out_proj(x, ctx)

    @staticmethod
    def accept_drafts(state: Sequence[Tensor], accepted: Tensor, kernels: Kernels) -> None:
        kernels.accept_delta_drafts(DeltaState(*state), accepted)

    def scratch_bytes(self) -> DeltaScratch:
        heads, key_size, value_size = self.state_tensors[1].shape
        (channels, values), matrix = self.in_proj_qkvz.spec.parts, heads * key_size * value_size
        # The GPU kernels keep 16-bit tensors for the whole step, and PyTorch's float32 ones for
        # a chunk.
        plain = 4 * (6 * channels + heads * (9 * key_size + 10 * value_size + 7 * CHUNK))
        return DeltaScratch(
            per_token=2 * heads * (3 * key_size + CHUNK + 2),
            per_stage=CHUNK * plain + 3 * 4 * matrix,
            # The convolution's output, two squares and three decays a chunk, and the bounds.
            per_trained_token=2 * channels + heads * (2 * 2 * CHUNK + 3 * 4) + 8,
            plain_per_trained_token=2 * plain + 2 * 4 * matrix // CHUNK,
            # The deltas and each chunk's state, and the gradients of the states, of the gates, and
            # of both sides of the convolution and of the norm.
            per_backward_token=2 * (2 * channels + 4 * values + 2 * matrix // CHUNK + 10 * heads),
        )
