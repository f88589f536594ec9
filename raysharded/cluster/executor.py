"""A row of actors. Steps go over links if those work. Otherwise each step is a chain of calls,
each of which takes the object reference of the one before it."""

from __future__ import annotations

import logging
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import replace
from functools import partial
from statistics import median
from typing import Any

import ray

from raysharded.checkpoint.tensors import TensorFiles
from raysharded.cluster import wire
from raysharded.cluster.actor import CoreShare
from raysharded.cluster.host_survey import HostSurvey
from raysharded.cluster.nodes import check_connected
from raysharded.cluster.ring import Ring
from raysharded.cluster.worker_handle import Deadlines, Task, WorkerHandle
from raysharded.engine.executor import Executor, PipelineDownError, WorkerInfo, settle
from raysharded.errors import InputError, RayShardedError, summary
from raysharded.layers.moe import ExpertReads
from raysharded.layers.packed_loras import PackedLoras
from raysharded.planning.plan import Plan
from raysharded.protocol import Echo, Feedback, LateMasks, ModelOutput, SchedulerOutput
from raysharded.stage.device_memory import MemoryUse
from raysharded.stage.host_memory import MemoryReport, ProcessId
from raysharded.stage.train_commands import TrainCommand
from raysharded.terminal import OnProgress

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.25
_LINKING_SECONDS = 10
_TIMED_ROUNDS = 21
_NO_LINKS = (
    "The stages cannot reach each other's links, so all steps take the slower object store. "
    "Open the ephemeral TCP ports between the nodes, or use --transport object-store."
)

Calls = dict[int, Future[Any]]
"""By stage."""


class RayExecutor(Executor):
    def __init__(
        self,
        handles: list[WorkerHandle],
        deadlines: Deadlines,
        survey: HostSurvey,
        replica: int,
        replicas: int,
        links: bool,
    ) -> None:
        """Has the actors report their devices; the plan is made from those reports."""
        self._handles, self._deadlines, self._wants_links = handles, deadlines, links
        self._ring: Ring | None = None
        self._feedback: deque[bytes] = deque()
        """Without links, the first stage gets it with the next step."""
        self._latest_step: Future[ModelOutput] | None = None
        self._checks: Calls = {}
        self._survey = survey
        try:
            processes = self._gather(self._call_each("process"), "start", vital=True)
            hosts = survey.run(handles, processes, self._report_memory)
            calls = {
                stage: self._call(stage, "set_rank", stage, share)
                for stage, share in enumerate(_core_shares(handles, replica, replicas))
            }
            reports = self._gather(calls, "start", vital=True)
        except InputError as error:
            raise PipelineDownError(str(error)) from None
        # A newcomer to a shared device sees less free than its neighbours did, who now use it.
        free: dict[str, int] = {}
        for _, _, info in reports:
            free[info.identity] = max(free.get(info.identity, 0), info.available_bytes)
        self.worker_infos = []
        for handle, (device, pid, info) in zip(handles, reports, strict=True):
            info = replace(info, host=hosts[handle.reservation.node])
            if any(other.holds for other in handles):
                info = replace(info, available_bytes=free[info.identity])
            handle.set_info(
                worker := WorkerInfo(
                    device, handle.reservation.node.name, pid, info, handle.pp_rank
                )
            )
            self.worker_infos.append(worker)

    def abandon(self, cause: PipelineDownError) -> None:
        if cause.stage is not None:
            handle = self._handles[cause.stage]
            handle.fault = handle.fault or "lost"
        super().abandon(cause)
        if self._ring:
            self._ring.close(self.down or cause)

    def reject(self, stages: list[int], reason: str) -> None:
        for stage in stages:
            self._handles[stage].fault = "unfit"
        super().reject(stages, reason)

    def load(self, plan: Plan, files: TensorFiles | None, on_progress: OnProgress) -> None:
        wanted = [(stage.config, stage.allocator_bytes) for stage in plan.stages]
        changing = [stage for stage, m in enumerate(self._handles) if m.holds != wanted[stage]]
        self._fetch(changing, plan, files)
        for stage in changing:
            self._handles[stage].holds, self._handles[stage].adapters = None, set()
        # All of them first: one stage may be about to pin the experts that another still holds.
        self._gather({stage: self._call(stage, "unload") for stage in changing}, "load")
        parts = {stage: plan.stages[stage].config.load_parts for stage in changing}
        total, calls = sum(parts.values()), {}
        for stage, handle in enumerate(self._handles):
            own = plan.stages[stage]
            handle.host_bytes = own.host_bytes + own.peak_bytes * (own.device.kind == "cpu")
            calls[stage] = self._call(stage, "load_next" if stage in changing else "reset")
        # One part at a time, so that no stage has a queue to work off if this is interrupted.
        for stage, _ in self._answers(calls, "load", vital=True):
            if stage in changing:
                parts[stage] -= 1
                on_progress(total - sum(parts.values()), total)
                if parts[stage]:
                    calls[stage] = self._call(stage, "load_next")
                else:
                    self._handles[stage].holds = wanted[stage]

    def probe(self) -> None:
        self._gather(self._call_each("probe"), "load", vital=True)
        self._link()
        self._deadlines.note_success()
        self._survey.has_loaded = True
        for handle in self._handles:
            handle.reservation.deaths = 0

    def submit(self, step: SchedulerOutput) -> Future[ModelOutput]:
        self._check_usable()
        call = self._ring.submit(step) if self._ring else self._call_in_turn(step)
        self._latest_step = self._settled(call)
        return self._latest_step

    def send_masks(self, number: int, masks: LateMasks) -> None:
        assert self._ring is not None
        self._ring.send_masks(number, masks)

    def _call_in_turn(self, step: SchedulerOutput) -> Future[Any]:
        def keep_feedback(call: Future[bytes]) -> None:
            if not call.exception():
                feedback = Feedback.of(wire.decode(call.result())[1])
                self._feedback.append(wire.encode(step.number, feedback))

        inputs: list[Any] = [self._feedback.popleft() for _ in range(len(self._feedback))]
        steps = wire.encode_step(step, len(self._handles))
        for handle, own in zip(self._handles, steps, strict=True):
            inputs = [handle.actor.run.remote(own, *inputs)]
        last: Future[Any] = inputs[0].future()
        if step.sampled and len(self._handles) > 1:
            last.add_done_callback(keep_feedback)
        return last

    def time_hop(self, hidden_bytes: int) -> float:
        """Of a decode step that is only passed on."""
        self._link()
        if ring := self._ring:
            rounds = (ring.time_round(hidden_bytes, _LINKING_SECONDS) for _ in range(_TIMED_ROUNDS))
            return median(_LINKING_SECONDS if t is None else t for t in rounds) / len(self._handles)
        times = []
        for _ in range(_TIMED_ROUNDS):
            began, message = time.perf_counter(), wire.encode(0, Echo(bytes(hidden_bytes)))
            for handle in self._handles:
                message = handle.actor.echo.remote(message)
            self._gather({len(self._handles) - 1: self._outcome(message)})
            times.append(time.perf_counter() - began)
        return median(times) / len(self._handles)

    def time_call(self) -> float:
        """Of a Ray call that does nothing."""
        times = []
        for _ in range(10 * _TIMED_ROUNDS):
            began = time.perf_counter()
            ray.get(self._handles[0].actor.ping.remote())
            times.append(time.perf_counter() - began)
        return median(times)

    def silent_stage(self) -> int | None:
        check_connected()
        if self._ring:  # Calls could be held up behind a step that waits for another stage.
            return min(self._ring.silent_stages(1), default=None)
        calls = [handle.actor.ping.remote() for handle in self._handles]
        _, silent = ray.wait(calls, num_returns=len(calls), timeout=1)
        return min(map(calls.index, silent), default=None)

    def adapters_on(self, stage: int) -> set[int]:
        return set(self._handles[stage].adapters)

    def set_adapter(self, stage: int, adapter: int, loras: PackedLoras | None) -> None:
        held, call = self._handles[stage].adapters, self._call(stage, "set_adapter", adapter, loras)
        held.add(adapter)  # It gets the call even if we stop waiting for the answer.
        try:
            self._gather({stage: call})
        except PipelineDownError:
            raise
        except RayShardedError:
            held.discard(adapter)
            raise
        if not loras:
            held.discard(adapter)

    def resize_pool(self, plan: Plan) -> None:
        if step := self._latest_step:  # Calls may overtake the steps on the links.
            ended: Future[None] = Future()
            step.add_done_callback(lambda _: ended.set_result(None))
            self._gather({len(self._handles) - 1: ended})
        sizes = enumerate((plan.limits.pools, stage.expert_slots) for stage in plan.stages)
        self._gather({stage: self._call(stage, "resize_pool", *own) for stage, own in sizes})

    def train(
        self, stage: int, command: TrainCommand, carried: Any = None
    ) -> tuple[Future[Any], Any]:
        self._check_usable()
        answer, passed_on = self._handles[stage].actor.train.remote(command, carried)
        return self._outcome(answer), passed_on

    def expert_reads(self, stage: int) -> ExpertReads:
        return self._gather({stage: self._call(stage, "expert_reads")})[0]

    def memory_use(self) -> list[MemoryUse | None]:
        # One after another: a stage may have to find itself among a GPU's processes by growing.
        stages = range(len(self._handles))
        return [self._gather({stage: self._call(stage, "memory_use")})[0] for stage in stages]

    def _report_memory(self, questions: dict[int, list[ProcessId]]) -> list[MemoryReport]:
        calls = {stage: self._call(stage, "report_memory", its) for stage, its in questions.items()}
        return self._gather(calls, "start")

    def _fetch(self, stages: list[int], plan: Plan, files: TensorFiles | None) -> None:
        """A download may take any time, as long as its stage keeps answering."""
        calls = {stage: self._call(stage, "assign", plan.stages[stage], files) for stage in stages}
        while calls:
            answers = zip(calls, self._gather(calls, "load", vital=True), strict=True)
            calls = {stage: self._call(stage, "has_files") for stage, has in answers if not has}

    def _link(self) -> None:
        if self._ring or not self._wants_links:
            return
        self.lookahead = int(self._close_the_ring())
        self._gather(self._call_each("ping"), "start")  # Raises if a stage is to blame.
        if not self.lookahead:
            ring, self._ring = self._ring, None
            if ring:
                ring.close(PipelineDownError("The links are not used."))
            log.warning(_NO_LINKS)

    def _close_the_ring(self) -> bool:
        """Whether every link works."""
        if not all(addresses := self._gather(self._call_each("listen"), "start")):
            return False
        try:
            self._ring = ring = Ring(ray.util.get_node_ip_address(), addresses, self._look_for_dead)
        except OSError:
            return False
        stages = range(len(self._handles))
        self._gather({s: self._call(s, "connect", ring.neighbours(s)) for s in stages}, "start")
        silent = ring.silent_stages(_LINKING_SECONDS)
        return not silent and ring.time_round(0, _LINKING_SECONDS) is not None

    def _look_for_dead(self) -> None:
        def judge(ping: Future[Any]) -> None:
            if isinstance(error := ping.exception(), PipelineDownError):
                self.abandon(error)

        try:
            for stage in range(len(self._handles)):
                if stage not in self._checks or self._checks[stage].done():
                    self._checks[stage] = self._call(stage, "ping")
                    self._checks[stage].add_done_callback(judge)
        except RayShardedError as error:
            self.abandon(PipelineDownError(str(error)))

    def _check_usable(self) -> None:
        check_connected()
        self.check()

    def _call(self, stage: int, method: str, *arguments: Any) -> Future[Any]:
        self._check_usable()
        return self._outcome(getattr(self._handles[stage].actor, method).remote(*arguments), stage)

    def _call_each(self, method: str, *arguments: Any) -> Calls:
        return {stage: self._call(stage, method, *arguments) for stage in range(len(self._handles))}

    def _gather(self, calls: Calls, task: Task | None = None, vital: bool = False) -> list[Any]:
        answers = dict(self._answers(dict(calls), task, vital))
        return [answers[stage] for stage in calls]

    def _answers(self, calls: Calls, task: Task | None, vital: bool) -> Iterator[tuple[int, Any]]:
        """As they come; the caller may add calls meanwhile. Without a `task`, the calls may be
        queued behind steps. A stage that fails a `vital` call is unfit."""
        patience = self._deadlines.seconds(task or "load") * (1 if task else len(self._handles))
        waited = dict.fromkeys(calls, 0.0)
        while calls:
            began = time.monotonic()
            wait(calls.values(), _POLL_SECONDS, FIRST_COMPLETED)
            # Capped, because time that this process spent suspended is not a stage's fault.
            elapsed = min(time.monotonic() - began, 4 * _POLL_SECONDS)
            waited = {stage: waited.get(stage, 0) + elapsed for stage in calls}
            done = {stage: calls.pop(stage) for stage in list(calls) if calls[stage].done()}
            if errors := [self._blame(s, e, vital) for s in done if (e := done[s].exception())]:
                raise errors[0]
            for stage, call in done.items():
                self._deadlines.note_time(task or "load", waited.pop(stage))
                yield stage, call.result()
            self._check_usable()
            if late := [stage for stage in sorted(waited) if waited[stage] > patience]:
                self._deadlines.note_miss()
                where = f"Stage {late[0]} ({self._handles[late[0]]})"
                message = f"{where} gave no answer in {patience:.0f} s."
                raise self._blame(late[0], PipelineDownError(message, late[0]), vital)

    def _blame(self, stage: int, error: BaseException, vital: bool) -> BaseException:
        handle = self._handles[stage]
        if isinstance(error, PipelineDownError):
            self.abandon(error)
        elif vital:
            handle.fault = "unfit"
            error = type(error)(f"On {handle.reservation.node.name}: {error}")
            self.abandon(PipelineDownError(str(error), stage))
        return error

    def _outcome(self, call: Any, stage: int | None = None) -> Future[Any]:
        return self._settled(call.future(), stage)

    def _settled(self, call: Future[Any], stage: int | None = None) -> Future[Any]:
        result: Future[Any] = Future()
        call.add_done_callback(partial(self._settle, result, stage))
        return result

    def _settle(self, result: Future[Any], stage: int | None, call: Future[Any]) -> None:
        error = call.exception()
        answer = None if error else call.result()
        if isinstance(answer, bytes):
            _, answer = wire.decode(answer)
        if self.down and (error or isinstance(answer, RayShardedError)):
            result.set_exception(self.down)  # Whatever fails now is no request's fault.
        elif error:
            result.set_exception(self._loss(getattr(error, "cause", None) or error, stage))
        elif isinstance(answer, PipelineDownError):  # It names its pp_rank.
            stage = [handle.pp_rank for handle in self._handles].index(answer.stage or 0)
            result.set_exception(PipelineDownError(str(answer), stage))
        else:
            settle(result, answer)

    def _loss(self, error: BaseException, called: int | None) -> PipelineDownError:
        ids, actor_id = [handle.id for handle in self._handles], getattr(error, "actor_id", None)
        stage = ids.index(actor_id) if actor_id in ids else None
        if stage is None or not self._handles[stage].worker:
            last_line = summary(Exception(str(error).strip().rpartition("\n")[2]))
            stage = called if stage is None else stage
            who = "A stage" if stage is None else f"Stage {stage} ({self._handles[stage]})"
            return PipelineDownError(f"{who} was lost: {last_line.rstrip('.')}.", stage)
        return PipelineDownError(
            f"Stage {stage} died ({self._handles[stage]}): it crashed, was killed, ran out of "
            "host memory or lost its node.",
            stage,
        )


def _core_shares(handles: list[WorkerHandle], replica: int, replicas: int) -> Iterator[CoreShare]:
    places = [(handle.reservation.node.host, handle.reservation.kind) for handle in handles]
    for stage, place in enumerate(places):
        alike = places.count(place)
        rank = replica * alike + places[:stage].count(place)
        yield CoreShare(rank, replicas * alike, spare=places.count((place[0], "cuda")))
