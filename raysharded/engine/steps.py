"""Turn the scheduler's spans into the message that the stages get."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import chain

import numpy as np

from raysharded.engine.request import Generation, LogitsRequest, Request, Scoring
from raysharded.engine.scheduler import Span
from raysharded.kernels.interface import blocks_for
from raysharded.stage.messages import Step


def build_step(spans: list[Span[Request]]) -> Step:
    tokens = ((*s.sequence.tokens[s.start : s.stop], *s.guessed) for s in spans)
    return _describe(spans, chain.from_iterable(tokens))


def build_sequel(
    spans: list[Span[Request]], earlier: list[Span[Request]], its_step: Step, distance: int
) -> Step:
    """A step of the tokens that another is drawing, `distance` steps before it."""
    draws = {earlier[draw.sequence].sequence: index for index, draw in enumerate(its_step.draws)}
    step = _describe(spans, (draws[span.sequence] for span in spans))
    step.follows = distance
    return step


def _describe(spans: list[Span[Request]], tokens: Iterable[int]) -> Step:
    blocks = chain.from_iterable(s.sequence.blocks[: blocks_for(s.stop)] for s in spans)
    extents = [(s.start, s.stop - s.start, s.sequence.prompt_length) for s in spans]
    step = Step(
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
            for back in range(len(span.guessed), -1, -1):
                step.draws.append(request.draw(index, span.stop - back, back))
    return step
