"""The ring of links, with workers on threads in place of actors."""

import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pytest
from msgspec.structs import asdict, replace

from raysharded import InputError, StageError
from raysharded.cluster import wire
from raysharded.cluster.ring import Ring
from raysharded.cluster.worker import Worker
from raysharded.engine.executor import PipelineDownError
from raysharded.protocol import (
    Logprob,
    ModelOutput,
    Penalties,
    SamplingMetadata,
    SchedulerOutput,
    Score,
    StepStats,
)
from tests import support

HOST, OVER = "127.0.0.1", PipelineDownError("Over.")


def step_of(*tokens, follows=0):
    ones = np.ones((3, len(tokens)), np.int32)
    return SchedulerOutput(np.array(tokens, np.int32), ones, ones[0], follows=follows)


class Stages:
    """The last draws each token plus one. A token of 99 is an error."""

    def __init__(self, count, alert=0):
        self.seen, self.quiet = [[] for _ in range(count)], threading.Event()
        self.workers = [Worker(lambda step, i=i: self._run(i, step), alert) for i in range(count)]
        self.link()

    def link(self):
        self.ring = Ring(HOST, [worker.listen(HOST) for worker in self.workers], self.quiet.set)
        for stage, worker in enumerate(self.workers):
            worker.connect(self.ring.neighbours(stage))

    def by_calls(self, number, message):
        for worker in self.workers:
            message = worker.in_turn(number, message)
        return message

    def _run(self, stage, step):
        self.seen[stage].append(int(step.token_ids[0]))
        if 99 in step.token_ids:
            return StageError("Bad token.")
        return (
            step if stage < len(self.seen) - 1 else ModelOutput((step.token_ids + 1).tolist(), {})
        )


@pytest.fixture(params=[1, 3])
def stages(request):
    yield (stages := Stages(request.param))
    stages.ring.close(OVER)


def test_messages_arrive_as_they_were_sent():
    history = np.arange(5, dtype=np.int32)
    shaping = (Penalties(1.1, 0.1, 0.2, history, 3), (4,), {7: -0.5}, b"\xff\0", 9, 1)
    step = replace(
        step_of(5, 6, follows=2),
        sampling=[
            SamplingMetadata(0, 1),
            SamplingMetadata(1, 2, 2**64 - 1, 0.1, 3, 0.9, 0.01, 2, *shaping),
        ],
        window_blocks=history[1:],
        rows=[3, 0],
        state_copies=[(1, 2)],
        freed=[4],
        scores=[Score(1, [5], 2)],
        adapters=history[:2],
        hidden=np.arange(8, dtype=np.uint8).reshape(2, 4),
        stats=(StepStats(0.25, 2**40),),
    )
    result = ModelOutput([3, -1], {1: Logprob(-0.1, {3: -0.1})}, stats=step.stats)
    result.logits, result.scores = [np.eye(2, 3, dtype=np.float32)], [[Logprob(-1.0, {})]]
    for message in (step, SchedulerOutput.empty(), result):
        number, copy = wire.decode(wire.encode(7, message))
        np.testing.assert_equal((number, asdict(copy)), (7, asdict(message)))
    for error in (StageError("é"), InputError("a"), PipelineDownError("b", 2)):
        copy = wire.decode(wire.encode(0, error))[1]
        assert (type(copy), str(copy), vars(copy)) == (type(error), str(error), vars(error))


def test_steps_run_in_order_by_whichever_way_they_come(stages):
    chance, answers = random.Random(0), []
    with ThreadPoolExecutor(60) as threads:
        for number in range(60):
            if chance.random() < 0.3:
                answers.append(threads.submit(stages.by_calls, number, step_of(number)))
            else:
                answers.append(stages.ring.offer(number, step_of(number), 8))
        assert [answer.result(30).tokens for answer in answers] == [[n + 1] for n in range(60)]
    assert all(seen == list(range(60)) for seen in stages.seen)


def test_a_step_takes_the_tokens_of_the_one_that_it_follows(stages):
    steps = [step_of(10, 20), step_of(98), step_of(1, 0, follows=2)]
    steps += [step_of(0, follows=2), step_of(0, follows=1), step_of(0, follows=3)]
    answers = [stages.ring.offer(number, step, 8) for number, step in enumerate(steps)]
    results = [getattr(answer.result(30), "tokens", None) for answer in answers]
    assert results == [[11, 21], [99], [22, 12], None, None, [23]]


def test_giving_up_frees_whoever_waits_and_the_next_ring_starts_afresh(stages):
    with ThreadPoolExecutor() as threads:
        call = threads.submit(stages.workers[-1].in_turn, 1, step_of(1))
        sent = stages.ring.offer(2, step_of(2), 8)
        assert stages.quiet.wait(30) and not wait([call, sent], 0).done
        assert stages.ring.silent_stages(30) == []
        stages.ring.close(OVER)
        assert isinstance(call.result(30), StageError) and sent.exception(30) is OVER
    stages.link()
    assert stages.ring.offer(0, step_of(5), 8).result(30).tokens == [6]
    assert stages.seen[0] == [5]


def test_steps_that_came_during_a_job_run_before_the_next_job():
    stages, release = Stages(1), threading.Event()
    [worker], [seen] = stages.workers, stages.seen
    with ThreadPoolExecutor() as threads:
        threads.submit(worker.call, lambda: seen.append("job") or release.wait())
        support.wait_until(lambda: seen)
        for number in range(4):
            stages.ring.offer(number, step_of(number), 1)
        later = threads.submit(worker.call, lambda: list(seen))
        time.sleep(0.5)  # For them to arrive.
        release.set()
    assert later.result() == ["job", 0, 1, 2, 3]
    stages.ring.close(OVER)


def test_a_worker_polls_after_a_step_and_sleeps_when_idle(monkeypatch):
    stages, polls = Stages(1, alert=0.2), []
    monkeypatch.setattr("os.sched_yield", lambda: polls.append(time.sleep(0.001)))
    stages.ring.offer(0, step_of(1), 1).result(30)
    support.wait_until(lambda: polls)
    time.sleep(0.5)
    polls.clear()
    monkeypatch.setattr(stages.workers[0], "_run", lambda _: ModelOutput([], {}))
    stages.ring.offer(1, SchedulerOutput.empty(), 1).result(30)
    time.sleep(0.1)
    assert not polls
    stages.ring.close(OVER)


def test_a_stage_that_hangs_is_the_silent_one():
    stages, entered, release = Stages(3), threading.Event(), threading.Event()
    assert stages.ring.time_round(8, 30) is not None and stages.ring.silent_stages(30) == []
    with ThreadPoolExecutor() as threads:
        threads.submit(stages.workers[1].call, lambda: (entered.set(), release.wait(30)))
        entered.wait(30)
        silent = stages.ring.silent_stages(1)
        release.set()
    stages.ring.close(OVER)
    assert silent == [1]


def test_large_steps_and_logits_are_left_to_the_object_store():
    ring = Stages(2).ring
    assert ring.offer(0, step_of(*range(512)), 8192) is None
    assert ring.offer(0, replace(step_of(1), logits_for=[0]), 8192) is None
    assert ring.offer(0, step_of(*range(64)), 16384).result(30).tokens
    ring.close(OVER)
