"""Choosing GPUs on a cluster. These exist only for Ray's scheduler, so no stage starts."""

import itertools
import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from raysharded import InputError
from tests import support

ray = pytest.importorskip("ray")

from raysharded.cluster import booking  # noqa: E402
from raysharded.cluster.booking import OnBookedGpus, fewest_nodes  # noqa: E402
from raysharded.cluster.nodes import live_nodes  # noqa: E402
from raysharded.cluster.placement import OnCpus  # noqa: E402
from tests.nodes.machines import Machine, start  # noqa: E402


@pytest.mark.parametrize("seed", range(50))
def test_no_choice_of_gpus_crosses_the_network_less(seed):
    chance = random.Random(seed)
    free = {node: chance.randint(0, 8) for node in range(chance.randint(1, 6))}
    count = chance.randint(1, 20)
    chosen = fewest_nodes(free, count)
    assert len(chosen) == min(count, sum(free.values())) and Counter(chosen) <= Counter(free)
    fewest = min(
        size
        for size in range(len(free) + 1)
        if any(sum(some) >= len(chosen) for some in itertools.combinations(free.values(), size))
    )
    assert len(list(itertools.groupby(chosen))) == fewest


@pytest.fixture(scope="module")
def machines():
    if torch.cuda.is_available():
        pytest.skip("this machine's own GPUs would be chosen too")
    machines = start(Machine(gpus=1), Machine(gpus=2))
    yield machines
    for machine in machines:
        machine.end()


def nodes_of(placement):
    return [reservation and reservation.node.id for reservation in placement.by_pp_rank]


def demanded_gpus():
    """What Ray's autoscaler is told."""
    from ray.core.generated.autoscaler_pb2 import GetClusterResourceStateReply

    raw = ray._private.worker.global_worker.gcs_client.get_cluster_resource_state()
    state = GetClusterResourceStateReply.FromString(raw).cluster_resource_state
    gangs = state.pending_gang_resource_requests
    return sum(request.resources_bundle["GPU"] for gang in gangs for request in gang.requests)


def wait_until_all_are_free():
    support.wait_until(
        lambda: ray.available_resources().get("GPU") == ray.cluster_resources()["GPU"]
    )


def test_neighbours_share_a_node_and_too_few_gpus_are_reported_by_node(machines):
    small, large = machines
    placement = OnBookedGpus(gpus=2, stages=4, seconds=30)
    assert nodes_of(placement) == [large.id] * 4 and len(set(placement.by_pp_rank)) == 2
    support.wait_until(lambda: ray.available_resources().get("GPU") == 1)
    with pytest.raises(InputError, match=r"not have 2 free GPU\(s\) within 1 s") as caught:
        OnBookedGpus(gpus=2, stages=2, seconds=1)
    assert all(part in str(caught.value) for part in (f"{small.id[:8]} 1 of 1", "0 of 2"))
    placement.release()
    wait_until_all_are_free()


def test_gpus_that_were_waited_for_are_not_lost_to_the_next_in_line(machines):
    from ray.util import placement_group, remove_placement_group

    def keeps_them():
        granted = placement_group([{"GPU": 1}] * 3)
        assert granted.wait(30)
        rival = placement_group([{"GPU": 1}] * 3)
        assert not rival.wait(2)
        nodes = fewest_nodes(booking._held_by(granted, live_nodes()), 3)
        reservations = booking._book(nodes, granted)
        for group in (rival, *(reservation.group for reservation in reservations)):
            remove_placement_group(group)
        wait_until_all_are_free()
        return len(reservations) == 3

    # Ray has no atomic handover. It retries the rival about once a second, and about one time in
    # twelve that falls into the gap, after which the product waits again.
    assert any(keeps_them() for _ in range(4))


def test_a_cpu_stage_that_was_left_out_returns_to_its_node(machines, monkeypatch):
    monkeypatch.setattr("raysharded.cluster.placement._FIRST_SHUN_SECONDS", 0)
    placement = OnCpus(stages=5)
    before = nodes_of(placement)
    placement.shun(placement.by_pp_rank[1:3])
    assert nodes_of(placement).count(None) == 2
    placement.refill()
    assert nodes_of(placement) == before


def test_the_autoscaler_sees_what_is_missing_at_the_start_and_after_a_loss(machines):
    small, large = machines
    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(OnBookedGpus, gpus=4, stages=4, seconds=90)
        support.wait_until(lambda: demanded_gpus() == 4)
        machines.append(added := Machine(gpus=1).join())
        placement = waiting.result()
    assert nodes_of(placement)[:2] == [large.id] * 2 and demanded_gpus() == 0

    added.end()
    assert [node.id for node in placement.refill()] == [added.id]
    assert Counter(nodes_of(placement)) == {large.id: 2, small.id: 1, None: 1}
    support.wait_until(lambda: demanded_gpus() == 1)
    machines.append(spare := Machine(gpus=1).join())
    support.wait_until(lambda: placement.refill() or spare.id in nodes_of(placement))
    placement.release()
    wait_until_all_are_free()
    assert demanded_gpus() == 0
