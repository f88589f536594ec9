"""Turn the scheduler's spans into the message that the stages get."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import chain

import numpy as np

from raysharded.engine.request import Generation, LogitsRequest, Request, Scoring
from raysharded.engine.scheduler import ScheduledRequest
from raysharded.kernels.interface import blocks_for
from raysharded.protocol import SchedulerOutput


def build_step(spans: list[ScheduledRequest[Request]]) -> SchedulerOutput:
    tokens = ((*s.sequence.tokens[s.start : s.stop], *s.draft_tokens) for s in spans)
    return _describe(spans, chain.from_iterable(tokens))


def build_async_step(
    spans: list[ScheduledRequest[Request]],
    earlier: list[ScheduledRequest[Request]],
    its_step: SchedulerOutput,
    distance: int,
) -> SchedulerOutput:
    """A step of the tokens that another is drawing, `distance` steps before it."""
    sampling = {
        earlier[draw.sequence].sequence: index for index, draw in enumerate(its_step.sampling)
    }
    step = _describe(spans, (sampling[span.sequence] for span in spans))
    step.follows = distance
    return step


def _describe(spans: list[ScheduledRequest[Request]], tokens: Iterable[int]) -> SchedulerOutput:
    blocks = chain.from_iterable(s.sequence.blocks[: blocks_for(s.stop)] for s in spans)
    extents = [(s.start, s.stop - s.start, s.sequence.prompt_length) for s in spans]
    step = SchedulerOutput(
        np.fromiter(tokens, np.int32), np.array(extents, np.int32).T, np.fromiter(blocks, np.int32)
    )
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
                step.sampling.append(request.draw(index, span.stop - back, back))
    return step
