"""Host memory of an exact size that a GPU's kernels can read and write."""

from __future__ import annotations

import mmap
import weakref
from contextlib import suppress

import torch
from torch import Tensor


def host_memory(size: int, device: torch.device) -> Tensor:
    """Bytes in the host's memory, as a tensor of that device. Raises `OSError` if it cannot.

    PyTorch's pinned allocator would round the size up to a power of two, and keep what is freed.
    """
    pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    if device.type != "cuda":
        return torch.frombuffer(pages, dtype=torch.uint8)
    pages.madvise(mmap.MADV_DONTFORK)  # A fork would copy pinned pages at once.
    with suppress(OSError):  # Huge pages are pinned twice as fast, where the kernel has them.
        pages.madvise(mmap.MADV_HUGEPAGE)
    with torch.cuda.device(device):
        return torch.as_tensor(_Pinned(torch.frombuffer(pages, dtype=torch.uint8)), device=device)


class _Pinned:
    """A tensor that is made from it keeps it alive."""

    def __init__(self, memory: Tensor) -> None:
        from cuda.bindings import driver

        stream = torch.cuda.current_stream()
        stream.query()  # Gives this thread the device's context.
        flags = driver.CU_MEMHOSTREGISTER_DEVICEMAP
        if error := driver.cuMemHostRegister(memory.data_ptr(), len(memory), flags)[0]:
            raise OSError(f"CUDA answered {error.name}")
        weakref.finalize(self, _unpin, memory, stream.device).atexit = False
        address = int(driver.cuMemHostGetDevicePointer(memory.data_ptr(), 0)[1])
        self.__cuda_array_interface__ = {
            "shape": (len(memory),),
            "typestr": "|u1",
            "data": (address, False),
            "version": 2,
        }


def _unpin(memory: Tensor, device: torch.device) -> None:
    from cuda.bindings import driver

    # After a fault of the device, its context holds the pages until the process ends.
    with suppress(RuntimeError), torch.cuda.device(device):
        torch.cuda.synchronize()
        driver.cuMemHostUnregister(memory.data_ptr())
