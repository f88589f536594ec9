"""A stage's part in a training run."""

from __future__ import annotations

import time
from collections.abc import Generator
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from raysharded.kernels.interface import Packing
from raysharded.models.decoder import Decoder, linears_of
from raysharded.models.differentiable import Differentiable
from raysharded.models.spec import ModelSpec
from raysharded.models.trainable import Dropout, TrainableAdapter
from raysharded.protocol import StepStats
from raysharded.stage import train_commands
from raysharded.stage.device_memory import Gauge
from raysharded.stage.inputs import as_bytes, from_bytes

_LOGITS_AT_ONCE = {"cuda": 2**26, "cpu": 2**23}
# Launches run ahead of a GPU by less than this, so a longer turn need not wait for it.
_LOOSE_SECONDS = 0.5

_Pass = Generator[None, None, tuple[float, Tensor | None]]
"""Yields where it may be broken off. Gives the loss, and what goes to a neighbour."""


def loss_rows(vocabulary: int, device_kind: str) -> int:
    """How many tokens' logits exist at once."""
    return max(_LOGITS_AT_ONCE[device_kind] // vocabulary // 32, 1) * 32


class StageTrainer:
    """Of a forward pass it keeps each layer's input, and computes the rest again."""

    def __init__(
        self,
        begin: train_commands.Begin,
        decoder: Decoder,
        spec: ModelSpec,
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        self._decoder, self._spec, self._device, self._dtype = decoder, spec, device, dtype
        self._dropout, self._memory = begin.dropout, Gauge(device)
        linears = (linear.spec for linear in linears_of(decoder))
        self._adapter = TrainableAdapter(linears, begin.targets, device, dtype)
        self._kept: dict[int, tuple[Differentiable, list[Tensor]]] = {}
        self._pass: _Pass | None = None

    def execute(
        self, command: train_commands.TrainCommand, carried: np.ndarray | None
    ) -> tuple[object, object]:
        """The answer, and what a neighbour is to get as `carried`."""
        match command:
            case train_commands.Work():
                return self._work(command, carried)
            case train_commands.Measure():
                return self._adapter.squared_norm(), None
            case train_commands.Read(kind):
                return self._adapter.read(kind), None
            case train_commands.Write(kind, matrices):
                self._adapter.write(kind, matrices)
            case train_commands.Optimize(count, lr, weight_decay, factor):
                self._adapter.step(count, lr, weight_decay, factor)
            case train_commands.Discard():
                self._pass, self._kept = None, {}
                self._adapter.clear_gradients()
        return None, None

    def _work(
        self, work: train_commands.Work, carried: np.ndarray | None
    ) -> tuple[train_commands.Progress, object]:
        began = time.perf_counter()
        if isinstance(work.start, train_commands.Forward):
            self._pass = self._forward(work.start, carried)
        elif isinstance(work.start, train_commands.Backward):
            self._pass = self._backward(*self._kept.pop(work.start.index), self._take(carried))
        assert self._pass is not None
        loss, passed_on = 0.0, None
        try:
            while True:
                next(self._pass)
                if self._device.type == "cuda" and work.seconds < _LOOSE_SECONDS:
                    torch.cuda.synchronize(self._device)
                if time.perf_counter() - began >= work.seconds:
                    break
        except StopIteration as end:
            self._pass, (loss, tensor) = None, end.value
            passed_on = None if tensor is None else as_bytes(tensor)
        stats = StepStats(time.perf_counter() - began, self._memory.read())
        return train_commands.Progress(self._pass is None, loss, stats), passed_on

    def _forward(self, command: train_commands.Forward, carried: np.ndarray | None) -> _Pass:
        decoder, batch, inputs = self._decoder, command.batch, []
        model = self._prepare(batch)
        if decoder.embedding is None:
            hidden = self._take(carried)
        else:
            hidden = decoder.embedding.index_select(0, self._upload(batch.token_ids))
        for layer in decoder.layers.values():
            if command.weight is not None:
                inputs.append(hidden)
            hidden = model.forward(layer, hidden)  # type: ignore[arg-type]
            yield
        if decoder.head is None:
            if command.weight is not None:
                self._kept[command.index] = (model, inputs)
            return 0.0, hidden

        loss, gradient = yield from self._loss(model, hidden, batch, command.weight)
        if gradient is None:
            return loss.item(), None
        _, passed_on = yield from self._backward(model, inputs, gradient)
        return loss.item(), passed_on

    def _loss(
        self,
        model: Differentiable,
        hidden: Tensor,
        batch: train_commands.MicroBatch,
        weight: float | None,
    ) -> Generator[None, None, tuple[Tensor, Tensor | None]]:
        """Logits are made a few rows at a time, and only for rows with a target."""
        norm, head = self._decoder.final_norm, self._decoder.head
        assert norm is not None and head is not None
        counted = np.flatnonzero(batch.targets != train_commands.NO_TARGET)
        pairs = self._upload(np.stack((counted, batch.targets[counted])))
        total = hidden.new_zeros((), dtype=torch.float64)
        gradient = None if weight is None else torch.zeros_like(hidden)
        for rows, targets in pairs.split(loss_rows(self._spec.vocabulary, self._device.type), 1):
            dropout = model.dropout and model.dropout._replace(
                token_noise=model.dropout.token_noise[rows]
            )
            losses, share = replace(model, dropout=dropout).loss(
                norm, head, hidden[rows], targets, weight
            )
            total += losses.sum(dtype=torch.float64)
            if gradient is not None and share is not None:
                gradient.index_copy_(0, rows, share)
            yield
        return total, gradient

    def _backward(self, model: Differentiable, inputs: list[Tensor], gradient: Tensor) -> _Pass:
        for layer in reversed(list(self._decoder.layers.values())):
            gradient = model.backward(layer, inputs.pop(), gradient)  # type: ignore[arg-type]
            yield
        return 0.0, gradient if self._decoder.embedding is None else None

    def _prepare(self, batch: train_commands.MicroBatch) -> Differentiable:
        lengths = np.array(batch.lengths, np.int32)
        starts = np.cumsum([0, *batch.lengths], dtype=np.int32)
        positions = np.arange(starts[-1], dtype=np.int32) - starts[:-1].repeat(lengths)
        return Differentiable(
            *(self._spec, self._decoder.kernels, self._adapter.updates),
            Packing(batch.lengths, self._upload(starts)),
            self._decoder.rotary(self._upload(positions), self._upload(lengths.repeat(lengths))),
            None if batch.noise is None else Dropout(self._dropout, self._upload(batch.noise)),
        )

    def _take(self, carried: np.ndarray | None) -> Tensor:
        assert carried is not None
        return from_bytes(carried, self._dtype).to(self._device)

    def _upload(self, values: np.ndarray) -> Tensor:
        return torch.tensor(values, device=self._device)
