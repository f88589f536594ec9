"""Run transformers' model on placeholder weights, and record what it does."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from raysharded.kernels.reference.training import is_fusable
from raysharded.layers.caches import Paged
from raysharded.models.transformers import placeholders
from raysharded.models.transformers.attention import (
    AttentionCall,
    Mask,
    PassThroughCache,
    handle_attention,
    window_of_mask,
)
from raysharded.models.transformers.build import put
from raysharded.models.transformers.layer_runner import cache_among
from raysharded.models.transformers.modules import is_experts, is_linear
from raysharded.models.transformers.structure import UnsupportedError

_MAX_HEAD_DIM = 512
# Models pass these to attention, where they change nothing that the mask does not say.
_HARMLESS_ARGUMENTS = {
    "dropout",
    "sliding_window",
    "position_ids",
    "cache_position",
    "logits_to_keep",
}
_PLAIN_CACHE_LAYERS = {"DynamicLayer", "DynamicSlidingWindowLayer", "DummyLayer"}


class Moment(NamedTuple):
    """A point in the forward pass."""

    layers_begun: int
    in_layer: bool


class LinearCall(NamedTuple):
    name: str
    rows: int
    same_input: bool
    """As the call before it."""


@dataclass
class Run:
    tokens: int
    layers: list[str] = field(default_factory=list)
    outputs: list[Any] = field(default_factory=list)
    linears: list[LinearCall] = field(default_factory=list)
    attention: dict[int, list[Paged]] = field(default_factory=lambda: defaultdict(list))
    cache: Any = None
    logits: Tensor = field(init=False)


class Tracer(TorchDispatchMode):
    def __init__(self, model: Any, layer_list: str, context: int) -> None:
        """It takes over the model, whose parameters are on the meta device."""
        super().__init__()
        self._model, self._context = model, context
        self.reads: dict[str, set[Moment]] = defaultdict(set)
        """When each tensor was read, other than by a linear or experts that we would replace."""
        self.calls: dict[str, set[Moment]] = defaultdict(set)
        """When each of those was called."""
        self.top_k: dict[str, int] = {}
        self.holds_scores = False
        self._names: dict[int, str] = {}
        self._windows: dict[Any, int | None] = {}
        self._fill_with_placeholders()
        for name, module in model.named_modules():
            if is_linear(module):
                outputs = module.weight.shape[not isinstance(module, nn.Linear)]
                module.forward = partial(self._linear, name, outputs)
            elif is_experts(module):
                module.forward = partial(self._experts, name)
        for name, layer in model.get_submodule(layer_list).named_children():
            layer.forward = partial(self._layer, f"{layer_list}.{name}", layer.forward)
        handle_attention(model, self._attention)

    def _fill_with_placeholders(self) -> None:
        model = self._model
        tables = {f"{n}.weight" for n, m in model.named_modules() if isinstance(m, nn.Embedding)}
        matrices = {f"{n}.weight" for n, m in model.named_modules() if is_linear(m)}
        for name, parameter in list(model.named_parameters(remove_duplicate=False)):
            value = torch.ones((), dtype=parameter.dtype).expand(parameter.shape)
            if parameter.is_floating_point():
                small = placeholders.placeholder(
                    () if name in matrices else parameter.shape, name in tables
                )
                value = small.expand(parameter.shape)
            put(model, name, value)
        for name, buffer in list(model.named_buffers(remove_duplicate=False)):
            put(model, name, buffer.float() if buffer.is_floating_point() else buffer)
        for name, tensor in model.state_dict(keep_vars=True).items():
            self._names.setdefault(id(tensor), name)

    def pass_through_cache(self, length: int) -> PassThroughCache:
        cache = PassThroughCache(config=self._model.config)
        if others := {type(layer).__name__ for layer in cache.layers} - _PLAIN_CACHE_LAYERS:
            raise UnsupportedError(
                f"its layers keep other state than keys and values ({min(others)})"
            )
        cache.length = length
        return cache

    def run(self, tokens: int, cache: Any = None, start: int | None = 0) -> Run:
        """Without a `start`, the model makes its own positions."""
        self._run, self._in_layer, self._last_input = Run(tokens), False, (None, 0)
        self._positions_given, indices = start is not None, torch.arange(tokens)[None]
        positions = None if start is None else indices + start
        with self:
            output = self._model(
                input_ids=indices + 3, position_ids=positions, cache=cache, use_cache=True
            )
        if output.logits.shape[:-1] != (1, tokens):
            raise UnsupportedError("it does not give one row of logits for each token")
        self._run.logits = output.logits
        return self._run

    @property
    def _now(self) -> Moment:
        return Moment(len(self._run.layers), self._in_layer)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for argument in (*args, *(kwargs or {}).values()):
            for each in argument if isinstance(argument, list | tuple) else (argument,):
                if name := self._names.get(id(each)):
                    self.reads[name].add(self._now)
        return func(*args, **kwargs or {})

    def _layer(self, name: str, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        run = self._run
        if name in run.layers:
            raise UnsupportedError("it runs its layers more than once for each token")
        run.layers.append(name)
        if run.cache is None:
            run.cache = cache_among(args, kwargs)
        self._in_layer, self._last_input = True, (None, 0)
        run.outputs.append(forward(*args, **kwargs))
        self._in_layer, self._last_input = False, (None, 0)
        return run.outputs[-1]

    def _linear(self, name: str, outputs: int, x: Tensor) -> Tensor:
        same = self._last_input[0] is x and self._last_input[1] == x._version
        self._last_input = (x, x._version)  # type: ignore[assignment]
        self._run.linears.append(LinearCall(name, x.numel() // x.shape[-1], same))
        self.calls[name].add(self._now)
        return placeholders.sparse_linear(x.float(), outputs)

    def _experts(self, name: str, *args: Tensor, **kwargs: Tensor) -> Tensor:
        x, topk_ids, topk_weights = (*args, *kwargs.values())
        if topk_ids.is_floating_point():  # They were given by name, in the other order.
            topk_ids, topk_weights = topk_weights, topk_ids
        self.calls[name].add(self._now)
        self.top_k[name] = topk_ids.shape[-1]
        return placeholders.weighted_experts(x, topk_ids, topk_weights)

    def _attention(self, call: AttentionCall) -> Tensor:
        (tokens, heads, head_dim), kv_heads = call.queries.shape, call.keys.shape[1]
        others = {
            name: value for name, value in call.others.items() if name not in _HARMLESS_ARGUMENTS
        }
        if unknown := [
            name for name, value in others.items() if not isinstance(value, bool | None)
        ]:
            raise UnsupportedError(f"its attention takes {unknown[0]}")
        if not isinstance(call.mask, Mask):
            raise UnsupportedError("it makes its own attention mask")
        if not self._in_layer or {tokens, len(call.keys)} != {self._run.tokens}:
            raise UnsupportedError("it attends to other keys than its tokens'")
        if head_dim > _MAX_HEAD_DIM or call.values.shape[1] != kv_heads:
            raise UnsupportedError("our attention kernel does not take the shape of its heads")
        if self._positions_given and call.mask not in self._windows:
            try:
                self._windows[call.mask] = window_of_mask(call.mask, self._context)
            except ValueError as error:
                raise UnsupportedError(str(error)) from None
        spec = Paged(heads, kv_heads, head_dim, self._windows.get(call.mask))
        self._run.attention[len(self._run.layers) - 1].append(spec)
        self.holds_scores |= not is_fusable(call.options)
        return placeholders.own_token_attention(*call[:3])
