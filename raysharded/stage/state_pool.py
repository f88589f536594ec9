"""The states of a stage's recurrent layers, a row for each running request or snapshot."""

from __future__ import annotations

from collections import defaultdict

import numpy as np
import torch
from torch import Tensor

from raysharded.kernels.interface import Kernels
from raysharded.layers.recurrent import RecurrentLayer
from raysharded.protocol import SchedulerOutput
from raysharded.stage.input_batch import InputBatch
from raysharded.stage.transfer import to_device


class StatePool:
    """Like layers share tensors of [rows, layers, ...], so that one launch handles them all."""

    def __init__(
        self, layers: list[RecurrentLayer], rows: int, device: torch.device, dtype: torch.dtype
    ) -> None:
        alike, self._device = defaultdict(list), device
        for layer in layers:
            alike[type(layer), layer.state_tensors].append(layer)
        self._stacks: list[tuple[type[RecurrentLayer], list[Tensor]]] = []
        for (kind, declared), members in alike.items():
            tensors = [
                torch.empty(
                    rows, len(members), *each.shape, dtype=each.dtype or dtype, device=device
                )
                for each in declared
            ]
            self._stacks.append((kind, tensors))
            for index, layer in enumerate(members):
                layer.state = [tensor[:, index] for tensor in tensors]
        self._first_drafts: dict[int, int] = {}
        """By row: the position of the first draft token, if its last step had any."""

    def update(self, step: SchedulerOutput) -> None:
        for source, target in step.state_copies:
            self._first_drafts.pop(target, None)
            for tensor in (tensor for _, tensors in self._stacks for tensor in tensors):
                tensor[target].copy_(tensor[source])
        for row in step.freed:
            self._first_drafts.pop(row, None)

    def accept_drafts(self, batch: InputBatch, kernels: Kernels) -> None:
        """Before a step. Where a sequence goes on shows how many of its drafts were accepted."""
        if not self._stacks:
            return
        spans = zip(batch.rows.tolist(), *batch.input.spans.tolist(), strict=True)
        accepted = []
        for row, start, count, drafts in spans:
            if (kept := start - self._first_drafts.pop(row, start)) > 0:
                accepted.append((row, kept))
            if drafts:
                self._first_drafts[row] = start + count - drafts
        if accepted:
            self._advance(accepted, kernels)

    def warm_up(self, kernels: Kernels) -> None:
        """Compile the kernels that accept drafts. It spoils row 0."""
        self._advance([(0, 1)], kernels)

    def _advance(self, accepted: list[tuple[int, int]], kernels: Kernels) -> None:
        pairs = to_device(np.array(accepted, np.int32), self._device)
        for kind, tensors in self._stacks:
            kind.accept_drafts(tensors, pairs, kernels)
