"""The block tables of a stage's running requests, on its device and mirrored on the host."""

from __future__ import annotations

import numpy as np
import torch

from raysharded.kernels.interface import BLOCK_TOKENS, blocks_for
from raysharded.protocol import NewBlocks
from raysharded.stage.limits import Limits
from raysharded.stage.transfer import to_device


class BlockTables:
    """Each row has a table of a whole context for each paged pool, and all lie end to end."""

    def __init__(self, limits: Limits, device: torch.device) -> None:
        pools, self._width = limits.pools, blocks_for(limits.context)
        in_use = [windowed for windowed, size in enumerate((pools.full, pools.window)) if size]
        size = limits.rows * self._width
        self._origins = {bool(windowed): index * size for index, windowed in enumerate(in_use)}
        on_host = torch.zeros(len(in_use) * size, dtype=torch.int32)
        self._host, self.blocks = on_host.numpy(), on_host.to(device)
        self._changed: list[int] = []
        self.capacities = np.zeros(limits.rows, np.int32)
        """By row: for how many tokens it has blocks of the full pool."""

    def update(self, changes: list[NewBlocks]) -> None:
        """The device gets them with `flush`."""
        for windowed, row, first, blocks in changes:
            start = self._origins[windowed] + row * self._width + first
            self._host[start : start + len(blocks)] = blocks
            self._changed += range(start, start + len(blocks))
            if not windowed:
                self.capacities[row] = (first + len(blocks)) * BLOCK_TOKENS

    def flush(self) -> None:
        """Not before the step's turn: a kernel would interrupt a stage that shares the GPU."""
        changed, self._changed = self._changed, []
        if changed and not self.blocks.is_cpu:
            update = np.array((changed, self._host[changed]), np.int32)
            places, values = to_device(update, self.blocks.device)
            self.blocks[places] = values

    def starts(self, windowed: bool, rows: np.ndarray) -> np.ndarray | None:
        """Where the tables of those rows begin in `blocks`. None if there is no such pool."""
        origin = self._origins.get(windowed)
        return None if origin is None else origin + rows * self._width

    def slots(self, starts: np.ndarray, positions: np.ndarray) -> np.ndarray:
        index, offset = np.divmod(positions, BLOCK_TOKENS)
        return self._host[starts + index] * BLOCK_TOKENS + offset
