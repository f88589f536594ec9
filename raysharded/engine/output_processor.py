"""Give each request its part of a step's output."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from raysharded.engine.mask_relay import MaskRelay
from raysharded.engine.matchers import Mask
from raysharded.engine.request import Generation, Request
from raysharded.engine.scheduler import ScheduledRequest, Scheduler
from raysharded.engine.steps import Spans
from raysharded.errors import StageError
from raysharded.protocol import NOT_FINITE, Logprob, ModelOutput, SchedulerOutput

_NOT_FINITE_ADVICE = (
    "The model's logits were not finite, which usually means that float16 overflowed. "
    "Use --dtype bfloat16 or float32."
)


class OutputProcessor:
    def __init__(
        self,
        scheduler: Scheduler[Request],
        masks: MaskRelay,
        *,
        post: Callable[..., None],
        finish: Callable[[Request], None],
        fail: Callable[[Request, Exception], None],
    ) -> None:
        """It runs on the engine's thread. Other threads `post` a call and its arguments there."""
        self._scheduler, self._masks = scheduler, masks
        self._post, self._finish, self._fail = post, finish, fail
        self.generated_tokens = self.draft_tokens = self.accepted_draft_tokens = 0

    def process(self, spans: Spans, step: SchedulerOutput, result: ModelOutput) -> None:
        self.draft_tokens += result.num_checked_drafts
        for index, (sequence, tokens) in enumerate(zip(step.sampled, result.tokens, strict=True)):
            drafts, logprobs = result.drafts.get(index, []), result.logprobs.get(index, [])
            self._take_tokens(spans[sequence], tokens, logprobs, drafts)
        for sequence, logits in zip(step.logits_for, result.logits, strict=True):
            span = spans[sequence]
            self._advance(span, np.isfinite(logits).all().item(), span.start, logits)
        for score, logprobs in zip(step.scores, result.scores, strict=True):
            span = spans[score.sequence]
            finite = all(math.isfinite(entry.logprob) for entry in logprobs)
            self._advance(span, finite, span.start, logprobs)

    def _take_tokens(
        self,
        span: ScheduledRequest[Request],
        tokens: list[int],
        logprobs: list[Logprob],
        drafts: list[int],
    ) -> None:
        """Under a grammar, the last token stays in flight until the masks that follow it have
        come. If its request is preempted meanwhile, the token is void."""
        request, last = span.sequence, len(tokens) - 1
        assert isinstance(request, Generation)
        for index, token in enumerate(tokens):
            if not span.current:
                return
            self.generated_tokens += 1
            self.accepted_draft_tokens += index < last
            logprob = logprobs[index] if index < len(logprobs) else None
            if index == last and token != NOT_FINITE and request.has_grammar:
                take = partial(self._take_masks, span, len(tokens), token, logprob)
                if request.ask_masks(token, drafts, partial(self._post, take)):
                    self._masks.expect(span)
                    return
            self._advance(span, token != NOT_FINITE, token, logprob)
        if span.current:
            self._scheduler.settle(span, len(tokens))

    def _take_masks(
        self,
        span: ScheduledRequest[Request],
        num_tokens: int,
        token: int,
        logprob: Logprob | None,
        masks: list[Mask] | Exception,
    ) -> None:
        def accept() -> None:
            self._advance(span, True, token, logprob, masks)
            if span.current:
                self._scheduler.settle(span, num_tokens)

        if isinstance(masks, Exception) and span.current:
            self._fail(span.sequence, masks)
        self._masks.receive(span, [] if isinstance(masks, Exception) else masks, accept)

    def _advance(self, span: ScheduledRequest[Request], finite: bool, *answer: Any) -> None:
        request = span.sequence
        if span.current and not finite:
            # An overflow spoils its whole chunk. A request that took it from the cache starts over.
            self._scheduler.distrust_cache()
        if not span.current:
            return
        try:
            if not finite:
                raise StageError(_NOT_FINITE_ADVICE)
            if request.accept(*answer):
                self._finish(request)
        except Exception as error:  # One request's trouble must not stop the others.
            self._fail(request, error)
