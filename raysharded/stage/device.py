"""Describe a device to the planner."""

from __future__ import annotations

import os
import shutil
import sysconfig
import time
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import psutil
import torch

from raysharded.errors import InputError, summary
from raysharded.kernels.x86 import library
from raysharded.stage.host_memory import free_by_limit

_SMALLEST_CONTEXT_BYTES = 256 * 2**20
_PCIE_LANE_RATES = {1: 0.25e9, 2: 0.5e9, 3: 0.985e9, 4: 1.969e9, 5: 3.938e9, 6: 7.563e9}
"""Bytes per second, by generation."""
_PCIE_EFFICIENCY = 0.87


class Host(NamedTuple):
    name: str
    available_bytes: int
    """The most that this pipeline's stages there can take in all, without swapping."""
    default_bytes: int
    """Their share of that for offloading, unless `--cpu-memory` is given."""


@dataclass(frozen=True)
class DeviceInfo:
    kind: str
    """`cuda` or `cpu`."""
    name: str
    identity: str
    """Equal for stages that share the device's memory."""
    available_bytes: int
    bandwidth: float = 0
    """Of its memory, in bytes per second: rated, or stated by the user. 0 if unknown."""
    cores: int = 1
    """Of a CPU stage."""
    capability: tuple[int, int] = (9, 0)
    obstacle: str | None = None
    """Why the fast kernels for this kind of device cannot run on it."""
    host: Host | None = field(default=None, compare=False)
    """None if budgets are all that is known of it."""
    link_bandwidth: float = field(default=0, compare=False)
    """Of copies from the host to a GPU, in bytes per second. 0 if unknown."""

    @property
    def has_bfloat16(self) -> bool:
        return self.kind == "cpu" or self.capability >= (8, 0)


def available_host_memory() -> int:
    """What this process can take now without swapping, and without being killed for it."""
    return min(free_by_limit().values())


def describe_cpu(cores: int, node: str = "") -> DeviceInfo:
    available = available_host_memory()
    return DeviceInfo("cpu", "CPU", node, available, cores=cores, obstacle=library.obstacle())


def choose_gpu(index: int) -> None:
    """Make it the only GPU that this process sees. CUDA must not have started."""
    if visible := os.environ.get("CUDA_VISIBLE_DEVICES"):
        os.environ["CUDA_VISIBLE_DEVICES"] = visible.split(",")[index]
    else:
        os.environ.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
        os.environ["CUDA_VISIBLE_DEVICES"] = str(index)


def cuda_ordinal(index: int) -> int:
    """PyTorch's number for the GPU that `choose_gpu` would take. CUDA may have started.

    Indices are nvidia-smi's, which follow the PCI bus, while CUDA puts the fastest GPU first. A
    user who sets one of CUDA's two variables gets the numbering that any other program would have.
    """
    if os.environ.get("CUDA_VISIBLE_DEVICES") or "CUDA_DEVICE_ORDER" in os.environ:
        return index

    def address(ordinal: int) -> tuple[int, int, int]:
        gpu: Any = torch.cuda.get_device_properties(ordinal)  # Its stub lacks these fields.
        return gpu.pci_domain_id, gpu.pci_bus_id, gpu.pci_device_id

    return sorted(range(max(torch.cuda.device_count(), index + 1)), key=address)[index]


def describe_gpu(index: int, ask_free: bool = True) -> DeviceInfo:
    """Asking what is free makes a CUDA context, which then holds memory on that GPU."""
    try:
        ordinal = cuda_ordinal(index)
        properties = torch.cuda.get_device_properties(ordinal)
    except (RuntimeError, AssertionError) as error:  # A build without CUDA raises the latter.
        raise InputError(_why_unusable(error)) from None
    available = properties.total_memory
    if ask_free:
        # A budget covers the context too, and ours is no longer counted as free.
        available = torch.cuda.mem_get_info(ordinal)[0] + _SMALLEST_CONTEXT_BYTES
    capability = (properties.major, properties.minor)
    bandwidth = 2e3 * properties.memory_clock_rate * properties.memory_bus_width / 8
    return DeviceInfo(
        kind="cuda",
        name=properties.name,
        identity=str(properties.uuid),
        available_bytes=available,
        bandwidth=bandwidth,
        capability=capability,
        obstacle=_triton_obstacle(capability),
        link_bandwidth=_link_bandwidth(f"GPU-{properties.uuid}"),
    )


def _link_bandwidth(uuid: str) -> float:
    """From the best generation, since an idle link takes a lower one, and the lanes in use."""
    import pynvml

    try:
        pynvml.nvmlInit()
        gpu = pynvml.nvmlDeviceGetHandleByUUID(uuid)
        generation = pynvml.nvmlDeviceGetMaxPcieLinkGeneration(gpu)
        lanes = pynvml.nvmlDeviceGetCurrPcieLinkWidth(gpu)
    except pynvml.NVMLError:
        return 0
    return _PCIE_EFFICIENCY * _PCIE_LANE_RATES.get(generation, 0) * lanes


def _why_unusable(error: Exception) -> str:
    import pynvml

    built_for, driver, cause = torch.version.cuda, "the NVIDIA driver", summary(error).rstrip(".")
    with suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        major, rest = divmod(pynvml.nvmlSystemGetCudaDriverVersion(), 1000)
        driver += f" {pynvml.nvmlSystemGetDriverVersion()} (up to CUDA {major}.{rest // 10})"
        if built_for and major < int(built_for.split(".")[0]):
            cause = "the driver is too old"
    return (
        f"PyTorch {torch.__version__} ({f'for CUDA {built_for}' if built_for else 'without CUDA'}) "
        f"cannot use the GPU with {driver}: {cause}. Install a PyTorch and a driver that match, or "
        "run on CPUs with --num-gpus 0."
    )


def copy_bandwidth(device: torch.device) -> float:
    """Bytes read plus bytes written per second, by a copy far larger than any cache."""
    on_gpu = device.type == "cuda"
    source = torch.ones(2**28 if on_gpu else 2**26, device=device)
    target, copies, times = source.clone(), 10 if on_gpu else 1, []
    for _ in range(5):
        began = time.perf_counter()
        for _ in range(copies):
            target.copy_(source)
        target[0].item()
        times.append((time.perf_counter() - began) / copies)
    return 2 * source.nbytes / median(times)


def _triton_obstacle(capability: tuple[int, int]) -> str | None:
    if capability < (8, 0):
        return "Triton needs compute capability 8.0, and this GPU has {}.{}".format(*capability)
    if find_spec("triton") is None:
        return "Triton is not installed"
    if not any(shutil.which(name) for name in (os.environ.get("CC", "gcc"), "clang")):
        return "Triton needs a C compiler, and neither gcc nor clang is installed"
    if not Path(sysconfig.get_path("include"), "Python.h").is_file():
        return "Triton needs Python's C headers (python3-dev), and they are not installed"
    return None


def pin_to_cores(cores: list[int]) -> None:
    if hasattr(os, "sched_setaffinity"):
        for thread in psutil.Process().threads():
            try:
                os.sched_setaffinity(thread.id, cores)
            except ProcessLookupError:
                continue
    torch.set_num_threads(len(cores))


def usable_cores() -> list[int]:
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))
