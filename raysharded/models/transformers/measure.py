"""Measure, on placeholder weights, the memory that transformers' layers take beyond their weights.

Everything runs in float32 here, so the figures are upper bounds for 16-bit activations.
"""

from __future__ import annotations

import copy
import weakref
from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from raysharded.layers.caches import Recurrent
from raysharded.layers.context import RequestState
from raysharded.layers.weights import TensorSpec
from raysharded.models.interface import MAX_SLICE, Scratch
from raysharded.models.transformers.model import TransformersModel
from raysharded.models.transformers.placeholders import PlaceholderContext

_FEW_TOKENS = 16
# Autograd keeps at most all that the forward pass allocates, and gradients take as much again.
_TRAINING_FACTOR = 2
# Scores, their capped and masked forms, the weights, and two gradients.
_BYTES_PER_TRAINED_SCORE = 8 * 4


class Allocations(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.total = self.peak = self._live = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if not any(each.alias_info for each in func._schema.returns):
            for tensor in result if isinstance(result, tuple | list) else (result,):
                if isinstance(tensor, Tensor) and func is not torch.ops.aten._unsafe_view.default:
                    self._add(tensor.untyped_storage())
        return result

    def _add(self, storage: torch.UntypedStorage) -> None:
        size = storage.nbytes()
        self.total, self._live = self.total + size, self._live + size
        self.peak = max(self.peak, self._live)
        weakref.finalize(storage, self._release, size)

    def _release(self, size: int) -> None:
        self._live -= size


class _StateSize(NamedTuple):
    kv_values: int
    """Keys and values that grow with the context."""
    other_bytes: int


def memory_of(model: TransformersModel) -> tuple[Scratch, dict[int, Recurrent]]:
    """The most scratch of any layer, and each layer's state if it has a transformers cache."""
    structure = model.structure
    measured: dict[object, tuple[Scratch, Recurrent | None]] = {}
    states = {}
    for layers in (range(*bounds) for bounds in pairwise((0, *structure.cuts))):
        if (kind := _kind(model, layers)) not in measured:
            measured[kind] = (_paged if structure.is_paged else _with_own_cache)(model, layers)
        if state := measured[kind][1]:
            states[layers.start] = state
    scratch = Scratch(*map(max, zip(*(each for each, _ in measured.values()), strict=True)))
    return scratch._replace(per_stage=scratch.per_stage + structure.buffer_bytes), states


def _kind(model: TransformersModel, layers: range) -> object:
    """Equal for layers that need the same memory."""
    weights = (spec for place, spec in model.weights() if place in layers)
    shapes = (w.shape if isinstance(w, TensorSpec) else (w.parts, w.inputs) for w in weights)
    config = model.runner.model.config.get_text_config(decoder=True)
    types = getattr(config, "layer_types", None) or ()
    return tuple(shapes), tuple(types[layers.start : layers.stop])


def _run(
    model: TransformersModel, layers: range, tokens: int, state: RequestState | None
) -> Allocations:
    positions = torch.arange(tokens) + (state.num_tokens if state else 0)
    ctx = PlaceholderContext.of(positions % model.info.vocab_size, positions, state)
    hidden = torch.ones(tokens, model.cuts()[layers.start]) if layers.start else None
    with Allocations() as allocations:
        model(layers, hidden, ctx)
    return allocations


def _paged(model: TransformersModel, layers: range) -> tuple[Scratch, None]:
    tokens = min(2 * _FEW_TOKENS, model.info.context)
    used = _run(model, layers, tokens, None)
    heads = sum(spec.num_heads for index in layers for spec in model.structure.attention[index])
    scratch = Scratch(
        per_token=used.peak // tokens,
        per_trained_token=_TRAINING_FACTOR * used.total // tokens,
        plain_per_trained_score=model.structure.holds_scores * heads * _BYTES_PER_TRAINED_SCORE,
    )
    return scratch, None


def _with_own_cache(model: TransformersModel, layers: range) -> tuple[Scratch, Recurrent]:
    """At two lengths of context, and with two numbers of new tokens."""
    half = max(min(MAX_SLICE, model.info.longest_context - _FEW_TOKENS) // 2, 1)
    short, long = RequestState(), RequestState()
    _run(model, layers, half, short)
    whole = _run(model, layers, 2 * half, long)

    def growth(tokens: int) -> float:
        """Bytes allocated for each further token of context."""
        low, high = (_run(model, layers, tokens, copy.deepcopy(s)).total for s in (short, long))
        return max(high - low, 0) / half

    for_one = growth(1)
    per_score = round(max(growth(_FEW_TOKENS) - for_one, 0) / (_FEW_TOKENS - 1))
    if model.structure.outputs[layers.stop - 1].is_sequence:
        # Such a layer may return its attention weights, which stay while the next one runs.
        per_score += per_score // 2
    scratch = Scratch(
        per_trained_token=_TRAINING_FACTOR * whole.total // (2 * half),
        per_key=round(for_one),
        per_score=per_score,
        per_trained_score=_TRAINING_FACTOR * per_score,
        per_stage=whole.peak,  # A slice is never longer.
    )
    low, high = (_state_size(each.value, model.info.longest_context) for each in (short, long))
    per_token = -(-max(high.other_bytes - low.other_bytes, 0) // half)
    kv_per_token = -(-(high.kv_values - low.kv_values) // half)
    return scratch, Recurrent(max(low.other_bytes, high.other_bytes), per_token, kv_per_token)


def _state_size(cache: Any, context: int) -> _StateSize:
    kv_values = windowed_bytes = 0
    seen: set[int] = set()
    for layer in getattr(cache, "layers", ()):
        for tensor in (getattr(layer, name, None) for name in ("keys", "values")):
            if tensor is None or not tensor.numel():
                continue
            seen.add(tensor.untyped_storage().data_ptr())
            if window := getattr(layer, "sliding_window", None):
                # It keeps a view of the window and the last slice.
                windowed_bytes += (
                    tensor.nbytes // tensor.shape[-2] * min(window + MAX_SLICE, context)
                )
            else:
                kv_values += tensor.numel()
    others = {s.data_ptr(): s.nbytes() for s in (t.untyped_storage() for t in _tensors_in(cache))}
    return _StateSize(
        kv_values, windowed_bytes + sum(n for at, n in others.items() if at not in seen)
    )


def _tensors_in(value: Any, depth: int = 6) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif depth and isinstance(value, list | tuple):
        for child in value:
            yield from _tensors_in(child, depth - 1)
    elif depth and not isinstance(value, type):
        fields = value if isinstance(value, dict) else getattr(value, "__dict__", {})
        yield from _tensors_in([*fields.values()], depth)
