"""How many bytes a stage needs. Tests hold each figure against what a stage really allocates."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property

from raysharded.checkpoint import loader
from raysharded.checkpoint.vision import Vision
from raysharded.kernels.interface import FUSED_ROWS, KernelSet, blocks_for
from raysharded.kernels.reference import attention, matmul
from raysharded.layers.moe import LOOPED_TOKENS
from raysharded.layers.weights import LinearSpec
from raysharded.models.interface import MAX_SCORES, MAX_SLICE
from raysharded.models.spec import ModelSpec
from raysharded.planning.caches import SNAPSHOTS, CacheMemory
from raysharded.planning.drafts import DraftFootprint
from raysharded.planning.footprint import Footprint, PerLayer
from raysharded.stage import sampler
from raysharded.stage.config import AdapterRoom
from raysharded.stage.cuda_graphs import batch_sizes, prompt_sizes
from raysharded.stage.image_encoder import KEPT_IMAGES
from raysharded.stage.limits import DRAFTED_SEQUENCES, Limits

# Outside PyTorch's allocator an H100 showed 680 MiB for the context and its kernels. Graphs added
# 66 MiB, and about 30 KiB for each layer of each; adapters and experts add launches to a layer.
_CUDA_CONTEXT_BYTES = 720 * 2**20
_GRAPH_BYTES = 48 * 2**20
_GRAPH_LAYER_BYTES = 128 * 2**10
# cuBLAS takes 32 MiB per stream, and the allocator maps memory in pages of 20 MiB.
_CUDA_LIBRARY_BYTES = 160 * 2**20
# Partial sums of split matmuls and split attention, in a step and again in the graphs' pool.
_SPLIT_BYTES = 32 * 2**20
# See `LowRank.table`.
_SLOT_ENTRY_BYTES = 16


@dataclass(frozen=True)
class PlanBudget:
    """What a plan spends memory on besides weights and context."""

    step_tokens: int
    step_sequences: int
    slab_bytes: int
    spare_adapters: int
    spare_rank: int
    spare_expert_rank: int = 0
    graph_tokens: int = 0


@dataclass(frozen=True)
class MemoryModel:
    """For stages on one kind of device with one set of kernels."""

    footprint: Footprint
    given_adapters: list[PerLayer]
    device_kind: str
    kernels: KernelSet
    graphs: bool
    plan_budget: PlanBudget
    kv_int8: bool = False
    vision: Vision | None = None
    stages: int = 1
    draft: DraftFootprint | None = None
    cores: int = 1
    maps_tables: bool = False

    @cached_property
    def pool_costs(self) -> CacheMemory:
        draft_block = self.draft.block_bytes(self.kv_int8) if self.draft else 0
        return CacheMemory(self.footprint.spec, self.footprint.dtype, self.kv_int8, draft_block)

    def on_host(self, layers: range) -> int:
        """Tables outside the device's budget, in host memory or mapped from disk."""
        return self.footprint.on_host(layers) * (self.device_kind == "cuda" or self.maps_tables)

    def weights(self, layers: range) -> int:
        return self.footprint.weights(layers) - self.on_host(layers)

    def adapters(self, layers: range) -> int:
        budget, footprint = self.plan_budget, self.footprint
        spare = budget.spare_rank * footprint.adapter_per_rank(layers)
        spare += budget.spare_expert_rank * footprint.expert_adapter_per_rank(layers)
        given = sum(adapter(layers) for adapter in self.given_adapters)
        return given + budget.spare_adapters * spare

    def adapter_room(self, layers: range) -> AdapterRoom:
        budget = self.plan_budget
        ranks = (budget.spare_rank, budget.spare_expert_rank) if budget.spare_adapters else (0, 0)
        return AdapterRoom(self._slots, self.adapters(layers), *ranks)

    def workspace(self, layers: range, context: int) -> int:
        """The most that loading or a step needs for a while. With the paged cache, it does not
        grow with the context."""
        last = layers.stop == self.footprint.spec.num_layers
        own = self._last_workspace if last else self._inner_workspace
        scratch, tokens = self.footprint.spec.scratch, self.plan_budget.step_tokens
        own += scratch.per_stage + scratch.per_key * context
        own += scratch.per_score * min(min(tokens, MAX_SLICE) * context, max(MAX_SCORES, context))
        own += _SLOT_ENTRY_BYTES * self._slots * self.footprint.lora_targets(layers)
        return own + (self.device_kind == "cuda") * _CUDA_LIBRARY_BYTES

    def tables(self, layers: range, context: int, limits: Limits | None = None) -> int:
        """Block tables and, on the last stage, the sampler's. Without `limits`, an upper bound."""
        spec = self.footprint.spec
        rows = self.plan_budget.step_sequences * self.stages + SNAPSHOTS
        pools = 2 if spec.window else 1
        if limits:
            rows = limits.rows * any(limits.pools)
            pools = bool(limits.pools.full) + bool(limits.pools.window)
        own = 4 * pools * rows * blocks_for(context)
        if rows and layers.stop == spec.num_layers:
            own += sampler.table_bytes(rows, spec.vocab_size, self.kernels == "Triton")
        return own

    def runtime(self, layers: range) -> int:
        """What CUDA holds outside PyTorch's allocator."""
        graphs = _GRAPH_BYTES + len(layers) * self._graph_count * _GRAPH_LAYER_BYTES
        return (self.device_kind == "cuda") * _CUDA_CONTEXT_BYTES + self.graphs * graphs

    def tower_weights(self, layers: range) -> int:
        return 0 if layers.start else self._tower[0]

    def tower_workspace(self, layers: range) -> int:
        return 0 if layers.start else self._tower[1]

    def draft_weights(self, layers: range) -> int:
        is_last = layers.stop == self.footprint.spec.num_layers
        return self.draft.weights(layers) if self.draft and is_last else 0

    def draft_workspace(self, layers: range, context: int) -> int:
        """What a drafter's steps take beyond the target's workspace. They follow the target's,
        whose hidden states and logits are then still held."""
        spec, budget = self.footprint.spec, self.plan_budget
        if not self.draft or layers.stop < spec.num_layers:
            return 0
        own, its_layers = self._draft_memory, self.draft.drafter.layers
        hidden = budget.step_tokens * spec.cuts[spec.num_layers] * self._size
        held = 2 * hidden + budget.step_sequences * spec.vocab_size * self._size
        # Hidden states that wait for an MTP layer, and the cache's spare block.
        kept = self.draft.drafter.is_mtp * hidden + self.draft.block_bytes(self.kv_int8)
        passing = max(own.workspace(its_layers, context) + held, self._packing_the_head)
        graphs = 2 * DRAFTED_SEQUENCES * activations_per_token(own.footprint) + _SPLIT_BYTES
        graphs += DRAFTED_SEQUENCES * spec.vocab_size * (self._size + 4)
        graphs += len(its_layers) * len(batch_sizes(DRAFTED_SEQUENCES)) * _GRAPH_LAYER_BYTES
        return max(passing - self.workspace(layers, context), 0) + kept + self.graphs * graphs

    def without_kv(self, layers: range, context: int) -> int:
        return (
            self.weights(layers)
            + self.adapters(layers)
            + self.workspace(layers, context)
            + self.tables(layers, context)
            + self.runtime(layers)
            + self.tower_weights(layers)
            + self.tower_workspace(layers)
            + self.draft_weights(layers)
            + self.draft_workspace(layers, context)
        )

    @property
    def _size(self) -> int:
        return self.footprint.dtype.itemsize

    @property
    def _slots(self) -> int:
        return len(self.given_adapters) + self.plan_budget.spare_adapters

    @cached_property
    def _draft_memory(self) -> MemoryModel:
        assert self.draft is not None
        return replace(self, footprint=self.draft.own, draft=None)

    @property
    def _packing_the_head(self) -> int:
        spec = self.footprint.spec
        return loader.scratch_bytes(spec.vocab_size * spec.hidden_size)

    @cached_property
    def _tower(self) -> tuple[int, int]:
        """Its weights, and its workspace for the largest image, with the embeddings it keeps."""
        if self.vision is None:
            return 0, 0
        tower, tokens, dtype = self.vision.tower, self.vision.max_tokens, self.footprint.dtype
        sizes = [(math.prod(x.shape), (x.dtype or dtype).itemsize) for x in tower.tensors()]
        rows = KEPT_IMAGES * tokens + 2 * self.plan_budget.step_tokens
        embeddings = rows * self.footprint.spec.hidden_size * self._size
        threads = self.cores if self.device_kind == "cpu" else 0
        running = tower.scratch_bytes(tokens, self._size, threads) + embeddings
        loading = loader.scratch_bytes(max(sizes)[0])
        return sum(count * size for count, size in sizes), max(running, loading)

    @cached_property
    def _graph_count(self) -> int:
        budget = self.plan_budget
        sizes = len(batch_sizes(budget.step_sequences)) + len(prompt_sizes(budget.graph_tokens))
        return sizes * (2 if self._slots else 1)

    @cached_property
    def _step(self) -> int:
        footprint, spec = self.footprint, self.footprint.spec
        tokens, sequences = self.plan_budget.step_tokens, self.plan_budget.step_sequences
        per_token = activations_per_token(footprint)
        if spec.model.runs_requests_apart:  # One slice of one request at a time.
            kept = 4 * tokens * max(spec.cuts.values()) * self._size
            total = min(tokens, MAX_SLICE) * per_token + kept
        else:
            total = step_activations(footprint, tokens)
        if self.kernels == "Triton":
            slab = min(footprint.largest_packed * self._size, self.plan_budget.slab_bytes)
            graphed = max(sequences, self.plan_budget.graph_tokens)
            graphs = graphed * per_token
            if graphed > FUSED_ROWS or not footprint.all_fused:
                graphs += slab
            return total + slab + self.graphs * graphs + _SPLIT_BYTES
        keys = spec.longest_context * sequences
        tiles = (
            attention.scratch_bytes(c.num_heads, c.num_kv_heads, c.head_dim, tokens, keys)
            for c in spec.paged_caches
        )
        # A router may compute its logits from a float32 copy of its weight.
        router = max(x.num_experts for x in footprint.linears) * spec.hidden_size * 4
        return total + max(
            matmul.scratch_bytes(footprint.largest_packed, self.device_kind), router, *tiles
        )

    @cached_property
    def _inner_workspace(self) -> int:
        return max(self._step, loader.scratch_bytes(self.footprint.largest_matrix))

    @cached_property
    def _last_workspace(self) -> int:
        vocab_size, sequences = self.footprint.spec.vocab_size, self.plan_budget.step_sequences
        # A step's logits may be made before those of the step before it are freed.
        logits = 2 * sequences * vocab_size * self._size
        sampling = sampler.scratch_bytes(sequences, vocab_size, self.kernels == "Triton")
        return max(self._inner_workspace, self._step + logits + sampling)


def expert_width(linear: LinearSpec, spec: ModelSpec) -> int:
    """Between an expert's two linears, from either of them."""
    return linear.parts[0] if linear.inputs == spec.hidden_size else linear.inputs


def activations_per_token(footprint: Footprint) -> int:
    return sum(_activations(footprint)[:2])


def step_activations(footprint: Footprint, tokens: int) -> int:
    """Less for each token in a long step, where our mixtures slice what runs one by one or
    with adapters."""
    around, widest, grouped = _activations(footprint)
    if not footprint.fuses_experts:
        return tokens * (around + widest)
    return tokens * around + max(min(tokens, LOOPED_TOKENS) * widest, tokens * min(grouped, widest))


def _activations(footprint: Footprint) -> tuple[int, int, int]:
    """A token's bytes throughout a layer; in its widest part; and there with grouped experts."""
    spec, size = footprint.spec, footprint.dtype.itemsize
    hidden = max(spec.hidden_size, *spec.cuts.values())
    per_width, dense, looped, grouped, routing = 5 if footprint.has_copies else 4, 0, 0, 0, 0
    for linear in footprint.linears:
        if linear.num_experts:
            width = expert_width(linear, spec)
            looped = max(looped, linear.top_k * (3 * hidden + per_width * width))
            grouped = max(grouped, linear.top_k * (hidden + width))
            routing = max(routing, 12 * linear.num_experts + 64 * linear.top_k)
        elif spec.lm_head not in linear.names:
            dense = max(dense, 2 * linear.outputs, per_width * linear.inputs)
    head_dim = max((cache.head_dim for cache in spec.paged_caches), default=0)
    around = (6 * size + 8) * hidden + 16 * head_dim + routing + spec.scratch.per_token
    # A shared expert runs while the routed ones' outputs are held.
    return around, size * max(dense, looped), size * (dense + grouped)
