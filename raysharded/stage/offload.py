"""Keep the weights that a stage's plan offloads in host memory, and report on their cache."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from raysharded.checkpoint.records import mixtures, table_bytes
from raysharded.errors import InputError
from raysharded.kernels.interface import Kernels
from raysharded.layers.expert_cache import CachedLayer, ExpertCache
from raysharded.layers.moe import Experts
from raysharded.models.interface import StageModel
from raysharded.protocol import ExpertCacheStats
from raysharded.stage.config import Offload, StageConfig
from raysharded.stage.device import available_host_memory
from raysharded.stage.pinned import host_memory
from raysharded.stage.transfer import to_host
from raysharded.terminal import format_bytes


class OffloadedWeights:
    """All host memory is taken at once, so that a lack of it shows before any weight is read."""

    def __init__(
        self, offload: Offload, config: StageConfig, device: torch.device, kernels: Kernels
    ) -> None:
        spec, storage, dtype = config.spec, config.storage, config.dtype
        self._mixtures = mixtures(spec, offload.layers)
        parts = [mixture.part_bytes(storage, dtype) for mixture in self._mixtures]
        tables = [x for x in spec.tensors() if offload.embedding and x.name == spec.embedding]
        shapes = [(x.num_experts, sum(own)) for x, own in zip(self._mixtures, parts, strict=True)]
        shapes += [(1, table_bytes(table, storage, dtype)) for table in tables]
        slot_bytes = max(map(sum, parts))
        spare_slots = offload.slots - max(mixture.num_experts for mixture in self._mixtures)
        records = _allocate(shapes, device, spare_slots * slot_bytes)
        self.places = {table.name: records.pop()[0] for table in tables}
        """For the loader."""
        for mixture, own, sizes in zip(self._mixtures, records, parts, strict=True):
            for linear, columns in zip(mixture, own.split(sizes, 1), strict=True):
                self.places[linear.names[0]] = columns
        self.cache = ExpertCache(records, kernels)
        self._slots = 0
        """That the model's experts have views of."""
        self._record_bytes = np.array([own.shape[1] for own in records])
        self._reported = np.zeros(3, np.int64)

    def resize(self, model: StageModel, slots: int) -> None:
        """Give the loaded model's experts a cache of that size."""
        if slots == self._slots:
            return
        self._slots = 0  # The old slots are gone even if the new ones do not fit.
        self.cache.resize(slots)
        layers = {mixture.up_proj: layer for layer, mixture in enumerate(self._mixtures)}
        for module in list(model.modules()):
            if isinstance(module, Experts) and module.up_proj.spec in layers:
                module.use_cache(CachedLayer(self.cache, layers[module.up_proj.spec]))
        self._slots = slots

    def stats(self) -> Callable[[], ExpertCacheStats]:
        """Call the results in their order, each when the device has come to this point."""
        counts = self.cache.tables.counts
        copied = to_host(counts) if counts.is_cuda else counts.clone()

        def read() -> ExpertCacheStats:
            hits, misses, ahead = copied.numpy().T
            totals = np.array((hits.sum(), misses.sum(), (misses + ahead) @ self._record_bytes))
            added, self._reported = totals - self._reported, totals
            return ExpertCacheStats(*added.tolist())

        return read


def _allocate(shapes: list[tuple[int, int]], device: torch.device, spare: int) -> list[Tensor]:
    """`spare` is what the cache on the device has beyond the least that works."""
    sizes = [rows * size for rows, size in shapes]
    tensors: list[Tensor] = []
    taken = 0
    for shape, size in zip(shapes, sizes, strict=True):
        # Other programs may have taken memory since the plan was made.
        if sum(sizes) - taken > (available := available_host_memory()):
            tensors.clear()  # The error's traceback would keep them.
            cause, remedy = "no more is available", "Free that much"
            raise _shortfall(sizes, taken + available, spare, cause, remedy)
        try:
            tensors.append(host_memory(size, device).view(shape))
        except OSError as error:
            tensors.clear()
            cause, remedy = f"no more can be pinned ({error})", "Raise `ulimit -l`"
            raise _shortfall(sizes, taken, spare, cause, remedy) from None
        taken += size
    return tensors


def _shortfall(sizes: list[int], possible: int, spare: int, cause: str, remedy: str) -> InputError:
    """With less host memory, whole layers stay on the device, in room that the cache gives up."""
    needed, mib = sum(sizes), possible // 2**20
    lacking = min(needed - mib * 2**20 + max(sizes), needed) - spare
    more = f" and up to {format_bytes(lacking)} more GPU memory" if lacking > 0 else ""
    return InputError(
        f"A stage needs {format_bytes(needed)} of host memory for its experts, and can get "
        f"{format_bytes(possible)}: {cause}. It is {format_bytes(needed - possible)} short. "
        f"{remedy}, or give --cpu-memory {mib}MiB{more}."
    )
