"""The table of token embeddings."""

from __future__ import annotations

import torch
from torch import Tensor

from raysharded.layers.weights import TensorSpec, WeightedModule, WeightLoader, WeightSpec


class Embedding(WeightedModule):
    def __init__(self, name: str, vocab_size: int, hidden_size: int) -> None:
        super().__init__()
        self.spec = TensorSpec(f"{name}.weight", (vocab_size, hidden_size), is_table=True)

    def weights(self) -> list[WeightSpec]:
        return [self.spec]

    def load(self, loader: WeightLoader) -> None:
        self._table = loader.tensor(self.spec)

    def forward(self, token_ids: Tensor) -> Tensor:
        return self._table.index_select(0, token_ids)


class ScaledEmbedding(Embedding):
    def __init__(self, name: str, vocab_size: int, hidden_size: int, scale: float) -> None:
        super().__init__(name, vocab_size, hidden_size)
        self._scale = scale

    def load(self, loader: WeightLoader) -> None:
        super().load(loader)
        # Gemma was trained with the scale rounded to the activations' dtype.
        self._scale = torch.tensor(self._scale, dtype=loader.dtype).item()

    def forward(self, token_ids: Tensor) -> Tensor:
        return super().forward(token_ids).mul_(self._scale)
