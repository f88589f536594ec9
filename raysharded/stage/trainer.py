"""A stage's part in a training run."""

from __future__ import annotations

import time
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from raysharded.kernels.interface import Kernels, Packing
from raysharded.layers.context import SequenceSlice
from raysharded.layers.linear import Lora
from raysharded.layers.lora import Dropout, TrainableAdapter
from raysharded.layers.training_context import TrainingContext
from raysharded.models.interface import StageModel
from raysharded.protocol import StepStats
from raysharded.stage import train_commands as commands
from raysharded.stage.config import StageConfig
from raysharded.stage.device_memory import Gauge
from raysharded.stage.inputs import as_bytes, from_bytes

_LOGITS_AT_ONCE = {"cuda": 2**26, "cpu": 2**23}
# Launches run ahead of a GPU by less than this, so a longer turn need not wait for it.
_LOOSE_SECONDS = 0.5

_Pass = Generator[None, None, tuple[Tensor | None, Tensor | None]]
"""Yields where it may be broken off. Gives the log-probabilities, and what goes to a neighbour."""
_HeadPass = Generator[None, None, tuple[Tensor, Tensor | None]]


def loss_rows(vocab_size: int, device_kind: str) -> int:
    """How many tokens' logits exist at once."""
    return max(_LOGITS_AT_ONCE[device_kind] // vocab_size // 32, 1) * 32


@contextmanager
def _recording() -> Iterator[None]:
    # On a thread of its own, the backward pass would take another cuBLAS workspace.
    with torch.enable_grad(), torch.autograd.set_multithreading_enabled(False):
        yield


class StageTrainer:
    """With activation checkpointing: a forward pass keeps only each layer's input."""

    def __init__(
        self,
        begin: commands.Begin,
        model: StageModel,
        config: StageConfig,
        kernels: Kernels,
        device: torch.device,
    ) -> None:
        self._model, self._config, self._kernels, self._device = model, config, kernels, device
        self._wire_dtype = config.wire_dtype or config.dtype
        self._segments = config.spec.segments(config.layers)
        self._dropout, self._memory = begin.dropout, Gauge(device)
        linears = config.spec.linears(config.layers)
        self._adapter = TrainableAdapter(
            linears, begin.targets, device, config.dtype, begin.keeps_reference
        )
        self._kept: dict[int, tuple[TrainingContext, list[Tensor | None]]] = {}
        self._pass: _Pass | None = None

    def loras(self) -> Iterator[tuple[str, Lora]]:
        return self._adapter.loras()

    def execute(
        self, command: commands.TrainCommand, carried: np.ndarray | None
    ) -> tuple[object, object]:
        """The answer, and what a neighbour is to get as `carried`."""
        match command:
            case commands.Work():
                return self._work(command, carried)
            case commands.Measure():
                return self._adapter.squared_norm(), None
            case commands.Read(kind, names):
                return self._adapter.read(kind, names), None
            case commands.Write(kind, matrices):
                self._adapter.write(kind, matrices)
            case commands.Optimize(count, lr, weight_decay, factor):
                self._adapter.step(count, lr, weight_decay, factor)
            case commands.Discard():
                self._pass, self._kept = None, {}
                self._adapter.clear_gradients()
        return None, None

    def _work(
        self, work: commands.Work, carried: np.ndarray | None
    ) -> tuple[commands.Progress, object]:
        began = time.perf_counter()
        if isinstance(work.start, commands.Forward):
            self._pass = self._forward(work.start, carried)
        elif isinstance(work.start, commands.Backward):
            self._pass = self._backward(*self._kept.pop(work.start.index), self._take(carried))
        assert self._pass is not None
        logprobs, passed_on = None, None
        try:
            while True:
                next(self._pass)
                if self._device.type == "cuda" and work.seconds < _LOOSE_SECONDS:
                    torch.cuda.synchronize(self._device)
                if time.perf_counter() - began >= work.seconds:
                    break
        except StopIteration as end:
            self._pass, (found, tensor) = None, end.value
            logprobs = None if found is None else found.cpu().numpy()
            passed_on = None if tensor is None else as_bytes(tensor.to(self._wire_dtype))
        stats = StepStats(time.perf_counter() - began, self._memory.read())
        return commands.Progress(self._pass is None, logprobs, stats), passed_on

    def _forward(self, command: commands.Forward, carried: np.ndarray | None) -> _Pass:
        ctx, inputs = self._context(command.batch), []
        if command.reference:
            ctx.updates = self._adapter.reference_updates
        hidden = None if self._config.is_first else self._take(carried)
        for layers in self._segments:
            if command.weight is not None:
                inputs.append(hidden)
            with torch.no_grad():
                hidden = self._model(layers, hidden, ctx)
            yield
        assert hidden is not None
        if not self._config.is_last:
            if command.weight is not None:
                self._kept[command.index] = (ctx, inputs)
            return None, hidden

        logprobs, gradient = yield from self._loss(ctx, hidden, command)
        if gradient is None:
            return logprobs, None
        _, passed_on = yield from self._backward(ctx, inputs, gradient)
        return logprobs, passed_on

    def _loss(self, ctx: TrainingContext, hidden: Tensor, command: commands.Forward) -> _HeadPass:
        """Cross-entropy knows its tokens' weights beforehand. Other losses take a pass for them."""
        batch, weight = command.batch, command.weight
        counted = np.flatnonzero(batch.targets != commands.NO_TARGET)
        pairs = self._upload(np.stack((counted, batch.targets[counted])))
        head = partial(self._head, ctx, hidden, pairs, batch.temperature)
        if weight is None:
            return (yield from head(None))
        if command.loss is None:
            return (yield from head(torch.full((len(counted),), weight, device=self._device)))
        logprobs, _ = yield from head(None)
        with _recording():
            leaf = logprobs.to("cpu", torch.float64).requires_grad_()
            [slopes] = torch.autograd.grad(command.loss(leaf), leaf)
        return (yield from head((-weight * slopes).to(self._device, torch.float32)))

    def _head(
        self,
        ctx: TrainingContext,
        hidden: Tensor,
        pairs: Tensor,
        temperature: float,
        weights: Tensor | None,
    ) -> _HeadPass:
        """Logits are made a few rows at a time, and only for the `pairs` of a row and a target."""
        found = hidden.new_empty(pairs.shape[1], dtype=torch.float32)
        gradient = None if weights is None else torch.zeros_like(hidden)
        at_once = loss_rows(self._config.spec.vocab_size, self._device.type)
        for start in range(0, len(found), at_once):
            rows, targets = pairs[:, own := slice(start, start + at_once)]
            with _recording():
                logits = self._model.logits(x := hidden[rows].requires_grad_(), ctx.select(rows))
                logits = logits if temperature == 1 else logits / temperature
                logprobs, targets = logits.detach().log_softmax(1, torch.float32), targets[:, None]
                found[own, None] = chosen = logprobs.gather(1, targets)
                if gradient is not None and weights is not None:
                    errors = logprobs.exp_().scatter_(1, targets, chosen.expm1_())
                    errors = errors.mul_(weights[own, None]).to(logits.dtype)
                    gradient.index_copy_(0, rows, torch.autograd.grad(logits, x, errors)[0])
            logits = logprobs = errors = x
            yield
        return found, gradient

    def _backward(
        self, ctx: TrainingContext, inputs: list[Tensor | None], gradient: Tensor | None
    ) -> _Pass:
        for layers in reversed(self._segments):
            gradient = self._recompute(layers, inputs.pop(), ctx, gradient)
            yield
        return None, gradient

    def _recompute(
        self, layers: range, hidden: Tensor | None, ctx: TrainingContext, gradient: Tensor | None
    ) -> Tensor | None:
        """The gradient of the layers' input. Layer 0 has none."""
        with _recording():
            leaves = [] if hidden is None else [hidden := hidden.detach().requires_grad_()]
            output = self._model(layers, hidden, replace(ctx, recomputing=len(layers) == 1))
            return torch.autograd.grad(output, [*leaves, ctx.anchor], gradient, allow_unused=True)[
                0
            ]

    def _context(self, batch: commands.MicroBatch) -> TrainingContext:
        lengths = np.array(batch.lengths, np.int32)
        starts = np.cumsum([0, *batch.lengths], dtype=np.int32)
        positions = np.arange(starts[-1], dtype=np.int32) - starts[:-1].repeat(lengths)
        noise = None if batch.noise is None else self._upload(batch.noise)
        return TrainingContext(
            kernels=self._kernels,
            token_ids=self._upload(batch.token_ids),
            positions=self._upload(positions),
            rotary_lengths=self._upload(lengths.repeat(lengths)),
            sequences=[SequenceSlice(slice(*bounds), None) for bounds in pairwise(starts.tolist())],
            packing=Packing(batch.lengths, self._upload(starts)),
            updates=self._adapter.updates,
            dropout=None if noise is None else Dropout(self._dropout, noise),
            anchor=torch.empty(0, device=self._device, requires_grad=True),
        )

    def _take(self, carried: np.ndarray | None) -> Tensor:
        assert carried is not None
        return from_bytes(carried, self._wire_dtype).to(self._device, self._config.dtype)

    def _upload(self, values: np.ndarray) -> Tensor:
        return torch.tensor(values, device=self._device)
