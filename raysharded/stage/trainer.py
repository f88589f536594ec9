"""A stage's part in a training run."""

from __future__ import annotations

import math
import time
from collections.abc import Generator, Iterator
from itertools import accumulate, count, pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from raysharded.errors import InputError
from raysharded.kernels.interface import Kernels, Packing
from raysharded.layers.context import SequenceSlice
from raysharded.layers.linear import Lora
from raysharded.layers.lora import Dropout, TrainableAdapter
from raysharded.layers.training_context import TrainingContext
from raysharded.models.interface import StageModel
from raysharded.protocol import StepStats
from raysharded.stage import train_commands as commands
from raysharded.stage.config import StageConfig
from raysharded.stage.device import available_host_memory
from raysharded.stage.device_memory import Gauge
from raysharded.stage.inputs import as_bytes, from_bytes
from raysharded.stage.layer_pass import EagerPass, LayerPass
from raysharded.stage.pinned import host_memory
from raysharded.stage.training_graphs import PassGraphs, padded
from raysharded.stage.training_loss import Loss
from raysharded.stage.transfer import to_device
from raysharded.terminal import format_bytes

# Launches run ahead of a GPU by less than this, so a longer turn need not wait for it.
_LOOSE_SECONDS = 0.5

_Pass = Generator[None, None, tuple[Tensor | None, Tensor | None]]
"""Yields where it may be broken off. Gives the log-probabilities, and what goes to a neighbour."""


class _InFlight(NamedTuple):
    layers: LayerPass
    tokens: int
    """Without padding."""
    slot: int
    """Which graphs and which host memory are its own."""


class StageTrainer:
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
        self._room = room = begin.room
        width = max(config.spec.cuts.values())
        self._graphs = [
            PassGraphs(room.graph_tokens, width, device, config.dtype)
            for _ in range(room.in_flight * bool(room.graph_tokens))
        ]
        self._on_host = None
        if room.host_tokens:
            shape = (room.in_flight, len(self._segments), room.host_tokens * width)
            self._on_host = _for_inputs(shape, config.dtype, device)
        self._in_flight: dict[int, _InFlight] = {}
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
                self._adapter.step(count, lr, weight_decay, factor, self._kernels)
            case commands.Discard():
                self.abandon()
                self._adapter.clear_gradients()
        return None, None

    def abandon(self) -> None:
        """Forget the passes under way. One that is broken off refers to this trainer, and would
        keep all its memory until a garbage collection."""
        for graphs in self._graphs if self._pass or self._in_flight else ():
            graphs.forget()
        self._pass, self._in_flight = None, {}

    def _work(
        self, work: commands.Work, carried: np.ndarray | None
    ) -> tuple[commands.Progress, object]:
        began = time.perf_counter()
        if isinstance(work.start, commands.Forward):
            self._pass = self._forward(work.start, carried)
        elif isinstance(work.start, commands.Backward):
            own = self._in_flight.pop(work.start.index)
            self._pass = self._backward(own, self._take(carried, own))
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
        own = self._start(command)
        hidden = None if self._config.is_first else self._take(carried, own)
        for segment in range(len(self._segments)):
            hidden = own.layers.forward(segment, hidden)
            yield
        assert hidden is not None
        if not self._config.is_last:
            if command.weight is not None:
                self._in_flight[command.index] = own
            return None, hidden[: own.tokens]

        logprobs, gradient = yield from Loss(self._model, own.layers.ctx, hidden, command).run()
        if gradient is None:
            return logprobs, None
        backward = self._backward(own, gradient)
        del hidden, gradient
        return logprobs, (yield from backward)[1]

    def _backward(self, own: _InFlight, gradient: Tensor | None) -> _Pass:
        for segment in reversed(range(len(self._segments))):
            assert gradient is not None
            gradient = own.layers.backward(segment, gradient)
            yield
        return None, None if gradient is None else gradient[: own.tokens]

    def _start(self, command: commands.Forward) -> _InFlight:
        room, taken = self._room, {own.slot for own in self._in_flight.values()}
        slot = next(slot for slot in count() if slot not in taken)
        for_graphs = padded(command.batch, room.graph_tokens)
        batch, trains = for_graphs or command.batch, command.weight is not None
        tokens, indices = len(batch.token_ids), to_device(_indices(batch), self._device)

        def eager(ctx: TrainingContext, kept_rows: int, on_host: Tensor | None = None) -> EagerPass:
            if command.reference:
                ctx.updates = self._adapter.reference_updates
            kept_layers = kept_rows // tokens if trains else None
            return EagerPass(self._model, self._segments, ctx, kept_layers, on_host)

        def to_capture(own: Tensor) -> EagerPass:
            return eager(self._context(batch, own, captured=True), room.graph_kept_rows)

        layers = None
        if for_graphs:
            kind = (tokens, len(batch.lengths), trains, command.reference, batch.noise is None)
            layers = self._graphs[slot].find(kind, tokens, indices, to_capture)
        if layers is None:
            on_host = None if self._on_host is None else self._on_host[slot]
            layers = eager(self._context(batch, indices, captured=False), room.kept_rows, on_host)
        return _InFlight(layers, len(command.batch.token_ids), slot)

    def _context(
        self, batch: commands.MicroBatch, indices: Tensor, captured: bool
    ) -> TrainingContext:
        """A graph replays for other examples, so it gets only a bound on their lengths."""
        tokens, examples = len(batch.token_ids), len(batch.lengths)
        token_ids, positions, lengths, noise, starts = indices.split([*[tokens] * 4, examples + 1])
        bounds = pairwise(accumulate(batch.lengths, initial=0))
        return TrainingContext(
            kernels=self._kernels,
            token_ids=token_ids,
            positions=positions,
            rotary_lengths=lengths,
            sequences=[] if captured else [SequenceSlice(slice(*own), None) for own in bounds],
            packing=Packing([tokens] * examples if captured else batch.lengths, starts),
            updates=self._adapter.updates,
            dropout=None if batch.noise is None else Dropout(self._dropout, noise),
            anchor=torch.empty(0, device=self._device, requires_grad=True),
        )

    def _take(self, carried: np.ndarray | None, own: _InFlight) -> Tensor:
        assert carried is not None
        values = from_bytes(carried, self._wire_dtype).to(self._device, self._config.dtype)
        padding = len(own.layers.ctx.token_ids) - own.tokens
        return pad(values, (0, 0, 0, padding)) if padding else values


def _for_inputs(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Host memory. A server's plan may be days old, and other programs may have taken that."""
    size = math.prod(shape) * dtype.itemsize
    if size > (available := available_host_memory()):
        cause = f"only {format_bytes(available)} is available. Free the rest"
    else:
        try:
            return host_memory(size, device).view(dtype).view(shape)
        except OSError as error:
            cause = f"that much cannot be pinned ({error}). Raise `ulimit -l`"
    raise InputError(
        f"A stage needs {format_bytes(size)} of host memory for its layers' inputs, but {cause}, "
        "or lower --cutoff-len."
    )


def _indices(batch: commands.MicroBatch) -> np.ndarray:
    """All that `_context` reads, for one copy to the device."""
    lengths, starts = np.array(batch.lengths), np.cumsum([0, *batch.lengths])
    positions = np.arange(starts[-1]) - starts[:-1].repeat(lengths)
    noise = np.zeros_like(positions) if batch.noise is None else batch.noise
    parts = (batch.token_ids, positions, lengths.repeat(lengths), noise, starts)
    return np.concatenate(parts, dtype=np.int32)
