"""Turn what the scheduler chose into the message that the stages get."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import chain

import numpy as np

from raysharded.engine.kv_cache_manager import KVCacheManager, PagedGroup
from raysharded.engine.request import Generation, LogitsRequest, Request, Scoring
from raysharded.engine.scheduler import ScheduledRequest
from raysharded.kernels.interface import blocks_for
from raysharded.layers.caches import first_block
from raysharded.protocol import SchedulerOutput

Spans = list[ScheduledRequest[Request]]


def build_step(spans: Spans, cache: KVCacheManager) -> SchedulerOutput:
    tokens = ((*s.sequence.tokens[s.start : s.stop], *s.draft_tokens) for s in spans)
    return _describe(spans, cache, chain.from_iterable(tokens))


def build_async_step(
    spans: Spans, cache: KVCacheManager, earlier: Spans, its_step: SchedulerOutput, distance: int
) -> SchedulerOutput:
    """A step of the tokens that another is sampling, `distance` steps before it."""
    indices = {earlier[each.sequence].sequence: i for i, each in enumerate(its_step.sampling)}
    step = _describe(spans, cache, (indices[span.sequence] for span in spans))
    step.follows = distance
    return step


def _describe(spans: Spans, cache: KVCacheManager, tokens: Iterable[int]) -> SchedulerOutput:
    extents = [(s.start, s.stop - s.start, s.sequence.prompt_length) for s in spans]
    step = SchedulerOutput(
        token_ids=np.fromiter(tokens, np.int32),
        spans=np.array(extents, np.int32).reshape(-1, 3).T,
        blocks=_block_tables(spans, cache.full),
        window_blocks=_block_tables(spans, cache.window),
        rows=[span.sequence.row for span in spans if span.sequence.row is not None],
    )
    step.state_copies, step.freed = cache.take_updates()
    if any(adapters := [span.sequence.adapter for span in spans]):
        step.adapters = np.array(adapters, np.int32)
    for index, span in enumerate(spans):
        request = span.sequence
        if isinstance(request, LogitsRequest):
            step.logits_for.append(index)
        elif isinstance(request, Scoring):
            step.scores.append(request.score(index, span.start, span.stop))
        elif isinstance(request, Generation) and span.stop >= len(request.tokens):
            for back in range(len(span.draft_tokens), -1, -1):
                step.sampling.append(request.sampling_metadata(index, span.stop - back, back))
    return step


def preceding_tokens(spans: Spans, count: int) -> np.ndarray:
    """They are always known, since a sequence has at most one token that is yet to be sampled."""
    rows = (([-1] * count + s.sequence.tokens[max(s.start - count, 0) : s.start]) for s in spans)
    return np.array([row[-count:] for row in rows], np.int32).reshape(-1, count)


def _block_tables(spans: Spans, group: PagedGroup | None) -> np.ndarray | None:
    if group is None:
        return None
    blocks: list[int] = []
    for span in spans:
        table, first = group.table(span.sequence), first_block(span.start, group.window)
        blocks += table.blocks[first - table.first : blocks_for(span.stop) - table.first]
    return np.array(blocks, np.int32)
