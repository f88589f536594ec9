"""The table of token embeddings."""

from __future__ import annotations

import torch
from torch import Tensor

from raysharded.layers.context import ForwardContext
from raysharded.layers.weights import TensorSpec, WeightedModule, WeightLoader, WeightSpec


class Embedding(WeightedModule):
    def __init__(self, name: str, vocab_size: int, hidden_size: int) -> None:
        super().__init__()
        shape = (vocab_size, hidden_size)
        self.spec = TensorSpec(f"{name}.weight", shape, is_table=True, may_be_packed=True)

    def weights(self) -> list[WeightSpec]:
        return [self.spec]

    def load(self, loader: WeightLoader) -> None:
        self._table, self._dtype = loader.table(self.spec), loader.dtype

    def forward(self, ctx: ForwardContext) -> Tensor:
        if isinstance(self._table, Tensor):
            return self._table.index_select(0, ctx.token_ids)
        return ctx.kernels.embedding(self._table, ctx.token_ids, self._dtype)


class ScaledEmbedding(Embedding):
    def __init__(self, name: str, vocab_size: int, hidden_size: int, scale: float) -> None:
        super().__init__(name, vocab_size, hidden_size)
        self._scale = scale

    def load(self, loader: WeightLoader) -> None:
        super().load(loader)
        # Gemma was trained with the scale rounded to the activations' dtype.
        self._scale = torch.tensor(self._scale, dtype=loader.dtype).item()

    def forward(self, ctx: ForwardContext) -> Tensor:
        return super().forward(ctx).mul_(self._scale)
