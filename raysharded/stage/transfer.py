"""Copies between the host and a device that never wait for the device.

PyTorch's pinned allocator reuses a staging buffer only once its copy has run.
"""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor


def staged(array: np.ndarray, device: torch.device) -> Tensor:
    """A copy in host memory from which that device can read by itself."""
    dtype = getattr(torch, array.dtype.name)
    tensor = torch.empty(array.shape, dtype=dtype, pin_memory=device.type == "cuda")
    tensor.numpy()[...] = array
    return tensor


def to_device(array: np.ndarray, device: torch.device) -> Tensor:
    return staged(array, device).to(device, non_blocking=True)


def to_host(tensor: Tensor) -> Tensor:
    """Read the result only after the device has run what has been launched so far."""
    return tensor.to("cpu", non_blocking=True)


class Marker:
    """A point in a device's work: all that has been launched so far."""

    def __init__(self, device: torch.device) -> None:
        self._event = (
            torch.cuda.current_stream(device).record_event() if device.type == "cuda" else None
        )

    def is_reached(self) -> bool:
        return self._event is None or self._event.query()
