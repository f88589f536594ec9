"""The loop that keeps every stage supplied with steps."""

from __future__ import annotations

import itertools
import logging
import os
import queue
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable
from concurrent.futures import Future, wait
from functools import partial
from typing import NamedTuple

from raysharded.engine.crash_isolation import CrashIsolator
from raysharded.engine.executor import ActivePlan, Executor, Handover, PipelineDownError
from raysharded.engine.images import add_images, check_images
from raysharded.engine.load import StageLoad
from raysharded.engine.mask_relay import MaskRelay
from raysharded.engine.output_processor import OutputProcessor
from raysharded.engine.request import Request
from raysharded.engine.scheduler import Scheduler
from raysharded.engine.steps import Spans, build_step
from raysharded.errors import InputError, RayShardedError, StageError, UnknownModelError, summary
from raysharded.planning.plan import Plan
from raysharded.protocol import ModelOutput, SchedulerOutput, StepStats

log = logging.getLogger(__name__)

_HEARTBEAT_SECONDS = 2.0


class _InFlight(NamedTuple):
    spans: Spans
    step: SchedulerOutput
    result: Future[ModelOutput]
    trial: bool


class Engine:
    """One thread owns all state; the others reach it through a queue.

    When its pipeline goes down it keeps the requests, sets `paused`, and waits to be given another.
    """

    def __init__(self, active: ActivePlan, step_timeout: float, prefix_cache: bool) -> None:
        self.active, self._step_timeout = active, step_timeout
        plan = active.plan
        self.scheduler: Scheduler[Request] = Scheduler(
            plan.limits, plan.micro_batches, active.executor.lookahead, prefix_cache
        )
        self.loads: defaultdict[int, StageLoad] = defaultdict(StageLoad)
        """By the stage's number."""
        self.losses = 0
        self._rotary = plan.footprint.spec.rotary
        self.paused = threading.Event()
        self.outage: StageError | None = None
        """Why it refuses requests until it has a pipeline again."""
        self.failure: RayShardedError | None = None
        """Why it has stopped for good, once it has."""
        self.crash_isolator = CrashIsolator()
        self.after_delivery: Callable[[], object] = lambda: None
        """Called on the engine's thread after a batch of calls to the requests' sinks."""
        self._inbox: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._accepting = threading.Lock()
        self._live: set[Request] = set()
        self._submitted = self._added = 0
        self._retired: set[int] = set()
        self._awaited: list[tuple[set[Request], Future[None]]] = []
        self._in_flight: deque[_InFlight] = deque()
        self._numbers = itertools.count()
        self._masks = MaskRelay(self.scheduler, active.executor.lookahead)
        self._outputs = OutputProcessor(
            self.scheduler, self._masks, post=self._post, finish=self._drop, fail=self._fail
        )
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
    def generated_tokens(self) -> int:
        return self._outputs.generated_tokens

    @property
    def draft_tokens(self) -> int:
        return self._outputs.draft_tokens

    @property
    def accepted_draft_tokens(self) -> int:
        return self._outputs.accepted_draft_tokens

    @property
    def busy(self) -> bool:
        return bool(self._live)

    @property
    def trouble(self) -> str | None:
        """Why nothing is generated right now."""
        down = self.active.executor.down
        if refusal := self.failure or self.outage:
            return str(refusal)
        return f"{down} The model is recovering, and requests wait for it." if down else None

    def check(self) -> None:
        """Raises if a new request would be refused."""
        if self.forked:
            raise RayShardedError("A model cannot be used in a forked process. Use threads.")
        if refusal := self.failure or self.outage:
            raise _copy(refusal)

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

    def record_stats(self, stage: int, stats: StepStats) -> None:
        """Of a training pass. It also puts off the heartbeat, which would make stages wait."""
        self._inbox.put(partial(self.loads[stage].record, stats))

    def retire(self, adapter: int) -> None:
        """Refuse new requests for an adapter, and wait until those under way have ended."""
        self._ask(partial(self._retire, adapter))

    def when_live_have_ended(self) -> Future[None]:
        """Those under way now."""
        done: Future[None] = Future()
        self._inbox.put(lambda: self._awaited.append((set(self._live), done)))
        return done

    def adopt(self, executor: Executor, plan: Plan) -> None:
        """A plan that differs in its KV pool, its caches of experts or its longest step. Requests
        under way are replayed. If this raises, all have their old sizes."""
        self._ask(partial(self._adopt, executor, plan))

    def give_up(self, executor: Executor, cause: PipelineDownError) -> None:
        """For whoever else finds a pipeline down, or wants it replaced."""
        executor.abandon(cause)
        self._inbox.put(None)

    def resume(self, active: ActivePlan) -> None:
        self._ask(partial(self._resume, active))

    def declare_outage(self, reason: str) -> None:
        """While paused: fail the requests that wait, and refuse others until `resume`."""
        self.outage = StageError(reason)
        self._inbox.put(None)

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
                self._turn()
        except StageError as error:
            reason = error
        except Exception as error:
            log.exception("The engine stopped")
            reason = RayShardedError(f"The engine stopped: {summary(error)}")
        reason = self._refuse(reason)
        self._drain()
        self._fail_all(reason)
        self.after_delivery()

    def _turn(self) -> None:
        try:
            self._receive()
            if not self.paused.is_set():
                self._collect()
                self.active.executor.check()
                self._masks.relay(self.active.executor)
                if not self._masks.holds_next_step:
                    self._launch()
            elif self.outage:
                self._fail_all(self.outage)
        except PipelineDownError as error:
            self._pause(error)
        self._report_ended()
        self.after_delivery()

    def _pause(self, cause: PipelineDownError) -> None:
        executor = self.active.executor
        executor.abandon(cause)
        cause = executor.down or cause
        spans = [span for each in self._in_flight for span in each.spans if span.current]
        self._in_flight.clear()
        self._masks.restart(executor.lookahead)
        if not isinstance(cause, Handover):
            self.losses += 1
            log.warning("%s", self.trouble)
            for request, verdict in self.crash_isolator.charge(spans, cause):
                self._fail(request, StageError(verdict))
        # The adapter that they are drawn with is gone, and their run takes up its last checkpoint.
        self._drop(*(request for request in self._live if request.is_rollout))
        self.scheduler.resize(self.scheduler.limits.pools)
        self.paused.set()

    def _resume(self, active: ActivePlan, done: Future[None]) -> None:
        plan = active.plan
        self.scheduler.restart(plan.limits, plan.micro_batches, active.executor.lookahead)
        self._masks.restart(active.executor.lookahead)
        self.active, self.outage = active, None
        for request in list(self._live):
            self._confine(request)
        self.paused.clear()
        done.set_result(None)

    def _receive(self) -> None:
        """Wait for a command, a finished step or a mask."""
        began, deadline = time.monotonic(), self._masks.deadline
        timeout = max(deadline - began, 0) if deadline else _HEARTBEAT_SECONDS
        try:
            command = self._inbox.get(timeout=timeout)
        except queue.Empty:
            command = None if deadline else self._heartbeat
        # Capped, because time that this process spent suspended is not a stage's fault.
        self._silence += min(time.monotonic() - began, _HEARTBEAT_SECONDS)
        if command:
            command()
        self._drain()
        self._masks.expire()

    def _heartbeat(self) -> None:
        if not (self._in_flight or self.paused.is_set()):
            self.scheduler.audit()
            self._send([])

    def _drain(self) -> None:
        while not self._inbox.empty():
            if command := self._inbox.get():
                command()

    def _collect(self) -> None:
        while self._in_flight and self._in_flight[0].result.done():
            if isinstance(error := self._in_flight[0].result.exception(), PipelineDownError):
                raise error
            spans, step, result, trial = self._in_flight.popleft()
            self._silence = 0.0
            if error is None:
                self.crash_isolator.note_success(spans, trial)
                self._deliver(spans, step, result.result())
            elif not spans:
                raise PipelineDownError(str(error))
            else:
                for span in spans:
                    if span.current:
                        self._fail(span.sequence, StageError(str(error)))
                self.scheduler.distrust_cache()
        if self._in_flight and self._silence > self._step_timeout:
            stage = self.active.executor.silent_stage()
            raise PipelineDownError(
                f"{'A stage' if stage is None else f'Stage {stage}'} gave no answer in "
                f"{self._step_timeout:g} s; if it was only slow, raise --step-timeout.",
                stage,
            )

    def _launch(self) -> None:
        scheduler, in_flight = self.scheduler, self._in_flight
        while len(in_flight) < scheduler.most_in_flight:
            if in_flight and (in_flight[0].trial or self.crash_isolator.next_suspect()):
                return
            if suspect := self.crash_isolator.next_suspect():
                if spans := scheduler.take_suspect(suspect):
                    self._send(spans, trial=True)
            elif spans := scheduler.schedule(is_idle=not in_flight):
                self._send(spans)
            elif not (scheduler.outgrown or self.crash_isolator.next_suspect()):
                return
            if request := scheduler.outgrown:
                room = scheduler.cache.room_if_short(len(request.tokens))
                self._fail(request, RayShardedError(_OUTGROWN.format(room)))

    def _send(self, spans: Spans, trial: bool = False) -> None:
        if not self._in_flight:
            self._silence = 0.0
        step = build_step(next(self._numbers), spans, self.scheduler)
        self._masks.attach(step, spans)
        if self.active.plan.vision and any(span.sequence.images for span in spans):
            add_images(step, spans, self.active.plan)
        result = self.active.executor.submit(step)
        self._in_flight.append(_InFlight(spans, step, result, trial))
        result.add_done_callback(lambda _: self._inbox.put(None))

    def _deliver(self, spans: Spans, step: SchedulerOutput, result: ModelOutput) -> None:
        for stage, stats in enumerate(result.stats):
            self.loads[stage].record(stats)
        seconds = sum(stats.seconds for stats in result.stats) / self.active.plan.micro_batches
        self.scheduler.record_time(step, seconds)
        self._outputs.process(spans, step, result)

    def _post(self, command: Callable[..., object], *arguments: object) -> None:
        self._inbox.put(partial(command, *arguments))

    def _add(self, requests: tuple[Request, ...]) -> None:
        for request in requests:
            # An adapter's number is never used again, so it stands for its weights.
            request.cache_salt = b"%d/%d/%b" % (
                request.adapter,
                self._rotary.variant(request.prompt_length),
                request.cache_salt,
            )
            self._live.add(request)
            self.scheduler.add(request)
            self._added += 1
            if request.adapter in self._retired:
                self._fail(request, UnknownModelError("The adapter has just been unloaded."))
            else:
                self._confine(request)

    def _confine(self, request: Request) -> None:
        if not request.confine(context := self.active.plan.limits.context):
            self._fail(request, RayShardedError(_CONTEXT_SHRANK.format(context)))
        elif request.images:
            try:
                check_images(request.images, self.active.plan)
            except InputError as error:
                self._fail(request, error)

    def _retire(self, adapter: int, done: Future[None]) -> None:
        self._retired.add(adapter)
        self._awaited.append(({each for each in self._live if each.adapter == adapter}, done))

    def _report_ended(self) -> None:
        for entry in [entry for entry in self._awaited if entry[0].isdisjoint(self._live)]:
            self._awaited.remove(entry)
            entry[1].set_result(None)

    def _adopt(self, executor: Executor, plan: Plan, done: Future[None]) -> None:
        before, earlier = self.scheduler.limits.pools, self.active.plan
        slots = [[stage.expert_slots for stage in each.stages] for each in (plan, earlier)]
        differs = plan.limits != self.scheduler.limits or slots[0] != slots[1]
        try:
            executor.check()
            self.check()
        except RayShardedError as error:
            done.set_exception(error)
            return
        try:
            if differs:
                self.scheduler.resize(before)  # So that no step in flight still waits for a mask.
                self._masks.relay(executor)
                executor.resize_pool(plan)
        except RayShardedError as error:
            done.set_exception(error)
            try:
                executor.resize_pool(earlier)
            except StageError as second:
                raise PipelineDownError(str(second)) from None
            self.scheduler.resize(before)
        else:
            if differs:
                self.scheduler.restart(plan.limits, plan.micro_batches, executor.lookahead)
            self.active = self.active._replace(plan=plan)
            done.set_result(None)

    def _drop(self, *requests: Request) -> None:
        for request in requests:
            if request in self._live:
                self._live.remove(request)
                self.scheduler.remove(request)
                self.crash_isolator.dismiss(request)

    def _fail_all(self, error: RayShardedError) -> None:
        for request in list(self._live):
            self._fail(request, error)

    def _fail(self, request: Request, error: Exception) -> None:
        if not isinstance(error, RayShardedError):
            error = RayShardedError(f"The request failed: {summary(error)}")
        self._drop(request)
        try:
            request.on_error(_copy(error))
        except Exception:  # Its listener is gone, as when an event loop has closed.
            log.debug("Nobody took a request's error", exc_info=True)


_OUTGROWN = (
    "While the model is being fine-tuned, a request has room for {} tokens, and this one needs "
    "more. Send it again afterwards."
)
_CONTEXT_SHRANK = (
    "A device was lost, and the others hold a context of only {} tokens, which this request "
    "exceeds. Send it again when the device is back."
)


def _copy(error: RayShardedError) -> RayShardedError:
    """Each raise adds to an exception's traceback, so callers must not share one."""
    return type(error)(*error.args)
