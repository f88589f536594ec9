"""A stage's share of an adapter, laid out as the stage holds it, so that loading it is a copy."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from itertools import accumulate, groupby
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from raysharded.kernels.interface import split_update
from raysharded.layers.linear import Lora, lora_ranks, lora_size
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


def pack_in_batches(
    linears: Iterable[LinearSpec], loras: Mapping[str, Lora], dtype: torch.dtype
) -> Iterator[PackedLoras]:
    """Of whole linears, which are packed as they are asked for."""
    given = {name: lora.lora_b.shape[-1] for name, lora in loras.items()}
    ranks, offset = lora_ranks(linears, given), 0
    by_name = {linear.lora_names[0]: rank for linear, rank in ranks.items()}
    sizes = (rank * lora_size(linear) * dtype.itemsize for linear, rank in ranks.items())
    starts = zip(ranks, accumulate(sizes, initial=0), strict=False)
    for _, batch in groupby(starts, lambda each: each[1] // BATCH_BYTES):
        data = _packed({linear: ranks[linear] for linear, _ in batch}, loras, dtype)
        yield PackedLoras(by_name, data, offset)
        offset += len(data)


def _packed(
    ranks: dict[LinearSpec, int], loras: Mapping[str, Lora], dtype: torch.dtype
) -> np.ndarray:
    sizes = [rank * lora_size(linear) for linear, rank in ranks.items()]
    values = torch.zeros(sum(sizes), dtype=dtype)
    for linear, own in zip(ranks, values.split(sizes), strict=True):
        for name in filter(loras.__contains__, linear.lora_names):
            write_lora(own, linear, name, loras[name])
    return values.view(torch.uint8).numpy()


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
