"""Stages in this process that die, hang, lose their device and get it back on demand."""

import threading
from concurrent.futures import Future
from dataclasses import dataclass, field, replace

from raysharded import StageError
from raysharded.engine.local import LocalPipeline
from raysharded.engine.pipeline import PipelineDownError
from raysharded.stage.stage import Stage
from tests.support import load_in_process


@dataclass
class Member:
    stage: Stage | None = None
    adapters: set[int] = field(default_factory=set)
    fate: str | None = None


class FlakyFleet:
    """As on Ray, a stage that survives keeps its weights, adapters and stale KV."""

    def __init__(self, stages, _gpus):
        self._posts, self._closed = range(stages), False
        self.members, self.gone, self.assemblies = {}, set(), 0
        self.full = set()
        """Posts whose device has next to no memory free."""
        self.hazard = lambda post, call, argument: None
        """Asked before each call on a stage. It may answer "dies" or "hangs"."""
        self.gate = threading.Event()
        """Clear it to hold up a recovery."""
        self.gate.set()

    def kill(self, post, fate="dies"):
        self.members[post].fate = fate

    def remove(self, *posts):
        self.gone.update(posts)
        for member in [self.members[post] for post in posts]:
            member.fate = "dies"

    def assemble(self):
        self.assemblies += 1
        self.gate.wait()
        if self._closed:
            raise StageError("The model is closed.")
        kept = {post: member for post, member in self.members.items() if not member.fate}
        self.members = {p: kept.get(p, Member()) for p in self._posts if p not in self.gone}
        if not self.members:
            raise StageError("No device is left.")
        return FlakyPipeline(self, len(self._posts))

    def can_grow(self):
        return len(self._posts) - len(self.gone) > len(self.members)

    def close(self):
        self._closed = True
        self.gate.set()


class FlakyPipeline(LocalPipeline):
    def __init__(self, fleet, posts):
        super().__init__(posts, [])
        self._fleet, self._members = fleet, list(fleet.members.values())
        self.seats = [self.seats[post] for post in fleet.members]
        for index, seat in enumerate(self.seats):
            if seat.post in fleet.full:
                info = replace(seat.info, identity="full", available_bytes=1024)
                self.seats[index] = replace(seat, info=info)

    def reject(self, stages, reason):
        self._fleet.remove(*(self.seats[stage].post for stage in stages))
        super().reject(stages, reason)

    def load(self, plan, files, on_progress):
        for index, member in enumerate(self._members):
            self._reach(index, "load")
            config = plan.stages[index].config
            if member.stage and member.stage._config == config:
                member.stage.reset()
            else:
                member.stage, member.adapters = Stage(config, self._devices[0]), set()
                list(member.stage.load(files))
            self.stages.append(member.stage)

    def probe(self):
        for index in range(len(self.seats)):
            self._reach(index, "probe")

    def submit(self, step):
        call = "step" if len(step.token_ids) else "heartbeat"
        for index in range(len(self.seats)):
            if lost := self._lost_answer(index, call, step):
                return lost
        return super().submit(step)

    def train(self, stage, order, carried=None):
        lost = self._lost_answer(stage, "train", order)
        return (lost, None) if lost else super().train(stage, order, carried)

    def silent_stage(self):
        return [member.fate for member in self._members].index("hangs")

    def adapters_on(self, stage):
        return set(self._members[stage].adapters)

    def set_adapter(self, stage, adapter, loras):
        self._reach(stage, "set_adapter")
        super().set_adapter(stage, adapter, loras)
        held = self._members[stage].adapters
        (held.add if loras else held.discard)(adapter)

    def resize_pool(self, blocks):
        for index in range(len(self.seats)):
            self._reach(index, "resize_pool")
        super().resize_pool(blocks)

    def _lost_answer(self, index, call, argument=None):
        self.check()
        member, answer = self._members[index], Future()
        # A step that follows a fatal one gets no further than that did.
        if not any(each.fate for each in self._members):
            member.fate = self._fleet.hazard(self.seats[index].post, call, argument) or member.fate
        if member.fate == "dies":
            answer.set_exception(PipelineDownError(f"Stage {index} died.", index))
        return answer if member.fate else None

    def _reach(self, index, call):
        """For calls that have a deadline of their own, so that a hang is a death."""
        if self._lost_answer(index, call):
            self.abandon(PipelineDownError(f"Stage {index} died.", index))
            self.check()


def hurry(monkeypatch):
    """Models loaded from now on get a flaky fleet, and recover without dawdling."""
    monkeypatch.setattr("raysharded.launch.LocalFleet", FlakyFleet)
    monkeypatch.setattr("raysharded.engine.engine._HEARTBEAT_SECONDS", 0.02)
    for module in ("engine.supervisor", "tuning"):
        monkeypatch.setattr(f"raysharded.{module}._POLL_SECONDS", 0.01)
    monkeypatch.setattr("raysharded.training.crew._TURN_SECONDS", 0.05)


def load_flaky(folder, **options):
    # Only a stage that hangs keeps the engine waiting, so the deadline can be this short.
    return load_in_process(folder, **{"stages": 3, "step_timeout": 0.03} | options)


def parts(model):
    return model._runtime._fleet, model._runtime.engine


def nth(count, call, post=1, fate="dies"):
    """A hazard that strikes once."""
    seen = []

    def hazard(at, its_call, _):
        if (at, its_call) == (post, call):
            seen.append(call)
            return fate if len(seen) == count else None
        return None

    return hazard


def poison(token, post=1):
    """A hazard: a stage dies of every step with that token."""
    return lambda at, call, step: (
        "dies" if (at, call) == (post, "step") and token in step.token_ids else None
    )
