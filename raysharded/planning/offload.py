"""Split a mixture among stages that keep experts in host memory, and share that memory out."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

from raysharded.planning.hosts import UNLIMITED, HostBudgets, total_by
from raysharded.planning.inputs import PlanInputs
from raysharded.planning.placement import Placement
from raysharded.planning.plan import StagePlan


class HostNeeds(NamedTuple):
    """Bytes, by stage."""

    experts: list[int]
    tables: list[int]


class _Prefix(NamedTuple):
    """The first stages of a split."""

    cost: float
    taken: dict[str, int]
    """Of each node's memory."""
    ranges: tuple[range, ...]


class _Extension(NamedTuple):
    """A prefix with one more stage."""

    cost: float
    need: int
    before: _Prefix
    layers: range


@dataclass(frozen=True)
class Offloader:
    inputs: PlanInputs
    hosts: HostBudgets
    spare: Callable[[int, range], int]
    """What a stage would have left with those layers resident. See `ExpertPlacer`."""
    cached_layers: int = 1
    """Each cache must hold the experts of this many."""

    def least_host_bytes(self, stage: int, layers: range) -> int | None:
        return self.inputs.placer.least_host_bytes(
            layers, self.spare(stage, layers), self.cached_layers
        )

    def split(self, cost: Callable[[int, range], float] = lambda *_: 0) -> list[range] | None:
        """The one with the least sum of costs among those that the hosts have room for.

        A node's stages share its memory. So at each cut this keeps not only the cheapest way to get
        there, but also the dearer ones that leave more of the next stage's node.
        """
        nodes = self.hosts.nodes
        reached = {0: [_Prefix(0, dict.fromkeys(nodes, 0), ())]}
        for stage, node in enumerate(nodes):
            longer: dict[int, list[_Extension]] = {}
            later = len(nodes) - 1 - stage
            stops = self.inputs.cuts[:-later] if later else self.inputs.cuts[-1:]
            for start, prefixes in reached.items():
                for stop in (cut for cut in stops if cut > start):
                    layers = range(start, stop)
                    if (need := self._charge(stage, layers)) is None:
                        break
                    price, most = cost(stage, layers), self.hosts.shared[node] - need
                    longer.setdefault(stop, []).extend(
                        _Extension(own.cost + price, need, own, layers)
                        for own in prefixes
                        if own.taken[node] <= most
                    )
            following = nodes[min(stage + 1, len(nodes) - 1)]
            reached = {
                stop: _undominated(own, node, following) for stop, own in longer.items() if own
            }
        return [*reached[self.inputs.cuts[-1]][0].ranges] if reached else None

    def place(self, split: list[range]) -> list[Placement | None] | None:
        """Each stage gets the least host memory that it needs, and a share of what its node has
        left. None if the split does not fit."""
        charges = [self._charge(*own) for own in enumerate(split)]
        if None in charges:
            return None
        hosts, placer = self.hosts, self.inputs.placer
        taken = total_by(hosts.nodes, (charge or 0 for charge in charges))
        left = {node: hosts.shared[node] - size for node, size in taken.items()}
        if min(left.values()) < 0:
            return None
        least = [self.least_host_bytes(*own) or 0 for own in enumerate(split)]
        spares = [self.spare(*own) for own in enumerate(split)]
        wishes = [
            need and max(placer.place(layers, spare, most).host_bytes - need, 0)
            for layers, spare, need, most in zip(split, spares, least, hosts.stages, strict=True)
        ]
        unmet, placements = total_by(hosts.nodes, wishes), []
        for layers, node, spare, need, wish in zip(
            split, hosts.nodes, spares, least, wishes, strict=True
        ):
            more = min(wish, left[node] * wish // max(unmet[node], 1))
            own = placer.place(layers, spare, need + more) if need else None
            left[node] -= own.host_bytes - need if own else 0
            unmet[node] -= wish
            placements.append(own)
        return placements

    def least_needs(self) -> HostNeeds | None:
        """Host memory with which the model would fit, as near to what the hosts have as can be.
        None if the devices are too small anyway."""
        hosts, unlimited = self.hosts, replace(self, hosts=self.hosts.unlimited())
        fair = [
            min(most, hosts.shared[node] // hosts.nodes.count(node))
            for most, node in zip(hosts.stages, hosts.nodes, strict=True)
        ]

        def cost(stage: int, layers: range) -> float:
            need = self.least_host_bytes(stage, layers) or 0
            return need + max(need - fair[stage], 0) ** 2 / 2**30

        if (split := unlimited.split(cost)) is None:
            return None
        experts = [self.least_host_bytes(*own) or 0 for own in enumerate(split)]
        return HostNeeds(experts, [*map(self._held_tables, split)])

    def _held_tables(self, layers: range) -> int:
        """Those in host memory that cannot be mapped from disk instead."""
        footprint, on_gpu = self.inputs.footprint, self.inputs.devices[0].kind == "cuda"
        return footprint.on_host(layers) if on_gpu and not footprint.can_map_tables else 0

    def _charge(self, stage: int, layers: range) -> int | None:
        """What a stage takes of its node's budget for offloading. Tables take the rest of the
        node's memory first."""
        need, node = self.least_host_bytes(stage, layers), self.hosts.nodes[stage]
        if need is None or need > self.hosts.stages[stage]:
            return None
        rest = self.hosts.available[node] - self.hosts.shared[node]
        return need + max(self._held_tables(layers) - rest, 0)


def _undominated(candidates: list[_Extension], node: str, following: str) -> list[_Prefix]:
    """From the cheapest on, each that takes less of the following node than those before it."""
    kept, least = [], UNLIMITED
    for cost, need, before, layers in sorted(candidates, key=lambda own: own[:2]):
        if (taken := before.taken[following] + need * (node == following)) < least:
            after = before.taken | {node: before.taken[node] + need}
            kept.append(_Prefix(cost, after, (*before.ranges, layers)))
            least = taken
    return kept


def offloading(stage: StagePlan, placement: Placement | None) -> StagePlan:
    """From the stage's plan with all its weights resident."""
    if placement is None:
        return stage
    # On a later stage, the embedding is the MTP layer's copy.
    copy = placement.embedding_bytes * (not stage.config.is_first)
    return replace(
        stage,
        config=replace(stage.config, offload=placement.offload),
        placement=placement,
        weight_bytes=stage.weight_bytes - placement.moved_bytes + copy,
        draft_weight_bytes=stage.draft_weight_bytes - copy,
        runtime_bytes=stage.runtime_bytes + placement.page_table_bytes,
        host_bytes=stage.host_bytes + placement.host_bytes,
    )
