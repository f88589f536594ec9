"""Give each stage a device on the cluster."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from raysharded.cluster.embedded import is_embedded
from raysharded.config import LoadOptions
from raysharded.engine.pipeline import assign_gpus
from raysharded.errors import InputError
from raysharded.stage.device_memory import ALLOCATOR_ENV

_BOOKING_SECONDS = 60


@dataclass(frozen=True)
class Slot:
    """Where one actor is to start."""

    on_gpu: bool = False
    forced_gpu: int | None = None
    """Among the node's visible GPUs; None takes the one that Ray booked."""
    actor_options: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Placement:
    slots: list[Slot]
    group: PlacementGroup | None = None

    def release(self) -> None:
        if self.group is not None:
            remove_placement_group(self.group)


def count_gpus() -> int:
    return int(ray.cluster_resources().get("GPU", 0))


def place(options: LoadOptions, stages: int) -> Placement:
    if options.gpus and sum(node["Alive"] for node in ray.nodes()) > 1:
        raise InputError("--gpus chooses among one machine's GPUs; this cluster has several nodes.")
    gpus = assign_gpus(options.gpus, count_gpus(), stages)
    if not gpus:
        # Stages pin themselves to cores. Booking CPUs would leave more stages than cores waiting.
        return Placement([Slot(actor_options={"scheduling_strategy": "SPREAD"})] * stages)
    if options.gpus or is_embedded():
        # Ray cannot book a particular GPU, and nobody else books on an embedded cluster.
        variables = ALLOCATOR_ENV | {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}
        forced = {"runtime_env": {"env_vars": variables}, "scheduling_strategy": "DEFAULT"}
        return Placement([Slot(True, gpu, forced) for gpu in gpus])
    return _book(gpus)


def _book(gpus: list[int]) -> Placement:
    count = len(set(gpus))
    group = placement_group([{"GPU": 1}] * count, strategy="PACK")
    if not group.wait(_BOOKING_SECONDS):
        remove_placement_group(group)
        raise InputError(
            f"The Ray cluster did not have {count} free GPU(s) within {_BOOKING_SECONDS} s. "
            "End what holds them, or use fewer --stages."
        )
    slots = [
        Slot(
            on_gpu=True,
            actor_options={
                # Ray counts in ten-thousandths.
                "num_gpus": 10_000 // gpus.count(gpu) / 10_000,
                "scheduling_strategy": PlacementGroupSchedulingStrategy(group, gpu),
                "runtime_env": {"env_vars": ALLOCATOR_ENV},
            },
        )
        for gpu in gpus
    ]
    return Placement(slots, group)
