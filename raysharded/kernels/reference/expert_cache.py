"""The definition of an expert cache's look-up and fetch. Both wait for the device."""

from __future__ import annotations

import torch
from torch import Tensor

from raysharded.kernels.expert_cache import MAX_AGE, NONE, Access, CacheTables


def look_up(tables: CacheTables, layer: int, wanted: Tensor, access: Access, spared: int) -> Tensor:
    slot_of, is_wanted = tables.slot_of[layer], wanted[:, 1] > 0
    experts = wanted[is_wanted, 0].unique_consecutive()
    is_hit = slot_of[experts] != NONE
    hits, missing = experts[is_hit], experts[~is_hit]
    if access == Access.DECODE:
        tables.clock.add_(layer == 0)
        tables.last_used[slot_of[hits]] = tables.clock
    counted = (0, 0, len(missing)) if access == Access.AHEAD else (len(hits), len(missing), 0)
    tables.counts[layer] += tables.counts.new_tensor(counted)
    tables.misses[layer, 0] = len(missing)
    if len(missing):
        victims = _victims(tables, layer, spared)[: len(missing)]
        evicted = tables.owners[victims]
        tables.slot_of.view(-1)[evicted[evicted != NONE]] = NONE
        slot_of[missing], tables.owners[victims] = victims, layer * len(slot_of) + missing
        tables.last_used[victims] = tables.clock - MAX_AGE * (access != Access.DECODE)
        tables.misses[layer, 1:].view(-1, 2)[: len(missing)] = torch.stack((missing, victims), 1)
    return slot_of[wanted[:, 0]] * is_wanted


def _victims(tables: CacheTables, layer: int, spared: int) -> Tensor:
    """All slots, in the order in which they are given up."""
    layers, experts = tables.slot_of.shape
    owner = tables.owners // experts
    # Layers after this one have not had their pass in this step yet.
    age = (tables.clock - tables.last_used - (owner > layer).int()).clamp(0, MAX_AGE - 1)
    keys = age * layers + (owner - layer) % layers
    keys[(owner == layer) | (owner == spared)] = -1
    keys[tables.owners == NONE] = MAX_AGE * layers
    return keys.argsort(descending=True, stable=True).int()


def fetch(records: Tensor, cache: Tensor, misses: Tensor, beside_others: bool) -> None:
    count, *pairs = misses.tolist()
    for expert, slot in zip(pairs[: 2 * count : 2], pairs[1 : 2 * count : 2], strict=True):
        cache[slot, : records.shape[1]] = records[expert]
