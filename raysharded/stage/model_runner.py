"""Load a range of layers and run steps through them."""

from __future__ import annotations

import copy
import logging
import time
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor

from raysharded.checkpoint.containers import forget_whole_files
from raysharded.checkpoint.loader import FileWeights, RandomWeights
from raysharded.checkpoint.tensors import TensorFiles
from raysharded.errors import summary
from raysharded.kernels.interface import FUSED_ROWS, GpuTraits, Kernels, blocks_for
from raysharded.kernels.reference import TorchKernels
from raysharded.kernels.x86 import Avx2Kernels
from raysharded.layers.context import PagedContext
from raysharded.layers.linear import Lora
from raysharded.protocol import Logprob, ModelOutput, SamplingMetadata, SchedulerOutput, StepStats
from raysharded.stage import train_commands
from raysharded.stage.config import StageConfig
from raysharded.stage.cuda_graphs import DecodeGraphs, NotCapturableError
from raysharded.stage.device_memory import Gauge
from raysharded.stage.image_encoder import ImageEncoder
from raysharded.stage.inputs import as_bytes, from_bytes, upload
from raysharded.stage.kv_cache import bind_kv_caches
from raysharded.stage.limits import CHEAP_ROWS, Pools
from raysharded.stage.request_table import RequestTable
from raysharded.stage.sampler import ROWS_AT_ONCE, sample, score
from raysharded.stage.state_pool import StatePool
from raysharded.stage.trainer import StageTrainer

if TYPE_CHECKING:
    from raysharded.stage.graph_sampler import GraphSampler

log = logging.getLogger(__name__)

# In a graph each token of a prompt reads its context anew. Past this, launching by hand is faster.
_MOST_REREAD_TOKENS = 2**16


class ModelRunner:
    def __init__(self, config: StageConfig, device: torch.device) -> None:
        self._config, self._device, self._kernels = config, device, _kernels(config, device)
        self.model = copy.deepcopy(config.spec.model)
        self.requests = RequestTable()
        self._states = StatePool([], 0, device, config.dtype)
        self._pools: Pools | None = None
        self._graphs: DecodeGraphs | None = None
        self._sampler: GraphSampler | None = None
        self._graphs_take_adapters = True
        self._trainer: StageTrainer | None = None
        self._encoder: ImageEncoder | None = None
        self._memory = Gauge(device)

    def load(self, files: TensorFiles | None) -> Iterator[None]:
        """Without files the weights are random."""
        config = self._config
        where = (config.spec, config.storage, self._device, config.dtype)
        loader = RandomWeights(*where) if files is None else FileWeights(files, *where)
        if vision := config.vision:
            tower = vision.loaded(config.spec, self._device, config.dtype)
            self._encoder = ImageEncoder(tower, self._device)
        yield from self.model.load(config.layers, loader)
        forget_whole_files()
        self._ngram_embeddings = self.model.ngram_embeddings()
        for embedding in self._ngram_embeddings:
            embedding.reserve(config.limits.step_tokens)
        self.resize_pool(config.limits.pools)
        if self._device.type == "cuda" and any(config.limits.pools):
            # Compiling, and any lack of memory, should come before traffic. The matmul has a
            # variant for each of these row counts.
            most = self._config.limits.step_tokens
            for tokens in (most, *(rows for rows in (FUSED_ROWS, 64, 32, 16, 8) if rows < most)):
                self._warm_up(tokens)
            if config.limits.whole_images:
                self._warm_up(most, bidirectional=True)
        yield

    def resize_pool(self, pools: Pools) -> None:
        """What the pools held is lost."""
        config, self._graphs, self._pools = self._config, None, None
        self.requests = RequestTable()
        recurrent = self.model.recurrent_layers()
        # The old states go first, since both may not fit.
        self._states = StatePool(recurrent, 0, self._device, config.dtype)
        bind_kv_caches(self.model, pools, self._device, config.dtype, config.kv_int8)
        self._states = StatePool(recurrent, pools.states, self._device, config.dtype)
        self._capture()
        self._pools = pools

    def reset(self) -> None:
        """Forget all requests, end any training, and give the pools their planned size back."""
        self.requests = RequestTable()
        self.train(train_commands.End(), None)
        if self._pools != self._config.limits.pools:
            self.resize_pool(self._config.limits.pools)

    def train(
        self, command: train_commands.TrainCommand, carried: np.ndarray | None
    ) -> tuple[object, object]:
        """The answer, and what a neighbour is to get as `carried`."""
        if not isinstance(command, train_commands.Begin | train_commands.End):
            assert self._trainer is not None
            return self._trainer.execute(command, carried)
        self._trainer = None
        self._release_cached_memory()
        if isinstance(command, train_commands.Begin):
            self._trainer = StageTrainer(
                command, self.model, self._config, self._kernels, self._device
            )
        return None, None

    def set_adapter(self, adapter: int, loras: Mapping[str, Lora]) -> None:
        """Without any `loras` the adapter is removed."""
        self._graphs = None  # They hold the addresses of the updates.
        self._release_cached_memory()
        self.model.set_adapter(adapter, loras)
        self._release_cached_memory()
        self._capture()

    @torch.inference_mode()
    def run(self, step: SchedulerOutput) -> SchedulerOutput | ModelOutput:
        """The step for the next stage or, from the last, its result."""
        began = time.perf_counter()
        self.requests.update(step)
        self._states.update(step, self._kernels)
        output = self._compute(step)
        output.stats = (*step.stats, StepStats(time.perf_counter() - began, self._memory.read()))
        return output

    def _compute(self, step: SchedulerOutput) -> SchedulerOutput | ModelOutput:
        config = self._config
        if not len(step.token_ids):
            if self._device.type == "cuda":
                torch.cuda.synchronize(self._device)  # Raises if the device has failed.
            return ModelOutput([], {}) if config.is_last else replace(step)

        for embedding in self._ngram_embeddings:
            token_ids, preceding = torch.tensor(step.token_ids), torch.tensor(step.preceding)
            embedding.prefetch(token_ids, step.spans[1].tolist(), preceding)
        if self._graphs and self._fits_a_graph(step):
            if self._sampler:
                self._sampler.prepare(sampling := _by_token(step))
                return self._sampler.collect(self._graphs.replay(step), sampling)
            output = self._graphs.replay(step)
        else:
            hidden = None
            if step.hidden is not None and not config.is_first:
                hidden = from_bytes(step.hidden, config.dtype).to(self._device)
            window, recurrent = config.limits.window, config.limits.pools.states > 0
            ctx = upload(step, window, self._kernels, self._device, recurrent=recurrent)
            if self._encoder and step.images:
                ctx.images = self._encoder.embed(step.images)
            if self.model.runs_requests_apart:
                ctx.sequences = self.requests.sequences(step)
            output = self.model(config.layers, hidden, ctx)
            if config.is_last:
                return self._finish(step, output, ctx)
        return replace(step, hidden=as_bytes(output), images=[])

    def _fits_a_graph(self, step: SchedulerOutput) -> bool:
        """Short prompts do, such as what is left of one after its cached prefix."""
        (starts, lengths, _), rows = step.spans, len(step.token_ids)
        return (
            rows <= self._config.limits.step_sequences
            and (rows <= CHEAP_ROWS or (lengths - 1) @ (starts + lengths) <= _MOST_REREAD_TOKENS)
            and (step.adapters is None or self._graphs_take_adapters)
            and not (step.logits_for or step.scores or step.images)
            and step.grid_positions is None
            and step.last_visible is None
        )

    def _finish(self, step: SchedulerOutput, hidden: Tensor, ctx: PagedContext) -> ModelOutput:
        lengths = step.spans[1].tolist()
        ends = np.cumsum(lengths).tolist()

        def logits(rows: Tensor | slice) -> Tensor:
            return self.model.logits(hidden[rows], ctx.select(rows))

        def pieces(sequence: int) -> Iterator[Tensor]:
            stop = ends[sequence]
            for first in range(stop - lengths[sequence], stop, ROWS_AT_ONCE):
                yield logits(slice(first, min(first + ROWS_AT_ONCE, stop)))

        result = ModelOutput([], {})
        if step.sampling:
            rows = torch.tensor(step.sampled_rows(), device=self._device)
            result.tokens, result.logprobs = sample(logits(rows), step.sampling)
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
        if not (config := self._config).graphs:
            return

        def forward(ctx: PagedContext, hidden: Tensor) -> Tensor:
            hidden = self.model(config.layers, None if config.is_first else hidden, ctx)
            if not self._sampler:
                return hidden
            logits = self.model.logits(hidden, ctx)
            self._sampler.launch(logits, ctx.positions)
            return logits

        spec, rows = config.spec, config.limits.step_sequences
        if config.is_last:
            from raysharded.stage.graph_sampler import GraphSampler

            self._sampler = GraphSampler(rows, self._device)
        self._graphs_take_adapters = not self.model.experts_adapted
        width = spec.vocab_size if config.is_last else spec.cuts[config.layers.stop]
        try:
            self._graphs = DecodeGraphs(
                forward,
                self._kernels,
                config.limits,
                hidden=self._zeros(rows, config.input_width),
                output=self._zeros(rows, width),
                adapted=self._graphs_take_adapters,
            )
        except NotCapturableError as error:
            log.warning("CUDA graphs are off, since a layer waits for the GPU: %s", summary(error))
        self._release_cached_memory()

    def _zeros(self, *shape: int) -> Tensor:
        return torch.zeros(shape, dtype=self._config.dtype, device=self._device)

    def _release_cached_memory(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.empty_cache()

    def _warm_up(self, tokens: int, bidirectional: bool = False) -> None:
        limits, config = self._config.limits, self._config
        sequences = min(limits.step_sequences, max(tokens // 2, 1))
        if limits.pools.states:  # Each needs a row of its own.
            sequences = 1
        lengths = np.full(sequences, min(tokens // sequences, limits.context), np.int32)
        tokens, blocks = int(lengths.sum()), np.zeros(blocks_for(lengths).sum(), np.int32)
        step = SchedulerOutput(
            token_ids=np.zeros(tokens, np.int32),
            spans=np.stack((np.zeros_like(lengths), lengths, lengths)),
            blocks=blocks if limits.pools.full else None,
            window_blocks=blocks if limits.pools.window else None,
            rows=list(range(sequences)),
            preceding=np.zeros((sequences, limits.lookbehind), np.int32),
            sampling=[SamplingMetadata(i, 0, temperature=1.0, top_p=0.5) for i in range(sequences)],
            hidden=np.zeros((tokens, config.input_width * config.dtype.itemsize), np.uint8),
        )
        if bidirectional:
            step.last_visible = (lengths - 1).repeat(lengths)
        self.run(step)
        self.requests = RequestTable()


def _by_token(step: SchedulerOutput) -> list[SamplingMetadata]:
    """In a CUDA graph, each token is a sequence of its own."""
    if len(step.token_ids) == step.spans.shape[1]:
        return step.sampling
    pairs = zip(step.sampling, step.sampled_rows(), strict=True)
    return [each._replace(sequence=row, back=0) for each, row in pairs]


def _kernels(config: StageConfig, device: torch.device) -> Kernels:
    if config.kernels != "Triton":
        return Avx2Kernels() if config.kernels == "AVX2" else TorchKernels()
    from raysharded.kernels.cuda import TritonKernels

    return TritonKernels(device, GpuTraits.of(device), config.slab_bytes)
