"""Whatever a schema does to llguidance, only its own request notices."""

import asyncio
import json
import signal
from functools import partial

import jsonschema
import psutil
import pytest

from raysharded import InputError, RayShardedError, Sampling
from raysharded.engine.grammar import grammar_of, json_rule
from raysharded.engine.request import Output
from tests.engine.test_running_ahead import feed_back
from tests.steps import propose_with
from tests.support import alive, greedy, load_in_process, wait_until
from tests.test_isolation import evaluate

pytestmark = pytest.mark.timeout(60)

FLAGS = {"type": "array", "items": {"type": "boolean"}, "minItems": 6, "maxItems": 6}
MULTIPLE = {"type": "integer", "multipleOf": 2**30}
CHAIN = {
    "$ref": "#/$defs/d0",
    "$defs": {
        f"d{n}": {"type": "object", "properties": {"a": {"$ref": f"#/$defs/d{n + 1}"}}}
        for n in range(3000)
    }
    | {"d3000": {"type": "null"}},
}


@pytest.fixture(scope="module")
def runtime(tiny):
    with load_in_process(tiny, stages=2, max_batch=4) as model:
        yield model._runtime


def matcher_for(runtime, schema):
    lark = grammar_of(json_rule(schema))
    return asyncio.run(runtime.grammars.compile(lambda compiler: compiler.matcher(lark)))


def start(runtime, *guides, prompt=(5,), count=200):
    """A seeded request for each guide, and the lists that get their events."""
    events = [[] for _ in guides]
    requests = [
        runtime.starter(
            list(prompt),
            Sampling(max_tokens=count, seed=seed) if matcher else greedy(8),
            None,
            matcher,
        )(own.append)
        for seed, (matcher, own) in enumerate(zip(guides, events, strict=True))
    ]
    runtime.engine.submit(*requests)
    return requests, events


def outcome(events):
    wait_until(lambda: events and getattr(events[-1], "finish_reason", True))
    return events[-1] if isinstance(events[-1], Exception) else Output.join(events)


def workers(runtime):
    return alive(psutil.Process(runtime.grammars._workers._server._process.pid).children())


def frozen_matcher(runtime, title):
    """And the stopped process that is to compute its masks."""
    matcher = matcher_for(runtime, FLAGS | {"title": title})
    worker = runtime.grammars._workers._idle[-1].worker
    process = psutil.Process(worker.call(evaluate, "os.getpid()", seconds=30))
    process.suspend()
    return matcher, process


def assert_others_are_served(runtime):
    _, (plain, held) = start(runtime, None, matcher_for(runtime, FLAGS))
    assert len(outcome(plain).token_ids) == 8
    jsonschema.validate(json.loads(outcome(held).text), FLAGS)


@pytest.mark.parametrize(
    ("schema", "cause"), [(CHAIN, "crashed"), (MULTIPLE, "too long|too much memory")]
)
def test_a_schema_that_breaks_the_compiler_is_refused(runtime, monkeypatch, schema, cause):
    with monkeypatch.context() as patch:
        patch.setattr(
            "raysharded.engine.grammar_matcher.BUDGET_SECONDS", 0.5 if schema is MULTIPLE else 50
        )
        with pytest.raises(InputError, match=cause):
            matcher_for(runtime, schema)
    assert_others_are_served(runtime)


def test_compiling_ends_when_the_caller_leaves(runtime, monkeypatch):
    monkeypatch.setattr("raysharded.engine.grammar_matcher.BUDGET_SECONDS", 600)
    matcher_for(runtime, FLAGS)
    spare = runtime.grammars._workers._spare

    async def leave():
        lark = grammar_of(json_rule(MULTIPLE))
        task = asyncio.create_task(runtime.grammars.compile(lambda c: c.matcher(lark)))
        spinning = partial(wait_until, lambda: [p for p in workers(runtime) if is_spinning(p)])
        [process] = await asyncio.to_thread(spinning)
        task.cancel()
        await asyncio.wait([task])
        assert not spare.alive
        return process

    def is_spinning(process):
        try:
            return process.status() == "running" and process.cpu_times().user > 0.2
        except psutil.NoSuchProcess:
            return False

    process = asyncio.run(leave())
    wait_until(lambda: not alive([process]))


def test_candidates_are_tried_in_order_within_one_budget(runtime):
    good, other = json_rule(FLAGS), json_rule({"type": "null"})
    bad = json_rule({"type": "array", "uniqueItems": True})
    lists = [[good, other], [bad, other, good], [bad, bad], [bad]]
    chosen = asyncio.run(runtime.grammars.compile(lambda compiler: compiler.choose(lists)))
    assert chosen == [good, other, bad, bad]

    def late(compiler):
        compiler._began -= 10
        compiler.choose(lists)

    with pytest.raises(InputError, match="too long: over 10 s"):
        asyncio.run(runtime.grammars.compile(late))


def test_a_mask_that_never_comes_holds_up_nobody_and_cancelling_ends_its_work(runtime):
    matcher, process = frozen_matcher(runtime, "slow")
    [request], [events] = start(runtime, matcher)
    wait_until(lambda: runtime.engine.scheduler.running and not request.pending)
    assert_others_are_served(runtime)
    assert not events
    runtime.engine.cancel(request)
    wait_until(lambda: not alive([process]))


@pytest.mark.parametrize(
    ("ending", "cause"), [(signal.SIGSEGV, "crashed"), (signal.SIGALRM, "too long")]
)
def test_a_failure_at_a_later_token_ends_only_that_request(runtime, ending, cause):
    matcher, process = frozen_matcher(runtime, cause)
    process.resume()
    events = []

    def sink(event):
        events.append(event)
        if len(events) == 3:
            process.send_signal(ending)

    runtime.engine.submit(runtime.starter([5], Sampling(max_tokens=200), matcher=matcher)(sink))
    assert_others_are_served(runtime)
    error = outcome(events)
    assert isinstance(error, InputError) and cause in str(error)
    assert len(events) == 4


@pytest.mark.parametrize("stages", [1, 2])
def test_running_ahead_and_drafts_change_no_answer(tiny, runtime, monkeypatch, stages):
    def answers(runtime):
        guides = [matcher_for(runtime, FLAGS) for _ in range(3)]
        return [outcome(events) for events in start(runtime, *guides, None)[1]]

    expected, followers = answers(runtime), feed_back(monkeypatch)
    # Each draft is right for one of the requests, and for the others often forbidden.
    propose_with(monkeypatch, lambda t, most: expected[len(t) % 3].token_ids[len(t) - 1 :][:most])
    with load_in_process(tiny, stages=stages, speculate=3) as model:
        assert answers(model._runtime) == expected
        engine = model._runtime.engine
    assert 0 < engine.accepted_draft_tokens < engine.draft_tokens
    assert any(request.has_grammar for request in followers)


def test_a_mask_that_is_late_for_a_step_in_flight_holds_up_nobody(tiny, runtime, monkeypatch):
    expected = outcome(start(runtime, matcher_for(runtime, FLAGS))[1][0])
    followers, events, stopped = feed_back(monkeypatch), [], []
    with load_in_process(tiny, stages=2) as model:
        matcher, process = frozen_matcher(ahead := model._runtime, "late")
        process.resume()

        def sink(event):
            events.append(event)
            if followers and not stopped:
                stopped.append(process.suspend())

        request = ahead.starter([5], Sampling(max_tokens=200, seed=0), matcher=matcher)(sink)
        ahead.engine.submit(request)
        wait_until(lambda: stopped and request.epoch)
        assert_others_are_served(ahead)
        assert outcome(events) == expected


def test_choices_share_a_worker_and_waiting_requests_hold_none(runtime, monkeypatch):
    monkeypatch.setattr("raysharded.engine.grammar_matcher._IDLE_WORKERS", 1)
    matcher, process = frozen_matcher(runtime, "queue")
    _, running = start(runtime, *(matcher.copy() for _ in range(runtime.engine.scheduler.capacity)))
    wait_until(lambda: not runtime.grammars._workers._idle)
    schemas = [{"const": number} for number in range(12)]
    _, waiting = start(runtime, *(matcher_for(runtime, schema) for schema in schemas))
    wait_until(lambda: len(workers(runtime)) == 3)  # With the spare and the idle one.
    process.resume()
    assert [json.loads(outcome(events).text) for events in waiting] == list(range(12))
    answers = [json.loads(outcome(events).text) for events in running]
    assert {len(answer) for answer in answers} == {6} and len(set(map(tuple, answers))) > 1


def test_preemption_changes_no_answer_and_closing_ends_the_workers(tiny, runtime):
    def answers(runtime):
        shared = matcher_for(runtime, FLAGS)
        guides = [shared, shared.copy(), *(matcher_for(runtime, FLAGS) for _ in range(3))]
        return [outcome(events) for events in start(runtime, *guides, count=60)[1]]

    with load_in_process(tiny, max_context=64, kv_memory="96KiB") as model:
        tight = model._runtime
        assert answers(tight) == answers(runtime)
        assert tight.engine.scheduler.preemptions > 0
        matcher, _ = frozen_matcher(tight, "closing")
        _, [events] = start(tight, matcher)
        processes = workers(tight)
    tight.grammars.close()
    assert "closed" in str(outcome(events))
    wait_until(lambda: not alive(processes))
    with pytest.raises(RayShardedError, match="closed"):
        matcher_for(tight, {"type": "null"})
