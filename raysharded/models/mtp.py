"""Multi-token prediction: one more layer, which drafts the token after the next."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from raysharded.layers.caches import CacheSpec
from raysharded.layers.context import ForwardContext
from raysharded.layers.embedding import Embedding
from raysharded.layers.linear import Linear, linear
from raysharded.layers.rotary import Rotary
from raysharded.layers.weights import WeightLoader, WeightSpec, load_weights, weights_of
from raysharded.models.interface import Place, Scratch, StageModel, caches_of

_LAYER_COUNTS = ("num_mtp_layers", "mtp_num_hidden_layers", "num_nextn_predict_layers")


def announces_mtp(raw: dict[str, Any]) -> bool:
    """From config.json itself, since transformers fills in a layer where none is stated."""
    text = raw["text_config"] if isinstance(raw.get("text_config"), dict) else raw
    return any(text.get(name) for name in _LAYER_COUNTS)


class MtpInput(nn.Module):
    """One projection of a token's embedding and the hidden state before it, each normed."""

    def __init__(
        self,
        norm: Callable[[str], nn.Module],
        hidden_size: int,
        *,
        embedding_norm: str,
        hidden_norm: str,
        projection: str,
    ) -> None:
        super().__init__()
        self.embedding_norm, self.hidden_norm = norm(embedding_norm), norm(hidden_norm)
        self.projection = linear(projection, hidden_size, 2 * hidden_size)

    def forward(self, embeddings: Tensor, hidden: Tensor, ctx: ForwardContext) -> Tensor:
        embeddings, _ = self.embedding_norm(embeddings, None, ctx)
        hidden, _ = self.hidden_norm(hidden, None, ctx)
        return self.projection(torch.cat((embeddings, hidden), dim=1), ctx)


class MtpModel(StageModel):
    """A model of one layer. It declares neither embedding nor head, since `tie` lends it those.

    At each position it takes the hidden state there, and the id of the token that follows.
    Checkpoints with several such layers give only their first, which is run for every draft.
    """

    def __init__(
        self, target: StageModel, inputs: nn.Module, layer: nn.Module, norm: nn.Module
    ) -> None:
        super().__init__()
        self.info, self._scratch = replace(target.info, num_layers=1, tied=False), target.scratch()
        self._width = target.cuts()[target.info.num_layers]
        self.inputs, self.layer, self.norm = inputs, layer, norm

    def weights(self) -> Iterator[tuple[Place, WeightSpec]]:
        parts = (self.inputs, self.layer, self.norm)
        return ((0, weight) for part in parts for weight in weights_of(part))

    def caches(self) -> Iterator[tuple[int, CacheSpec]]:
        return ((0, cache) for cache in caches_of(self.layer))

    def cuts(self) -> dict[int, int]:
        return {1: self._width}

    def scratch(self) -> Scratch:
        return self._scratch

    def load(self, layers: range, loader: WeightLoader) -> Iterator[None]:
        self._rotary = Rotary(self.info.rotary, loader.device)
        load_weights(self, loader)
        yield

    def tie(self, embed_tokens: Embedding, lm_head: Linear) -> None:
        """After loading."""
        self.embed_tokens, self.lm_head = embed_tokens, lm_head

    def forward(self, layers: range, hidden: Tensor | None, ctx: ForwardContext) -> Tensor:
        """`hidden` is the `mtp_input` of the target, or its own after a draft."""
        angles = self._rotary(ctx.rope_positions(), ctx.rotary_lengths)
        x, residual = self.layer(
            self.inputs(self.embed_tokens(ctx), hidden, ctx), None, angles, ctx
        )
        return x + residual

    def mtp_input(self, hidden: Tensor, ctx: ForwardContext) -> Tensor:
        return self.norm(hidden, None, ctx)[0]

    def logits(self, hidden: Tensor, ctx: ForwardContext) -> Tensor:
        return self.lm_head(self.norm(hidden, None, ctx)[0], ctx)
