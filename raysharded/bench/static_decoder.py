"""The fastest decoder that plain PyTorch allows: its own int4 kernel, fused projections, a static
cache, `torch.compile` for the small operations, and one CUDA graph a step."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear, rms_norm, scaled_dot_product_attention, silu

from raysharded.bench.llama_shape import llama_shape
from raysharded.errors import InputError
from raysharded.models.spec import ModelSpec

GROUP = 128
_DTYPE = torch.bfloat16


class TorchInt4(NamedTuple):
    codes: Tensor
    scales_and_zeros: Tensor

    @classmethod
    def random(cls, outputs: int, inputs: int, device: torch.device) -> TorchInt4:
        pairs = torch.randint(256, (outputs, inputs // 2), dtype=torch.uint8, device=device)
        groups = torch.zeros(inputs // GROUP, outputs, 2, dtype=_DTYPE, device=device)
        groups[..., 0] = inputs**-0.5 / 4
        return cls(torch._convert_weight_to_int4pack(pairs, 8), groups)

    @property
    def nbytes(self) -> int:
        return self.codes.nbytes + self.scales_and_zeros.nbytes


def multiply(x: Tensor, weight: TorchInt4) -> Tensor:
    return torch._weight_int4pack_mm(x, weight.codes, GROUP, weight.scales_and_zeros)


def _layer(
    x: Tensor, weights: list[TorchInt4], gain: Tensor, kv: list[Tensor], at: Tensor, turn: Tensor
) -> Tensor:
    """`x` has the tokens at positions `at` of each sequence. `turn` is their cosines and sines."""
    (keys, values), (qkv, out, up, down) = kv, weights
    batch, kv_heads, length, size = keys.shape
    heads = multiply(rms_norm(x, gain.shape, gain), qkv).view(batch, len(at), -1, size)
    heads = heads.transpose(1, 2)
    (first, second), (cos, sin) = heads[:, :-kv_heads].chunk(2, -1), turn
    turned = torch.cat((first * cos - second * sin, second * cos + first * sin), -1)
    keys[:, :, at], values[:, :, at] = turned[:, -kv_heads:], heads[:, -kv_heads:]
    queries = turned[:, :-kv_heads]
    if len(at) == 1:  # The heads that share keys read them once.
        seen = torch.arange(length, device=x.device) <= at[:, None]
        grouped = queries.reshape(batch, kv_heads, -1, size)
        mixed = scaled_dot_product_attention(grouped, keys, values, seen)
    else:
        mixed = scaled_dot_product_attention(queries, keys, values, is_causal=True, enable_gqa=True)
        mixed = mixed.transpose(1, 2)
    x = x + multiply(mixed.reshape(len(x), -1), out)
    gate, lifted = multiply(rms_norm(x, gain.shape, gain), up).chunk(2, -1)
    return x + multiply(silu(gate) * lifted, down)


class StaticDecoder:
    """Its weights are random. So is the cache that it decodes from, since it prefills slowly."""

    name = "PyTorch int4, compiled, CUDA graphs"

    def __init__(self, model: ModelSpec, device: torch.device) -> None:
        refusal = InputError(f"it has only Llama's layers, with widths in multiples of {GROUP}")
        if (spec := llama_shape(model)) is None:
            raise refusal
        mixed, keys, hidden = (
            spec.heads * spec.head_dim,
            spec.kv_heads * spec.head_dim,
            spec.hidden_size,
        )
        shapes = [(mixed + 2 * keys, hidden), (hidden, mixed)]
        shapes += [(2 * spec.intermediate, hidden), (hidden, spec.intermediate)]
        if any(inputs % GROUP for _, inputs in shapes):
            raise refusal
        self._spec, self._device = spec, device
        self._layers = [
            [TorchInt4.random(*shape, device) for shape in shapes] for _ in range(spec.num_layers)
        ]
        self._gain = self._random(spec.hidden_size).fill_(1)
        self._head = self._random(spec.vocab_size, spec.hidden_size).mul_(spec.hidden_size**-0.5)
        self._compiled = torch.compile(_layer, fullgraph=True, dynamic=False)
        self.weight_bytes = self._head.nbytes + spec.num_layers * sum(
            w.nbytes for w in self._layers[0]
        )
        self._kv_token_bytes = 2 * spec.num_layers * spec.kv_heads * spec.head_dim * _DTYPE.itemsize

    def cache_bytes(self, context: float) -> float:
        return context * self._kv_token_bytes

    @torch.no_grad()
    def time_prefill(self, prompt: list[int]) -> float:
        caches, began = self._caches(1, len(prompt)), time.perf_counter()
        tokens = torch.tensor([prompt], device=self._device)
        self._step(_layer, tokens, torch.arange(len(prompt), device=self._device), caches).item()
        return time.perf_counter() - began

    @torch.no_grad()
    def time_decode(self, prompts: list[list[int]], new_tokens: int) -> float:
        caches = self._caches(len(prompts), len(prompts[0]) + new_tokens)
        tokens = torch.tensor(prompts, device=self._device)[:, -1:].clone()
        at, graph = torch.tensor([len(prompts[0])], device=self._device), torch.cuda.CUDAGraph()
        self._step(self._compiled, tokens, at, caches)
        with torch.cuda.graph(graph):
            tokens.copy_(self._step(self._compiled, tokens, at, caches))
            at += 1
        torch.cuda.synchronize()
        began = time.perf_counter()
        for _ in range(new_tokens):
            graph.replay()
        torch.cuda.synchronize()
        return time.perf_counter() - began

    def _step(
        self, layer: Callable[..., Tensor], tokens: Tensor, at: Tensor, caches: list[list[Tensor]]
    ) -> Tensor:
        half = self._spec.head_dim // 2
        angles = at[:, None] * 1e4 ** (torch.arange(half, device=at.device) / -half)
        turn, x = torch.stack((angles.cos(), angles.sin())).to(_DTYPE), self._head[tokens.flatten()]
        for weights, kv in zip(self._layers, caches, strict=True):
            x = layer(x, weights, self._gain, kv, at, turn)
        last = rms_norm(x.view(*tokens.shape, -1)[:, -1], self._gain.shape, self._gain)
        return linear(last, self._head).argmax(-1, keepdim=True)

    def _caches(self, batch: int, length: int) -> list[list[Tensor]]:
        shape = (batch, self._spec.kv_heads, length, self._spec.head_dim)
        caches = [[self._random(*shape), self._random(*shape)] for _ in self._layers]
        torch.cuda.synchronize()
        return caches

    def _random(self, *shape: int) -> Tensor:
        return torch.randn(shape, dtype=_DTYPE, device=self._device)
