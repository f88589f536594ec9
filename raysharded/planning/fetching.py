"""The time that a stage spends on experts that are not on its device."""

from __future__ import annotations

from raysharded.planning.footprint import Footprint, PerLayer, routed_share
from raysharded.planning.plan import Plan, StagePlan
from raysharded.planning.timing import OPERATIONS_PER_BYTE, experts_read, link_bandwidth
from raysharded.stage.device import DeviceInfo

# Measured on an H100: the fetch kernel against a plain copy, and a layer's look-up if all hit.
_FETCH_EFFICIENCY, _LOOKUP_SECONDS = 0.9, 4e-6


def miss_rate(absent_share: float, locality: float = 1) -> float:
    """Without locality it is the absent share. What real routing has is not known before it runs,
    so where the planner must choose, it takes the square."""
    return absent_share ** (1 + locality)


def seconds_to_fetch(device: DeviceInfo, nbytes: float) -> float:
    return nbytes / (_FETCH_EFFICIENCY * link_bandwidth(device))


def lookup_seconds(stage: StagePlan) -> float:
    return _LOOKUP_SECONDS * len(stage.placement.offload.layers) if stage.placement else 0


def fetch_seconds(stage: StagePlan, rows: int, locality: float = 1) -> float:
    """What a decode step of that many tokens waits for its misses."""
    if not (own := stage.placement):
        return 0
    linear = next(x for x in stage.config.spec.linears(own.offload.layers) if x.num_experts)
    chosen = own.all_experts * experts_read(linear, rows) / linear.num_experts
    missed = chosen * miss_rate(1 - stage.resident_share, locality)
    return seconds_to_fetch(stage.device, missed * own.slot_bytes)


def stream_seconds(stage: StagePlan) -> float:
    """What a step with a prompt waits for the absent experts."""
    return seconds_to_fetch(stage.device, stage.placement.absent_bytes) if stage.placement else 0


def streamed_tokens(plan: Plan, bandwidths: list[float]) -> int:
    """See `Limits.streamed_tokens`. It goes by the stage that streams the longest."""
    operations = _operations_per_token(plan.footprint)

    def seconds(stage: StagePlan, bandwidth: float) -> tuple[float, float]:
        rate = OPERATIONS_PER_BYTE[stage.device.kind] * bandwidth
        return stream_seconds(stage), operations(stage.config.layers) / rate

    streaming, per_token = max(map(seconds, plan.stages, bandwidths))
    return min(round(streaming / per_token), plan.limits.step_tokens)


def _operations_per_token(footprint: Footprint) -> PerLayer:
    """Of a prompt. The head sees only its last token."""
    spec = footprint.spec
    return PerLayer.of_linears(
        spec,
        lambda x: (
            2 * x.inputs * x.outputs * (x.num_experts or 1) * routed_share(x)
            if spec.lm_head not in x.names
            else 0
        ),
    )
