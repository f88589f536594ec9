"""What training through one layer's routed experts takes; see layers/trained_experts.py."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from raysharded.checkpoint.records import mixtures
from raysharded.kernels.interface import KernelSet
from raysharded.layers.lora import Target
from raysharded.layers.moe import FusedMoE
from raysharded.planning.footprint import Footprint

# A pair's weight, dropout noise and expert, and its place in a tile or in the sorted rows.
_PER_PAIR = 96
# The router's logits and scores, and the padding of each expert's last tile.
_PER_EXPERT = 16
# Tensors as wide as an activation's result, or a `finish`'s, when autograd differentiates it.
_IN_ACTIVATION, _IN_FINISH = 12, 6


class ExpertBytes(NamedTuple):
    """For each token. The experts take no scratch of a fixed size."""

    kept: int
    """From the forward pass to the backward pass."""
    passing: int
    """Beyond that, during either."""


def expert_bytes(
    footprint: Footprint,
    layer: int,
    targets: Mapping[str, Target],
    dropout: bool,
    kernels: KernelSet,
) -> ExpertBytes:
    """With the routing. Both are 0 for a dense layer."""
    kept, passing, size = 0, 0, footprint.dtype.itemsize
    for up, down in mixtures(footprint.spec, range(layer, layer + 1)):
        hidden, gate_up, width, top_k = up.inputs, up.outputs, down.inputs, up.top_k
        ranks = sum(targets[x.stacked_name].rank for x in (up, down) if x.stacked_name in targets)
        is_looped = kernels != "Triton" or not all(map(footprint.storage.stackable, (up, down)))
        is_foreign = not any(isinstance(x, FusedMoE) for x in footprint.spec.model.modules())

        # The values of one pair, at each point where they may be most.
        rows = [2 * width + gate_up, max(width, gate_up) + (1 + is_looped) * hidden]
        if is_looped or is_foreign:
            rows.append(hidden + _IN_ACTIVATION * width)
        if is_foreign:
            rows.append(width + _IN_FINISH * hidden)
        if footprint.has_copies:
            rows.append(2 * (gate_up + hidden))
        per_pair = size * max(rows) + ranks * (4 + 2 * size) + dropout * (5 + size) * width
        per_token = hidden * (2 * size + dropout * (5 + size))
        # One expert may take every token. Its gradient is summed in float32, and reordered.
        per_token += is_looped * (8 + size) * max(hidden, gate_up)

        kept += size * (hidden + top_k * (gate_up + ranks + is_foreign * hidden))
        kept += _PER_PAIR * top_k + _PER_EXPERT * up.num_experts
        passing = max(passing, top_k * per_pair + per_token + _PER_EXPERT * up.num_experts)
    return ExpertBytes(kept, passing)
