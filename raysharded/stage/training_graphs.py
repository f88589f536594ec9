"""Training passes as CUDA graphs, for micro-batches so short that launching would take longest.

A micro-batch is padded up to one of a few sizes. Each size runs eagerly once, and is captured the
next time. Each segment has a graph for each direction, so a pass can still be broken off.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from raysharded.layers.training_context import TrainingContext
from raysharded.stage.cuda_graphs import capturing, prepare_capture
from raysharded.stage.layer_pass import EagerPass, LayerPass
from raysharded.stage.train_commands import NO_TARGET, MicroBatch

if TYPE_CHECKING:
    from torch.cuda import _POOL_HANDLE

GRAPH_SIZES = (64, 128, 192, 256, 384, 512, 768, 1024, 1536, 2048, 3072, 4096)
EXAMPLE_PLACES = (8, 64)
MOST_PASSES = 12
"""That are held captured for one micro-batch in flight. Others run eagerly."""


def padded(batch: MicroBatch, most_tokens: int) -> MicroBatch | None:
    """With one more example that has no targets, and then empty ones. None if no graph fits."""
    tokens, examples = len(batch.token_ids), len(batch.lengths)
    size = next((size for size in GRAPH_SIZES if tokens <= size <= most_tokens), None)
    places = next((places for places in EXAMPLE_PLACES if examples < places), None)
    if size is None or places is None:
        return None
    after = (0, size - tokens)
    return batch._replace(
        token_ids=np.pad(batch.token_ids, after),
        targets=np.pad(batch.targets, after, constant_values=NO_TARGET),
        lengths=[*batch.lengths, size - tokens, *[0] * (places - examples - 1)],
        noise=None if batch.noise is None else np.pad(batch.noise, after),
    )


class GraphedPass:
    """It captures each part of an eager pass when that is first asked for."""

    def __init__(self, eager: EagerPass, buffer: Tensor, pool: _POOL_HANDLE) -> None:
        self._eager, self._buffer, self._pool = eager, buffer, pool
        self.ctx: TrainingContext = eager.ctx
        self._graphs: dict[tuple[bool, int], tuple[torch.cuda.CUDAGraph, Tensor | None]] = {}

    def forward(self, segment: int, hidden: Tensor | None) -> Tensor:
        output = self._run(False, segment, hidden)
        assert output is not None
        return output

    def backward(self, segment: int, gradient: Tensor) -> Tensor | None:
        return self._run(True, segment, gradient)

    def _run(self, backward: bool, segment: int, given: Tensor | None) -> Tensor | None:
        """What goes in and what comes out lie in the buffer, until the next part runs."""
        if given is not None and given.data_ptr() != self._buffer.data_ptr():
            given = self._in_buffer(given)
        if (backward, segment) not in self._graphs:
            with capturing(self._pool) as graph:
                own = None if given is None else given.clone()
                if backward:
                    assert own is not None
                    result = self._eager.backward(segment, own)
                else:
                    result = self._eager.forward(segment, own)
                result = None if result is None else self._in_buffer(result)
            self._graphs[backward, segment] = graph, result
        graph, result = self._graphs[backward, segment]
        graph.replay()
        return result

    def _in_buffer(self, values: Tensor) -> Tensor:
        return self._buffer[: values.numel()].view(values.shape).copy_(values)


class PassGraphs:
    """For one micro-batch in flight. Its passes never overlap, so they share their memory."""

    def __init__(self, tokens: int, width: int, device: torch.device, dtype: torch.dtype) -> None:
        prepare_capture(device, dtype)
        self._buffer = torch.empty(tokens * width, device=device, dtype=dtype)
        self._indices = self._buffer.new_empty(
            4 * tokens + max(EXAMPLE_PLACES) + 1, dtype=torch.int32
        )
        self._warm: set[Hashable] = set()
        self.forget()

    def forget(self) -> None:
        """Needed after a pass is abandoned, since it may be half captured."""
        self._passes: dict[Hashable, GraphedPass] = {}
        self._pool, self._largest = torch.cuda.graph_pool_handle(), 0

    def find(
        self, kind: Hashable, tokens: int, indices: Tensor, make: Callable[[Tensor], EagerPass]
    ) -> LayerPass | None:
        """None if it is to run eagerly. Passes of one `kind` launch the same kernels. `make` gives
        the pass to capture, from the place where `indices` will always be."""
        if kind not in self._warm:
            self._warm.add(kind)
            return None
        if tokens > self._largest:  # A pool that grows fragments, and could outgrow the plan.
            torch.cuda.synchronize(self._buffer.device)
            self.forget()
            torch.cuda.empty_cache()
            self._largest = tokens
        own = self._indices[: len(indices)].copy_(indices)
        if kind not in self._passes and len(self._passes) < MOST_PASSES:
            self._passes[kind] = GraphedPass(make(own), self._buffer, self._pool)
        return self._passes.get(kind)
