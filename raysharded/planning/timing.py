"""The time of a decode step on a stage. The split and the predicted speed both come from here.

A step takes its memory traffic over the device's bandwidth, plus a fixed time for each thing that
it launches. docs/performance.md holds this against measurements.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from raysharded.kernels.encoding import Encoding
from raysharded.kernels.interface import KernelSet
from raysharded.layers.caches import Paged
from raysharded.layers.weights import LinearSpec, TensorSpec, WeightSpec
from raysharded.planning.caches import TYPICAL_REQUEST, CacheMemory
from raysharded.planning.footprint import Footprint, PerLayer
from raysharded.stage.device import DeviceInfo

# Fitted to the H100 figures in docs/performance.md.
_USABLE_BANDWIDTH = 0.9
_CACHE_BANDWIDTH = 0.7
_PACKED_MATMUL_SECONDS, _DENSE_MATMUL_SECONDS = 3.8e-6, 6e-6
# For attention, with the layer's norms. Recurrent layers are assumed to take the same.
_MIXER_SECONDS = 11e-6
# For the two projections of absorbed latent attention.
_LATENT_SECONDS = 15e-6
# A router, or another dense linear with at most this many outputs.
_NARROW_SECONDS, _NARROW_OUTPUTS = 1.2e-6, 512
# What the host takes to launch a layer without CUDA graphs.
_PYTHON_LAYER_SECONDS = 470e-6
# The time for a packed weight, as the bytes that could be read meanwhile: a little more than its
# own, or what decoding it takes.
_PACKED_FACTOR, _DECODING_COST, _SMALL_GROUP_COST, _LOOKUP_COST = 1.04, 0.48, 0.59, 0.69
_FALLBACK_COST = 63
HANDOVER_SECONDS = 350e-6
"""Of a stage that waits for another: until it has launched its work, no device is busy."""
USUAL_HOP_SECONDS = {"auto": 0.05e-3, "object-store": 4.3e-3}
"""By transport, between stages on one machine."""

# Fitted to the EPYC. AVX2 decodes a weight about as fast as a core reads a float32.
_AVX2_LAYER_SECONDS, _AVX2_COST = 130e-6, 3.78

# Assumed where a device's bandwidth is unknown: about an RTX 3090's or 4090's, and a CPU core's.
_GPU_BANDWIDTH, _CORE_BANDWIDTH = 1e12, 12e9

# PCIe 4.0 x16.
_LINK_BANDWIDTH = 25e9

OPERATIONS_PER_BYTE = {"cuda": 80, "cpu": 4}
"""What a device computes of a long prompt in the time that it takes to read a byte. The GPU's is
fitted to the H100's prefill of mixtures."""

_BUSY_ROWS = 8


class DecodeBatch(NamedTuple):
    rows: int
    """Requests, each of which gets one token."""
    context: int
    """The tokens that each already has."""


ONE_STREAM, ONE_DRAFT = DecodeBatch(1, 512), DecodeBatch(2, 512)


def busy_batch(device_kind: str, max_batch: int, context: int) -> DecodeBatch:
    """The step that a split balances. Stages overlap only under load, and there a layer's experts
    and cache weigh more against the head than they do for one stream."""
    if device_kind == "cpu":  # Bound by compute, so more rows slow every part alike.
        return DecodeBatch(1, min(context, ONE_STREAM.context))
    return DecodeBatch(min(max_batch, _BUSY_ROWS), min(context, TYPICAL_REQUEST))


def bandwidths(devices: Sequence[DeviceInfo]) -> list[float]:
    """In bytes per second. An assumed figure is never weighed against a known one."""
    unknown = {device.kind for device in devices if not device.bandwidth}
    assumed = [_CORE_BANDWIDTH * d.cores if d.kind == "cpu" else _GPU_BANDWIDTH for d in devices]
    return [
        rate if device.kind in unknown else device.bandwidth
        for device, rate in zip(devices, assumed, strict=True)
    ]


def link_bandwidth(device: DeviceInfo) -> float:
    """From host memory to a stage's cache of experts."""
    return device.link_bandwidth or (_CORE_BANDWIDTH if device.kind == "cpu" else _LINK_BANDWIDTH)


def experts_read(linear: LinearSpec, rows: int) -> float:
    """How many distinct experts the rows choose, if each is as likely as any other."""
    return linear.num_experts * (1 - (1 - linear.top_k / linear.num_experts) ** rows)


@dataclass(frozen=True)
class TimeModel:
    """For one batch, on one kind of device with one set of kernels."""

    footprint: Footprint
    batch: DecodeBatch
    device_kind: str
    kernels: KernelSet
    graphs: bool

    def seconds(self, layers: range, bandwidth: float) -> float:
        weights, caches = self._weight_traffic(layers), self._cache_traffic(layers)
        per_layer = _AVX2_LAYER_SECONDS if self.kernels == "AVX2" else _PYTHON_LAYER_SECONDS
        on_host = len(layers) * per_layer
        if self.device_kind == "cpu":
            return (weights + caches) / bandwidth + on_host
        reading = (weights / _USABLE_BANDWIDTH + caches / _CACHE_BANDWIDTH) / bandwidth
        on_gpu = reading + self._launch_nanoseconds(layers) / 1e9
        return on_gpu if self.graphs else max(on_gpu, on_host)

    @cached_property
    def _weight_traffic(self) -> PerLayer:
        return PerLayer.of_weights(self.footprint.spec, self._traffic)

    @cached_property
    def _cache_traffic(self) -> PerLayer:
        spec, (rows, context) = self.footprint.spec, self.batch
        # An int8 cache is half the size, but takes as long to read.
        memory = CacheMemory(spec, self.footprint.dtype, kv_int8=False)

        def traffic(layer: int) -> float:
            costs, caches = memory(range(layer, layer + 1)), spec.caches_by_layer[layer]
            window = max((c.window or 0 for c in caches if isinstance(c, Paged)), default=0)
            return rows * costs.traffic(context, window)

        return PerLayer(spec.num_layers, {layer: traffic(layer) for layer in spec.caches_by_layer})

    @cached_property
    def _launch_nanoseconds(self) -> PerLayer:
        spec = self.footprint.spec
        seconds = {
            place: sum(map(self._launch_seconds, _launched(weights)))
            for place, weights in spec.weights_by_place.items()
        }
        for layer, caches in spec.caches_by_layer.items():
            seconds[layer] += _MIXER_SECONDS * len(caches)
            if any(isinstance(cache, Paged) and cache.latent_dim for cache in caches):
                seconds[layer] += _LATENT_SECONDS
        return PerLayer(spec.num_layers, {place: own * 1e9 for place, own in seconds.items()})

    def _launch_seconds(self, linear: LinearSpec) -> float:
        encodings = [run.encoding for run, _ in self.footprint.matrices[linear]]
        if linear.outputs <= _NARROW_OUTPUTS and not (any(encodings) or linear.num_experts):
            return _NARROW_SECONDS
        return _PACKED_MATMUL_SECONDS if all(encodings) else _DENSE_MATMUL_SECONDS

    def _traffic(self, weight: WeightSpec) -> float:
        if isinstance(weight, TensorSpec):
            size = (weight.dtype or self.footprint.dtype).itemsize
            return 0 if weight.is_table or weight.optional else math.prod(weight.shape) * size
        total = sum(
            count * run.outputs * weight.inputs * self._cost(weight, run.encoding)
            for run, count in self.footprint.matrices[weight]
        )
        if weight.num_experts:
            return total * experts_read(weight, self.batch.rows) / weight.num_experts
        return total

    def _cost(self, linear: LinearSpec, encoding: Encoding | None) -> float:
        """The time for one weight, as the bytes that could be read meanwhile."""
        size = self.footprint.dtype.itemsize
        if encoding is None:
            return size
        stored = encoding.nbytes(1, linear.inputs) / linear.inputs
        if self.device_kind == "cpu":
            # The fallback writes each weight out, scales it in place and reads it again.
            return stored + (_AVX2_COST if self.kernels == "AVX2" else 4 * size)
        if self.kernels != "Triton":
            return _FALLBACK_COST
        if encoding.grid or encoding.has_table:
            decoding = _LOOKUP_COST
        else:
            decoding = _SMALL_GROUP_COST if encoding.group_size <= 32 else _DECODING_COST
        return max(stored * _PACKED_FACTOR, decoding)


def _launched(weights: list[WeightSpec]) -> list[LinearSpec]:
    """A layer's linears, but for a shared expert that runs in the routed experts' launches."""
    linears = [each for each in weights if isinstance(each, LinearSpec)]
    routed = {(each.parts, each.inputs) for each in linears if each.num_experts}
    return [x for x in linears if x.num_experts or (x.parts, x.inputs) not in routed]
