"""Our attention, registered with transformers. All of a step's tokens are one row of a batch."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from transformers import AttentionInterface, AttentionMaskInterface, DynamicCache

from raysharded.kernels.interface import ScoreOptions

PAGED = "raysharded"
"""The name of the attention implementation."""
_HANDLER = "_raysharded_attention"


@dataclass(frozen=True)
class Mask:
    """In place of a mask tensor. A model that tries to edit it fails, and so is found out."""

    function: Callable[..., Tensor]
    """Of batch, head, query and key indices."""

    def __getitem__(self, index: tuple[Any, ...]) -> Mask:
        if not all(each in (slice(None), slice(0, None)) for each in index):
            raise IndexError("Only the whole mask can be taken.")
        return self


class AttentionCall(NamedTuple):
    """Each tensor is [tokens, its heads, head size]."""

    queries: Tensor
    keys: Tensor
    values: Tensor
    options: ScoreOptions
    mask: Any
    others: dict[str, Any]


class PassThroughCache(DynamicCache):
    """It keeps nothing, since our attention stores the keys and values."""

    def __init__(self, config: Any) -> None:
        super().__init__(config=config)
        self.length = 0
        self.values_per_token: dict[int, int] = {}
        """What each layer would have kept."""

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        self.values_per_token[layer_idx] = (
            key_states.numel() + value_states.numel()
        ) // key_states.shape[-2]
        return key_states, value_states

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.length

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        return self.length + query_length, 0


def handle_attention(model: nn.Module, handler: Callable[[AttentionCall], Tensor]) -> None:
    for module in model.modules():
        vars(module)[_HANDLER] = handler


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any = None,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    queries, keys, values = (x.squeeze(0).transpose(0, 1) for x in (query, key, value))
    # The cache has one head size, so the narrower heads are padded with zeros.
    key_size, value_size = keys.shape[2], values.shape[2]
    if value_size < key_size:
        values = pad(values, (0, key_size - value_size))
    elif key_size < value_size:
        queries, keys = (pad(x, (0, value_size - key_size)) for x in (queries, keys))
    options = ScoreOptions(float(scaling or key_size**-0.5), softcap or None, s_aux)
    keys, values = keys.to(queries.dtype), values.to(queries.dtype)
    out = getattr(module, _HANDLER)(
        AttentionCall(queries, keys, values, options, attention_mask, others)
    )
    return out[None, :, :, :value_size].contiguous(), None


def window_of_mask(mask: Mask, context: int) -> int | None:
    """Raises `ValueError` unless the mask is causal, with or without a sliding window."""
    zero, keys = torch.tensor(0), torch.arange(context)

    def visible(query: int) -> Tensor:
        return mask.function(zero, zero, torch.tensor(query), keys).expand(context)

    window = int(visible(context - 1).sum())
    for query in {0, context // 3, context // 2, context - 2, context - 1}:
        if not visible(query).equal((keys <= query) & (keys > query - window)):
            raise ValueError("its attention mask is neither causal nor a sliding window")
    return window if window < context else None


AttentionInterface.register(PAGED, _attend)
AttentionMaskInterface.register(PAGED, lambda *, mask_function, **_: Mask(mask_function))
