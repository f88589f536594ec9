"""Keep a device for each stage, and find another when one is lost."""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from raysharded.cluster.nodes import Node, answering, live_nodes
from raysharded.engine.executor import spread

_FIRST_SHUN_SECONDS, _LONGEST_SHUN_SECONDS = 15.0, 600.0


@dataclass(eq=False)
class Reservation:
    """A device: a node's CPU, a GPU that Ray has booked, or one that is taken by its index."""

    node: Node
    group: PlacementGroup | None = None
    forced_gpu: int | None = None
    deaths: int = 0
    """How many of its workers have died since a pipeline last worked."""

    @property
    def on_gpu(self) -> bool:
        return self.group is not None or self.forced_gpu is not None

    @property
    def kind(self) -> str:
        return "cuda" if self.on_gpu else "cpu"

    def actor_options(self, sharers: int) -> dict[str, Any]:
        if self.group is not None:
            return {
                "num_gpus": 10_000 // sharers / 10_000,  # Ray counts in ten-thousandths.
                "scheduling_strategy": PlacementGroupSchedulingStrategy(self.group, 0),
            }
        pinned = {"scheduling_strategy": "DEFAULT", "label_selector": self.node.selector}
        variables = {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}
        return pinned | ({"runtime_env": {"env_vars": variables}} if self.on_gpu else {})


class Placement(ABC):
    def __init__(self, reservations: list[Reservation], slots: list[int]) -> None:
        """`slots` has, for each stage, the index of its reservation."""
        self._reservations: list[Reservation | None] = list(reservations)
        self._slots = slots
        self._unwanted: set[int] = set()
        self._shunned: dict[Reservation, float] = {}
        self._shun_seconds = _FIRST_SHUN_SECONDS

    @property
    def by_pp_rank(self) -> list[Reservation | None]:
        return [self._reservations[slot] for slot in self._slots]

    @property
    def _vacant(self) -> list[int]:
        vacant = (
            slot for slot, reservation in enumerate(self._reservations) if reservation is None
        )
        return [slot for slot in vacant if slot not in self._unwanted]

    def keep(self, pp_ranks: Collection[int]) -> None:
        """Let go of the other stages' devices, and look for none in their place."""
        self._unwanted = set(self._slots) - {self._slots[pp_rank] for pp_rank in pp_ranks}
        for slot in self._unwanted:
            if reservation := self._reservations[slot]:
                self._reservations[slot] = None
                self._let_go(reservation)

    def shun(self, reservations: Collection[Reservation]) -> None:
        """Stop using those of these devices that it has, for a time that doubles each time."""
        own = [reservation for reservation in reservations if reservation in self._reservations]
        for reservation in own:
            self._reservations[self._reservations.index(reservation)] = None
            self._shunned[reservation] = time.monotonic() + self._shun_seconds
        if own:
            self._shun_seconds = min(2 * self._shun_seconds, _LONGEST_SHUN_SECONDS)

    def refill(self, doubted: Collection[Node] = ()) -> list[Node]:
        """Drop the reservations on lost nodes, look for replacements, and return those nodes."""
        live = live_nodes()
        silent = set(doubted) - set(answering([node for node in live if node in doubted]))
        live, gone = [node for node in live if node not in silent], []
        for slot, reservation in enumerate(self._reservations):
            if reservation and reservation.node not in live:
                self._reservations[slot] = None
                gone.append(reservation.node)
                self._let_go(reservation)
        for reservation in [
            each for each, until in self._shunned.items() if until < time.monotonic()
        ]:
            del self._shunned[reservation]
            self._let_go(reservation)
        if vacant := self._vacant:
            for slot, reservation in self._find(vacant, live).items():
                self._reservations[slot] = reservation
        return gone

    def release(self) -> None:
        for reservation in filter(None, (*self._reservations, *self._shunned)):
            self._let_go(reservation)

    @abstractmethod
    def _find(self, vacant: list[int], nodes: list[Node]) -> dict[int, Reservation]:
        """New reservations for as many of the vacant slots as possible."""

    def _let_go(self, reservation: Reservation) -> None:  # noqa: B027
        """Give the device back. Only GPUs booked through Ray need this."""


class OnCpus(Placement):
    """Stages pin themselves to cores. Booking CPUs would leave more stages than cores waiting."""

    def __init__(self, stages: int, seconds: float = 0) -> None:
        """A head that has only just started gets that many `seconds` for a worker to join."""
        deadline = time.monotonic() + seconds
        while not any(node.cpus for node in live_nodes()) and time.monotonic() < deadline:
            time.sleep(1)
        nodes = answering(live_nodes()) or live_nodes()
        self._any_node = not any(node.cpus for node in nodes)
        taken = spread(self._eligible(nodes), stages)
        self._shares = Counter(taken)
        super().__init__([Reservation(node) for node in taken], list(range(stages)))

    def _eligible(self, nodes: list[Node]) -> list[Node]:
        """A node that offers Ray no CPU, as a head often does, is not meant for work."""
        return [node for node in nodes if node.cpus or self._any_node]

    def _find(self, vacant: list[int], nodes: list[Node]) -> dict[int, Reservation]:
        """A node gets no more stages than it began with: more would add hops, not speed."""
        held = Counter(
            reservation.node for reservation in filter(None, (*self._reservations, *self._shunned))
        )
        most = max(self._shares.values())
        room = {node: self._shares.get(node, most) - held[node] for node in self._eligible(nodes)}
        usable = answering([node for node in room if room[node] > 0])
        evenly = [node for turn in range(most) for node in usable if turn < room[node]]
        chosen = sorted(evenly[: len(vacant)], key=usable.index)
        return dict(zip(vacant, map(Reservation, chosen), strict=False))


class BesideGpus(Placement):
    """The CPU stage that follows a pipeline's GPU stages, on the node of the last one if it can."""

    def __init__(self, gpus: Placement) -> None:
        self._gpus = gpus
        super().__init__([Reservation(self._candidates()[0])], [0])

    def _candidates(self) -> list[Node]:
        return [reservation.node for reservation in filter(None, reversed(self._gpus.by_pp_rank))]

    def _find(self, vacant: list[int], nodes: list[Node]) -> dict[int, Reservation]:
        usable = set(nodes) - {reservation.node for reservation in self._shunned}
        node = next((node for node in self._candidates() if node in usable), None)
        return {0: Reservation(node)} if node else {}


class OnChosenGpus(Placement):
    """Ray cannot book a particular GPU, and nobody else books on an embedded cluster."""

    def __init__(self, node: Node, gpus: list[int]) -> None:
        self._node, self._gpus = node, list(dict.fromkeys(gpus))
        reservations = [Reservation(node, forced_gpu=gpu) for gpu in self._gpus]
        super().__init__(reservations, [self._gpus.index(gpu) for gpu in gpus])

    def _find(self, vacant: list[int], nodes: list[Node]) -> dict[int, Reservation]:
        shunned = {reservation.forced_gpu for reservation in self._shunned}
        usable = [slot for slot in vacant if self._gpus[slot] not in shunned]
        found = {slot: Reservation(self._node, forced_gpu=self._gpus[slot]) for slot in usable}
        return found if self._node in nodes else {}
