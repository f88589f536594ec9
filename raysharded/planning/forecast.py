"""How fast a plan decodes one stream."""

from __future__ import annotations

from dataclasses import dataclass, replace

from raysharded.planning.fetching import fetch_seconds, lookup_seconds
from raysharded.planning.plan import Plan
from raysharded.planning.timing import HANDOVER_SECONDS, ONE_STREAM, TimeModel


@dataclass(frozen=True)
class Forecast:
    bandwidths: list[float]
    stage_seconds: list[float]
    """If every expert is on its device."""
    fetch_seconds: list[float]
    """What misses add, if routing has no locality: the hit rate is then the resident share."""
    hop_seconds: float
    """For each stage."""
    runs_ahead: bool
    """Whether the stages have links. A lone one then never waits between two steps."""

    @property
    def tokens_per_second(self) -> float:
        stages = len(self.stage_seconds)
        waits = 0 if stages == 1 and self.runs_ahead else stages
        working = sum(self.stage_seconds) + sum(self.fetch_seconds)
        return 1 / (working + waits * (self.hop_seconds + HANDOVER_SECONDS))

    @property
    def tokens_per_second_all_hits(self) -> float:
        return replace(self, fetch_seconds=[]).tokens_per_second


def forecast(plan: Plan, bandwidths: list[float], hop_seconds: float, runs_ahead: bool) -> Forecast:
    """`bandwidths` are in bytes per second: a GPU's rated one, or a CPU's in a copy."""
    seconds = []
    for stage, bandwidth in zip(plan.stages, bandwidths, strict=True):
        config, kind = stage.config, stage.device.kind
        footprint = plan.footprint.in_dtype(config.dtype)
        model = TimeModel(footprint, ONE_STREAM, kind, config.kernels, config.graphs)
        seconds.append(model.seconds(config.layers, bandwidth) + lookup_seconds(stage))
    fetching = [fetch_seconds(stage, ONE_STREAM.rows, locality=0) for stage in plan.stages]
    return Forecast(bandwidths, seconds, fetching, hop_seconds, runs_ahead)
