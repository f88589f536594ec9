"""Hold a process to its budget on a GPU, and measure what it has held on its device."""

from __future__ import annotations

import logging
import os
import re
import time
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

from raysharded.errors import summary

log = logging.getLogger(__name__)

_ALLOCATOR_VARIABLES = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")
_PROBE_BYTES = 32 * 2**20


class MemoryUse(NamedTuple):
    process_peak: int | None
    """On a GPU: the allocator's peak, and what the driver counts for the process beyond that."""
    allocator_peak: int | None = None
    """The most that PyTorch's allocator has held, slack included."""
    transient_peak: int | None = None
    """The most that tensors have taken above those that stay, since this was last asked."""
    host_peak: int | None = None
    """On a GPU: the process's peak resident size, with its pinned memory and its mapped files."""


def prefer_expandable_segments(device: torch.device) -> None:
    """Without them, PyTorch's allocator wastes up to a megabyte per tensor and fragments.

    Call it before the first allocation. A user's own settings for the allocator stay as they are.
    """
    if any(map(os.environ.get, _ALLOCATOR_VARIABLES)):
        return
    torch._C._accelerator_setAllocatorSettings("expandable_segments:True")
    try:
        torch.empty(1, device=device)
    except RuntimeError as error:  # vGPUs and Jetsons lack driver calls that they need.
        log.warning("This GPU goes without expandable segments: %s", summary(error))
        torch._C._accelerator_setAllocatorSettings("expandable_segments:False")


def limit(index: int, allocator_bytes: int | None) -> None:
    """Make PyTorch raise rather than hold more than this. None lifts the limit."""
    total = torch.cuda.get_device_properties(index).total_memory
    fraction = 1.0 if allocator_bytes is None else min(allocator_bytes / total, 1.0)
    torch.cuda.set_per_process_memory_fraction(fraction, index)


class Meter:
    """PyTorch resets its peaks only all together, so the overall one is kept here."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._peak = device, 0

    def read(self) -> MemoryUse:
        """Call it while no step is running."""
        device = self._device
        if device.type != "cuda":
            return MemoryUse(peak_resident_bytes())
        torch.cuda.synchronize(device)
        self._peak = max(self._peak, torch.cuda.max_memory_reserved(device))
        transient = torch.cuda.max_memory_allocated(device) - torch.cuda.memory_allocated(device)
        outside = _outside_allocator(device)
        torch.cuda.reset_peak_memory_stats(device)
        process_peak = None if outside is None else self._peak + outside
        return MemoryUse(process_peak, self._peak, transient, peak_resident_bytes())


class Gauge:
    """What PyTorch holds on a GPU now, or else the process's resident memory. Cheap to ask."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._bytes, self._fresh_until = device, 0, 0.0

    def read(self) -> int:
        if (now := time.monotonic()) >= self._fresh_until:
            self._fresh_until = now + 1
            if self._device.type == "cuda":
                self._bytes = torch.cuda.memory_reserved(self._device)
            else:
                self._bytes = psutil.Process().memory_info().rss
        return self._bytes


def peak_resident_bytes() -> int | None:
    """Not from `getrusage`, which also counts what the parent process held before `exec`."""
    status = Path("/proc/self/status")
    found = re.search(r"VmHWM:\s*(\d+) kB", status.read_text()) if status.exists() else None
    return int(found[1]) * 1024 if found else None


def _outside_allocator(device: torch.device) -> int | None:
    """None where the driver does not tell, as under WSL."""
    import pynvml

    def by_process() -> dict[int, int]:
        gpu = pynvml.nvmlDeviceGetHandleByUUID(
            f"GPU-{torch.cuda.get_device_properties(device).uuid}"
        )
        processes = pynvml.nvmlDeviceGetComputeRunningProcesses(gpu)
        return {each.pid: each.usedGpuMemory for each in processes if each.usedGpuMemory}

    try:
        pynvml.nvmlInit()
        if ours := by_process().get(os.getpid()):
            return ours - torch.cuda.memory_reserved(device)
        # In a container the driver has other process ids; ours is the one that grows when we do.
        torch.cuda.empty_cache()
        before, held = by_process(), torch.cuda.memory_reserved(device)
        probes = []
        while torch.cuda.memory_reserved(device) == held:
            probes.append(torch.empty(_PROBE_BYTES, dtype=torch.uint8, device=device))
        grown = [before[pid] for pid, used in by_process().items() if used > before.get(pid, used)]
        return grown[0] - held if len(grown) == 1 else None
    except (pynvml.NVMLError, torch.OutOfMemoryError):
        return None
