"""Turn what the scheduler chose into the message that the stages get."""

from __future__ import annotations

import numpy as np

from raysharded.engine.request import Generation, LogitsRequest, Request, Scoring
from raysharded.engine.scheduler import ScheduledRequest, Scheduler
from raysharded.protocol import NewRequest, SchedulerOutput

Spans = list[ScheduledRequest[Request]]


def build_step(number: int, spans: Spans, scheduler: Scheduler[Request]) -> SchedulerOutput:
    """Without the masks of grammars, and without images."""
    extents = [(span.sequence.row, span.start, span.stop - span.start) for span in spans]
    step = SchedulerOutput(
        spans=np.array(extents, np.int32).reshape(-1, 3).T,
        number=number,
        num_decodes=sum(span.is_decode for span in spans),
        max_drafts=scheduler.max_drafts,
        fixes_drafts=scheduler.fixes_drafts,
    )
    step.state_copies, step.freed = scheduler.cache.take_updates()
    for index, span in enumerate(spans):
        request = span.sequence
        if span.is_new:
            step.new.append(_announce(request))
        step.new_blocks += scheduler.cache.take_new_blocks(request)
        if isinstance(request, LogitsRequest):
            step.logits_for.append(index)
        elif isinstance(request, Scoring):
            step.scores.append(request.score(index, span.start, span.stop))
        elif isinstance(request, Generation) and span.sample:
            step.sampled.append(index)
            if forced := request.forced_tokens(range(len(request.tokens), span.stop + 1)):
                step.forced[index] = forced
    return step


def _announce(request: Request) -> NewRequest:
    assert request.row is not None
    return NewRequest(
        row=request.row,
        tokens=np.array(request.tokens, np.int32),
        prompt_length=request.prompt_length,
        adapter=request.adapter,
        sampling=request.sampling_params() if isinstance(request, Generation) else None,
    )
