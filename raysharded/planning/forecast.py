"""How fast a plan decodes one stream. docs/performance.md holds this against measurements."""

from __future__ import annotations

from dataclasses import dataclass

from raysharded.kernels.quantized import Encoding
from raysharded.planning.footprint import Footprint, routed_share
from raysharded.planning.plan import Plan, StagePlan
from raysharded.stage.config import StageConfig

UNKNOWN_GPU_BANDWIDTH = 1e12
"""About that of an RTX 3090 or 4090."""
USUAL_HOP_SECONDS = {"auto": 0.2e-3, "object-store": 4.3e-3}
"""By transport, between stages on one machine."""

# Fitted to an H100, with 512 tokens of context.
_USABLE_BANDWIDTH = 0.9
_STAGE_SECONDS, _LAYER_SECONDS, _ROUTING_SECONDS = 150e-6, 28e-6, 60e-6
_OTHER_LAYER_SECONDS = 40e-6
_PYTHON_LAYER_SECONDS, _AVX2_LAYER_SECONDS = 470e-6, 130e-6
# Of a stage that waits for another: until it has launched its work, no device is busy.
_HANDOVER_SECONDS = 800e-6
# The time for a weight of so many bits, as the bytes that could be read meanwhile.
_TRITON_COST = {2: 1.75, 3: 3.2, 4: 0.57, 8: 1.6}
_CODEBOOK_COST, _FALLBACK_COST = 0.88, 63
_CUDA_COST, _CUDA_CODEBOOK_COST = 0.54, 0.61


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
    config, spec = stage.config, footprint.spec
    layers, linears = config.layers, spec.linears(config.layers)
    python = len(layers) * (
        _AVX2_LAYER_SECONDS if config.kernels == "AVX2" else _PYTHON_LAYER_SECONDS
    )
    handover = _HANDOVER_SECONDS * (config.layers.start > 0)
    if stage.device.kind == "cpu":
        return stage.step_cost_bytes / bandwidth + python + handover
    has_experts = any(linear.num_experts for linear in footprint.linears)
    traffic = sum(
        routed_share(linear)
        * count
        * linear.inputs
        * run.outputs
        * _cost(run.encoding, config, has_experts)
        for linear in linears
        for run, count in footprint.matrices[linear]
    )
    first = next((linear for linear in linears if linear.quantizable), linears[0])
    in_cuda = all(_is_for_cuda(run.encoding, has_experts) for run, _ in footprint.matrices[first])
    mixtures = sum(bool(linear.num_experts) for linear in linears) // 2
    per_layer = _LAYER_SECONDS if in_cuda else _OTHER_LAYER_SECONDS
    fixed = _STAGE_SECONDS + len(layers) * per_layer + mixtures * _ROUTING_SECONDS
    on_the_gpu = traffic / (bandwidth * _USABLE_BANDWIDTH) + fixed
    return handover + (on_the_gpu if config.graphs else max(on_the_gpu, python))


def _is_for_cuda(encoding: Encoding | None, has_experts: bool) -> bool:
    return encoding is not None and encoding.is_plain_4_bit and not has_experts


def _cost(encoding: Encoding | None, config: StageConfig, has_experts: bool) -> float:
    if encoding is None:
        return config.dtype.itemsize
    if config.kernels != "Triton":
        return _FALLBACK_COST
    if _is_for_cuda(encoding, has_experts):
        return _CUDA_CODEBOOK_COST if encoding.codebook else _CUDA_COST
    return _CODEBOOK_COST if encoding.codebook else _TRITON_COST[encoding.bits]
