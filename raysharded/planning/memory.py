"""How many bytes a stage needs. Tests hold each figure against what a stage really allocates."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import torch

from raysharded.checkpoint import loader
from raysharded.checkpoint.quantize import Quantization
from raysharded.kernels.fallback import attention, matmul
from raysharded.kernels.interface import BLOCK_TOKENS, FUSED_ROWS, SLAB_BYTES, KernelSet, blocks_for
from raysharded.model.spec import ModelSpec
from raysharded.stage import sampler
from raysharded.stage.graphs import batch_sizes

# Outside PyTorch's allocator an H100 showed 685 MiB for the context and its kernels, and
# 0.27 MiB for each layer of each graph.
_CUDA_CONTEXT_BYTES = 736 * 2**20
_GRAPH_LAYER_BYTES = 340 * 2**10
# cuBLAS takes 32 MiB per stream, and the allocator maps memory in pages of 20 MiB.
_CUDA_LIBRARY_BYTES = 160 * 2**20
# Partial sums of split matmuls and split attention, in a step and again in the graphs' pool.
_SPLIT_BYTES = 64 * 2**20


@dataclass(frozen=True)
class MemoryModel:
    """For stages on one kind of device with one set of kernels."""

    spec: ModelSpec
    quantization: Quantization
    dtype: torch.dtype
    device_kind: str
    kernels: KernelSet
    step_tokens: int
    step_sequences: int
    adapter_ranks: int
    """Adapters times their rank."""

    def weights(self, layers: range) -> int:
        first, last = layers.start == 0, layers.stop == self.spec.layers
        tables = 1 if first and last and self.spec.tied else first + last
        final_norm = last * self.spec.hidden * self.dtype.itemsize
        return len(layers) * self._layer + tables * self._table + final_norm

    def read_per_step(self, layers: range) -> int:
        """Weights that every decode step reads."""
        return len(layers) * self._layer + (layers.stop == self.spec.layers) * self._table

    def step_cost(self, layers: range) -> int:
        """A decode step's time, as the bytes that could be read in it."""
        return self.read_per_step(layers) + len(layers) * self._dequantizing_traffic

    def kv_block(self, layers: range) -> int:
        per_token = 2 * self.spec.kv_heads * self.spec.head_size * self.dtype.itemsize
        return len(layers) * BLOCK_TOKENS * per_token

    def adapters(self, layers: range) -> int:
        return len(layers) * self._adapters_per_layer

    def workspace(self, layers: range) -> int:
        """The most that loading or a step needs for a while. It does not grow with the context."""
        own = self._last_workspace if layers.stop == self.spec.layers else self._inner_workspace
        return own + (self.device_kind == "cuda") * _CUDA_LIBRARY_BYTES

    def runtime(self, layers: range) -> int:
        """What CUDA holds outside PyTorch's allocator."""
        return (self.device_kind == "cuda") * _CUDA_CONTEXT_BYTES + len(layers) * self._graph_layer

    def without_kv(self, layers: range) -> int:
        return (
            self.weights(layers)
            + self.adapters(layers)
            + self.workspace(layers)
            + self.runtime(layers)
        )

    @cached_property
    def activations_per_token(self) -> int:
        spec, size = self.spec, self.dtype.itemsize
        widest = max(2 * spec.linears["qkv"].outputs, 4 * spec.intermediate)
        return size * (6 * spec.hidden + widest) + 8 * spec.hidden + 16 * spec.head_size

    @property
    def triton(self) -> bool:
        return self.kernels == "Triton"

    @cached_property
    def _graph_layer(self) -> int:
        return self.triton * len(batch_sizes(self.step_sequences)) * _GRAPH_LAYER_BYTES

    @cached_property
    def _table(self) -> int:
        return self.spec.vocabulary * self.spec.hidden * self.dtype.itemsize

    @cached_property
    def _layer(self) -> int:
        size = self.dtype.itemsize
        total = 2 * self.spec.hidden * size
        for shape in self.spec.linears.values():
            encoding = self.quantization.encoding_for(shape.inputs)
            dense = shape.outputs * shape.inputs * size
            total += encoding.nbytes(shape.outputs, shape.inputs) if encoding else dense
            total += shape.bias * shape.outputs * size
        return total

    @cached_property
    def _dequantizing_traffic(self) -> int:
        if self.triton or self.quantization.method == "none":
            return 0
        weights = sum(shape.outputs * shape.inputs for shape in self.spec.linears.values())
        # AVX2 decodes a weight about as fast as a core reads a float32. The fallback writes each
        # weight out, scales it in place and reads it again.
        return 4 * weights * (1 if self.kernels == "AVX2" else self.dtype.itemsize)

    @cached_property
    def _adapters_per_layer(self) -> int:
        widths = sum(len(s.parts) * s.inputs + s.outputs for s in self.spec.linears.values())
        return widths * self.adapter_ranks * self.dtype.itemsize

    @cached_property
    def _largest_matrix(self) -> int:
        return max(shape.outputs * shape.inputs for shape in self.spec.linears.values())

    @cached_property
    def _all_fused(self) -> bool:
        return all(
            (encoding := self.quantization.encoding_for(shape.inputs)) is None
            or encoding.tiles_evenly(shape.outputs, shape.inputs)
            for shape in self.spec.linears.values()
        )

    @cached_property
    def _step(self) -> int:
        spec, quantized = self.spec, self.quantization.method != "none"
        tables = 2 * 4 * self.step_sequences * blocks_for(spec.context)
        total = self.step_tokens * self.activations_per_token + tables
        if self.triton:
            slab = quantized * min(self._largest_matrix * self.dtype.itemsize, SLAB_BYTES)
            graphs = self.step_sequences * self.activations_per_token
            if self.step_sequences > FUSED_ROWS or not self._all_fused:
                graphs += slab
            return total + slab + graphs + _SPLIT_BYTES
        keys = spec.context * self.step_sequences
        return total + max(
            quantized * matmul.scratch_bytes(self._largest_matrix, self.device_kind),
            attention.scratch_bytes(
                spec.heads, spec.kv_heads, spec.head_size, self.step_tokens, keys
            ),
        )

    @cached_property
    def _inner_workspace(self) -> int:
        largest = max(self._largest_matrix, self.spec.vocabulary * self.spec.hidden)
        return max(self._step, loader.scratch_bytes(largest))

    @cached_property
    def _last_workspace(self) -> int:
        # Graphs hold two more copies of the logits: in their pool, and in their output buffer.
        logits = self.step_sequences * self.dtype.itemsize * (3 if self.triton else 1)
        per_token_id = logits + sampler.ROWS_AT_ONCE * sampler.BYTES_PER_LOGIT
        return max(self._inner_workspace, self._step + self.spec.vocabulary * per_token_id)
