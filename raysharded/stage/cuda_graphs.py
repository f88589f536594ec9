"""Decode steps as CUDA graphs, one per batch size; a step is padded up to the next."""

from __future__ import annotations

import warnings
from bisect import bisect_left
from collections.abc import Callable
from functools import cache, partial

import torch
from torch import Tensor

from raysharded.kernels.interface import Kernels, blocks_for
from raysharded.layers.context import PagedContext
from raysharded.protocol import SchedulerOutput
from raysharded.stage.inputs import Layout
from raysharded.stage.limits import Limits


class NotCapturableError(Exception):
    """The step waits for the GPU, as some of transformers' layers do."""


def batch_sizes(largest: int) -> list[int]:
    sizes = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768)
    return [*(size for size in sizes if size < largest), largest]


@cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """Always the same one, since cuBLAS keeps a workspace for each stream that it has seen."""
    return torch.cuda.Stream(device)


def _check_capturable(run: Callable[[], object]) -> None:
    """Beforehand, since a capture that fails leaves its stream unusable."""
    with warnings.catch_warnings(action="ignore"):  # PyTorch calls this mode a prototype.
        torch.cuda.set_sync_debug_mode("error")
        try:
            run()
        except RuntimeError as error:
            if "synchronizing" not in str(error):
                raise
            raise NotCapturableError(str(error)) from error
        finally:
            torch.cuda.set_sync_debug_mode("default")


class DecodeGraphs:
    def __init__(
        self,
        forward: Callable[[PagedContext, Tensor], Tensor],
        kernels: Kernels,
        limits: Limits,
        hidden: Tensor,
        output: Tensor,
        adapted: bool,
    ) -> None:
        """`hidden` and `output` are the buffers that all graphs share, a row per sequence."""
        self._hidden, self._output = hidden, output
        largest = len(output)
        self._sizes = batch_sizes(largest)
        recurrent = limits.pools.states > 0
        self._layouts = {size: Layout(size, size, limits.window, recurrent) for size in self._sizes}
        tables = bool(limits.pools.full) + bool(limits.pools.window)
        room = self._layouts[largest].header_size + tables * largest * blocks_for(limits.context)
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
            ctx = self._layouts[size].view(
                self._indices,
                kernels,
                decodes=size,
                longest_query=1,
                longest_context=limits.context,
                adapted=adapted,
            )
            graph = self._graphs[size] = torch.cuda.CUDAGraph()
            with torch.cuda.stream(stream):
                self._upload(SchedulerOutput.empty(), size)
                forward(ctx, hidden[:size])  # Compiling cannot be captured.
                if size in (1, largest):
                    _check_capturable(partial(forward, ctx, hidden[:size]))
            with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
                output[:size].copy_(forward(ctx, hidden[:size]))

    def replay(self, step: SchedulerOutput) -> Tensor:
        """Wait for the result before the next replay, which reuses its buffers."""
        rows = len(step.token_ids)
        size = self._sizes[bisect_left(self._sizes, rows)]
        self._upload(step, size)
        if step.hidden is not None:
            self._hidden_room[:rows] = step.hidden
            self._hidden[:rows].copy_(self._staged_hidden[:rows], non_blocking=True)
            if rows < size:  # Rows left from earlier steps would each read experts of their own.
                self._hidden[rows:size].zero_()
        self._graphs[size].replay()
        return self._output[:rows]

    def _upload(self, step: SchedulerOutput, size: int) -> None:
        packed = self._layouts[size].pack(step, as_decodes=True)
        used = slice(len(packed))
        self._index_room[used] = packed
        self._indices[used].copy_(self._staged_indices[used], non_blocking=True)
