"""A stage's layers as CUDA graphs, in a few sizes; a step is padded up to the next.

In a decode graph each token attends as a sequence of its own, which also suits draft tokens and
very short prompts. A prompt graph has places for decodes and for a few prompts.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor

from raysharded.kernels.interface import Kernels
from raysharded.layers.context import PagedContext
from raysharded.protocol import SchedulerOutput, StageInput
from raysharded.stage.block_tables import BlockTables
from raysharded.stage.input_batch import InputBatch
from raysharded.stage.inputs import AdapterIndex, Layout
from raysharded.stage.limits import CHEAP_ROWS, MOST_REREAD_TOKENS, Limits
from raysharded.stage.transfer import staged

if TYPE_CHECKING:
    from torch.cuda import _POOL_HANDLE

_PROMPT_PLACES, _PROMPT_GRAPH_STEP = 12, 64
# A prompt graph does not split a decode's context over the GPU, as few long ones need.
_FEW_DECODES, _LONG_CONTEXT = 32, 8192


class NotCapturableError(Exception):
    """The step waits for the GPU, as some of transformers' layers do."""


def batch_sizes(largest: int) -> list[int]:
    sizes = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768)
    return [*(size for size in sizes if size < largest), largest]


def prompt_sizes(largest: int) -> range:
    return range(_PROMPT_GRAPH_STEP, largest + 1, _PROMPT_GRAPH_STEP)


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


@contextmanager
def _on_capture_stream() -> Iterator[None]:
    current = torch.cuda.current_stream()
    stream = _capture_stream(current.device)
    stream.wait_stream(current)
    try:
        with torch.cuda.stream(stream):
            yield
    finally:
        current.wait_stream(stream)


@contextmanager
def capturing(pool: _POOL_HANDLE) -> Iterator[torch.cuda.CUDAGraph]:
    """Unlike `torch.cuda.graph`, it does not empty the allocator's cache each time."""
    graph = torch.cuda.CUDAGraph()
    with _on_capture_stream():
        graph.capture_begin(pool, capture_error_mode="thread_local")
        try:
            yield graph
        finally:
            graph.capture_end()


def prepare_capture(device: torch.device, dtype: torch.dtype) -> None:
    """Have cuBLAS take its workspace for the stream now, and not from a graph's pool."""
    with _on_capture_stream():
        square = torch.zeros(64, 64, device=device, dtype=dtype)
        torch.nn.functional.linear(square @ square, square, square[0])


def capture(run: Callable[[], object], pool: _POOL_HANDLE, check: bool) -> torch.cuda.CUDAGraph:
    """It runs once first, since compiling cannot be captured. With `check`, it runs once more, to
    raise `NotCapturableError` if need be."""
    with _on_capture_stream():
        run()
        if check:
            _check_capturable(run)
    with capturing(pool) as graph:
        run()
    return graph


class Graph(NamedTuple):
    layout: Layout
    ctx: PagedContext
    captured: torch.cuda.CUDAGraph
    indices: Tensor
    hidden: Tensor | None
    """As bytes; None on the first stage."""


class Staged(NamedTuple):
    """A step's inputs in pinned memory, all but its token ids and activations."""

    graph: Graph
    indices: Tensor
    hidden: Tensor | None


class CudaGraphs:
    def __init__(
        self,
        forward: Callable[[Tensor | None, PagedContext], Tensor],
        kernels: Kernels,
        limits: Limits,
        tables: BlockTables,
        hidden: Tensor | None,
        output: Tensor,
        with_adapters: bool,
    ) -> None:
        """`hidden` and `output` are the buffers that all graphs share, a row per token.
        `with_adapters` adds a second set of graphs, so that the base model's steps pay nothing."""
        self._output, self._tables = output, tables
        recurrent = limits.pools.states > 0
        layouts = [Layout(n, n, n, recurrent) for n in batch_sizes(limits.step_sequences)]
        for tokens in prompt_sizes(limits.graph_tokens):
            decodes = min(limits.step_sequences, tokens - _PROMPT_PLACES)
            layouts.append(Layout(tokens, decodes + _PROMPT_PLACES, decodes, recurrent))
        indices = output.new_zeros(max(each.size for each in layouts), dtype=torch.int32)
        self._graphs: dict[tuple[bool, bool], list[Graph]] = {}
        """By whether they take prompts and adapters; the smallest first."""

        nothing = SchedulerOutput.empty()
        padding = InputBatch(nothing, [], StageInput(np.empty(0, np.int32), nothing.spans))
        pool = torch.cuda.graph_pool_handle()

        def run(given: Tensor | None, ctx: PagedContext) -> None:
            output[: len(ctx.token_ids)].copy_(forward(given, ctx))

        # Largest first, so that the others fit in the memory that it leaves in the pool.
        for layout in sorted(layouts, key=lambda each: -each.tokens):
            takes_prompts, rows = layout.decodes < layout.sequences, slice(layout.tokens)
            for adapted in (False, True)[: 1 + with_adapters]:
                ctx = layout.view(
                    indices,
                    tables.blocks,
                    kernels,
                    longest_query=layout.tokens if takes_prompts else 1,
                    longest_context=limits.context,
                    adapted=adapted,
                )
                own = None if hidden is None else hidden[rows]
                alike = self._graphs.setdefault((takes_prompts, adapted), [])
                packed = torch.from_numpy(layout.pack(padding, tables, adapter_index=int))
                own_indices = indices[: layout.size].copy_(packed)
                captured = capture(partial(run, own, ctx), pool, not alike or layout.tokens == 1)
                as_bytes = None if own is None else own.view(torch.uint8)
                alike.insert(0, Graph(layout, ctx, captured, own_indices, as_bytes))

    def find(self, batch: InputBatch) -> Graph | None:
        """The fastest graph for a step, unless launching it by hand is faster."""
        step, tokens, adapted = batch.step, batch.num_tokens, bool(batch.adapters)
        if step.images or step.grid_positions is not None or step.last_visible is not None:
            return None
        by_tokens = self._graphs.get((False, adapted), ())
        graph = next((each for each in by_tokens if each.layout.tokens >= tokens), None)
        if tokens <= CHEAP_ROWS or tokens == len(batch.requests):
            return graph
        contexts = batch.starts + batch.lengths
        if (batch.lengths - 1) @ contexts.astype(np.int64) > MOST_REREAD_TOKENS:
            graph = None
        if batch.num_drafts.any() or (graph and batch.lengths.max() <= CHEAP_ROWS):
            return graph
        decodes = batch.num_single
        if len(batch.requests) - decodes >= _PROMPT_PLACES or (
            0 < decodes < _FEW_DECODES and contexts[:decodes].max() > _LONG_CONTEXT
        ):
            return graph
        fitting = (
            each
            for each in self._graphs.get((True, adapted), ())
            if each.layout.tokens >= tokens and each.layout.decodes >= decodes
        )
        return next(fitting, graph)

    def stage(self, graph: Graph, batch: InputBatch, adapter_index: AdapterIndex) -> Staged:
        indices = staged(graph.layout.pack(batch, self._tables, adapter_index), self._output.device)
        if graph.hidden is None:
            return Staged(graph, indices, None)
        hidden = torch.empty(graph.hidden.shape, dtype=torch.uint8, pin_memory=True)
        # Rows left from earlier steps would each read experts of their own.
        hidden.numpy()[batch.num_tokens :] = 0
        return Staged(graph, indices, hidden)

    def upload(self, inputs: Staged, batch: InputBatch) -> None:
        graph, indices, hidden = inputs
        indices.numpy()[: batch.num_tokens] = batch.token_ids  # They come first in a layout.
        graph.indices.copy_(indices, non_blocking=True)
        if hidden is not None and graph.hidden is not None:
            hidden.numpy()[: batch.num_tokens] = batch.input.hidden
            graph.hidden.copy_(hidden, non_blocking=True)

    def replay(self, graph: Graph, tokens: int) -> Tensor:
        """Launch whatever reads the result before the next upload, which reuses its buffers."""
        graph.captured.replay()
        return self._output[:tokens]
