"""Adapters' updates, one adapter after another."""

from __future__ import annotations

from collections.abc import Iterator

from torch import Tensor

from raysharded.kernels.interface import LowRank


def updates_in_use(
    update: LowRank, adapters: Tensor, expert: int = 0
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Each adapter's A and B, and a column that says which rows are not for it."""
    for slot in (slot for slot, own in update.extents.items() if own[expert][1]):
        foreign = (adapters != slot)[:, None]
        if foreign.is_cuda or not foreign.all():  # Asking a GPU would wait for it.
            yield *update.matrices(slot, expert), foreign


def add_low_rank(
    out: Tensor, x: Tensor, update: LowRank, adapters: Tensor, expert: int = 0
) -> None:
    """Of a stack, all rows are one `expert`'s."""
    targets = out.split(update.parts, 1)
    for lora_a, lora_b, foreign in updates_in_use(update, adapters, expert):
        pieces = (targets, lora_a.unbind(1), lora_b.split(update.parts, 1))
        for target, down, up in zip(*pieces, strict=True):
            shrunk = (down @ x.T).T.masked_fill_(foreign, 0)
            target.addmm_(shrunk.to(out.dtype), up.to(out.dtype))
