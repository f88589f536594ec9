"""How fast a plan decodes one stream. docs/performance.md holds this against measurements."""

from __future__ import annotations

from dataclasses import dataclass

from raysharded.kernels.quantized import Encoding
from raysharded.planning.footprint import Footprint
from raysharded.planning.plan import Plan, StagePlan

UNKNOWN_GPU_BANDWIDTH = 1e12
"""About that of an RTX 3090 or 4090."""
USUAL_HOP_SECONDS = 2.8e-3
"""Measured between stages on one machine."""

# Fitted to an H100 and to a Xeon, with 512 tokens of context.
_USABLE_BANDWIDTH = {"cuda": 0.9, "cpu": 1.0}
_LAYER_SECONDS = {"graphs": 28e-6, "cuda": 600e-6, "cpu": 600e-6}
# Triton's time for a weight of so many bits, as the bytes that could be read meanwhile.
_TRITON_COST = {2: 2.0, 3: 3.4, 4: 0.75, 8: 1.85}
_CODEBOOK_COST = 1.05


@dataclass(frozen=True)
class Forecast:
    bandwidths: list[float]
    stage_seconds: list[float]
    hop_seconds: float
    """For each stage."""

    @property
    def tokens_per_second(self) -> float:
        return 1 / (sum(self.stage_seconds) + len(self.stage_seconds) * self.hop_seconds)


def forecast(plan: Plan, bandwidths: list[float], hop_seconds: float) -> Forecast:
    """`bandwidths` are in bytes per second: a GPU's rated one, or a CPU's in a copy."""
    pairs = zip(plan.stages, bandwidths, strict=True)
    return Forecast(bandwidths, [_seconds(plan.footprint, *pair) for pair in pairs], hop_seconds)


def _seconds(footprint: Footprint, stage: StagePlan, bandwidth: float) -> float:
    config, kind = stage.config, stage.device.kind
    traffic = stage.step_cost_bytes if config.kernels != "Triton" else _traffic(footprint, stage)
    overhead = len(config.layers) * _LAYER_SECONDS["graphs" if config.graphs else kind]
    return traffic / (bandwidth * _USABLE_BANDWIDTH[kind]) + overhead


def _traffic(footprint: Footprint, stage: StagePlan) -> float:
    spec, layers = footprint.spec, stage.config.layers
    used = [pair for layer in layers for pair in footprint.used(spec.layer_specs[layer])]
    used += [(spec.head, 1.0)] * (layers.stop == spec.layers)
    return sum(
        share * linear.inputs * run.outputs * _cost(run.encoding, footprint.dtype.itemsize)
        for linear, share in used
        for run in footprint.storage.runs([linear])
    )


def _cost(encoding: Encoding | None, dense_bytes: int) -> float:
    if encoding is None:
        return dense_bytes
    return _CODEBOOK_COST if encoding.codebook else _TRITON_COST[encoding.bits]
