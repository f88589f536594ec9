"""A stage's share of an adapter, laid out as the stage holds it, so that loading it is a copy."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np
import torch

from raysharded.kernels.interface import split_update
from raysharded.layers.linear import Lora, lora_rank, lora_width
from raysharded.layers.weights import LinearSpec

PIECE_BYTES = 4 * 2**20
"""A host copies this in about a millisecond."""


class PackedLoras(NamedTuple):
    ranks: dict[str, int]
    """By the first name of each linear that it changes, in the order of their matrices."""
    data: np.ndarray
    """Bytes, since NumPy has no bfloat16; see `split_update`."""
    offset: int = 0
    """Of `data`, in a piece."""


def pack_loras(linears: Iterable[LinearSpec], loras: Mapping[str, Lora]) -> PackedLoras | None:
    """None if it changes none of these linears."""
    given = {name: len(lora.lora_a) for name, lora in loras.items()}
    members = (member for linear in linears for member in linear.members())
    ranks = {member: rank for member in members if (rank := lora_rank(member, given))}
    if not ranks:
        return None
    sizes = [rank * lora_width(linear) for linear, rank in ranks.items()]
    values = torch.zeros(sum(sizes), dtype=next(iter(loras.values())).lora_a.dtype)
    for (linear, rank), own in zip(ranks.items(), values.split(sizes), strict=True):
        lora_a, lora_b = split_update(own.view(rank, -1), linear.inputs, linear.parts)
        for part, columns in enumerate(lora_b.split(linear.parts, 1)):
            if lora := loras.get(linear.names[part]):
                lora_a[: len(lora.lora_a), part] = lora.lora_a
                columns[: len(lora.lora_a), linear.places(part)] = lora.lora_b.T
    by_name = {linear.names[0]: rank for linear, rank in ranks.items()}
    return PackedLoras(by_name, values.view(torch.uint8).numpy())


def in_pieces(loras: PackedLoras | None) -> Iterator[PackedLoras | None]:
    """A stage takes one between two steps, so that no step waits long. None stays as it is."""
    if loras is None:
        yield None
        return
    for offset in range(0, len(loras.data), PIECE_BYTES):
        yield PackedLoras(loras.ranks, loras.data[offset : offset + PIECE_BYTES], offset)
