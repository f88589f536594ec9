"""Speculation in a plan: how many drafts a step may have, and the memory of what proposes them."""

from __future__ import annotations

from dataclasses import replace

from raysharded.checkpoint.drafter import DRAFT_HEAD, Drafter
from raysharded.checkpoint.quantize import Rounded
from raysharded.config import LoadOptions
from raysharded.kernels.interface import KernelSet
from raysharded.models.spec import ModelSpec
from raysharded.planning.caches import CacheMemory
from raysharded.planning.footprint import Footprint
from raysharded.planning.timing import ONE_STREAM, TimeModel

_MTP_DRAFTS, _MODEL_DRAFTS, _NGRAM_DRAFTS = 3, 4, 7
# Of a plain step: what one more token adds beyond its reads. A CPU has little compute to spare.
_TOKEN_COST = {"cuda": 0.02, "cpu": 0.1}


def max_drafts(spec: ModelSpec, options: LoadOptions, drafter: Drafter | None) -> int:
    """Of one request in one step."""
    most = options.speculate
    if most is None:
        most = (
            _NGRAM_DRAFTS if drafter is None else _MTP_DRAFTS if drafter.is_mtp else _MODEL_DRAFTS
        )
    return most if spec.max_draft_tokens is None else min(most, spec.max_draft_tokens)


class DraftFootprint:
    """What a drafter adds to the last stage."""

    def __init__(self, drafter: Drafter, target: Footprint) -> None:
        self.drafter, self._target = drafter, target
        self.own = Footprint(drafter.spec, drafter.storage, target.dtype)

    def weights(self, layers: range) -> int:
        """Beside these layers of the target."""
        total = self.own.weights(self.drafter.layers) + self._head_copy()
        return total + (self.drafter.is_mtp and layers.start > 0) * self._target.embedding_copy

    def block_bytes(self, kv_int8: bool) -> int:
        """All its caches are in the full pool's blocks, also those with a window."""
        costs = CacheMemory(self.drafter.spec, self.own.dtype, kv_int8)(self.drafter.layers)
        return costs.full + costs.window

    def cost(self, device_kind: str, kernels: KernelSet, graphs: bool, bandwidth: float) -> float:
        """See `StageConfig.draft_cost`."""

        def seconds(footprint: Footprint, rows: int) -> float:
            model = TimeModel(
                footprint, ONE_STREAM._replace(rows=rows), device_kind, kernels, graphs
            )
            return model.seconds(range(footprint.spec.num_layers), bandwidth)

        if self.drafter.is_mtp:
            drafting = seconds(self.own, 1) + self._head_copy() / bandwidth
        else:
            spec, storage = self.own.spec, self.own.storage
            head = {spec.lm_head: Rounded.by(DRAFT_HEAD, spec.hidden_size)}
            storage = replace(storage, formats=storage.formats | head)
            drafting = seconds(Footprint(spec, storage, self.own.dtype), 1)
        both = drafting + seconds(self._target, 2)
        return both / seconds(self._target, 1) - 1 + _TOKEN_COST[device_kind]

    def _head_copy(self) -> int:
        owner = self._target if self.drafter.is_mtp else self.own
        spec, encoding = owner.spec, DRAFT_HEAD.encoding_for(owner.spec.hidden_size)
        assert encoding is not None
        is_dense = owner.storage.formats[spec.lm_head].encoding is None
        return is_dense * encoding.nbytes(spec.vocab_size, spec.hidden_size)
