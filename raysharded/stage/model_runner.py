"""Load a range of layers, and launch steps on them."""

from __future__ import annotations

import copy
import logging
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import cast

import numpy as np
import torch
from torch import Tensor

from raysharded.checkpoint.containers import forget_whole_files
from raysharded.checkpoint.loader import weight_loader
from raysharded.checkpoint.tensors import TensorFiles
from raysharded.errors import InputError, summary
from raysharded.kernels.interface import WARM_UP_ROWS, GpuTraits, Kernels
from raysharded.kernels.reference import TorchKernels
from raysharded.kernels.x86 import Avx2Kernels
from raysharded.layers.context import PagedContext
from raysharded.layers.linear import lora_ranks
from raysharded.layers.packed_loras import PackedLoras
from raysharded.models.decoder import Decoder
from raysharded.models.interface import StageModel
from raysharded.models.mtp import MtpModel
from raysharded.protocol import POLICY, NewRequest, SamplingParams, SchedulerOutput, StageInput
from raysharded.stage import train_commands
from raysharded.stage.block_tables import BlockTables
from raysharded.stage.config import StageConfig
from raysharded.stage.cuda_graphs import CudaGraphs, NotCapturableError, Staged
from raysharded.stage.device_memory import Gauge
from raysharded.stage.image_encoder import ImageEncoder
from raysharded.stage.input_batch import InputBatch
from raysharded.stage.inputs import as_bytes, upload
from raysharded.stage.kv_cache import bind_kv_caches
from raysharded.stage.limits import Pools
from raysharded.stage.lora_slots import LoraSlots
from raysharded.stage.model_head import ModelHead
from raysharded.stage.offload import OffloadedWeights
from raysharded.stage.proposers.draft_loop import bind_draft_cache
from raysharded.stage.proposers.draft_model import DraftModelProposer
from raysharded.stage.proposers.interface import Proposer
from raysharded.stage.proposers.mtp import MtpProposer
from raysharded.stage.proposers.ngram import NgramProposer
from raysharded.stage.proposers.weights import load_drafter
from raysharded.stage.request_table import RequestTable, RunningRequest
from raysharded.stage.sampler import Sampler
from raysharded.stage.state_pool import StatePool
from raysharded.stage.trainer import StageTrainer
from raysharded.stage.transfer import to_device, to_host

log = logging.getLogger(__name__)


class ModelRunner:
    """A `StepQueue` drives its steps, in inference mode."""

    def __init__(self, config: StageConfig, device: torch.device) -> None:
        self.config, self.device, self._kernels = config, device, _kernels(config, device)
        self.model = copy.deepcopy(config.spec.model)
        self.requests = RequestTable(config.limits.lookbehind)
        self.head: ModelHead | None = None
        """On the last stage of a model that serves."""
        self.memory = Gauge(device)
        self.offloaded: OffloadedWeights | None = None
        self._states = StatePool([], 0, device, config.dtype)
        self._planned_sizes = config.limits.pools, config.offload.slots if config.offload else 0
        self._sizes: tuple[Pools, int] | None = None
        self._graphs: CudaGraphs | None = None
        self._prepared: tuple[InputBatch, Staged | None] | None = None
        self._next_positions = np.zeros(config.limits.rows, np.int32)
        """By row: where its next step starts, unless drafts are accepted."""
        self._trainer: StageTrainer | None = None
        self._encoder: ImageEncoder | None = None
        self._drafter: StageModel | None = None

    @property
    def takes_unread_tokens(self) -> bool:
        """Whether a step can take its tokens from this stage's own sampler, on the device."""
        return self.config.is_first and self.config.is_last and not self.config.limits.lookbehind

    def load(self, files: TensorFiles | None) -> Iterator[None]:
        """Without files the weights are random."""
        config, places = self.config, None
        if config.offload:
            self.offloaded = OffloadedWeights(config.offload, config, self.device, self._kernels)
            places = self.offloaded.places
        loader = weight_loader(
            files,
            config.spec,
            config.storage,
            self.device,
            config.dtype,
            places,
            config.maps_tables,
        )
        if vision := config.vision:
            tower = vision.loaded(config.spec, self.device, config.dtype)
            self._encoder = ImageEncoder(tower, self.device)
        if config.drafter and config.drafter.is_mtp and not config.is_first:
            cast(Decoder, self.model).embed_tokens.load(loader)  # First, for a head that is tied.
        yield from self.model.load(config.layers, loader)
        self._drafter = self._load_drafter()
        forget_whole_files()
        self._slots = LoraSlots(self.model, config, self.device)
        self._ngram_embeddings = self.model.ngram_embeddings()
        for embedding in self._ngram_embeddings:
            embedding.reserve(config.limits.step_tokens)
        limits = config.limits
        self._tables = BlockTables(limits, self.device)
        if config.is_last and any(limits.pools):
            fused = config.kernels == "Triton"
            sampler = Sampler(limits.rows, config.spec.vocab_size, self.device, fused)
            self.head = ModelHead(self.model, sampler, proposer=None)
        self.resize_pool(*self._planned_sizes)
        if self.device.type == "cuda" and any(limits.pools):
            self._warm_up()
        yield

    def resize_pool(self, pools: Pools, expert_slots: int) -> None:
        """What the pools held is lost. They may not grow past the plan's, and neither may the
        cache of experts."""
        config, self._graphs, self._prepared, self._sizes = self.config, None, None, None
        if self.offloaded:
            self.offloaded.resize(self.model, expert_slots)
        self.requests = RequestTable(config.limits.lookbehind)
        recurrent = self.model.recurrent_layers()
        # The old states go first, since both may not fit.
        self._states = StatePool(recurrent, 0, self.device, config.dtype)
        bind_kv_caches(self.model, pools, self.device, config.dtype, config.kv_int8)
        self._states = StatePool(recurrent, pools.states, self.device, config.dtype)
        self._capture()
        if self.head:
            self.head.proposer = None  # Its graphs hold the addresses of the old cache.
            self.head.proposer = self._make_proposer(pools, self.head.sampler)
        self._sizes = pools, expert_slots

    def reset(self) -> None:
        """Forget all requests, end any training, and give the pools their planned size back."""
        self.requests = RequestTable(self.config.limits.lookbehind)
        self.train(train_commands.End(), None)
        if self._sizes != self._planned_sizes:
            self.resize_pool(*self._planned_sizes)

    def probe(self) -> None:
        """Raises if the device has failed."""
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    def train(
        self, command: train_commands.TrainCommand, carried: np.ndarray | None
    ) -> tuple[object, object]:
        """The answer, and what a neighbour is to get as `carried`."""
        if isinstance(command, train_commands.Publish):
            self._publish_policy(command.ranks)
            return None, None
        if not isinstance(command, train_commands.Begin | train_commands.End):
            assert self._trainer is not None
            return self._trainer.execute(command, carried)
        if self._trainer:
            self._trainer.abandon()
        self._trainer = None
        self.set_adapter(POLICY, None)
        self._release_cached_memory()
        if isinstance(command, train_commands.Begin):
            self._trainer = StageTrainer(
                command, self.model, self.config, self._kernels, self.device
            )
        return None, None

    def set_adapter(self, adapter: int, loras: PackedLoras | None) -> None:
        """None removes it."""
        fits, self._prepared = self._slots.fits(adapter, loras), None
        self._slots.set(adapter, loras)
        if not fits:
            self.probe()  # Earlier steps may still run in the old graphs.
            self._graphs = None
            self._release_cached_memory()
            self._capture()

    def update(self, step: SchedulerOutput) -> list[RunningRequest]:
        """Apply a step's changes, which needs none of its inputs. Returns its requests."""
        requests = self.requests.update(step)
        self._tables.update(step.new_blocks)
        self._states.update(step)
        for request in step.new:
            if self.head and request.sampling:
                self.head.sampler.add(request)
        return requests

    def prepare(self, step: SchedulerOutput, requests: list[RunningRequest]) -> None:
        """While a step of decodes waits for its input, stage it as if no drafts were in play."""
        if self._graphs and 0 < step.num_decodes == len(requests):
            ones = np.ones(len(requests), np.int32)
            starts = np.minimum(self._next_positions[step.spans[0]], step.spans[1])
            spans = np.stack((starts, ones, 0 * ones))
            batch = InputBatch(step, requests, StageInput(ones, spans))
            self._prepared = batch, self._stage(batch)

    def batch_of(
        self, step: SchedulerOutput, requests: list[RunningRequest], given: StageInput
    ) -> InputBatch:
        batch = self._prepared[0] if self._prepared else None
        if batch and batch.step is step and batch.input.spans.tobytes() == given.spans.tobytes():
            batch.input = given
            return batch
        self._prepared = None
        return InputBatch(step, requests, given)

    def forward(self, batch: InputBatch) -> tuple[Tensor, PagedContext]:
        """Launch the layers. The context may have more tokens than the batch, as padding."""
        self._tables.flush()
        if self.offloaded:
            self.offloaded.cache.synchronize()
        self._states.accept_drafts(batch, self._kernels)
        self._prefetch(batch)
        prepared, self._prepared = self._prepared, None
        if self._graphs and (inputs := prepared[1] if prepared else self._stage(batch)):
            self._graphs.upload(inputs, batch)
            self._gather_unread_tokens(batch, ctx := inputs.graph.ctx)
            hidden = self._graphs.replay(inputs.graph, batch.num_tokens)
        else:
            hidden, ctx = self._launch_by_hand(batch)
        self._next_positions[batch.rows] = batch.starts + batch.lengths - batch.num_drafts
        return hidden, ctx

    def pass_on(self, batch: InputBatch, hidden: Tensor) -> Callable[[], StageInput]:
        """Call the result when the device has finished."""
        given, copied = batch.input, to_host(hidden)
        return lambda: StageInput(given.token_ids, given.spans, given.preceding, as_bytes(copied))

    def _publish_policy(self, ranks: dict[str, int]) -> None:
        """Only the first time may the graphs have to be captured again."""
        assert self._trainer is not None
        if not self._slots.index(POLICY):
            linears = self.config.spec.linears(self.config.layers)
            own = {x.lora_names[0]: rank for x, rank in lora_ranks(linears, ranks).items()}
            if not own:
                return
            self.set_adapter(POLICY, PackedLoras(own, np.empty(0, np.uint8)))
            self._slots.clear(POLICY)  # Parts without a target, or of a lower rank, stay so.
        self._slots.overwrite(POLICY, self._trainer.loras())

    def _stage(self, batch: InputBatch) -> Staged | None:
        graph = graphs.find(batch) if (graphs := self._graphs) else None
        return graphs.stage(graph, batch, self._slots.index) if graphs and graph else None

    def _load_drafter(self) -> StageModel | None:
        if not (drafter := self.config.drafter):
            return None
        try:
            return load_drafter(drafter, self.model, self.device, self.config.dtype)
        except InputError as error:
            if not drafter.is_mtp:
                raise
            log.warning("The MTP layer cannot be used, so drafts come from n-grams. %s", error)
            return None

    @torch.inference_mode()
    def _make_proposer(self, pools: Pools, sampler: Sampler) -> Proposer:
        config, drafter = self.config, self._drafter
        if drafter is None:
            return NgramProposer(config)
        config = replace(config, limits=replace(config.limits, pools=pools))
        bind_draft_cache(drafter, config, self.device)
        shared = (config, self._kernels, self._tables, sampler)
        if isinstance(drafter, MtpModel):
            return MtpProposer(drafter, self.model, *shared)
        return DraftModelProposer(drafter, *shared)

    def _prefetch(self, batch: InputBatch) -> None:
        for embedding in self._ngram_embeddings:
            token_ids, preceding = map(torch.tensor, (batch.token_ids, batch.input.preceding))
            embedding.prefetch(token_ids, batch.lengths.tolist(), preceding)

    def _launch_by_hand(self, batch: InputBatch) -> tuple[Tensor, PagedContext]:
        config, hidden = self.config, None
        if batch.input.hidden is not None:
            received = to_device(batch.input.hidden, self.device)
            hidden = received.view(config.wire_dtype or config.dtype).to(config.dtype)
        recurrent = config.limits.pools.states > 0
        ctx = upload(batch, self._tables, self._kernels, self._slots.index, recurrent)
        self._gather_unread_tokens(batch, ctx)
        if self._encoder and batch.step.images:
            ctx.images = self._encoder.embed(batch.step.images)
        if self.model.runs_requests_apart:
            ctx.sequences = self.requests.sequences(batch.rows, batch.input.spans)
        return self.model(config.layers, hidden, ctx), ctx

    def _gather_unread_tokens(self, batch: InputBatch, ctx: PagedContext) -> None:
        if count := batch.num_unread:
            assert self.head is not None and ctx.rows is not None
            newest = self.head.sampler.last_tokens
            torch.index_select(newest, 0, ctx.rows[:count], out=ctx.token_ids[:count])
        for place, drafts in batch.unread_drafts:
            ctx.token_ids[place] = drafts.on_device

    @torch.inference_mode()
    def _capture(self) -> None:
        if not ((config := self.config).graphs and any(config.limits.pools)):
            return

        tokens = max(config.limits.step_sequences, config.limits.graph_tokens)
        try:
            with self._slots.capturing():
                self._graphs = CudaGraphs(
                    partial(self.model, config.layers),
                    self._kernels,
                    config.limits,
                    self._tables,
                    hidden=None if config.is_first else self._zeros(tokens, config.input_width),
                    output=self._zeros(tokens, config.spec.cuts[config.layers.stop]),
                    with_adapters=self._slots.graphed,
                )
        except NotCapturableError as error:
            log.warning("CUDA graphs are off, since a layer waits for the GPU: %s", summary(error))
        self._release_cached_memory()

    def _zeros(self, *shape: int) -> Tensor:
        return torch.zeros(shape, dtype=self.config.dtype, device=self.device)

    def _release_cached_memory(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.empty_cache()

    @torch.inference_mode()
    def _warm_up(self) -> None:
        """Compiling, and any lack of memory, should come before traffic."""
        limits = self.config.limits
        # The head is outside the graphs, and has variants for a row or two as well.
        sizes = {min(rows, limits.step_tokens) for rows in (1, 2, *WARM_UP_ROWS)}
        for tokens in sorted({*sizes, limits.step_tokens}, reverse=True):
            self._run_dummy_step(tokens)
        if self.config.adapters.spare_expert_rank:
            with self._slots.capturing():
                for tokens in {*sizes, limits.step_tokens}:
                    self._run_dummy_step(tokens, adapter=1)
        if limits.whole_images:
            self._run_dummy_step(limits.step_tokens, bidirectional=True)
        if limits.max_drafts:
            self._states.warm_up(self._kernels)
        if self.head:
            self.head.sampler.warm_up(self.config.dtype)
        if self.offloaded:
            self.offloaded.cache.tables.counts.zero_()
        self.probe()
        self.requests = RequestTable(limits.lookbehind)

    def _run_dummy_step(self, tokens: int, bidirectional: bool = False, adapter: int = 0) -> None:
        """With as many sequences as may be. All their block tables point at block 0."""
        config, limits = self.config, self.config.limits
        count = min(limits.step_sequences, limits.rows, tokens)
        lengths = np.ones(count, np.int32)
        prompts = min(-(-(tokens - count + 1) // limits.context), count)
        lengths[-prompts:] = min((tokens - count + prompts) // prompts, limits.context)
        sampling = SamplingParams(temperature=1.0, top_p=0.5)
        step = SchedulerOutput(
            spans=np.stack((np.arange(count), np.zeros(count), lengths)).astype(np.int32),
            sampled=list(range(count)),
            new=[
                NewRequest(row, np.zeros(length, np.int32), length, adapter, sampling)
                for row, length in enumerate(lengths.tolist())
            ],
        )
        if bidirectional:
            step.last_visible = (lengths - 1).repeat(lengths)
        requests = self.update(step)
        batch = InputBatch(step, requests, self.requests.take_tokens(step, requests))
        if not config.is_first:
            width = config.input_width * config.dtype.itemsize
            batch.input.hidden = np.zeros((batch.num_tokens, width), np.uint8)
        self._prefetch(batch)
        hidden, ctx = self._launch_by_hand(batch)
        if head := self.head:
            head.sample(batch, ctx, hidden, head.logits(batch, ctx, hidden), masks={})
            if isinstance(head.proposer, DraftModelProposer):
                head.proposer.fill(batch)
        else:
            self.pass_on(batch, hidden)


def _kernels(config: StageConfig, device: torch.device) -> Kernels:
    if config.kernels != "Triton":
        return Avx2Kernels() if config.kernels == "AVX2" else TorchKernels()
    from raysharded.kernels.cuda import TritonKernels

    return TritonKernels(device, GpuTraits.of(device), config.slab_bytes)
