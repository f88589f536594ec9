"""Read how much host memory is free, and how much of it a process holds."""

from __future__ import annotations

import os
import re
import socket
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import psutil

from raysharded.stage import container
from raysharded.stage.container import MemoryLimit

EMBEDDED_STORE_BYTES = 2 * 2**30
"""The most that the embedded Ray's object store takes. Ray's default is 30% of the memory."""

_PROC = Path("/proc")
_KILL_THRESHOLD = 0.95
"""Above this share of a limit, Ray's memory monitor kills workers."""
_START_TIME_FIELD = 19


class ProcessId(NamedTuple):
    pid: int
    started: int
    """In clock ticks since the boot. It tells a process from a later one with the same pid."""


class MemoryReport(NamedTuple):
    free: dict[str, int]
    """See `free_by_limit`."""
    held: dict[ProcessId, int]
    """By those of the processes in question that are not gone; see `held_bytes`."""


def report(processes: Iterable[ProcessId]) -> MemoryReport:
    # What a process takes between the two readings then counts as used, and not twice as free.
    held = {each: size for each in processes if (size := held_bytes(each)) is not None}
    return MemoryReport(free_by_limit(), held)


def free_by_limit(if_idle: bool = False) -> dict[str, int]:
    """What can be taken under the machine's limit, and under each of the container's. Processes
    that are under the same limit have the same key for it, even in different containers."""
    memory, machine = psutil.virtual_memory(), _machine_id()
    limits = {f"{machine}/{inode}": limit for inode, limit in container.memory_limits().items()}
    limits[machine] = MemoryLimit(memory.total, memory.total - memory.available)
    share = min(float(os.environ.get("RAY_memory_usage_threshold", 1)), _KILL_THRESHOLD)  # noqa: SIM112
    return {
        key: max(int(share * limit.total) - (0 if if_idle else limit.used), 0)
        for key, limit in limits.items()
    }


def this_process() -> ProcessId:
    return ProcessId(pid := os.getpid(), _start_time(pid))


def held_bytes(process: ProcessId) -> int | None:
    """Without mapped files. None if it is gone, and 0 while it exits: the kernel may then take
    seconds to free what it had pinned."""
    try:
        if _start_time(process.pid) != process.started:
            return None
        status = (_PROC / f"{process.pid}/status").read_text()
    except OSError:
        return None
    if re.search(r"State:\s*Z", status) and re.search(r"Threads:\s*1\b", status):
        return None
    sizes = re.findall(r"Rss(?:Anon|Shmem):\s*(\d+)", status)
    # A sandbox such as gVisor gives only the sum.
    return 1024 * sum(map(int, sizes or re.findall(r"VmRSS:\s*(\d+)", status)))


def _start_time(pid: int) -> int:
    after_name = (_PROC / f"{pid}/stat").read_text().rpartition(")")[2]
    return int(after_name.split()[_START_TIME_FIELD])


def _machine_id() -> str:
    try:
        return (_PROC / "sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        return socket.gethostname()
