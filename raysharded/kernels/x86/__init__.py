"""The PyTorch kernels, with unpacking and short float32 steps in C."""

from __future__ import annotations

import torch
from torch import Tensor

from raysharded.kernels.interface import (
    BLOCK_TOKENS,
    PLAIN_SCORES,
    AttentionMetadata,
    Cache,
    Norm,
    ScoreOptions,
)
from raysharded.kernels.quantized import STRIP, QuantizedWeight, codebook_on
from raysharded.kernels.reference import TorchKernels, matmul
from raysharded.kernels.reference.training import is_fusable
from raysharded.kernels.x86.library import compiled, is_wide

# As in the C files.
_MAX_ROWS, _WIDE_TILE = 32, 16
_SCALE_KINDS = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2, torch.uint8: 3}


class Avx2Kernels(TorchKernels):
    def __init__(self) -> None:
        super().__init__()
        self._c, self._wide = compiled(), is_wide()

    def linear(self, x: Tensor, weight: QuantizedWeight) -> Tensor:
        if not _is_aligned(weight):
            return super().linear(x, weight)
        x, (rows, _), outputs = weight.in_stored_order(x), x.shape, weight.outputs
        if rows > _MAX_ROWS:
            return matmul.multiply(x, _tiles(weight, x.dtype), outputs)
        inputs, out = x.float().contiguous(), torch.empty(rows, outputs, dtype=torch.float32)
        encoding = weight.encoding
        if self._wide and _suits_wide_vectors(weight):
            codebook = codebook_on(encoding.codebook, x.device)
            self._c.wide_linear(
                *_addresses(
                    [
                        inputs,
                        weight.tables.codes,
                        weight.tables.scales,
                        weight.tables.zeros,
                        codebook,
                        out,
                    ]
                ),
                *(rows, outputs, weight.inputs // STRIP, encoding.group_size // STRIP),
                *(_SCALE_KINDS[encoding.scale_dtype], torch.get_num_threads()),
            )
        else:
            tensors = [inputs, *_tables(weight), out]
            self._c.quantized_linear(*_addresses(tensors), rows, *_sizes(weight))
        return out if x.dtype == out.dtype else out.to(x.dtype)

    def dense_linear(self, x: Tensor, weight: Tensor) -> Tensor:
        outputs, inputs = weight.shape
        if outputs % _WIDE_TILE or inputs % _WIDE_TILE or not _is_short(x, weight):
            return super().dense_linear(x, weight)
        out, sizes = x.new_empty(x.shape[0], outputs), (x.shape[0], outputs, inputs)
        self._c.dense_linear(*_addresses([x, weight, out]), *sizes, torch.get_num_threads())
        return out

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
        if not (isinstance(cache, Tensor) and cache.dtype == torch.float32 and is_short):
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
        if not _is_aligned(weight):
            return super().linear_backward(gradient, weight)
        tiles = _tiles(weight, gradient.dtype)
        return weight.in_natural_order(matmul.multiply_back(gradient, tiles, weight.inputs))


def _tiles(weight: QuantizedWeight, dtype: torch.dtype) -> matmul.Tiles:
    """Each overwrites the one before it."""
    step = min(matmul.tile_outputs(weight), weight.outputs)
    dense = torch.empty(step, weight.inputs, dtype=torch.float32)
    for first in range(0, weight.outputs, step):
        tile = weight.rows(first, first + step)
        tensors = [*_tables(tile), dense]
        compiled().dequantize(*_addresses(tensors), *_sizes(tile))
        yield slice(first, first + step), dense[: tile.outputs].to(dtype)


def _is_aligned(weight: QuantizedWeight) -> bool:
    encoding = weight.encoding
    return encoding.is_plain_4_bit and weight.inputs % STRIP == 0 == encoding.group_size % STRIP


def _suits_wide_vectors(weight: QuantizedWeight) -> bool:
    return (
        weight.encoding.is_plain_4_bit
        and weight.outputs % _WIDE_TILE == 0
        and weight.tables.codes.is_contiguous()
    )


def _is_short(x: Tensor, *others: Tensor | None) -> bool:
    """And laid out as the C functions take it."""
    if x.shape[0] > _MAX_ROWS or x.requires_grad:
        return False
    return all(t is None or (t.dtype == torch.float32 and t.is_contiguous()) for t in (x, *others))


def _tables(weight: QuantizedWeight) -> list[Tensor | None]:
    codebook = codebook_on(weight.encoding.codebook, weight.tables.codes.device)
    tables = (weight.tables.codes, weight.float_scales(), weight.tables.zeros, codebook)
    return [None if table is None else table.contiguous() for table in tables]


def _sizes(weight: QuantizedWeight) -> tuple[int, ...]:
    encoding = weight.encoding
    strips = (weight.inputs // STRIP, encoding.group_size // STRIP)
    float_zeros = encoding.zero_dtype == torch.float32
    return (weight.outputs, *strips, encoding.bits, float_zeros, torch.get_num_threads())


def _addresses(tensors: list[Tensor | None]) -> list[int | None]:
    return [None if tensor is None else tensor.data_ptr() for tensor in tensors]
