"""How many bytes a stage needs to train."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import torch

from raysharded.kernels.interface import KernelSet
from raysharded.kernels.reference.training import WINDOW_TILE
from raysharded.layers.autograd import SLICED_ROWS
from raysharded.layers.caches import Paged
from raysharded.layers.linear import linears_of
from raysharded.layers.lora import Target, bytes_per_value, count_values
from raysharded.layers.mlp import GatedMLP, GeluMLP
from raysharded.layers.weights import LinearSpec
from raysharded.planning.footprint import Footprint, PerLayer
from raysharded.planning.hosts import has_cpu_stage
from raysharded.planning.placement import PAGE_TABLE_RATIO
from raysharded.planning.training_experts import expert_bytes
from raysharded.stage.device import DeviceInfo
from raysharded.stage.training_loss import loss_rows

_MICRO_BATCH_TOKENS = {"cuda": (4096, 2048, 1024, 512), "cpu": (1024, 512)}
# Partly filled pages, since tensors of many sizes come and go.
_ALLOCATOR_SLACK = {"cuda": 192 * 2**20, "cpu": 2**16}


@dataclass(frozen=True)
class Needs:
    targets: dict[str, Target]
    dropout: bool
    longest: int
    """Tokens in the longest example."""
    most_tokens: int
    """That a micro-batch could have."""
    counted_share: float = 1.0
    """Of the tokens, that count in the loss."""
    paired: bool = False
    """Whether two examples must share a micro-batch. `longest` is then that of a pair."""
    keeps_reference: bool = False
    """Whether the stages hold a frozen copy of the adapter."""
    rollouts: int = 0
    """How many completions a step draws from the engine. Each may be of the longest length."""
    inputs_on_host: bool = False
    """Whether GPU stages keep their layers' inputs in host memory. The planner decides that."""

    @property
    def described(self) -> str:
        return f"{'pairs' if self.paired else 'examples'} of {self.longest} tokens"

    def micro_batch_sizes(self, device_kind: str) -> list[int]:
        """In tokens, from fast to frugal."""
        sizes = (min(size, self.most_tokens) for size in _MICRO_BATCH_TOKENS[device_kind])
        return sorted({self.longest, *(max(size, self.longest) for size in sizes)}, reverse=True)


class _PerToken(NamedTuple):
    """A token's bytes in one layer."""

    kept: int
    """From its forward pass to its backward pass."""
    peak: int
    """During either, with those."""


class TrainingMemory:
    """Beyond a stage's workspace, which has the matmul's scratch. Tests hold it to the truth."""

    def __init__(self, footprint: Footprint, needs: Needs, stages: int, device_kind: str) -> None:
        self._footprint, self._needs, self._stages = footprint, needs, stages
        self._spec, self._size, self._kind = footprint.spec, footprint.dtype.itemsize, device_kind

        def state(linear: LinearSpec) -> int:
            values = count_values(linear, needs.targets)
            own = values * bytes_per_value(footprint.dtype) + 4 * linear.inputs
            return values and own + needs.keeps_reference * (
                values * self._size + 4 * linear.inputs
            )

        self._state = PerLayer.of_linears(spec := footprint.spec, state)
        self._hidden = max(spec.hidden_size, *spec.cuts.values())
        self._head_dim = max((cache.head_dim for cache in spec.paged_caches), default=0)
        self._longest_segment = max(map(len, spec.segments(range(spec.num_layers))))
        self._per_token = cache(self._of_largest_layer)
        self._rank = max(target.rank for target in needs.targets.values())
        blocks = (x for x in spec.model.modules() if isinstance(x, GatedMLP | GeluMLP))
        self._sliced = {linear.spec for block in blocks for linear in linears_of(block)}
        self._on_host = needs.inputs_on_host and device_kind == "cuda"

    def in_flight(self, stage: int) -> int:
        """One forward, one backward: a micro-batch for each stage from this one to the end."""
        return self._stages - stage

    def of_stage(self, stage: int, layers: range, kernels: KernelSet, tokens: int) -> int:
        """If every layer is recomputed."""
        spec, passing = self._spec, self._passing(kernels, tokens)
        if layers.stop == spec.num_layers:
            rows = min(loss_rows(spec.vocab_size, self._kind), tokens)
            logits = rows * (spec.vocab_size * (8 + self._size) + 32 * spec.hidden_size)
            passing = max(passing, logits + 3 * tokens * spec.hidden_size * self._size)
        waiting = self.in_flight(stage) * self._inputs(layers, tokens)
        waiting += self.on_host(stage, layers, tokens) // PAGE_TABLE_RATIO
        return self._state(layers) + waiting + passing + _ALLOCATOR_SLACK[self._kind]

    def of_pass(self, layers: range, kernels: KernelSet, tokens: int) -> int:
        """One micro-batch in the layers alone."""
        return self._inputs(layers, tokens) + self._passing(kernels, tokens)

    def on_host(self, stage: int, layers: range, tokens: int) -> int:
        if not self._on_host:
            return 0
        rows = self.in_flight(stage) * len(self._spec.segments(layers)) * tokens
        return rows * self._hidden * self._size

    def kept_per_row(self, kernels: KernelSet, tokens: int) -> int:
        """For a token in a layer that is not recomputed, in a micro-batch of up to `tokens`."""
        return self._per_token(kernels, min(tokens, SLICED_ROWS), self._longest(tokens)).kept

    def _longest(self, tokens: int) -> int:
        return min(self._needs.longest, tokens)

    def _inputs(self, layers: range, tokens: int) -> int:
        inputs = 0 if self._on_host else len(layers) * self._hidden * self._size
        return tokens * (inputs + 4 * self._head_dim + 64)

    def _passing(self, kernels: KernelSet, tokens: int) -> int:
        """A shorter micro-batch is not sliced, and so may take more."""

        def total(rows: int) -> int:
            kept, peak = self._per_token(kernels, rows, self._longest(rows))
            return rows * (peak + (self._longest_segment - 1) * kept)

        return max(total(tokens), total(min(tokens, SLICED_ROWS)))

    def _of_largest_layer(self, kernels: KernelSet, tokens: int, longest: int) -> _PerToken:
        layers = [self._of_layer(i, kernels, tokens, longest) for i in range(self._spec.num_layers)]
        return _PerToken(*map(max, zip(*layers, strict=True)))

    def _of_layer(self, layer: int, kernels: KernelSet, tokens: int, longest: int) -> _PerToken:
        """Each linear's input and output are kept, or tensors as large that are made from them."""
        spec, size, hidden = self._spec, self._size, self._hidden
        # Without Triton, a gradient is summed in float32 and reordered, and keys may be repeated.
        plain = kernels != "Triton"
        copies = plain * 4 + self._footprint.has_copies * size + self._needs.dropout * (4 + size)
        kept = size * (2 * hidden + 8 * self._rank)
        kept += spec.scratch.kept_per_trained_token(plain, longest)
        passing = max(16 * hidden * plain, spec.scratch.per_backward_token)
        needs = self._needs
        experts = expert_bytes(self._footprint, layer, needs.targets, needs.dropout, kernels)
        kept, passing = kept + experts.kept, max(passing, experts.passing)
        in_slices = slice_passing = 0
        for linear in spec.weights_by_place[layer]:
            if not isinstance(linear, LinearSpec) or linear.num_experts:
                continue
            own = size * (linear.inputs + linear.outputs)
            if linear in self._sliced:
                in_slices += own
                slice_passing = max(slice_passing, own + copies * linear.inputs)
            else:  # The gradients of its output's parts are joined in a copy.
                kept += own
                passing = max(passing, own + size * linear.outputs + copies * linear.inputs)
        for paged in spec.caches_by_layer[layer]:
            # Latent attention trains on expanded heads, which its model declares.
            if isinstance(paged, Paged) and (plain or not paged.latent_dim):
                queries = paged.num_heads * paged.head_dim
                qkv = queries + 2 * paged.num_kv_heads * paged.head_dim
                kept += plain * size * queries * (3 if self._kind == "cuda" else 1)
                if plain and paged.window and paged.window < longest:
                    kept += size * (paged.window + WINDOW_TILE)
                passing = max(passing, size * (2 * qkv + 3 * queries) + 4 * queries)
        if tokens > SLICED_ROWS:
            one_slice = (in_slices + slice_passing) * SLICED_ROWS // tokens
            peak = kept + max(passing, one_slice + 2 * size * hidden)
        else:
            peak = kept + max(passing, in_slices + slice_passing)
        return _PerToken(kept + in_slices, peak + 3 * size * hidden)


def memory_by_stage(
    footprint: Footprint, devices: list[DeviceInfo], needs: Needs
) -> list[TrainingMemory]:
    own = [TrainingMemory(footprint, needs, len(devices), devices[0].kind)] * len(devices)
    if has_cpu_stage(devices):
        own[-1] = TrainingMemory(footprint.in_dtype(torch.float32), needs, len(devices), "cpu")
    return own
