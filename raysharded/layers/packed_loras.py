"""A stage's share of an adapter, laid out as the stage holds it, so that loading it is a copy."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from itertools import accumulate, groupby
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from raysharded.kernels.interface import split_update
from raysharded.layers.linear import Lora, lora_rank, lora_size
from raysharded.layers.weights import LinearSpec

PIECE_BYTES = 4 * 2**20
"""A host copies this in about a millisecond."""
BATCH_BYTES = 64 * 2**20
"""So much is packed and sent at a time, or a linear more. Ray's object store is small."""


class PackedLoras(NamedTuple):
    ranks: dict[str, int]
    """By the first of the `lora_names` of each linear that it changes, in the order of the data."""
    data: np.ndarray
    """Bytes, since NumPy has no bfloat16; see `LowRank`."""
    offset: int = 0
    """Of `data`, in a piece."""


def pack_loras(
    linears: Iterable[LinearSpec], loras: Mapping[str, Lora], dtype: torch.dtype | None = None
) -> PackedLoras | None:
    """None if it changes none of these linears. By default it keeps its dtype."""
    if not (ranks := _ranks(linears, loras)):
        return None
    sizes = [rank * lora_size(linear) for linear, rank in ranks.items()]
    values = torch.zeros(sum(sizes), dtype=dtype or next(iter(loras.values())).lora_a.dtype)
    for linear, own in zip(ranks, values.split(sizes), strict=True):
        for name in filter(loras.__contains__, linear.lora_names):
            write_lora(own, linear, name, loras[name])
    by_name = {linear.lora_names[0]: rank for linear, rank in ranks.items()}
    return PackedLoras(by_name, values.view(torch.uint8).numpy())


def pack_in_batches(
    linears: Iterable[LinearSpec], loras: Mapping[str, Lora], dtype: torch.dtype
) -> Iterator[PackedLoras]:
    """The same in pieces of whole linears, which are packed as they are asked for."""
    ranks, offset = _ranks(linears, loras), 0
    by_name = {linear.lora_names[0]: rank for linear, rank in ranks.items()}
    sizes = (rank * lora_size(linear) * dtype.itemsize for linear, rank in ranks.items())
    starts = zip(ranks, accumulate(sizes, initial=0), strict=False)
    for _, batch in groupby(starts, lambda each: each[1] // BATCH_BYTES):
        packed = pack_loras((linear for linear, _ in batch), loras, dtype)
        assert packed is not None
        yield PackedLoras(by_name, packed.data, offset)
        offset += len(packed.data)


def _ranks(linears: Iterable[LinearSpec], loras: Mapping[str, Lora]) -> dict[LinearSpec, int]:
    given = {name: lora.lora_b.shape[-1] for name, lora in loras.items()}
    return {linear: rank for linear in linears if (rank := lora_rank(linear, given))}


def write_lora(update: Tensor, linear: LinearSpec, name: str, lora: Lora) -> None:
    """Into the flat values of one adapter's update to that linear."""
    experts, rank = linear.num_experts or 1, lora.lora_b.shape[-1]
    ranks = update.view(experts, len(update) // lora_size(linear), -1)[:, :rank]
    lora_a, lora_b = split_update(ranks, linear.inputs, linear.lora_parts)
    index = linear.lora_names.index(name)
    lora_a[:, :, index] = lora.lora_a
    parts = range(len(linear.parts)) if linear.num_experts else [index]
    stored = lora.lora_b.mT.split([linear.parts[part] for part in parts], -1)
    for part, source in zip(parts, stored, strict=True):
        target = lora_b.split(linear.parts, -1)[part]
        if linear.row_orders:
            target[:, :, linear.places(part)] = source.to(target.dtype)
        else:
            target.copy_(source)


def in_pieces(loras: PackedLoras | None) -> Iterator[PackedLoras | None]:
    """A stage takes one between two steps, so that no step waits long. None stays as it is."""
    if loras is None:
        yield None
        return
    for start in range(0, len(loras.data), PIECE_BYTES):
        data = loras.data[start : start + PIECE_BYTES]
        yield PackedLoras(loras.ranks, data, loras.offset + start)
