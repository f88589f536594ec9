"""How replicas divide their nodes' memory. The nodes and the processes here are only figures."""

import itertools
from types import SimpleNamespace

import pytest

from raysharded.config import GIB
from raysharded.engine.hosts import COORDINATOR_BYTES, PROCESS_BYTES
from raysharded.stage.host_memory import MemoryReport, ProcessId

pytest.importorskip("ray")

from raysharded.cluster import host_survey
from raysharded.cluster.nodes import Node
from raysharded.cluster.placement import Reservation
from raysharded.cluster.process_registry import ProcessRegistry

STAGE, STORE = PROCESS_BYTES["cuda"], 2 * GIB


def node(name="a", gpus=8):
    return Node(name, name, name, (name, 0), 1, gpus, STORE)


class Machine:
    """With pods that may have limits of their own, and the notes of one application."""

    def __init__(self, size, **pods):
        self.size, self.pods, self.held, self.pod_of, self.notes = size, pods, {}, {}, {}
        self.read, self.write = self.notes.get, self.notes.__setitem__
        self.before_report = lambda: None

    def start(self, pod):
        process = ProcessId(len(self.pod_of), 0)
        self.held[process], self.pod_of[process] = GIB, pod
        return process

    def report(self, pod, processes):
        self.before_report()
        free = {"machine": self.size - sum(self.held.values())}
        if pod in self.pods:
            used = sum(size for each, size in self.held.items() if self.pod_of[each] == pod)
            free[pod] = self.pods[pod] - used
        return MemoryReport(
            free, {each: self.held[each] for each in processes if each in self.held}
        )


class Replica:
    def __init__(self, machine, nodes, number=0, of=1, booked=False):
        self.machine, self.nodes = machine, nodes
        registry = ProcessRegistry(number, of, machine)
        self.survey = host_survey.HostSurvey(registry, len(nodes) * booked)
        self.processes = [machine.start(each.name) for each in nodes]
        devices = [Reservation(each, object() if booked else None, 0) for each in nodes]
        self.handles = [SimpleNamespace(reservation=each, holds=None) for each in devices]

    def hosts(self):
        def ask(questions):
            return [self.machine.report(self.nodes[s].name, its) for s, its in questions.items()]

        return list(self.survey.run(self.handles, self.processes, ask).values())

    def pin(self, size):
        for process, handle in zip(self.processes, self.handles, strict=True):
            self.machine.held[process] = size + STAGE
            handle.holds, handle.host_bytes = True, size
        self.survey.has_loaded = True


def test_the_default_is_seven_tenths_of_what_the_store_leaves():
    [host] = Replica(Machine(102 * GIB), [node()] * 2).hosts()
    assert host == ("a", 100 * GIB - 2 * STAGE - COORDINATOR_BYTES, 70 * GIB)


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_replicas_get_the_same_share_whenever_they_start(order):
    machine, hosts = Machine(122 * GIB), []
    for number in order:
        hosts += (replica := Replica(machine, [node()], number, of=3)).hosts()
        replica.pin(hosts[-1].available_bytes if number else GIB)  # One has only begun to load.
    assert len(set(hosts)) == 1
    assert hosts[0].available_bytes == 40 * GIB - STAGE - COORDINATOR_BYTES


def test_a_later_replica_bears_what_another_program_has_taken():
    machine = Machine(102 * GIB)
    first = Replica(machine, [node()], 0, of=2)
    first.pin(first.hosts()[0].available_bytes)
    machine.size -= 20 * GIB
    second = Replica(machine, [node()], 1, of=2)
    second.pin(second.hosts()[0].available_bytes)
    assert machine.size - sum(machine.held.values()) == STORE + COORDINATOR_BYTES


@pytest.mark.parametrize(("gpus", "replicas", "share"), [(2, 4, 1), (8, 2, 0.5), (8, 16, 0.25)])
def test_a_node_is_shared_only_with_replicas_that_could_book_its_gpus(gpus, replicas, share):
    [host] = Replica(Machine(102 * GIB), [node(gpus=gpus)] * 2, of=replicas, booked=True).hosts()
    assert host.available_bytes == share * 100 * GIB - 2 * STAGE - COORDINATOR_BYTES


@pytest.mark.parametrize(
    ("limits", "pools"),
    [({}, [50, 50]), ({"a": 82, "b": 12}, [80, 10]), ({"a": 92, "b": 62}, [60, 40])],
)
def test_two_pods_do_not_both_count_their_machine(limits, pools):
    machine = Machine(104 * GIB, **{pod: size * GIB for pod, size in limits.items()})
    hosts = Replica(machine, [node("a"), node("b")]).hosts()
    assert [host.available_bytes + STAGE + COORDINATOR_BYTES for host in hosts] == [
        size * GIB for size in pools
    ]


@pytest.mark.parametrize("whole_replica", [False, True])
def test_a_successor_waits_for_the_dead_and_finds_as_much_as_they_did(whole_replica, monkeypatch):
    monkeypatch.setattr(host_survey, "_POLL_SECONDS", 0)
    machine = Machine(102 * GIB)
    replica = Replica(machine, [node()] * 2)
    [before] = replica.hosts()
    replica.pin(before.available_bytes // 2)
    if whole_replica:
        dead, replica = replica.processes, Replica(machine, [node()] * 2)
    else:
        dead, replica.processes[1] = replica.processes[1:], machine.start("a")
        replica.handles[1].holds = None
    exits = iter([[], [], dead])
    machine.before_report = lambda: [machine.held.pop(process) for process in next(exits)]
    [after] = replica.hosts()
    assert after.default_bytes == before.default_bytes
    assert 0 <= after.available_bytes - before.available_bytes <= COORDINATOR_BYTES


def test_the_memory_of_a_stage_that_will_not_exit_is_not_counted(monkeypatch, logged):
    monkeypatch.setattr(host_survey, "_EXIT_SECONDS", 0)
    machine = Machine(102 * GIB)
    (first := Replica(machine, [node()])).hosts()
    first.pin(60 * GIB - STAGE)
    assert Replica(machine, [node()]).hosts()[0].default_bytes == 28 * GIB
    assert "has not exited" in logged.text


def test_survivors_keep_what_they_hold_when_another_program_takes_the_rest():
    machine = Machine(102 * GIB)
    (replica := Replica(machine, [node()])).hosts()
    replica.pin(60 * GIB)
    machine.size = 60 * GIB + STAGE
    assert replica.hosts() == [("a", 60 * GIB, 60 * GIB)]
