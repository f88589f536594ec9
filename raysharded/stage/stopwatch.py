"""Time a step on its device, and tell when it has finished."""

from __future__ import annotations

import time

import torch


class Stopwatch:
    """Times what is launched on a device between its making and `stop`."""

    def __init__(self, device: torch.device) -> None:
        self._began = time.perf_counter()
        self._events = [self._mark()] if device.type == "cuda" else []

    @staticmethod
    def _mark() -> torch.cuda.Event:
        (event := torch.cuda.Event(enable_timing=True)).record()
        return event

    def stop(self) -> None:
        self._on_host = time.perf_counter() - self._began
        if self._events:
            self._events.append(self._mark())

    def has_stopped(self) -> bool:
        return not self._events or self._events[1].query()

    def seconds(self) -> float:
        """This waits for the device."""
        if not self._events:
            return self._on_host
        self._events[1].synchronize()
        return self._events[0].elapsed_time(self._events[1]) / 1e3
