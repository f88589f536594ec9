"""How fast a plan decodes one stream."""

from __future__ import annotations

from dataclasses import dataclass

from raysharded.planning.plan import Plan
from raysharded.planning.timing import HANDOVER_SECONDS, ONE_STREAM, TimeModel


@dataclass(frozen=True)
class Forecast:
    bandwidths: list[float]
    stage_seconds: list[float]
    hop_seconds: float
    """For each stage."""
    runs_ahead: bool
    """Whether the stages have links. A lone one then never waits between two steps."""

    @property
    def tokens_per_second(self) -> float:
        stages = len(self.stage_seconds)
        waits = 0 if stages == 1 and self.runs_ahead else stages
        return 1 / (sum(self.stage_seconds) + waits * (self.hop_seconds + HANDOVER_SECONDS))


def forecast(plan: Plan, bandwidths: list[float], hop_seconds: float, runs_ahead: bool) -> Forecast:
    """`bandwidths` are in bytes per second: a GPU's rated one, or a CPU's in a copy."""
    seconds = []
    for stage, bandwidth in zip(plan.stages, bandwidths, strict=True):
        config, kind = stage.config, stage.device.kind
        model = TimeModel(plan.footprint, ONE_STREAM, kind, config.kernels, config.graphs)
        seconds.append(model.seconds(config.layers, bandwidth))
    return Forecast(bandwidths, seconds, hop_seconds, runs_ahead)
