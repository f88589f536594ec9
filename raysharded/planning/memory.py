"""How many bytes a stage needs. Tests hold each figure against what a stage really allocates."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from raysharded.checkpoint import loader
from raysharded.kernels.interface import BLOCK_TOKENS, FUSED_ROWS, KernelSet, PreRope, blocks_for
from raysharded.kernels.reference import attention, matmul
from raysharded.planning.footprint import Footprint, PerLayer
from raysharded.stage import sampler
from raysharded.stage.cuda_graphs import batch_sizes

# Outside PyTorch's allocator an H100 showed 680 MiB for the context and its kernels. Graphs added
# 66 MiB, and about 30 KiB for each layer of each; adapters and experts add launches to a layer.
_CUDA_CONTEXT_BYTES = 720 * 2**20
_GRAPH_BYTES = 48 * 2**20
_GRAPH_LAYER_BYTES = 128 * 2**10
# cuBLAS takes 32 MiB per stream, and the allocator maps memory in pages of 20 MiB.
_CUDA_LIBRARY_BYTES = 160 * 2**20
# Partial sums of split matmuls and split attention, in a step and again in the graphs' pool.
_SPLIT_BYTES = 32 * 2**20


@dataclass(frozen=True)
class PlanBudget:
    """What a plan spends memory on besides weights and context."""

    step_tokens: int
    step_sequences: int
    slab_bytes: int
    spare_adapters: int
    spare_rank: int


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

    def step_cost(self, layers: range) -> int:
        """A decode step's time, as the bytes that could be read in it."""
        # AVX2 decodes a weight about as fast as a core reads a float32. The fallback writes each
        # weight out, scales it in place and reads it again.
        per_weight = {"Triton": 0, "AVX2": 4, "PyTorch": 4 * self._size}[self.kernels]
        footprint = self.footprint
        return footprint.read_per_step(layers) + per_weight * footprint.unpacked_per_step(layers)

    def kv_block(self, layers: range) -> int:
        spec = self.footprint.spec
        head = spec.head_dim + 4 if self.kv_int8 else spec.head_dim * self._size
        per_token = len(layers) * 2 * spec.kv_heads * head
        if self.kv_int8 and spec.has_uneven_keys:
            per_token += spec.head_dim * PreRope.angle_dtype(self.footprint.dtype).itemsize
        return BLOCK_TOKENS * per_token

    def adapters(self, layers: range) -> int:
        ranks = self.plan_budget.spare_adapters * self.plan_budget.spare_rank
        given = sum(adapter(layers) for adapter in self.given_adapters)
        return given + ranks * self.footprint.adapter_per_rank(layers)

    def workspace(self, layers: range) -> int:
        """The most that loading or a step needs for a while. It does not grow with the context."""
        last = layers.stop == self.footprint.spec.layers
        own = self._last_workspace if last else self._inner_workspace
        return own + (self.device_kind == "cuda") * _CUDA_LIBRARY_BYTES

    def runtime(self, layers: range) -> int:
        """What CUDA holds outside PyTorch's allocator."""
        graphs = _GRAPH_BYTES + len(layers) * self._graph_count * _GRAPH_LAYER_BYTES
        return (self.device_kind == "cuda") * _CUDA_CONTEXT_BYTES + self.graphs * graphs

    def without_kv(self, layers: range) -> int:
        return (
            self.footprint.weights(layers)
            + self.adapters(layers)
            + self.workspace(layers)
            + self.runtime(layers)
        )

    @property
    def _size(self) -> int:
        return self.footprint.dtype.itemsize

    @cached_property
    def _graph_count(self) -> int:
        return len(batch_sizes(self.plan_budget.step_sequences))

    @cached_property
    def _step(self) -> int:
        footprint, spec = self.footprint, self.footprint.spec
        tokens, sequences = self.plan_budget.step_tokens, self.plan_budget.step_sequences
        per_token = activations_per_token(footprint)
        total = tokens * per_token + 2 * 4 * sequences * blocks_for(spec.longest_context)
        if self.kernels == "Triton":
            slab = min(footprint.largest_packed * self._size, self.plan_budget.slab_bytes)
            graphs = sequences * per_token
            if sequences > FUSED_ROWS or not footprint.all_fused:
                graphs += slab
            return total + slab + self.graphs * graphs + _SPLIT_BYTES
        return total + max(
            matmul.scratch_bytes(footprint.largest_packed, self.device_kind),
            attention.scratch_bytes(
                spec.heads, spec.kv_heads, spec.head_dim, tokens, spec.longest_context * sequences
            ),
        )

    @cached_property
    def _inner_workspace(self) -> int:
        return max(self._step, loader.scratch_bytes(self.footprint.largest_matrix))

    @cached_property
    def _last_workspace(self) -> int:
        # Graphs hold two more copies of the logits: in their pool, and in their output buffer.
        logits = self.plan_budget.step_sequences * self._size * (3 if self.graphs else 1)
        per_token_id = logits + sampler.ROWS_AT_ONCE * sampler.BYTES_PER_LOGIT
        return max(
            self._inner_workspace, self._step + self.footprint.spec.vocabulary * per_token_id
        )


def activations_per_token(footprint: Footprint) -> int:
    spec, size, mixture = footprint.spec, footprint.dtype.itemsize, footprint.spec.mixture
    per_width = 5 if footprint.has_copies else 4
    widest = 2 * spec.layer_specs[0].qkv.outputs
    if mixture is None or len(mixture.layers) < spec.layers:
        widest = max(widest, per_width * spec.intermediate)
    routing = 0
    if mixture is not None:
        widest = max(widest, mixture.chosen * (3 * spec.hidden + per_width * mixture.intermediate))
        routing = 12 * mixture.experts + 64 * mixture.chosen
    return size * (6 * spec.hidden + widest) + 8 * spec.hidden + 16 * spec.head_dim + routing
