"""What a model's weights, and its adapters', take layer by layer."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from itertools import accumulate

import torch

from raysharded.checkpoint.storage import Storage
from raysharded.layers.linear import has_slots, lora_ranks, lora_size
from raysharded.layers.moe import FusedMoE
from raysharded.layers.weights import LinearSpec, TensorSpec, WeightSpec
from raysharded.models.interface import Outside, Place
from raysharded.models.spec import ModelSpec


class PerLayer:
    """Sums over any stage's layers at once, since a partition asks for thousands."""

    def __init__(self, num_layers: int, amounts: Mapping[Place, float]) -> None:
        by_layer = [round(amounts.get(layer, 0)) for layer in range(num_layers)]
        by_layer[0] += round(amounts.get(Outside.FIRST, 0))
        by_layer[-1] += round(amounts.get(Outside.LAST, 0))
        self._sums, self._always = [0, *accumulate(by_layer)], round(amounts.get(Outside.EVERY, 0))

    @classmethod
    def of_weights(cls, spec: ModelSpec, amount: Callable[[WeightSpec], float]) -> PerLayer:
        by_place = spec.weights_by_place.items()
        return cls(spec.num_layers, {place: sum(map(amount, own)) for place, own in by_place})

    @classmethod
    def of_linears(cls, spec: ModelSpec, amount: Callable[[LinearSpec], float]) -> PerLayer:
        return cls.of_weights(spec, lambda x: amount(x) if isinstance(x, LinearSpec) else 0)

    def __call__(self, layers: range) -> int:
        return self._sums[layers.stop] - self._sums[layers.start] + self._always


def routed_share(linear: LinearSpec) -> float:
    """How much of it one token reads."""
    return linear.top_k / linear.num_experts if linear.num_experts else 1.0


class Footprint:
    def __init__(self, spec: ModelSpec, storage: Storage, dtype: torch.dtype) -> None:
        self.spec, self.storage, self.dtype = spec, storage, dtype
        self._size, self.linears = dtype.itemsize, spec.linears()
        self.matrices = {
            linear: [(run, n) for one, n in storage.kinds(linear) for run in storage.runs(one)]
            for linear in self.linears
        }
        """Each linear's runs, with the number of experts that have such a run."""

        head = sum(self._linear_bytes(x) for x in self.linears if spec.lm_head in x.names)
        self._shared_bytes = storage.head_is_embedding(spec) * head
        embedding = sum(self._bytes(x) for x in spec.tensors() if x.name == spec.embedding)
        self.embedding_copy = 0 if self._shared_bytes else embedding
        """What the embedding would add to a stage that has only the head."""
        self._stored = PerLayer.of_weights(spec, self._bytes)
        self.on_host = PerLayer.of_weights(
            spec, lambda x: self._bytes(x) * (isinstance(x, TensorSpec) and x.on_host)
        )
        """Tables that a stage on a GPU leaves in the host's memory."""
        self.can_map_tables = all(storage.can_map(x) for x in spec.tensors() if x.on_host)
        self.has_experts = any(linear.num_experts for linear in self.linears)
        self.read_per_step = PerLayer.of_linears(spec, lambda x: self._bytes(x) * routed_share(x))
        """Weights that one token's decode step reads."""
        self.one_expert = PerLayer.of_linears(
            spec, lambda x: self._bytes(x) / x.num_experts if x.num_experts else 0
        )
        """Of each mixture."""
        self.experts_per_token = PerLayer.of_linears(
            spec, lambda x: self._bytes(x) * routed_share(x) if x.num_experts else 0
        )
        self.adapter_per_rank = PerLayer.of_linears(spec, self._adapter_width)
        """Of an adapter on every linear of the layers but the experts'."""
        self.expert_adapter_per_rank = PerLayer.of_linears(
            spec, lambda x: lora_size(x) * self._size if x.num_experts else 0
        )
        self.lora_targets = PerLayer.of_linears(spec, lambda x: x.num_experts or 1)
        """Linears, expert by expert."""

        runs = [(linear, run) for linear, own in self.matrices.items() for run, _ in own]
        encoded = [(run.encoding, run.outputs, x.inputs) for x, run in runs if run.encoding]
        self.largest_packed = max((outputs * inputs for _, outputs, inputs in encoded), default=0)
        tables = [math.prod(x.shape) for x in spec.tensors() if storage.table_format(x).encoding]
        self.largest_matrix = max([run.outputs * linear.inputs for linear, run in runs] + tables)
        self.all_fused = all(encoding.tiles_evenly(*shape) for encoding, *shape in encoded)
        self.has_copies = any(run.ordered or run.outputs < x.outputs for x, run in runs)
        """Whether a matmul may copy its input, to reorder it, or its output, to join runs."""
        self.routable = all(storage.stackable(x) for x in self.linears if x.num_experts)
        """Whether no mixture needs to ask the device which experts were chosen."""
        self.fuses_experts = any(isinstance(x, FusedMoE) for x in spec.model.modules()) and not any(
            run.ordered or run.outputs < x.outputs for x, run in runs if x.num_experts
        )
        """Whether grouped experts make no tensors but their two linears' outputs."""

    def in_dtype(self, dtype: torch.dtype) -> Footprint:
        return self if dtype == self.dtype else Footprint(self.spec, self.storage, dtype)

    def weights(self, layers: range) -> int:
        return self._stored(layers) - (len(layers) == self.spec.num_layers) * self._shared_bytes

    def adapter(self, ranks: Mapping[str, int]) -> PerLayer:
        """Bytes of an adapter with these ranks, by the names of the linears."""

        def size(linear: LinearSpec) -> int:
            changed = lora_ranks([linear], ranks).items()
            return sum(rank * lora_size(each) for each, rank in changed) * self._size

        return PerLayer.of_linears(self.spec, size)

    def matrix_bytes(self, weight: WeightSpec) -> int:
        """Without a bias or an act-order, which stay on the device when it is offloaded."""
        if isinstance(weight, TensorSpec):
            stored = self.storage.table_format(weight)
            return self._bytes(weight) - bool(stored.order) * 4 * weight.shape[1]
        orders = sum(count * run.ordered for run, count in self.matrices[weight])
        return self._linear_bytes(weight) - orders * 4 * weight.inputs

    def _bytes(self, weight: WeightSpec) -> int:
        if isinstance(weight, LinearSpec):
            return self._linear_bytes(weight) + weight.bias * weight.outputs * self._size
        stored = self.storage.table_format(weight)
        if stored.encoding and weight.may_be_packed:
            rows, width = weight.shape
            return stored.encoding.nbytes(rows, width) + bool(stored.order) * 4 * width
        # Only AWQ adds optional tensors, and they are too small to ask the files about.
        is_there = not weight.optional or self.storage.method == "awq"
        return is_there * math.prod(weight.shape) * (weight.dtype or self.dtype).itemsize

    def _linear_bytes(self, linear: LinearSpec) -> int:
        total = 0
        for run, count in self.matrices[linear]:
            dense = run.outputs * linear.inputs * self._size
            own = run.encoding.nbytes(run.outputs, linear.inputs) if run.encoding else dense
            total += count * (own + run.ordered * 4 * linear.inputs)
        return total

    def _adapter_width(self, linear: LinearSpec) -> int:
        return has_slots(linear, self.spec.lm_head) * lora_size(linear) * self._size
