"""The PyTorch kernels, with unpacking and short float32 steps in C."""

from __future__ import annotations

import torch
from torch import Tensor

from raysharded.kernels.encoding import STRIP
from raysharded.kernels.interface import (
    BLOCK_TOKENS,
    PLAIN_SCORES,
    AttentionMetadata,
    Cache,
    Norm,
    ScoreOptions,
)
from raysharded.kernels.quantized import QuantizedWeight
from raysharded.kernels.reference import TorchKernels, matmul
from raysharded.kernels.reference.training import is_fusable
from raysharded.kernels.x86.library import compiled
from raysharded.kernels.x86.packed import LANES, as_struct

# As in matmul.c.
_MAX_ROWS, _STRIP_FLOATS = 32, STRIP + 2


class Avx2Kernels(TorchKernels):
    def __init__(self) -> None:
        super().__init__()
        self._c = compiled()

    def linear(self, x: Tensor, weight: QuantizedWeight) -> Tensor:
        if (packed := as_struct(weight)) is None:
            return super().linear(x, weight)
        x, (rows, _), outputs = weight.in_stored_order(x), x.shape, weight.outputs
        if rows > _MAX_ROWS:
            return matmul.multiply(x, _tiles(weight, x.dtype), outputs)
        inputs, out = x.float().contiguous(), torch.empty(rows, outputs, dtype=torch.float32)
        scratch = torch.empty(weight.inputs // STRIP, rows, _STRIP_FLOATS, dtype=torch.float32)
        addresses = inputs.data_ptr(), scratch.data_ptr(), out.data_ptr()
        self._c.quantized_linear(packed, *addresses, rows, torch.get_num_threads())
        return out if x.dtype == out.dtype else out.to(x.dtype)

    def dense_linear(self, x: Tensor, weight: Tensor) -> Tensor:
        outputs, inputs = weight.shape
        if outputs % LANES or inputs % LANES or not _is_short(x, weight):
            return super().dense_linear(x, weight)
        out, sizes = x.new_empty(x.shape[0], outputs), (x.shape[0], outputs, inputs)
        self._c.dense_linear(*_addresses([x, weight, out]), *sizes, torch.get_num_threads())
        return out

    def embedding(self, table: QuantizedWeight, token_ids: Tensor, dtype: torch.dtype) -> Tensor:
        packed, outputs, ids = as_struct(table), table.outputs, token_ids.long().contiguous()
        if packed is None or not all(0 <= token < outputs for token in ids.tolist()):
            return super().embedding(table, token_ids, dtype)
        scratch = torch.empty(table.inputs, LANES, dtype=torch.float32)
        out = scratch.new_empty(len(ids), table.inputs)
        self._c.dequantize_rows(packed, *_addresses([ids, scratch, out]), len(ids))
        return table.in_natural_order(out).to(dtype)

    def add_norm(self, x: Tensor, residual: Tensor | None, norm: Norm) -> tuple[Tensor, Tensor]:
        if norm.bias is not None or not _is_short(x, residual, norm.weight):
            return super().add_norm(x, residual, norm)
        normed, total = torch.empty_like(x), x if residual is None else torch.empty_like(x)
        self._c.add_norm(*_addresses([x, residual, norm.weight, normed, total]), *x.shape, norm.eps)
        return normed, total

    def rotate_and_store(
        self,
        qkv: Tensor,
        angles: tuple[Tensor, Tensor],
        cache: Cache,
        slots: Tensor,
        norm: Norm | None = None,
    ) -> Tensor:
        gains, eps = (norm.weight, norm.eps) if norm else (None, 0.0)
        if not (isinstance(cache, Tensor) and _is_short(qkv, *angles, cache, gains)):
            return super().rotate_and_store(qkv, angles, cache, slots, norm)
        tokens, heads = qkv.shape[0], qkv.shape[1] - 2 * cache.shape[1]
        addresses = _addresses([qkv, *angles, cache, slots, gains])
        self._c.rotate_and_store(*addresses, tokens, heads, *cache.shape[1:], eps)
        return qkv[:, :heads]

    def attention(
        self,
        queries: Tensor,
        cache: Cache,
        batch: AttentionMetadata,
        window: int | None = None,
        options: ScoreOptions = PLAIN_SCORES,
    ) -> Tensor:
        tokens, heads, size = queries.shape
        is_short = tokens <= _MAX_ROWS and is_fusable(options) and batch.page_tokens == BLOCK_TOKENS
        in_c = is_short and batch.last_visible is None
        if not (isinstance(cache, Tensor) and cache.dtype == torch.float32 and in_c):
            return super().attention(queries, cache, batch, window, options)
        out = queries.new_empty(queries.shape)
        layout = (batch.query_starts, batch.context_lengths, batch.table_starts, batch.blocks)
        self._c.attend(
            *_addresses([queries, cache, out, *layout]),
            *(tokens, heads, *cache.shape[1:], queries.stride(0)),
            *(window or 0, torch.get_num_threads(), options.scale or size**-0.5),
        )
        return out

    def linear_backward(self, gradient: Tensor, weight: QuantizedWeight) -> Tensor:
        if as_struct(weight) is None:
            return super().linear_backward(gradient, weight)
        tiles = _tiles(weight, gradient.dtype)
        return weight.in_natural_order(matmul.multiply_back(gradient, tiles, weight.inputs))


def _tiles(weight: QuantizedWeight, dtype: torch.dtype) -> matmul.Tiles:
    """Each overwrites the one before it."""
    step = min(max(matmul.tile_outputs(weight) // LANES, 1) * LANES, weight.outputs)
    buffer = torch.empty(step * weight.inputs, dtype=torch.float32)
    for start in range(0, weight.outputs, step):
        first = min(start, weight.outputs - LANES)  # A short last tile is read with some before it.
        tile = weight.rows(first, start + step)
        compiled().dequantize(as_struct(tile), buffer.data_ptr(), torch.get_num_threads())
        dense = buffer.as_strided((tile.outputs, weight.inputs), (1, tile.outputs))
        yield slice(start, start + step), dense[start - first :].to(dtype)


def _is_short(x: Tensor, *others: Tensor | None) -> bool:
    """And laid out as the C functions take it."""
    if x.shape[0] > _MAX_ROWS or x.requires_grad:
        return False
    return all(t is None or (t.dtype == torch.float32 and t.is_contiguous()) for t in (x, *others))


def _addresses(tensors: list[Tensor | None]) -> list[int | None]:
    return [None if tensor is None else tensor.data_ptr() for tensor in tensors]
