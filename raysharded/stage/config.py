"""What the plan tells one stage."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch

from raysharded.checkpoint.drafter import Drafter
from raysharded.checkpoint.storage import Storage
from raysharded.checkpoint.vision import Vision
from raysharded.kernels.interface import KernelSet
from raysharded.models.spec import ModelSpec
from raysharded.stage.limits import Limits


class AdapterRoom(NamedTuple):
    slots: int
    """How many adapters may be loaded at once."""
    nbytes: int
    """Of all of them together."""
    spare_rank: int
    """That an adapter which is loaded later may have, or 0 if no room is kept for any."""
    spare_expert_rank: int = 0
    """The same on experts."""


class Offload(NamedTuple):
    """What a stage keeps in pinned host memory."""

    layers: range
    """Those whose routed experts are there. The other layers' are resident."""
    slots: int
    """Of the cache on the device, each the size of the largest record. There are at least as many
    as one layer has experts, and a prompt streams ahead if there are twice as many."""
    embedding: bool = False
    """Whether the embedding is there too. It must be one that `may_be_packed`, and not the head."""


@dataclass(frozen=True)
class StageConfig:
    spec: ModelSpec
    storage: Storage
    dtype: torch.dtype
    limits: Limits
    layers: range
    kernels: KernelSet
    graphs: bool
    slab_bytes: int
    """The most of one matrix that the Triton kernels may hold dequantized."""
    adapters: AdapterRoom
    kv_int8: bool = False
    vision: Vision | None = None
    """Only for the first stage."""
    drafter: Drafter | None = None
    """Only for the last stage. Without one, drafts come from n-grams."""
    offload: Offload | None = None
    maps_tables: bool = False
    """Whether tables that are `on_host` are read from the checkpoint's files as steps need them."""
    wire_dtype: torch.dtype | None = None
    """Of the activations between stages, where the stages do not all compute in one dtype."""
    draft_cost: float = field(default=0.0, compare=False)
    """The time to make and check one of its drafts, in plain steps."""

    def fetched(self) -> StageConfig:
        """With the files of its tower and its drafter on this node."""
        vision, drafter = self.vision, self.drafter
        return replace(
            self, vision=vision and vision.fetched(), drafter=drafter and drafter.fetched()
        )

    @property
    def is_first(self) -> bool:
        return self.layers.start == 0

    @property
    def is_last(self) -> bool:
        return self.layers.stop == self.spec.num_layers

    @property
    def input_width(self) -> int:
        """Of the activations that it gets from the stage before it, if there is one."""
        return self.spec.cuts.get(self.layers.start, 1)

    @property
    def load_parts(self) -> int:
        """How often `ModelRunner.load` yields: after each layer, and once when it is ready."""
        return len(self.layers) + 1
