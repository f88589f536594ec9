"""Quantized matmul that dequantizes a tile of outputs at a time."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cache

import torch
from torch import Tensor
from torch.nn.functional import pad

from raysharded.kernels.quantized import STRIP, QuantizedWeight, nibble_words

# A CPU wants a tile to stay in its cache; a GPU wants few launches.
_TILE_WEIGHTS = {"cpu": 2**20, "cuda": 2**23}
_BYTES_PER_TILE_WEIGHT = 20

Tiles = Iterator[tuple[slice, Tensor]]
"""Some outputs at a time, and their dense rows."""


def scratch_bytes(largest_matrix: int, device_type: str) -> int:
    return min(largest_matrix, _TILE_WEIGHTS[device_type]) * _BYTES_PER_TILE_WEIGHT


def tile_outputs(weight: QuantizedWeight) -> int:
    return max(1, _TILE_WEIGHTS[weight.device.type] // weight.inputs)


def multiply(x: Tensor, tiles: Tiles, outputs: int) -> Tensor:
    out = x.new_empty(len(x), outputs)
    for own, dense in tiles:
        torch.mm(x, dense.T, out=out[:, own])
    return out


def multiply_back(gradient: Tensor, tiles: Tiles, inputs: int) -> Tensor:
    # Summed in float32, since a large matrix has hundreds of tiles.
    total = gradient.new_zeros(len(gradient), inputs, dtype=torch.float32)
    for own, dense in tiles:
        if dense.dtype == torch.float32:
            total.addmm_(gradient[:, own], dense)
        else:
            total.add_(gradient[:, own] @ dense)
    return total.to(gradient.dtype)


def quantized_linear(x: Tensor, weight: QuantizedWeight) -> Tensor:
    x = weight.in_stored_order(x)
    if _has_whole_strips(weight):
        x = _in_nibble_order(x, weight.encoding.bits)
    return multiply(x, _tiles(weight, x.dtype), weight.outputs)


def quantized_linear_backward(gradient: Tensor, weight: QuantizedWeight) -> Tensor:
    strips = _has_whole_strips(weight)
    width = len(weight.tables.codes) * STRIP if strips else weight.inputs
    total = multiply_back(gradient, _tiles(weight, gradient.dtype), width)
    if strips and weight.encoding.bits < 8:
        total = total.unflatten(1, (-1, 8, 4)).transpose(2, 3).flatten(1)
    return weight.in_natural_order(total[:, : weight.inputs])


def _has_whole_strips(weight: QuantizedWeight) -> bool:
    return weight.encoding.is_plain_4_bit and weight.encoding.group_size % STRIP == 0


def _tiles(weight: QuantizedWeight, dtype: torch.dtype) -> Tiles:
    """Their columns are in stored order and, with whole strips, in the nibbles' order too."""
    if weight.order is not None:
        weight = replace(weight, order=None)
    step = tile_outputs(weight)
    for start in range(0, weight.outputs, step):
        tile = weight.rows(start, start + step)
        dense = _dequantize_as_stored(tile, dtype) if _has_whole_strips(tile) else tile.dequantize()
        yield slice(start, start + step), dense.to(dtype)


def _in_nibble_order(x: Tensor, bits: int) -> Tensor:
    """Shuffle the inputs like the nibbles, which is far cheaper than unshuffling the weights."""
    if x.shape[1] % STRIP:
        x = pad(x, (0, -x.shape[1] % STRIP))
    return x.unflatten(1, (-1, 4, 8)).transpose(2, 3).flatten(1) if bits < 8 else x


def _dequantize_as_stored(weight: QuantizedWeight, dtype: torch.dtype) -> Tensor:
    encoding = weight.encoding
    # Moved as 16-byte elements, which is several times faster than byte by byte.
    words = nibble_words(weight.tables.codes)
    by_output = words.view(torch.complex128).transpose(0, 1)
    stored = by_output.clone(memory_format=torch.contiguous_format).view(torch.uint8).flatten()
    if encoding.bits < 8:
        index = stored.int()
        values = _pair_table(encoding.codebook, dtype, index.device).index_select(0, index)
        values = values.view(dtype)
    else:
        values = stored.to(dtype)

    # A short last group is handled by cutting all groups into runs that divide the row.
    width = len(weight.tables.codes) * STRIP
    run = math.gcd(encoding.group_size, width)
    values = values.view(weight.outputs, -1, run)

    def per_run(per_group: Tensor) -> Tensor:
        if run != encoding.group_size:
            per_group = per_group.repeat_interleave(encoding.group_size // run, dim=0)
        return per_group[: width // run].T[:, :, None]

    if weight.tables.zeros is not None:
        values.sub_(per_run(weight.tables.zeros.to(dtype)))
    return values.mul_(per_run(weight.float_scales())).flatten(1)


@cache
def _pair_table(
    codebook: tuple[float, ...] | None, dtype: torch.dtype, device: torch.device
) -> Tensor:
    """The two values of each byte as one wide element, so that one lookup fetches both."""
    values = torch.tensor(codebook or range(16), dtype=dtype)
    pairs = torch.stack((values.repeat(16), values.repeat_interleave(16)), dim=1)
    return pairs.view(torch.float64 if dtype.itemsize == 4 else torch.float32).flatten().to(device)
