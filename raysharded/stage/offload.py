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
        records = _allocate(shapes, device)
        self.places = {table.name: records.pop()[0] for table in tables}
        """For the loader."""
        for mixture, own, sizes in zip(self._mixtures, records, parts, strict=True):
            for linear, columns in zip(mixture, own.split(sizes, 1), strict=True):
                self.places[linear.names[0]] = columns
        self.cache = ExpertCache(records, kernels)
        self._record_bytes = np.array([own.shape[1] for own in records])
        self._reported = np.zeros(3, np.int64)

    def resize(self, model: StageModel, slots: int) -> None:
        """Give the loaded model's experts a cache of that size."""
        if slots == len(self.cache.slots):
            return
        self.cache.resize(slots)
        layers = {mixture.up_proj: layer for layer, mixture in enumerate(self._mixtures)}
        for module in list(model.modules()):
            if isinstance(module, Experts) and module.up_proj.spec in layers:
                module.use_cache(CachedLayer(self.cache, layers[module.up_proj.spec]))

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


def _allocate(shapes: list[tuple[int, int]], device: torch.device) -> list[Tensor]:
    needed, taken = sum(rows * size for rows, size in shapes), 0
    tensors: list[Tensor] = []
    for rows, size in shapes:
        # Other programs may have taken memory since the plan was made.
        if needed - taken > (available := available_host_memory()):
            tensors.clear()  # The error's traceback would keep them.
            raise _shortfall(needed, taken + available, "no more is available", "Free that much")
        try:
            tensors.append(host_memory(rows * size, device).view(rows, size))
        except OSError as error:
            tensors.clear()
            cause, remedy = f"no more can be pinned ({error})", "Raise `ulimit -l`"
            raise _shortfall(needed, taken, cause, remedy) from None
        taken += rows * size
    return tensors


def _shortfall(needed: int, possible: int, cause: str, remedy: str) -> InputError:
    short = format_bytes(needed - possible)
    return InputError(
        f"A stage needs {format_bytes(needed)} of host memory for its experts, and can get "
        f"{format_bytes(possible)}: {cause}. It is {short} short. {remedy}, or give --cpu-memory "
        f"{possible // 2**20}MiB and {short} more GPU memory."
    )
