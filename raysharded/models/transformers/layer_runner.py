"""Run a range of layers inside transformers' own forward pass.

The whole forward pass runs on every stage, since it makes the positions, masks and per-layer
inputs. Layers before the range return at once, and the last of them returns what the previous stage
sent. The pass is broken off after the last layer of the range.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import Cache

from raysharded.layers.context import ForwardContext
from raysharded.layers.linear import concatenate


class Stream(NamedTuple):
    """The shape of a tensor with an entry per token, around that dimension."""

    before: tuple[int, ...]
    after: tuple[int, ...]

    @property
    def width(self) -> int:
        return math.prod((*self.before, *self.after))


class OutputLayout(NamedTuple):
    """What a layer returns. Only float tensors of a fixed width per token can cross a cut."""

    streams: tuple[Stream | None, ...]
    is_sequence: bool

    @classmethod
    def of(cls, outputs: dict[int, Any]) -> OutputLayout:
        """From its outputs for two numbers of tokens."""
        (tokens, first), (other_tokens, second) = outputs.items()

        def stream(one: Any, other: Any) -> Stream | None:
            if isinstance(one, Tensor) and isinstance(other, Tensor) and one.is_floating_point():
                for axis in range(one.dim()):
                    own = Stream(tuple(one.shape[:axis]), tuple(one.shape[axis + 1 :]))
                    if (one.shape[axis], other.shape) == (
                        tokens,
                        (*own.before, other_tokens, *own.after),
                    ):
                        return own
            return None

        if isinstance(first, tuple | list):
            return cls(tuple(map(stream, first, second)), is_sequence=True)
        return cls((stream(first, second),), is_sequence=False)

    @property
    def width(self) -> int:
        return sum(stream.width for stream in self.streams if stream)

    def pack(self, output: Any, dtype: torch.dtype) -> Tensor:
        pairs = zip(self.streams, output if self.is_sequence else [output], strict=True)
        columns = [
            x.movedim(len(s.before), 0).reshape(-1, s.width).to(dtype) for s, x in pairs if s
        ]
        return concatenate(columns, dim=1)

    def unpack(self, hidden: Tensor) -> Any:
        values: list[Tensor | None] = []
        first = 0
        for stream in self.streams:
            if stream is None:
                values.append(None)
                continue
            columns = hidden[:, first : (first := first + stream.width)]
            value = columns.view(len(hidden), *stream.before, *stream.after)
            values.append(value.movedim(0, len(stream.before)))
        return tuple(values) if self.is_sequence else values[0]


class _LastLayerDone(BaseException):
    """Not an `Exception`, so that no handler in the model's code takes it."""

    def __init__(self, output: Tensor) -> None:
        self.output = output


def cache_among(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Cache | None:
    return next((each for each in (*args, *kwargs.values()) if isinstance(each, Cache)), None)


class LayerRunner:
    ctx: ForwardContext
    """Of the call under way, for the modules that we have replaced."""

    def __init__(
        self, model: Any, layers: list[nn.Module], outputs: list[OutputLayout], nan: Tensor
    ) -> None:
        """`nan` is a scalar on the model's device and in its dtype."""
        self.model, self._outputs, self._nan = model, outputs, nan
        self.layer = self.attention_calls = 0
        """The layer that is running, and how often it has called attention."""
        self.cache: Cache | None = None
        """What the model gave its layers in the last call."""
        self.on_output: Callable[[Tensor], object] | None = None
        for index, layer in enumerate(layers):
            layer.forward = partial(self._call_layer, index, layer.forward)

    def run(
        self, layers: range, hidden: Tensor | None, ctx: ForwardContext, **inputs: Any
    ) -> Tensor:
        """The last layer's output or, if the range goes past the model's last layer, the logits."""
        self._layers, self._hidden, self.ctx, self.cache = layers, hidden, ctx, None
        ids, positions = ctx.token_ids[None].long(), ctx.positions[None].long()
        try:
            return self.model(input_ids=ids, position_ids=positions, **inputs).logits[0]
        except _LastLayerDone as done:
            return done.output
        finally:
            self._hidden = None
            del self.ctx

    def _call_layer(
        self, index: int, forward: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Any:
        layers, layout = self._layers, self._outputs[index]
        if index < layers.start - 1:
            return layout.unpack(self._nan.expand(len(self.ctx.token_ids), layout.width))
        if index == layers.start - 1:
            assert self._hidden is not None
            # Copies, since layers may change their input in place or need it contiguous.
            values = layout.unpack(self._hidden)
            if not layout.is_sequence:
                return values.clone(memory_format=torch.contiguous_format)
            return tuple(
                x if x is None else x.clone(memory_format=torch.contiguous_format) for x in values
            )
        self.layer, self.attention_calls = index, 0
        if self.cache is None:
            self.cache = cache_among(args, kwargs)
        output = forward(*args, **kwargs)
        if self.on_output:
            self.on_output(layout.pack(output, self._nan.dtype))
        if index == layers.stop - 1:
            raise _LastLayerDone(layout.pack(output, self._nan.dtype))
        return output
