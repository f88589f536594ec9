"""Book GPUs on a cluster that others use too.

Each GPU has a placement group of its own, so that losing one node leaves the others booked.
"""

from __future__ import annotations

import logging
import random
import time
from collections import Counter
from collections.abc import Mapping
from typing import TypeVar

from ray.util.placement_group import (
    PlacementGroup,
    placement_group,
    placement_group_table,
    remove_placement_group,
)

from raysharded.cluster.nodes import Node, answering, free_gpus, live_nodes
from raysharded.cluster.placement import Placement, Reservation
from raysharded.engine.executor import spread
from raysharded.errors import InputError

log = logging.getLogger(__name__)

N = TypeVar("N")

_GPU = {"GPU": 1.0}
_GRANT_SECONDS = 5.0
_POLL_SECONDS = 0.25


def fewest_nodes(free: Mapping[N, int], count: int) -> list[N]:
    """A node for each GPU, as far as there are any. Between equals, the earlier node wins."""
    left = {node: gpus for node, gpus in free.items() if gpus}
    chosen: list[N] = []
    while left and (missing := count - len(chosen)):
        # The smallest that suffices leaves the large ones whole for others.
        enough = [node for node, gpus in left.items() if gpus >= missing]
        node = min(enough, key=left.__getitem__) if enough else max(left, key=left.__getitem__)
        chosen += [node] * min(left.pop(node), missing)
    return chosen


class OnBookedGpus(Placement):
    def __init__(self, gpus: int, stages: int, seconds: float) -> None:
        super().__init__(_book_all(gpus, seconds), spread(range(gpus), stages))
        self._requests: list[PlacementGroup] = []
        """One for each vacancy: the autoscaler sees it, and it takes the first GPU that comes."""

    def release(self) -> None:
        super().release()
        while self._requests:
            remove_placement_group(self._requests.pop())

    def _find(self, vacant: list[int], nodes: list[Node]) -> dict[int, Reservation]:
        found = self._granted(nodes)
        if unasked := len(vacant) - len(found) - len(self._requests):
            found += _book(fewest_nodes(_usable_gpus(nodes), unasked))
        while len(found) + len(self._requests) < len(vacant):
            self._requests.append(placement_group([_GPU]))
        found.sort(key=lambda reservation: nodes.index(reservation.node))
        return dict(zip(vacant, found, strict=False))

    def _granted(self, nodes: list[Node]) -> list[Reservation]:
        by_id, reservations = {node.id: node for node in nodes}, []
        for group in list(self._requests):
            entry = placement_group_table(group)
            if entry["state"] == "CREATED" and (node := by_id.get(entry["bundles_to_node_id"][0])):
                self._requests.remove(group)
                reservations.append(Reservation(node, group))
        return reservations

    def _let_go(self, reservation: Reservation) -> None:
        assert reservation.group is not None
        remove_placement_group(reservation.group)


def _usable_gpus(nodes: list[Node]) -> dict[Node, int]:
    free = free_gpus(nodes)
    return {node: free[node] for node in answering([node for node in nodes if free[node]])}


def _book(nodes: list[Node], holder: PlacementGroup | None = None) -> list[Reservation]:
    """Book a GPU on each node, or none: two replicas that each held half would deadlock.

    A `holder` of those GPUs is removed only once the new groups wait for them. Ray has no atomic
    handover, so another waiting group may still be first.
    """
    groups: list[PlacementGroup] = []
    try:
        groups.extend(placement_group([_GPU], bundle_label_selector=[n.selector]) for n in nodes)
        if holder:
            remove_placement_group(holder)
        if all(group.wait(_GRANT_SECONDS) for group in groups):
            reservations, groups = list(map(Reservation, nodes, groups)), []
            return reservations
        return []
    finally:
        for group in groups:
            remove_placement_group(group)


def _book_all(count: int, seconds: float) -> list[Reservation]:
    deadline, demand = time.monotonic() + seconds, None
    try:
        while True:
            granted = demand is not None and demand.wait(_POLL_SECONDS)
            free = _usable_gpus(nodes := live_nodes())
            if granted or (demand is None and sum(free.values()) >= count):
                chosen = fewest_nodes(_held_by(demand, nodes) if demand else free, count)
                if len(chosen) == count:
                    holder, demand = demand, None
                    if reservations := _book(chosen, holder):
                        return reservations
                time.sleep(random.random())  # Another replica was after the same ones.
            elif demand is None:
                demand = placement_group([_GPU] * count, strategy="PACK")
                log.info("Waiting for %d free GPU(s). %s", count, _census(nodes, free))
            if time.monotonic() > deadline:
                raise InputError(
                    f"The Ray cluster did not have {count} free GPU(s) within {seconds:g} s. "
                    f"{_census(nodes, free)} Add a node, end what holds them, ask for fewer with "
                    "--num-gpus, or wait longer with --placement-timeout."
                )
    finally:
        if demand:
            remove_placement_group(demand)


def _held_by(group: PlacementGroup, nodes: list[Node]) -> dict[Node, int]:
    held = Counter(placement_group_table(group)["bundles_to_node_id"].values())
    return {node: held[node.id] for node in nodes}


def _census(nodes: list[Node], free: Mapping[Node, int]) -> str:
    listed = [node for node in nodes if node.gpus] or nodes
    counts = [f"{node.name} {free.get(node, 0)} of {node.gpus}" for node in listed[:20]]
    more = f", and {len(listed) - 20} more nodes" if len(listed) > 20 else ""
    return f"Free: {', '.join(counts)}{more}."
