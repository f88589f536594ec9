"""The loop that keeps a step in flight for every stage."""

from __future__ import annotations

import logging
import math
import os
import queue
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, wait
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from raysharded.engine.load import StageLoad
from raysharded.engine.pipeline import Pipeline, PipelineDownError
from raysharded.engine.request import Generation, LogitsRequest, Request, Scoring
from raysharded.engine.scheduler import Scheduler, Span
from raysharded.errors import RayShardedError, StageError, UnknownModelError, summary
from raysharded.kernels.interface import BLOCK_TOKENS, blocks_for
from raysharded.planning.plan import Plan
from raysharded.stage.messages import NOT_FINITE, Effort, Step, StepResult

log = logging.getLogger(__name__)

_HEARTBEAT_SECONDS = 2.0


class _InFlight(NamedTuple):
    spans: list[Span[Request]]
    step: Step
    result: Future[StepResult]


class Engine:
    """One thread owns all state; the others reach it through a queue."""

    def __init__(
        self, pipeline: Pipeline, plan: Plan, step_timeout: float, prefix_cache: bool
    ) -> None:
        self._pipeline, self._step_timeout = pipeline, step_timeout
        self._depth = len(pipeline.seats)
        self.scheduler: Scheduler[Request] = Scheduler(plan.limits, self._depth, prefix_cache)
        self.loads = [StageLoad() for _ in pipeline.seats]
        self.generated_tokens = 0
        self._rotary = plan.footprint.spec.rotary
        self.failure: RayShardedError | None = None
        """Why the engine has stopped, once it has."""
        self._inbox: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._accepting = threading.Lock()
        self._live: set[Request] = set()
        self._submitted = self._added = 0
        self._retired: set[int] = set()
        self._awaited: list[tuple[set[Request], Future[None]]] = []
        self._in_flight: deque[_InFlight] = deque()
        self._silence = 0.0
        self._pid = os.getpid()
        self._thread = threading.Thread(target=self._run, name="raysharded-engine", daemon=True)
        self._thread.start()

    @property
    def forked(self) -> bool:
        """Whether this is a copy in a child process, where the engine's thread does not exist."""
        return os.getpid() != self._pid

    @property
    def waiting(self) -> int:
        """Requests that have been submitted and do not run yet."""
        return self._submitted - self._added + len(self.scheduler.waiting)

    @property
    def busy(self) -> bool:
        return bool(self._live)

    def check(self) -> None:
        """Raises if the model is closed or has failed."""
        if self.forked:
            raise RayShardedError("A model cannot be used in a forked process. Use threads.")
        if self.failure:
            raise _copy(self.failure)

    def submit(self, *requests: Request) -> None:
        self.check()  # First without the lock, which a fork may have copied while it was held.
        with self._accepting:
            self.check()
            self._submitted += len(requests)
            self._inbox.put(partial(self._add, requests))

    def cancel(self, *requests: Request) -> None:
        """Harmless for requests that have ended."""
        if not self.failure:
            self._inbox.put(partial(self._drop, *requests))

    def record_effort(self, stage: int, effort: Effort) -> None:
        """Of training. It stands in for a heartbeat, which makes stages wait for each other."""
        self._inbox.put(partial(self.loads[stage].record, effort))

    def retire(self, adapter: int) -> None:
        """Refuse new requests for an adapter, and wait until those under way have ended."""
        self._ask(partial(self._retire, adapter))

    def when_live_have_ended(self) -> Future[None]:
        """Those under way now."""
        done: Future[None] = Future()
        self._inbox.put(lambda: self._awaited.append((set(self._live), done)))
        return done

    def resize_pool(self, blocks: int) -> None:
        """Requests under way pause, and go on. If this raises, the pool has its old size."""
        self._ask(partial(self._resize, blocks))

    def _ask(self, command: Callable[[Future[None]], object]) -> None:
        done: Future[None] = Future()
        self._inbox.put(partial(command, done))
        while self._thread.is_alive():
            if wait([done], _HEARTBEAT_SECONDS).done:
                return done.result()
        return None

    def close(self, reason: str = "The model is closed.") -> None:
        self._refuse(RayShardedError(reason))
        self._inbox.put(None)
        self._thread.join()

    def _refuse(self, failure: RayShardedError) -> RayShardedError:
        with self._accepting:
            self.failure = self.failure or failure
            return self.failure

    def _run(self) -> None:
        reason = RayShardedError("The model is closed.")
        try:
            while not self.failure:
                self._receive()
                self._collect()
                self._launch()
                self._report_ended()
        except PipelineDownError as error:
            reason = StageError(str(error))
        except Exception as error:
            log.exception("The engine stopped")
            reason = RayShardedError(f"The engine stopped: {summary(error)}")
        reason = self._refuse(reason)
        self._drain()
        for request in list(self._live):
            self._fail(request, reason)

    def _receive(self) -> None:
        """Wait for a command or a finished step."""
        began = time.monotonic()
        try:
            command = self._inbox.get(timeout=_HEARTBEAT_SECONDS)
        except queue.Empty:
            command = self._heartbeat
        # Capped, because time that this process spent suspended is not a stage's fault.
        self._silence += min(time.monotonic() - began, _HEARTBEAT_SECONDS)
        if command:
            command()
        self._drain()

    def _heartbeat(self) -> None:
        if not self._in_flight:
            self.scheduler.audit()
            self._send([], Step.empty())

    def _drain(self) -> None:
        while not self._inbox.empty():
            if command := self._inbox.get():
                command()

    def _collect(self) -> None:
        while self._in_flight and self._in_flight[0].result.done():
            spans, step, result = self._in_flight.popleft()
            self._silence = 0.0
            error = result.exception()
            if error is None:
                self._deliver(spans, step, result.result())
            elif isinstance(error, PipelineDownError) or not spans:
                raise PipelineDownError(str(error))
            else:
                for span in spans:
                    if span.current:
                        self._fail(span.sequence, StageError(str(error)))
                self.scheduler.distrust_cache()
        if self._in_flight and self._silence > self._step_timeout:
            stage = self._pipeline.silent_stage()
            raise PipelineDownError(
                f"{'A stage' if stage is None else f'Stage {stage}'} gave no answer in "
                f"{self._step_timeout:g} s. Load the model again; if it was only slow, raise "
                "--step-timeout."
            )

    def _launch(self) -> None:
        scheduler = self.scheduler
        while len(self._in_flight) < self._depth:
            if spans := scheduler.schedule():
                self._send(spans, _build_step(spans))
            elif not scheduler.outgrown:
                return
            if request := scheduler.outgrown:
                room = scheduler.pool.size * BLOCK_TOKENS
                self._fail(request, RayShardedError(_OUTGROWN.format(room)))

    def _send(self, spans: list[Span[Request]], step: Step) -> None:
        if not self._in_flight:
            self._silence = 0.0
        result = self._pipeline.submit(step)
        self._in_flight.append(_InFlight(spans, step, result))
        result.add_done_callback(lambda _: self._inbox.put(None))

    def _deliver(self, spans: list[Span[Request]], step: Step, result: StepResult) -> None:
        for load, effort in zip(self.loads, result.efforts, strict=True):
            load.record(effort)
        self.generated_tokens += len(result.tokens)
        for index, (draw, token) in enumerate(zip(step.draws, result.tokens, strict=True)):
            span = spans[draw.sequence]
            self._advance(span, token != NOT_FINITE, token, result.logprobs.get(index))
        for sequence, logits in zip(step.logits_for, result.logits, strict=True):
            span = spans[sequence]
            self._advance(span, np.isfinite(logits).all().item(), span.start, logits)
        for score, logprobs in zip(step.scores, result.scores, strict=True):
            span = spans[score.sequence]
            finite = all(math.isfinite(entry.logprob) for entry in logprobs)
            self._advance(span, finite, span.start, logprobs)

    def _advance(self, span: Span[Request], finite: bool, *answer: Any) -> None:
        request = span.sequence
        if span.current and not finite:
            # An overflow spoils its whole chunk. If this request only borrowed one, it starts over.
            self.scheduler.distrust_cache()
        if not span.current:
            return
        try:
            if not finite:
                raise StageError(_NOT_FINITE_ADVICE)
            if request.accept(*answer):
                self._drop(request)
        except RayShardedError as error:
            self._fail(request, error)
        except Exception as error:  # One request's trouble must not stop the others.
            self._fail(request, RayShardedError(f"The request failed: {summary(error)}"))

    def _add(self, requests: tuple[Request, ...]) -> None:
        for request in requests:
            # An adapter's number is never used again, so it stands for its weights.
            request.lineage = b"%d/%d" % (
                request.adapter,
                self._rotary.variant(request.prompt_length),
            )
            self._live.add(request)
            self.scheduler.add(request)
            self._added += 1
            if request.adapter in self._retired:
                self._fail(request, UnknownModelError("The adapter has just been unloaded."))

    def _retire(self, adapter: int, done: Future[None]) -> None:
        self._retired.add(adapter)
        self._awaited.append(({each for each in self._live if each.adapter == adapter}, done))

    def _report_ended(self) -> None:
        for entry in [entry for entry in self._awaited if entry[0].isdisjoint(self._live)]:
            self._awaited.remove(entry)
            entry[1].set_result(None)

    def _resize(self, blocks: int, done: Future[None]) -> None:
        if self.failure:
            done.set_exception(_copy(self.failure))
            return
        before = self.scheduler.pool.size
        try:
            self._pipeline.resize_pool(blocks)
        except RayShardedError as error:
            done.set_exception(error)
            self._pipeline.resize_pool(blocks := before)
        self.scheduler.resize(blocks)
        if not done.done():
            done.set_result(None)

    def _drop(self, *requests: Request) -> None:
        for request in requests:
            if request in self._live:
                self._live.remove(request)
                self.scheduler.remove(request)

    def _fail(self, request: Request, error: RayShardedError) -> None:
        self._drop(request)
        try:
            request.on_error(_copy(error))
        except Exception:  # Its listener is gone, as when an event loop has closed.
            log.debug("Nobody took a request's error", exc_info=True)


_OUTGROWN = (
    "While the model is being fine-tuned, a request has room for {} tokens, and this one needs "
    "more. Send it again afterwards."
)
_NOT_FINITE_ADVICE = (
    "The model's logits were not finite, which usually means that float16 overflowed. "
    "Use --dtype bfloat16 or float32."
)


def _copy(error: RayShardedError) -> RayShardedError:
    """Each raise adds to an exception's traceback, so callers must not share one."""
    return type(error)(*error.args)


def _build_step(spans: list[Span[Request]]) -> Step:
    tokens = chain.from_iterable(s.sequence.tokens[s.start : s.stop] for s in spans)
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
        elif isinstance(request, Generation) and span.stop == len(request.tokens):
            step.draws.append(request.draw(index))
    return step
