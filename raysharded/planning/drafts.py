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
from raysharded.planning.timing import ONE_DRAFT, ONE_STREAM, TimeModel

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


def draft_cost(device_kind: str, drafted_seconds: float, plain_seconds: float) -> float:
    """From the time of a step with one draft, and without."""
    return drafted_seconds / plain_seconds - 1 + _TOKEN_COST[device_kind]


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
        """See `StageConfig.draft_cost`. For a resident target on devices like this one."""
        how, layers = (device_kind, kernels, graphs), range(self._target.spec.num_layers)
        plain, checking = (
            TimeModel(self._target, batch, *how).seconds(layers, bandwidth)
            for batch in (ONE_STREAM, ONE_DRAFT)
        )
        return draft_cost(device_kind, self.seconds(*how, bandwidth) + checking, plain)

    def seconds(
        self, device_kind: str, kernels: KernelSet, graphs: bool, bandwidth: float
    ) -> float:
        """To make one draft."""
        own, head_seconds = self.own, self._head_copy() / bandwidth
        if not self.drafter.is_mtp:
            head = {own.spec.lm_head: Rounded.by(DRAFT_HEAD, own.spec.hidden_size)}
            storage = replace(own.storage, formats=own.storage.formats | head)
            own, head_seconds = Footprint(own.spec, storage, own.dtype), 0
        model = TimeModel(own, ONE_STREAM, device_kind, kernels, graphs)
        return model.seconds(self.drafter.layers, bandwidth) + head_seconds

    def _head_copy(self) -> int:
        owner = self._target if self.drafter.is_mtp else self.own
        spec, encoding = owner.spec, DRAFT_HEAD.encoding_for(owner.spec.hidden_size)
        assert encoding is not None
        is_dense = owner.storage.formats[spec.lm_head].encoding is None
        return is_dense * encoding.nbytes(spec.vocab_size, spec.hidden_size)
