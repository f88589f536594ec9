"""The ring of links, with workers on threads in place of actors."""

import pickle
import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial

import numpy as np
import pytest
from msgspec.structs import asdict, replace

from raysharded import InputError, StageError
from raysharded.cluster import wire
from raysharded.cluster.ring import Ring
from raysharded.cluster.worker import Worker
from raysharded.engine.executor import PipelineDownError, stage_failure
from raysharded.protocol import (
    Feedback,
    ImageChunk,
    LateMasks,
    Logprob,
    ModelOutput,
    NewBlocks,
    NewRequest,
    SamplingParams,
    SchedulerOutput,
    Score,
    StageInput,
    StepStats,
)
from raysharded.stage.step_queue import StepQueue
from tests import support

HOST, OVER = "127.0.0.1", PipelineDownError("Over.")


def prompt_step(number, *tokens, row=0):
    return SchedulerOutput(
        np.array([[row], [0], [len(tokens)]], np.int32),
        number,
        sampled=[0],
        new=[NewRequest(row, np.array(tokens, np.int32), len(tokens), 0, SamplingParams())],
        new_blocks=[NewBlocks(False, row, 0, [row])],
    )


def decode_step(number, start, row=0, **more):
    spans = np.array([[row], [start], [1]], np.int32)
    return SchedulerOutput(spans, number, num_decodes=1, sampled=[0], **more)


class Stages:
    """Real ones, of the tiny model. `seen` has the numbers of the steps that each has run."""

    def __init__(self, folder, count, alert=0):
        with support.load_in_process(folder, stages=count) as model:
            self.runners = list(model._runtime.executor.stages)
        self.seen, self.quiet, self.workers = [[] for _ in range(count)], threading.Event(), []
        for index, (runner, seen) in enumerate(zip(self.runners, self.seen, strict=True)):
            runner.forward = partial(self._note, runner.forward, seen)
            new_queue = partial(StepQueue, runner, partial(stage_failure, index))
            self.workers.append(Worker(new_queue, alert))
        self.link()

    def link(self):
        self.ring = Ring(HOST, [worker.listen(HOST) for worker in self.workers], self.quiet.set)
        for stage, worker in enumerate(self.workers):
            worker.connect(self.ring.neighbours(stage))

    @staticmethod
    def _note(forward, seen, batch):
        seen.append(batch.step.number)
        return forward(batch)


@pytest.fixture(params=[1, 3])
def stages(request, tiny):
    yield (stages := Stages(tiny, request.param))
    stages.ring.close(OVER)


def test_messages_arrive_as_they_were_sent():
    tokens, stats = np.arange(5, dtype=np.int32), (StepStats(0.25, 2**40),)
    sampling = SamplingParams(2**64 - 1, 0.1, 3, 0.9, 0.01, 2, 1.1, 0.1, 0.2, {7: -0.5}, (4,), 9)
    step = replace(
        prompt_step(7, 5, 6),
        new=[NewRequest(1, tokens, 3, 2, sampling)],
        state_copies=[(1, 2)],
        freed=[4],
        forced={0: {2: 9}},
        masks={0: [None, b"\xff\0"]},
        scores=[Score(1, [5], 2)],
    )
    hidden = np.arange(8, dtype=np.uint8).reshape(2, 4)
    given = StageInput(tokens[:4], tokens[:3, None], hidden=hidden.T, stats=stats)
    result = ModelOutput([[3, 4], [-1]], {0: [6]}, {0: [Logprob(-0.1, {3: -0.1})]}, stats=stats)
    result.logits, result.scores = [np.eye(2, 3, dtype=np.float32)], [[Logprob(-1.0, {})]]
    others = (SchedulerOutput.empty(), LateMasks(step.masks), Feedback.of(result))
    for message in (step, given, result, *others):
        number, copy = wire.decode(wire.encode(7, message))
        np.testing.assert_equal((number, asdict(copy)), (7, asdict(message)))
    for error in (StageError("é"), InputError("a"), PipelineDownError("b", 2)):
        copy = wire.decode(wire.encode(0, error))[1]
        assert (type(copy), str(copy), vars(copy)) == (type(error), str(error), vars(error))
    with pytest.raises(ValueError):
        wire.decode(pickle.dumps((0, "Ping")))


def test_only_the_first_stage_gets_pixels():
    step = replace(prompt_step(0, 5), images=[ImageChunk(0, 0, 1, 1, 1, b"digest", b"rgb")])
    assert [len(wire.decode(each)[1].images) for each in wire.encode_step(step, 3)] == [1, 0, 0]


def test_steps_take_the_tokens_that_earlier_ones_are_yet_to_sample(stages, oracle):
    steps = [prompt_step(0, 10, 20), prompt_step(1, 30, 40, row=1)]
    steps += [decode_step(number, 1 + number // 2, row=number % 2) for number in range(2, 20)]
    answers = [stages.ring.submit(step) for step in steps]
    tokens = [answer.result(30).tokens[0][0] for answer in answers]
    assert tokens[::2] == support.oracle_greedy(oracle, [10, 20], 10)
    assert tokens[1::2] == support.oracle_greedy(oracle, [30, 40], 10)
    assert all(seen == list(range(20)) for seen in stages.seen)


def test_a_step_after_a_failed_one_still_runs(stages, oracle):
    failing = replace(prompt_step(0, 10**6), awaits_masks=True)
    steps = [failing, decode_step(1, 1), prompt_step(2, 10, 20, row=1)]
    answers = [stages.ring.submit(step) for step in steps]
    stages.ring.send_masks(0, LateMasks({}))
    failure, after, other = (answer.result(30) for answer in answers)
    assert "Stage 0 failed with IndexError" in str(failure) and len(after.tokens) == 1
    assert other.tokens == [support.oracle_greedy(oracle, [10, 20], 1)]


def test_only_the_sampler_waits_for_late_masks(stages):
    first = stages.ring.submit(prompt_step(0, 5))
    second = stages.ring.submit(decode_step(1, 1, awaits_masks=True))
    third = stages.ring.submit(decode_step(2, 2, masks={0: [None]}))
    assert first.result(30).tokens
    support.wait_until(lambda: 1 in stages.seen[-1])
    assert not wait([second], 0.05).done
    stages.ring.send_masks(1, LateMasks({0: [(1 << 77).to_bytes(10, "little")]}))
    assert second.result(30).tokens == third.result(30).tokens == [[77]]


def test_giving_up_frees_whoever_waits_and_the_next_ring_starts_afresh(stages, oracle):
    sent = stages.ring.submit(replace(prompt_step(2, 5), awaits_masks=True))
    assert stages.quiet.wait(30) and not sent.done()
    assert stages.ring.silent_stages(30) == []
    stages.ring.close(OVER)
    assert sent.exception(30) is OVER
    for worker, runner in zip(stages.workers, stages.runners, strict=True):
        worker.call(runner.reset)
    stages.link()
    answer = stages.ring.submit(prompt_step(0, 6)).result(30)
    assert answer.tokens == [support.oracle_greedy(oracle, [6], 1)]


def test_steps_that_came_during_a_job_run_before_the_next_job(tiny):
    stages, release = Stages(tiny, 1), threading.Event()
    [worker], [seen] = stages.workers, stages.seen
    with ThreadPoolExecutor() as threads:
        threads.submit(worker.call, lambda: seen.append("job") or release.wait())
        support.wait_until(lambda: seen)
        for number in range(4):
            stages.ring.submit(prompt_step(number, 5))
        later = threads.submit(worker.call, lambda: list(seen))
        time.sleep(0.5)  # For them to arrive.
        release.set()
    assert later.result() == ["job", 0, 1, 2, 3]
    stages.ring.close(OVER)


def test_a_worker_polls_after_a_step_and_sleeps_when_idle(tiny, monkeypatch):
    stages, polls = Stages(tiny, 1, alert=0.2), []
    monkeypatch.setattr("os.sched_yield", lambda: polls.append(time.sleep(0.001)))
    stages.ring.submit(prompt_step(0, 5)).result(30)
    support.wait_until(lambda: polls)
    time.sleep(0.5)
    polls.clear()
    stages.ring.submit(SchedulerOutput.empty()).result(30)
    time.sleep(0.1)
    assert not polls
    stages.ring.close(OVER)


def test_a_stage_that_hangs_is_the_silent_one(tiny):
    stages, entered, release = Stages(tiny, 3), threading.Event(), threading.Event()
    assert stages.ring.time_round(8, 30) is not None and stages.ring.silent_stages(30) == []
    with ThreadPoolExecutor() as threads:
        threads.submit(stages.workers[1].call, lambda: (entered.set(), release.wait(30)))
        entered.wait(30)
        silent = stages.ring.silent_stages(1)
        release.set()
    stages.ring.close(OVER)
    assert silent == [1]
