"""Load a range of layers and run steps through them."""

from __future__ import annotations

import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from raysharded.checkpoint.containers import forget_whole_files
from raysharded.checkpoint.loader import FileWeights, RandomWeights
from raysharded.checkpoint.storage import Storage
from raysharded.checkpoint.tensors import TensorFiles
from raysharded.kernels.interface import (
    BLOCK_TOKENS,
    FUSED_ROWS,
    Cache,
    GpuTraits,
    Int8Cache,
    Kernels,
    KernelSet,
    PreRope,
    blocks_for,
)
from raysharded.kernels.reference import TorchKernels
from raysharded.kernels.x86 import Avx2Kernels
from raysharded.models.decoder import Decoder, Inputs
from raysharded.models.linear import Lora
from raysharded.models.spec import ModelSpec
from raysharded.protocol import Logprob, ModelOutput, SamplingMetadata, SchedulerOutput, StepStats
from raysharded.stage import train_commands
from raysharded.stage.cuda_graphs import DecodeGraphs
from raysharded.stage.device_memory import Gauge
from raysharded.stage.inputs import as_bytes, from_bytes, upload
from raysharded.stage.sampler import ROWS_AT_ONCE, sample, score
from raysharded.stage.trainer import StageTrainer

if TYPE_CHECKING:
    from raysharded.stage.graph_sampler import GraphSampler

# In a graph each token of a prompt reads its context anew. Past this, launching by hand is faster.
_MOST_REREAD_TOKENS = 2**16
CHEAP_ROWS = 16
"""Up to this many cost a step little more than one does, so guesses may fill them."""


@dataclass(frozen=True)
class Limits:
    """What the plan made room for. The scheduler keeps every step within them."""

    context: int
    kv_blocks: int
    """0 for a model that only trains."""
    step_tokens: int
    step_sequences: int


@dataclass(frozen=True)
class StageConfig:
    spec: ModelSpec
    storage: Storage
    dtype: torch.dtype
    limits: Limits
    layers: range
    kernels: KernelSet
    graphs: bool
    slab_bytes: int
    """The most of one matrix that the Triton kernels may hold dequantized."""
    kv_int8: bool = False

    @property
    def load_parts(self) -> int:
        """How often `ModelRunner.load` yields: after each layer, and once when it is ready."""
        return len(self.layers) + 1


class ModelRunner:
    def __init__(self, config: StageConfig, device: torch.device) -> None:
        self._config, self._device = config, device
        self.decoder = Decoder(config.spec, _kernels(config, device), device)
        self._is_last = config.layers.stop == config.spec.layers
        self._caches: list[Cache] = []
        self._pool_blocks: int | None = None
        self._graphs: DecodeGraphs | None = None
        self._sampler: GraphSampler | None = None
        self._graphs_take_adapters = True
        self._trainer: StageTrainer | None = None
        self._memory = Gauge(device)

    def load(self, files: TensorFiles | None) -> Iterator[None]:
        """Without files the weights are random."""
        config, spec = self._config, self._config.spec
        where = (config.storage, self._device, config.dtype)
        weights = RandomWeights(spec, *where) if files is None else FileWeights(files, *where)
        yield from self.decoder.load(config.layers, weights)
        forget_whole_files()
        self.resize_pool(config.limits.kv_blocks)
        if self._device.type == "cuda" and config.limits.kv_blocks:
            # Compiling, and any lack of memory, should come before traffic. The matmul has a
            # variant for each of these row counts.
            most = self._config.limits.step_tokens
            for tokens in (most, *(rows for rows in (FUSED_ROWS, 64, 32, 16, 8) if rows < most)):
                self._warm_up(tokens)
        yield

    def resize_pool(self, blocks: int) -> None:
        """What the pool held is lost."""
        spec, self._graphs, self._caches = self._config.spec, None, []
        self._pool_blocks = None
        self._release_cached_memory()
        shape = (len(self._config.layers), 2, spec.kv_heads, blocks * BLOCK_TOKENS)
        if self._config.kv_int8:
            self._caches = self._int8_caches(shape)
        else:
            self._caches = list(self._empty(*shape, spec.head_dim))
        self._capture()
        self._pool_blocks = blocks

    def _int8_caches(self, shape: tuple[int, ...]) -> list[Cache]:
        config, size = self._config, self._config.spec.head_dim
        codes = torch.empty(*shape, size, dtype=torch.int8, device=self._device)
        scales = codes.new_empty(shape, dtype=torch.float32)
        if not config.spec.has_uneven_keys:
            return list(map(Int8Cache, codes, scales))
        angles = codes.new_empty(shape[-1], size, dtype=PreRope.angle_dtype(config.dtype))
        pre_ropes = [PreRope(*channels, angles) for channels in self.decoder.key_channels()]
        return list(map(Int8Cache, codes, scales, pre_ropes))

    def reset(self) -> None:
        """End any training, and give the KV pool its planned size back."""
        self.train(train_commands.End(), None)
        if self._pool_blocks != self._config.limits.kv_blocks:
            self.resize_pool(self._config.limits.kv_blocks)

    def train(
        self, command: train_commands.TrainCommand, carried: np.ndarray | None
    ) -> tuple[object, object]:
        """The answer, and what a neighbour is to get as `carried`."""
        if not isinstance(command, train_commands.Begin | train_commands.End):
            assert self._trainer is not None
            return self._trainer.execute(command, carried)
        self._trainer, config = None, self._config
        self._release_cached_memory()
        if isinstance(command, train_commands.Begin):
            self._trainer = StageTrainer(
                command, self.decoder, config.spec, self._device, config.dtype
            )
        return None, None

    def set_adapter(self, adapter: int, loras: Mapping[str, Lora]) -> None:
        """Without any `loras` the adapter is removed."""
        self._graphs = None  # They hold the addresses of the updates.
        self._release_cached_memory()
        self.decoder.set_adapter(adapter, loras)
        self._release_cached_memory()
        self._capture()

    @torch.inference_mode()
    def run(self, step: SchedulerOutput) -> SchedulerOutput | ModelOutput:
        """The step for the next stage or, from the last, its result."""
        began = time.perf_counter()
        output = self._compute(step)
        output.stats = (*step.stats, StepStats(time.perf_counter() - began, self._memory.read()))
        return output

    def _compute(self, step: SchedulerOutput) -> SchedulerOutput | ModelOutput:
        if not len(step.token_ids):
            if self._device.type == "cuda":
                torch.cuda.synchronize(self._device)  # Raises if the device has failed.
            return ModelOutput([], {}) if self._is_last else replace(step)

        if self._graphs and self._fits_a_graph(step):
            rows = step.token_by_token()
            if self._sampler:
                self._sampler.prepare(rows.sampling)
                return self._sampler.collect(self._graphs.replay(rows), rows.sampling)
            output = self._graphs.replay(rows)
        else:
            hidden = None
            if step.hidden is not None:
                hidden = from_bytes(step.hidden, self._config.dtype).to(self._device)
            inputs = upload(step, self._device)
            output = self.decoder(hidden, inputs, self._caches)
            if self._is_last:
                return self._finish(step, output, inputs.adapters)
        return replace(step, hidden=as_bytes(output))

    def _fits_a_graph(self, step: SchedulerOutput) -> bool:
        """Short prompts do, such as what is left of one after its cached prefix."""
        (starts, lengths, _), rows = step.spans, len(step.token_ids)
        return (
            rows <= self._config.limits.step_sequences
            and (rows <= CHEAP_ROWS or (lengths - 1) @ (starts + lengths) <= _MOST_REREAD_TOKENS)
            and (step.adapters is None or self._graphs_take_adapters)
            and not (step.logits_for or step.scores)
        )

    def _finish(
        self, step: SchedulerOutput, hidden: Tensor, adapters: Tensor | None
    ) -> ModelOutput:
        lengths = step.spans[1].tolist()
        ends = np.cumsum(lengths).tolist()

        def logits(rows: list[int] | slice) -> Tensor:
            return self.decoder.logits(hidden[rows], None if adapters is None else adapters[rows])

        def pieces(sequence: int) -> Iterator[Tensor]:
            stop = ends[sequence]
            for first in range(stop - lengths[sequence], stop, ROWS_AT_ONCE):
                yield logits(slice(first, min(first + ROWS_AT_ONCE, stop)))

        result = ModelOutput([], {})
        if step.sampling:
            result.tokens, result.logprobs = sample(logits(step.sampled_rows()), step.sampling)
        for sequence in step.logits_for:
            result.logits.append(
                np.concatenate([x.float().cpu().numpy() for x in pieces(sequence)])
            )
        for sequence, targets, alternatives in step.scores:
            scores: list[Logprob] = []
            for piece in pieces(sequence):
                wanted = targets[len(scores) : len(scores) + len(piece)]
                scores += score(piece, wanted, [alternatives] * len(piece))
            result.scores.append(scores)
        return result

    @torch.inference_mode()
    def _capture(self) -> None:
        if not self._config.graphs:
            return
        spec, limits = self._config.spec, self._config.limits

        def forward(inputs: Inputs, hidden: Tensor) -> Tensor:
            hidden = self.decoder(hidden, inputs, self._caches)
            if not self._sampler:
                return hidden
            logits = self.decoder.logits(hidden, inputs.adapters)
            self._sampler.launch(logits, inputs.positions)
            return logits

        rows = limits.step_sequences
        if self._is_last:
            from raysharded.stage.graph_sampler import GraphSampler

            self._sampler = GraphSampler(rows, self._device)
        self._graphs_take_adapters = not self.decoder.experts_adapted
        self._graphs = DecodeGraphs(
            forward,
            hidden=self._empty(rows, spec.hidden).zero_(),
            output=self._empty(rows, spec.vocabulary if self._is_last else spec.hidden),
            blocks_per_sequence=blocks_for(limits.context),
            adapted=self._graphs_take_adapters,
        )
        self._release_cached_memory()

    def _empty(self, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=self._config.dtype, device=self._device)

    def _release_cached_memory(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.empty_cache()

    def _warm_up(self, tokens: int) -> None:
        limits, config = self._config.limits, self._config
        sequences = min(limits.step_sequences, max(tokens // 2, 1))
        lengths = np.full(sequences, min(tokens // sequences, limits.context))
        tokens = int(lengths.sum())
        step = SchedulerOutput(
            token_ids=np.zeros(tokens, np.int32),
            spans=np.stack((np.zeros_like(lengths), lengths, lengths)),
            blocks=np.zeros(sum(map(blocks_for, lengths)), np.int32),
            sampling=[
                SamplingMetadata(row, 0, temperature=1.0, top_p=0.5) for row in range(sequences)
            ],
            hidden=np.zeros((tokens, config.spec.hidden * config.dtype.itemsize), np.uint8),
        )
        self.run(step)


def _kernels(config: StageConfig, device: torch.device) -> Kernels:
    if config.kernels != "Triton":
        return Avx2Kernels() if config.kernels == "AVX2" else TorchKernels()
    from raysharded.kernels.cuda import TritonKernels

    return TritonKernels(device, GpuTraits.of(device), config.slab_bytes)
