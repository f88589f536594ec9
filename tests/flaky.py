"""Stages in this process that die, hang, lose their device and get it back on demand."""

import threading
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from types import SimpleNamespace

from raysharded import StageError
from raysharded.engine.executor import PipelineDownError
from raysharded.engine.local import LocalExecutor
from raysharded.stage.model_runner import ModelRunner
from tests.support import load_in_process


@dataclass
class WorkerHandle:
    stage: ModelRunner | None = None
    adapters: set[int] = field(default_factory=set)
    fate: str | None = None


class FlakyWorkerPool:
    """As on Ray, a stage that survives keeps its weights, adapters and stale KV."""

    def __init__(self, stages, _gpus):
        self._posts, self._closed = range(stages), False
        self.handles, self.gone, self.assemblies = {}, set(), 0
        self.full = set()
        """Posts whose device has next to no memory free."""
        self.hazard = lambda pp_rank, call, argument: None
        """Asked before each call on a stage. It may answer "dies" or "hangs"."""
        self.gate = threading.Event()
        """Clear it to hold up a recovery."""
        self.gate.set()

    def kill(self, pp_rank, fate="dies"):
        self.handles[pp_rank].fate = fate

    def remove(self, *pp_ranks):
        self.gone.update(pp_ranks)
        for handle in [self.handles[pp_rank] for pp_rank in pp_ranks]:
            handle.fate = "dies"

    def assemble(self):
        self.assemblies += 1
        self.gate.wait()
        if self._closed:
            raise StageError("The model is closed.")
        kept = {pp_rank: handle for pp_rank, handle in self.handles.items() if not handle.fate}
        self.handles = {p: kept.get(p, WorkerHandle()) for p in self._posts if p not in self.gone}
        if not self.handles:
            raise StageError("No device is left.")
        return FlakyExecutor(self, len(self._posts))

    def can_grow(self):
        return len(self._posts) - len(self.gone) > len(self.handles)

    def close(self):
        self._closed = True
        self.gate.set()


class FlakyExecutor(LocalExecutor):
    def __init__(self, workers, pp_ranks):
        super().__init__(pp_ranks, [])
        self._workers, self._handles = workers, list(workers.handles.values())
        self.worker_infos = [self.worker_infos[pp_rank] for pp_rank in workers.handles]
        for index, worker in enumerate(self.worker_infos):
            if worker.pp_rank in workers.full:
                info = replace(worker.info, identity="full", available_bytes=1024)
                self.worker_infos[index] = replace(worker, info=info)

    def reject(self, stages, reason):
        self._workers.remove(*(self.worker_infos[stage].pp_rank for stage in stages))
        super().reject(stages, reason)

    def load(self, plan, files, on_progress):
        for index, handle in enumerate(self._handles):
            self._reach(index, "load")
            config = plan.stages[index].config
            if handle.stage and handle.stage.config == config:
                handle.stage.reset()
            else:
                handle.stage, handle.adapters = ModelRunner(config, self._devices[0]), set()
                list(handle.stage.load(files))
            self.stages.append(handle.stage)

    def probe(self):
        for index in range(len(self.worker_infos)):
            self._reach(index, "probe")

    def submit(self, step):
        call = "heartbeat" if step.is_empty else "step"
        seen = SimpleNamespace(spans=step.spans, token_ids=self._token_ids(step))
        for index in range(len(self.worker_infos)):
            if lost := self._lost_answer(index, call, seen):
                return lost
        return super().submit(step)

    def _token_ids(self, step):
        """Those that the first stage would know of now."""
        known = self.stages[0].requests._requests
        tokens = {row: request.tokens for row, request in known.items()}
        tokens |= {request.row: request.tokens.tolist() for request in step.new}
        spans = ((tokens.get(row, []), start, count) for row, start, count in step.spans.T.tolist())
        return [token for own, start, count in spans for token in own[start : start + count]]

    def train(self, stage, command, carried=None):
        lost = self._lost_answer(stage, "train", command)
        return (lost, None) if lost else super().train(stage, command, carried)

    def silent_stage(self):
        return [handle.fate for handle in self._handles].index("hangs")

    def adapters_on(self, stage):
        return set(self._handles[stage].adapters)

    def set_adapter(self, stage, adapter, loras):
        self._reach(stage, "set_adapter")
        super().set_adapter(stage, adapter, loras)
        held = self._handles[stage].adapters
        (held.add if loras else held.discard)(adapter)

    def resize_pool(self, plan):
        for index in range(len(self.worker_infos)):
            self._reach(index, "resize_pool")
        super().resize_pool(plan)

    def _lost_answer(self, index, call, argument=None):
        self.check()
        handle, answer = self._handles[index], Future()
        # A step that follows a fatal one gets no further than that did.
        if not any(each.fate for each in self._handles):
            handle.fate = (
                self._workers.hazard(self.worker_infos[index].pp_rank, call, argument)
                or handle.fate
            )
        if handle.fate == "dies":
            answer.set_exception(PipelineDownError(f"Stage {index} died.", index))
        return answer if handle.fate else None

    def _reach(self, index, call):
        """For calls that have a deadline of their own, so that a hang is a death."""
        if self._lost_answer(index, call):
            self.abandon(PipelineDownError(f"Stage {index} died.", index))
            self.check()


def hurry(monkeypatch):
    """Models loaded from now on get a flaky fleet, and recover without dawdling."""
    monkeypatch.setattr("raysharded.launch.LocalWorkerPool", FlakyWorkerPool)
    monkeypatch.setattr("raysharded.engine.core._HEARTBEAT_SECONDS", 0.02)
    for module in ("engine.recovery", "tuning"):
        monkeypatch.setattr(f"raysharded.{module}._POLL_SECONDS", 0.01)
    monkeypatch.setattr("raysharded.training.pipeline_schedule._TURN_SECONDS", 0.05)


def load_flaky(folder, **options):
    # Only a stage that hangs keeps the engine waiting, so the deadline can be this short.
    return load_in_process(folder, **{"stages": 3, "step_timeout": 0.03} | options)


def parts(model):
    return model._runtime._workers, model._runtime.engine


def nth(count, call, pp_rank=1, fate="dies"):
    """A hazard that strikes once."""
    seen = []

    def hazard(at, its_call, _):
        if (at, its_call) == (pp_rank, call):
            seen.append(call)
            return fate if len(seen) == count else None
        return None

    return hazard


def poison(token, pp_rank=1):
    """A hazard: a stage dies of every step with that token."""
    return lambda at, call, step: (
        "dies" if (at, call) == (pp_rank, "step") and token in step.token_ids else None
    )
