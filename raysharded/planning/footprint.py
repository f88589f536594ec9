"""What a model's weights, and its adapters', take layer by layer."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate

import torch

from raysharded.checkpoint.storage import Storage
from raysharded.models.linear import lora_rank, lora_width
from raysharded.models.spec import LayerSpec, LinearSpec, ModelSpec


class PerLayer:
    """Sums over any range of layers at once, since a partition asks for thousands."""

    def __init__(self, spec: ModelSpec, layers: Sequence[float], head: float = 0) -> None:
        self._sums = [0, *accumulate(map(round, layers))]
        self._sums[spec.layers] += round(head)

    def __call__(self, layers: range) -> int:
        return self._sums[layers.stop] - self._sums[layers.start]


class Footprint:
    def __init__(self, spec: ModelSpec, storage: Storage, dtype: torch.dtype) -> None:
        self.spec, self.storage, self.dtype = spec, storage, dtype
        self._size = dtype.itemsize
        self._held = {linear: storage.runs([linear]) for linear in spec.linears()}
        layers, head = spec.layer_specs, self._bytes(spec.head)
        norm = len(spec.norm_tensors("")) * spec.hidden * self._size
        family = spec.family
        norms = len(family.norms) * norm + len(family.head_norms) * spec.head_dim * self._size
        # Room for AWQ's activation scales, which are too small to be worth asking the files about.
        norms += (
            (storage.method == "awq" and len(family.mlp.up) == 1) * spec.intermediate * self._size
        )

        stored = [sum(map(self._bytes, layer.linears)) + norms for layer in layers]
        self._stored = PerLayer(spec, stored, head + norm)
        read = [sum(self._bytes(x) * share for x, share in self.used(layer)) for layer in layers]
        self.read_per_step = PerLayer(spec, read, head)
        """Weights that one token's decode step reads."""
        packed = [sum(self._packed_values(x) * n for x, n in self.used(layer)) for layer in layers]
        self.unpacked_per_step = PerLayer(spec, packed, self._packed_values(spec.head))
        widths = [sum(map(lora_width, _shared(layer))) * self._size for layer in layers]
        self.adapter_per_rank = PerLayer(spec, widths)
        """Of an adapter on every linear of the layers but the experts'."""

        runs = [(linear, run) for linear, held in self._held.items() for run in held]
        encoded = [(run.encoding, run.outputs, x.inputs) for x, run in runs if run.encoding]
        self.largest_packed = max((outputs * inputs for _, outputs, inputs in encoded), default=0)
        self.largest_matrix = max(run.outputs * linear.inputs for linear, run in runs)
        self.all_fused = all(encoding.tiles_evenly(*shape) for encoding, *shape in encoded)
        self.has_copies = any(run.ordered or len(self._held[x]) > 1 for x, run in runs)
        """Whether a matmul may copy its input, to reorder it, or its output, to join runs."""
        self.routable = all(
            storage.stackable(linears)
            for layer in layers
            if layer.router
            for linears in zip(*layer.mlps, strict=True)
        )
        """Whether no mixture needs to ask the device which experts were chosen."""

    def weights(self, layers: range) -> int:
        spec = self.spec
        shared = spec.tied and layers.stop == spec.layers
        embedding = layers.start == 0 and not shared
        return self._stored(layers) + embedding * spec.vocabulary * spec.hidden * self._size

    def adapter(self, ranks: Mapping[str, int]) -> PerLayer:
        """Bytes of an adapter with these ranks, by the names of the linears."""

        def size(linear: LinearSpec) -> int:
            return lora_rank(linear, ranks) * lora_width(linear) * self._size

        layers = [sum(map(size, layer.linears)) for layer in self.spec.layer_specs]
        return PerLayer(self.spec, layers, size(self.spec.head))

    def _bytes(self, linear: LinearSpec) -> int:
        total = linear.bias * linear.outputs * self._size
        for run in self._held[linear]:
            dense = run.outputs * linear.inputs * self._size
            total += run.encoding.nbytes(run.outputs, linear.inputs) if run.encoding else dense
            total += run.ordered * 4 * linear.inputs
        return total

    def _packed_values(self, linear: LinearSpec) -> int:
        return sum(run.outputs * linear.inputs for run in self._held[linear] if run.encoding)

    def used(self, layer: LayerSpec) -> Iterator[tuple[LinearSpec, float]]:
        """Each linear, with the share of tokens that go through it."""
        mixture, shared = self.spec.mixture, _shared(layer)
        routed = mixture.chosen / mixture.experts if mixture else 1.0
        return ((linear, 1.0 if linear in shared else routed) for linear in layer.linears)


def _shared(layer: LayerSpec) -> list[LinearSpec]:
    """The linears that every token goes through."""
    return [layer.qkv, layer.out, *([layer.router] if layer.router else layer.mlps[0])]
