"""How much memory each stage may take: on its device, and beside that on its node."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from operator import le

from raysharded.config import GIB, LoadOptions
from raysharded.stage.device import DeviceInfo

UNLIMITED = 2**60


def has_cpu_stage(devices: Sequence[DeviceInfo]) -> bool:
    """Whether the last stage is on a CPU, after GPUs."""
    return devices[0].kind != devices[-1].kind


def cpu_stage_memory(devices: Sequence[DeviceInfo]) -> int:
    """What a CPU stage after GPUs can have, by the least of its node's readings."""
    cpu, hosts = devices[-1], [device.host for device in devices if device.host]
    readings = [own.available_bytes for own in hosts if cpu.host and own.name == cpu.host.name]
    return min([cpu.available_bytes, *readings])


def stage_budgets(options: LoadOptions, devices: list[DeviceInfo]) -> list[int]:
    """What was asked for, scaled down where a device has less than its stages' sum."""
    if has_cpu_stage(devices):
        stated = round(options.cpu_memory[-1] * GIB) if options.cpu_memory else 0
        return [*stage_budgets(options, devices[:-1]), min(stated, cpu_stage_memory(devices))]
    available = _least((device.identity, device.available_bytes) for device in devices)
    if options.gpu_memory:
        asked = [round(size * GIB) for size in options.gpu_memory]
    else:
        asked = [available[device.identity] for device in devices]
    totals = total_by((device.identity for device in devices), asked)
    return [
        min(size, size * available[device.identity] // max(totals[device.identity], 1))
        for device, size in zip(devices, asked, strict=True)
    ]


@dataclass(frozen=True)
class HostBudgets:
    """For what stages keep in host memory, outside their devices' budgets."""

    nodes: list[str]
    """Of each stage. GPUs that are only imagined are on a node without a name."""
    stages: list[int]
    """The most that each may offload."""
    shared: dict[str, int]
    """The most that the stages of a node may offload together."""
    available: dict[str, int]
    """The most that they may hold together, with their tables."""

    @classmethod
    def of(cls, options: LoadOptions, devices: list[DeviceInfo]) -> HostBudgets:
        if devices[0].kind == "cpu":  # Its budget comes out of the same memory.
            nodes = [device.identity for device in devices]
            taken = total_by(nodes, stage_budgets(options, devices))
            available = _least((d.identity, d.available_bytes - taken[d.identity]) for d in devices)
            default, stated = dict.fromkeys(nodes, 0), options.gpu_memory and options.cpu_memory
        else:
            nodes = [device.host.name if device.host else "" for device in devices]
            hosts = [device.host for device in devices if device.host]
            available = {"": UNLIMITED} | _least((h.name, h.available_bytes) for h in hosts)
            shares = ((h.name, min(h.default_bytes, h.available_bytes)) for h in hosts)
            default = {"": 0} | _least(shares)
            stated = options.cpu_memory
            if has_cpu_stage(devices):
                default, stated = dict.fromkeys(nodes, 0), None
        if not stated:
            return cls(nodes, [default[node] for node in nodes], default, available)
        sizes = stated if len(stated) > 1 else stated * len(devices)
        stages = [
            min(round(size * GIB), available[n]) for size, n in zip(sizes, nodes, strict=False)
        ]
        shared = {
            node: min(size, available[node]) for node, size in total_by(nodes, stages).items()
        }
        return cls(nodes, stages, shared, available)

    @classmethod
    def for_training(cls, options: LoadOptions, devices: list[DeviceInfo]) -> HostBudgets:
        """GPUs that are only imagined get whatever the layers' inputs need."""
        own = cls.of(options, devices)
        return own if options.cpu_memory or any(own.nodes) else own.unlimited()

    def allow(self, needs: Sequence[int]) -> bool:
        """Whether the stages may offload that much."""
        totals = total_by(self.nodes, needs).items()
        return all(map(le, needs, self.stages)) and all(n <= self.shared[x] for x, n in totals)

    def unlimited(self) -> HostBudgets:
        most = dict.fromkeys(self.nodes, UNLIMITED)
        return HostBudgets(self.nodes, [UNLIMITED] * len(self.nodes), most, most)

    def overdrawn(self, needs: Sequence[int]) -> dict[str, int]:
        """The nodes that do not have what their stages need, with that need."""
        totals = total_by(self.nodes, needs).items()
        return {node: total for node, total in totals if total > self.available[node]}


def total_by(names: Iterable[str], sizes: Iterable[int]) -> Counter[str]:
    totals: Counter[str] = Counter()
    for name, size in zip(names, sizes, strict=True):
        totals[name] += size
    return totals


def _least(readings: Iterable[tuple[str, int]]) -> dict[str, int]:
    """Stages read the same memory at different times."""
    return dict(sorted(readings, reverse=True))
