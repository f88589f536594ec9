"""Quantized matmul that dequantizes a tile of outputs at a time."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import cache

import torch
from torch import Tensor

from raysharded.kernels.quantized import QuantizedWeight, codebook_on, grid_on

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
    return multiply(weight.in_stored_order(x), _tiles(weight, x.dtype), weight.outputs)


def quantized_linear_backward(gradient: Tensor, weight: QuantizedWeight) -> Tensor:
    total = multiply_back(gradient, _tiles(weight, gradient.dtype), weight.inputs)
    return weight.in_natural_order(total)


def quantized_embedding(table: QuantizedWeight, token_ids: Tensor, dtype: torch.dtype) -> Tensor:
    out, step = token_ids.new_empty(len(token_ids), table.inputs, dtype=dtype), tile_outputs(table)
    for start in range(0, len(token_ids), step):
        out[start : start + step] = table.take_rows(token_ids[start : start + step]).dequantize()
    return out


def _tiles(weight: QuantizedWeight, dtype: torch.dtype) -> Tiles:
    """Their columns are in stored order."""
    step = tile_outputs(weight)
    for start in range(0, weight.outputs, step):
        yield slice(start, start + step), _transposed(weight.rows(start, start + step), dtype).T


def _transposed(weight: QuantizedWeight, dtype: torch.dtype) -> Tensor:
    """[inputs, outputs]. Every step then runs along the outputs, as the tables do."""
    encoding, tables = weight.encoding, weight.tables
    # Taking off a min cancels leading bits, of which 16-bit floats have too few.
    values = _values(weight, torch.float32 if encoding.has_mins else dtype)
    # A short last group is handled by cutting all groups into runs that divide the row.
    run = math.gcd(encoding.group_size, weight.inputs)
    runs = values.view(-1, run, weight.outputs)

    def per_run(per_group: Tensor) -> Tensor:
        if run != encoding.group_size and len(per_group) > 1:
            per_group = per_group.repeat_interleave(encoding.group_size // run, dim=0)
        return per_group[: len(runs), None]

    if tables.zeros is not None:
        runs.sub_(per_run(tables.zeros.to(values.dtype)))
    elif encoding.zero:
        runs.sub_(encoding.zero)
    runs.mul_(per_run(weight.float_scales()))
    if (mins := weight.float_mins()) is not None:
        runs.sub_(per_run(mins))
    return values.to(dtype)


def _values(weight: QuantizedWeight, dtype: torch.dtype) -> Tensor:
    """[inputs, outputs], before the zero points and the scales."""
    encoding, tables = weight.encoding, weight.tables
    if encoding.grid and tables.high_codes is not None:
        indices = weight.unpack().T
        magnitudes = grid_on(encoding.grid, weight.device).index_select(0, indices.flatten())
        magnitudes = magnitudes.view(*indices.shape, -1).mT.flatten(0, 1)
        return _codes(tables.high_codes).mul_(-2).add_(1).mul_(magnitudes).to(dtype)
    codes = _codes(tables.codes)
    if tables.high_codes is not None:
        codes.add_(_codes(tables.high_codes), alpha=2 ** encoding.planes[0])
    if encoding.codebook is None:
        values = codes.to(dtype)
    elif encoding.bits == 4:
        pairs = codes.byte().flatten().view(torch.int16).int()
        values = _pair_table(encoding.codebook, dtype, weight.device).index_select(0, pairs)
    else:
        codebook = codebook_on(encoding.codebook, weight.device, dtype)
        assert codebook is not None
        values = codebook.index_select(0, codes.int().flatten())
    return values.view(dtype).view_as(codes)[: weight.inputs]


def _codes(plane: Tensor) -> Tensor:
    """int16 [inputs, outputs]."""
    bits, words = plane.shape[2] // 2, plane.mT.contiguous()
    return (words[:, None] >> _shifts(bits, plane.device)).bitwise_and_(2**bits - 1).flatten(0, 2)


@cache
def _shifts(bits: int, device: torch.device) -> Tensor:
    """Where a plane's word holds its codes, in the inputs' order."""
    return torch.arange(0, 16, bits, dtype=torch.int16, device=device)[:, None, None]


@cache
def _pair_table(codebook: tuple[float, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """The values of two bytes' codes as one wide element, so that one lookup fetches both."""
    values = torch.tensor(codebook, dtype=dtype)
    pairs = torch.stack((values.repeat(256), values.repeat_interleave(256)), dim=1)
    return pairs.view(torch.float64 if dtype.itemsize == 4 else torch.float32).flatten().to(device)
