"""The states of a stage's recurrent layers, a row for each running request or snapshot."""

from __future__ import annotations

from collections import defaultdict

import torch
from torch import Tensor

from raysharded.layers.recurrent import RecurrentLayer
from raysharded.protocol import SchedulerOutput
from raysharded.stage.input_batch import InputBatch


class StatePool:
    """Like layers share tensors of [rows, layers, ...], so that one launch handles them all."""

    def __init__(
        self, layers: list[RecurrentLayer], rows: int, device: torch.device, dtype: torch.dtype
    ) -> None:
        alike = defaultdict(list)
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

    def accept_drafts(self, batch: InputBatch) -> None:
        """Before a step. Where a sequence goes on shows how many of its drafts were accepted."""
        if not self._stacks:
            return
        spans = zip(batch.rows.tolist(), *batch.input.spans.tolist(), strict=True)
        for row, start, count, drafts in spans:
            if (accepted := start - self._first_drafts.pop(row, start)) > 0:
                for kind, tensors in self._stacks:
                    kind.accept_drafts([tensor[row] for tensor in tensors], accepted)
            if drafts:
                self._first_drafts[row] = start + count - drafts
