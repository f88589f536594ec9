"""Decode steps as CUDA graphs, one per batch size; a step is padded up to the next."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from raysharded.models.decoder import Inputs
from raysharded.protocol import SchedulerOutput
from raysharded.stage.inputs import Layout


def batch_sizes(largest: int) -> list[int]:
    sizes = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768)
    return [*(size for size in sizes if size < largest), largest]


@cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """Always the same one, since cuBLAS keeps a workspace for each stream that it has seen."""
    return torch.cuda.Stream(device)


class DecodeGraphs:
    def __init__(
        self,
        forward: Callable[[Inputs, Tensor], Tensor],
        hidden: Tensor,
        output: Tensor,
        blocks_per_sequence: int,
        adapted: bool,
    ) -> None:
        """`hidden` and `output` are the buffers that all graphs share, a row per sequence."""
        self._hidden, self._output = hidden, output
        largest = len(output)
        self._sizes = batch_sizes(largest)
        room = Layout(largest, largest).header_size + largest * blocks_per_sequence
        self._indices = hidden.new_zeros(room, dtype=torch.int32)
        # Pinned, so that a copy costs the host no more than a launch.
        self._staged_indices = torch.empty(room, dtype=torch.int32, pin_memory=True)
        self._staged_hidden = torch.empty_like(hidden, device="cpu", pin_memory=True)
        self._index_room = self._staged_indices.numpy()
        self._hidden_room = self._staged_hidden.view(torch.uint8).numpy()
        self._graphs: dict[int, torch.cuda.CUDAGraph] = {}

        pool, stream = torch.cuda.graph_pool_handle(), _capture_stream(hidden.device)
        stream.wait_stream(torch.cuda.current_stream())
        # Largest first, so that the others fit in the memory that it leaves in the pool.
        for size in reversed(self._sizes):
            inputs = Layout(size, size).view(self._indices, size, longest_query=1, adapted=adapted)
            graph = self._graphs[size] = torch.cuda.CUDAGraph()
            with torch.cuda.stream(stream):
                self._upload(SchedulerOutput.empty(), size)
                forward(inputs, hidden[:size])  # Compiling cannot be captured.
            with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
                output[:size].copy_(forward(inputs, hidden[:size]))

    def replay(self, step: SchedulerOutput) -> Tensor:
        """Wait for the result before the next replay, which reuses its buffers."""
        rows = len(step.token_ids)
        size = self._sizes[bisect_left(self._sizes, rows)]
        self._upload(step, size)
        if step.hidden is not None:
            self._hidden_room[:rows] = step.hidden
            self._hidden[:rows].copy_(self._staged_hidden[:rows], non_blocking=True)
        self._graphs[size].replay()
        return self._output[:rows]

    def _upload(self, step: SchedulerOutput, size: int) -> None:
        packed = Layout(size, size).pack(step)
        used = slice(len(packed))
        self._index_room[used] = packed
        self._indices[used].copy_(self._staged_indices[used], non_blocking=True)
