"""Requests outlive the stages that run them."""

import asyncio
import random
import shutil
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from raysharded import InputError, RayShardedError, Sampling, StageError
from raysharded.engine import recovery
from raysharded.engine.crash_isolation import MOST_SETBACKS
from raysharded.engine.executor import PipelineDownError
from raysharded.engine.grammar import grammar_of, json_rule
from raysharded.engine.request import LogitsRequest, Output
from tests import flaky, support
from tests.flaky import load_flaky, nth, parts, poison
from tests.support import greedy, oracle_greedy, random_prompt, wait_until

pytestmark = pytest.mark.timeout(15)

PROMPT = random_prompt(20)
POISON = 0  # No random prompt has it.
SCHEMA = {"type": "array", "items": {"type": "boolean"}, "minItems": 2, "maxItems": 3}
# It holds 256 tokens on each of three stages, 160 on two, and 96 on one.
TIGHT = {"kv_memory": "128KiB"}


@pytest.fixture(autouse=True)
def _hurry(monkeypatch):
    flaky.hurry(monkeypatch)


@pytest.fixture(scope="module")
def lora(tiny, tmp_path_factory):
    """An adapter's folder, and what peft answers with it."""
    folder = tmp_path_factory.mktemp("lora")
    return folder, oracle_greedy(support.save_adapter(tiny, folder), PROMPT, 8)


@pytest.fixture(scope="module")
def answer(oracle):
    return oracle_greedy(oracle, PROMPT, 12)


def start(model, *starters):
    """All at once, so that the steps are the same in every run. Each gets a list of its events."""
    events = [[] for _ in starters]
    requests = [starter(own.append) for starter, own in zip(starters, events, strict=True)]
    model._runtime.engine.submit(*requests)
    return requests, events


def finish(model, events):
    """Each request's whole answer, or its last event if that is anything else."""
    engine = model._runtime.engine
    wait_until(lambda: all(events) and not engine.busy)
    engine.when_live_have_ended().result()
    assert engine.scheduler.cache.used == 0
    return [Output.join(own) if isinstance(own[-1], Output) else own[-1] for own in events]


def run(model, *starters):
    return finish(model, start(model, *starters)[1])


def plain(model, prompt=PROMPT, count=12, adapter=None):
    return model._runtime.starter(prompt, greedy(count), adapter)


def hold_recovery(model):
    workers, _ = parts(model)
    before = workers.assemblies
    workers.gate.clear()
    workers.kill(1)
    wait_until(lambda: workers.assemblies > before)


def mixture(model, stop):
    runtime, stem = model._runtime, random_prompt(34, 1)
    drawn = partial(Sampling, max_tokens=10, ignore_eos=True)
    lark = grammar_of(json_rule(SCHEMA))
    matcher = asyncio.run(runtime.grammars.compile(lambda compiler: compiler.matcher(lark)))
    return {
        "greedy": plain(model),
        "seeded": runtime.starter([*stem, 5], drawn(seed=1, top_p=0.9)),
        "unseeded": runtime.starter([5], drawn()),
        "penalties": runtime.starter(stem, greedy(10, repetition_penalty=2, frequency_penalty=1)),
        "stop": runtime.starter(PROMPT, greedy(12, stop=stop)),
        "logprobs": runtime.starter(stem[:20], drawn(seed=2, logprobs=2)),
        "json": runtime.starter([6, 7], Sampling(max_tokens=12, seed=3), matcher=matcher),
        "adapter": plain(model, count=8, adapter="a"),
        "scoring": runtime.scorer(stem, 1, "a"),
        "logits": lambda sink: LogitsRequest(stem, 0, sink, sink),
    }


@pytest.fixture(scope="module")
def undisturbed(tiny, lora, answer):
    with support.load_in_process(tiny, adapter={"a": lora[0]}) as model:
        text = model.generate([PROMPT], greedy(12))[0].text
        starters = mixture(model, stop := text[-5:-2])
        outputs = dict(zip(starters, run(model, *starters.values()), strict=True))
    assert (outputs["greedy"].token_ids, outputs["adapter"].token_ids) == (answer, lora[1])
    assert outputs["stop"].finish_reason == "stop" and len(outputs["stop"].token_ids) > 3
    return stop, outputs


@pytest.mark.parametrize("seed", range(4))
def test_losses_at_any_moment_change_no_answer(tiny, lora, undisturbed, seed):
    rng, (stop, expected), struck = random.Random(seed), undisturbed, []
    odds = {"step": rng.choice([0.15, 0.3]), "load": 0.06, "set_adapter": 0.1, "probe": 0.06}

    def hazard(pp_rank, call, _):
        # Stages take turns, since a request is blamed if one dies twice with it alone.
        spared = len(struck) == 7 or (call == "step" and pp_rank != struck.count("step") % 3)
        if not spared and call in odds and rng.random() < odds[call]:
            struck.append(call)
            return rng.choice(["dies", "dies", "hangs"])
        return None

    options = {"prefix_cache": seed % 2 == 0, "step_tokens": rng.choice([24, 64])}
    options |= {"max_context": 64, "kv_memory": "64KiB"} if seed % 4 < 2 else {}
    with load_flaky(tiny, adapter={"a": lora[0]}, **options) as model:
        workers, engine = parts(model)
        workers.hazard, starters = hazard, mixture(model, stop)
        names = rng.sample(list(starters), len(starters))
        outputs = dict(zip(names, run(model, *map(starters.get, names)), strict=True))
        assert engine.losses == struck.count("step") > 0
    assert not [output for output in outputs.values() if isinstance(output, Exception)]
    assert outputs.pop("logits") == pytest.approx(expected["logits"], abs=1e-3)
    assert len(outputs.pop("unseeded").token_ids) == 10
    for name, output in outputs.items():
        want = expected[name]
        assert (output.token_ids, output.text) == (want.token_ids, want.text), name
        assert output.finish_reason == want.finish_reason
        assert [entry.logprob for entry in output.logprobs or ()] == pytest.approx(
            [entry.logprob for entry in want.logprobs or ()], abs=1e-3
        )


@pytest.mark.parametrize("where", ["prompt", "decode"])
@pytest.mark.parametrize("neighbours", [0, 4])
def test_a_request_that_kills_a_stage_fails_alone(tiny, answer, where, neighbours):
    with load_flaky(tiny, step_tokens=32) as model:
        workers, engine = parts(model)
        workers.hazard, others = poison(POISON), [plain(model)] * (neighbours // 2)
        if where == "prompt":
            culprit = plain(model, [*PROMPT, *PROMPT, POISON, 5])
        else:
            culprit = model._runtime.starter(PROMPT, greedy(9, logit_bias={POISON: 100}))
        outputs = run(model, *others, culprit, *others)
        error = outputs.pop(len(others))
        assert isinstance(error, StageError)
        assert str(error) == "A stage was lost twice while it ran only this request. Stage 1 died."
        assert [output.token_ids for output in outputs] == [answer] * neighbours
        assert engine.losses == (3 if neighbours else 2)
        assert model.generate([PROMPT], greedy(12))[0].token_ids == answer


def test_a_request_outlasts_a_row_of_culprits(tiny, oracle):
    with load_flaky(tiny, stages=1, max_batch=2, step_tokens=16) as model:
        parts(model)[0].hazard = poison(POISON, pp_rank=0)
        output, *errors = run(model, plain(model, count=24), *[plain(model, [5, POISON])] * 9)
        assert all("only this request" in str(error) for error in errors)
        assert output.token_ids == oracle_greedy(oracle, PROMPT, 24)


def test_a_loss_while_its_proven_tokens_are_replayed_does_not_convict_a_request(tiny, answer):
    with load_flaky(tiny) as model:
        workers, engine = parts(model)
        first, second = nth(4, "step"), nth(5, "step")
        workers.hazard = lambda *call: [first(*call), second(*call)].count("dies") and "dies"
        [output] = model.generate([PROMPT], greedy(12))
        assert (output.token_ids, engine.losses) == (answer, 2)


def test_requests_that_kill_only_together_are_not_replayed_for_ever(tiny):
    with load_flaky(tiny, stages=1) as model:
        workers, engine = parts(model)
        workers.hazard = lambda _, call, step: call == "step" and step.spans.shape[1] > 1 and "dies"
        errors = run(model, plain(model, [5], 50), plain(model, [6], 50))
        assert all(f"replayed {MOST_SETBACKS} times in vain" in str(error) for error in errors)
        assert engine.losses == MOST_SETBACKS


def test_attempts_are_bounded_and_taken_up_again_later(tiny, answer, monkeypatch):
    monkeypatch.setattr(recovery, "_FIRST_RETRY_SECONDS", 0.05)
    with load_flaky(tiny) as model:
        workers, engine = parts(model)
        during_outage = []

        def hazard(pp_rank, call, _):
            during_outage.append(workers.assemblies) if engine.outage else None
            return pp_rank == 0 and not engine.outage and call in ("step", "load") and "dies"

        workers.hazard = hazard
        with pytest.raises(StageError, match=r"Stage 0 died.*8 attempts to recover failed"):
            model.generate([PROMPT], greedy(12))
        wait_until(lambda: not engine.trouble)
        assert during_outage[0] == 1 + recovery.ATTEMPTS + 1
        workers.hazard = lambda *_: None
        assert model.generate([PROMPT], greedy(12))[0].token_ids == answer


@pytest.mark.parametrize("fate", ["dies", "hangs"])
def test_an_idle_model_recovers_unasked(tiny, fate, logged):
    with load_flaky(tiny) as model:
        workers, engine = parts(model)
        before = list(model._runtime.executor.stages)
        workers.kill(2, fate)
        wait_until(lambda: engine.losses and not engine.trouble)
        assert [stage in before for stage in model._runtime.executor.stages] == [True, True, False]
    assert ("Stage 2 died" if fate == "dies" else "Stage 2 gave no answer") in logged.text


def remove_at_step(workers, count, *pp_ranks):
    due = nth(count, "step", pp_rank=0)
    workers.hazard = lambda *call: due(*call) and workers.remove(*pp_ranks)


def test_the_rest_take_over_from_a_lost_device_until_it_is_back(tiny, lora, answer):
    budgets = ["300MiB", "400MiB", "500MiB"]
    with load_flaky(tiny, gpu_memory=budgets, adapter={"a": lora[0]}) as model:
        workers, engine = parts(model)
        whole, starters = model.stages, [plain(model), plain(model, count=8, adapter="a")]
        remove_at_step(workers, 6, 1)
        assert [output.token_ids for output in run(model, *starters)] == [answer, lora[1]]
        assert [stage.budget_bytes >> 20 for stage in model._runtime.plan.stages] == [300, 500]
        workers.gone.clear()
        wait_until(lambda: model.stages == whole)
        assert [output.token_ids for output in run(model, *starters)] == [answer, lora[1]]
        assert engine.losses == 1


def test_a_shorter_context_fails_only_what_exceeds_it(tiny, oracle, answer):
    near, long = random_prompt(155), random_prompt(200)
    with load_flaky(tiny, **TIGHT) as model:
        workers, _ = parts(model)
        remove_at_step(workers, 1, 2)
        short, cut, error = run(model, plain(model), plain(model, near), plain(model, long))
        assert (short.token_ids, model.max_context) == (answer, 160)
        assert (cut.token_ids, cut.finish_reason) == (oracle_greedy(oracle, near, 5), "length")
        assert "hold a context of only 160 tokens" in str(error)
        with pytest.raises(InputError, match="160"):
            model.generate([long])
        workers.gone.clear()
        wait_until(lambda: model.max_context == 256)
        assert model.generate([long], greedy(2))[0].token_ids == oracle_greedy(oracle, long, 2)


def test_an_answer_is_not_cut_to_a_context_that_has_grown_back(tiny, oracle, monkeypatch):
    monkeypatch.setattr(recovery, "_GROWTH_SECONDS", 0)
    near = random_prompt(155)
    with load_flaky(tiny, **TIGHT) as model:
        workers, engine = parts(model)

        def hazard(pp_rank, call, _):
            if call == "step" and not engine.losses:
                workers.remove(2)
            elif call == "step" and workers.gone:
                workers.gone.clear()
                wait_until(lambda: engine.active.executor.down)

        workers.hazard = hazard
        assert model.generate([near], greedy(9))[0].token_ids == oracle_greedy(oracle, near, 9)
        assert (engine.losses, len(model.stages)) == (1, 3)


def test_a_device_that_fails_to_come_back_does_no_harm(tiny, answer, monkeypatch):
    with load_flaky(tiny) as model:
        workers, engine = parts(model)
        workers.remove(2)
        wait_until(lambda: len(model.stages) == 2)

        def assemble():
            workers.gone.add(2)
            raise StageError("Stage 2 failed with RuntimeError: no CUDA driver")

        with monkeypatch.context() as patch:
            patch.setattr(workers, "assemble", assemble)
            workers.gone.clear()
            wait_until(lambda: workers.gone)
        workers.gone.clear()
        wait_until(lambda: engine.failure or len(model.stages) == 3)
        assert model.generate([PROMPT], greedy(12))[0].token_ids == answer


def test_a_full_device_is_left_out_after_a_loss_and_when_it_comes_back(tiny, answer, monkeypatch):
    monkeypatch.setattr("raysharded.planning.plan._FREE_MEMORY_JITTER", 0)
    with load_flaky(tiny) as model:
        workers, engine = parts(model)
        workers.full.add(1)
        workers.hazard = nth(3, "step")
        assert model.generate([PROMPT], greedy(12))[0].token_ids == answer
        narrow = engine.active.executor
        assert [worker.pp_rank for worker in narrow.worker_infos] == [0, 2]
        workers.gone.clear()
        wait_until(lambda: workers.gone and len(workers.handles) == 2)
        assert engine.active.executor is narrow and not narrow.down


@pytest.mark.parametrize(("lost", "cause"), [([1], "too small"), ([0, 1, 2], "No device is left")])
def test_an_outage_refuses_requests_until_capacity_returns(tiny, lora, answer, lost, cause):
    with load_flaky(tiny, max_context=256, adapter={"a": lora[0]}, **TIGHT) as model:
        workers, engine = parts(model)
        remove_at_step(workers, 3, *lost)
        _, events = start(model, plain(model), plain(model, random_prompt(240)))
        errors = finish(model, events)
        assert [piece.token_ids[0] for piece in events[0][:-1]] == answer[:2]
        for use in (lambda: model.generate([[5]]), lambda: model.load_adapter("b", lora[0])):
            with pytest.raises(StageError) as caught:
                use()
            errors.append(caught.value)
        for message in (*map(str, errors), engine.trouble):
            assert "cannot run until capacity returns" in message and cause in message
        workers.gone.clear()
        wait_until(lambda: not engine.trouble)
        outputs = run(model, plain(model), plain(model, count=8, adapter="a"))
        assert [output.token_ids for output in outputs] == [answer, lora[1]]


def test_an_adapter_outlives_its_files_and_a_loss_while_it_loads(tiny, lora, tmp_path):
    with load_flaky(tiny) as model:
        workers, engine = parts(model)
        workers.hazard = nth(1, "set_adapter")
        model.load_adapter("a", copy := shutil.copytree(lora[0], tmp_path / "copy"))
        shutil.rmtree(copy)
        workers.hazard = nth(3, "step", pp_rank=2)
        assert model.generate([PROMPT], greedy(8), adapter="a")[0].token_ids == lora[1]
        assert [len(handle.adapters) for handle in workers.handles.values()] == [1, 1, 1]
        assert engine.losses == 2


def test_an_adapter_that_was_restored_in_part_is_sent_again(tiny, lora, monkeypatch):
    monkeypatch.setattr("raysharded.layers.packed_loras.BATCH_BYTES", 1)
    with load_flaky(tiny) as model:
        model.load_adapter("a", lora[0])
        runtime, sent = model._runtime, []
        executor, plan, _ = runtime.engine.active
        set_adapter, number = executor.set_adapter, runtime.adapters.number("a")

        def fail_at_the_second(stage, adapter, loras):
            sent.append(loras)
            if len(sent) == 2:
                raise PipelineDownError("Another stage was lost.")
            set_adapter(stage, adapter, loras)

        set_adapter(1, number, None)
        monkeypatch.setattr(executor, "set_adapter", fail_at_the_second)
        with pytest.raises(PipelineDownError):
            runtime.adapters.restore(executor, plan)
        assert executor.adapters_on(1) == {number}
        runtime.adapters.restore(executor, plan)
        assert sum(each.offset == sent[1].offset for each in sent) > 1
        assert model.generate([PROMPT], greedy(8), adapter="a")[0].token_ids == lora[1]


def test_an_adapter_that_kills_a_stage_is_given_up(tiny, lora, answer):
    with load_flaky(tiny) as model:
        workers, _ = parts(model)
        workers.hazard = lambda pp_rank, call, _: (pp_rank, call) == (2, "set_adapter") and "dies"
        with pytest.raises(StageError, match="lost each time that 'a' was loaded"):
            model.load_adapter("a", lora[0])
        assert model.generate([PROMPT], greedy(12))[0].token_ids == answer
        assert not model.adapters and not any(m.adapters for m in workers.handles.values())


def test_adapters_come_and_go_during_a_recovery(tiny, lora):
    given = {"idle": lora[0], "used": lora[0]}
    with ThreadPoolExecutor() as threads, load_flaky(tiny, adapter=given) as model:
        workers, _ = parts(model)
        hold_recovery(model)
        _, events = start(model, plain(model, count=8, adapter="used"))
        model.unload_adapter("idle")
        changes = [
            threads.submit(model.unload_adapter, "used"),
            threads.submit(model.load_adapter, "new", lora[0]),
        ]
        wait_until(lambda: not model.adapters)
        workers.gate.set()
        assert [change.result() for change in changes] == [None, None]
        outputs = finish(model, events) + model.generate([PROMPT], greedy(8), adapter="new")
        assert [output.token_ids for output in outputs] == [lora[1]] * 2
        assert [handle.adapters for handle in workers.handles.values()] == [{3}] * 3


def test_a_request_can_be_cancelled_during_a_recovery(tiny, answer):
    with load_flaky(tiny) as model:
        workers, engine = parts(model)
        workers.gate.clear()
        workers.hazard = nth(4, "step")
        (cancelled, _), (heard, kept) = start(model, plain(model), plain(model))
        wait_until(engine.paused.is_set)
        engine.cancel(cancelled)
        wait_until(lambda: engine.waiting == 1)
        before = len(heard)
        workers.gate.set()
        assert finish(model, [kept])[0].token_ids == answer
        assert len(heard) == before


def test_closing_ends_everything_that_waits_for_a_recovery(tiny, lora):
    with ThreadPoolExecutor() as threads, load_flaky(tiny, adapter={"a": lora[0]}) as model:
        hold_recovery(model)
        waiting = [threads.submit(model.generate, [PROMPT], adapter="a")]
        wait_until(lambda: parts(model)[1].busy)
        waiting.append(threads.submit(model.load_adapter, "b", lora[0]))
        unloading = threads.submit(model.unload_adapter, "a")
        wait_until(lambda: not model.adapters)
        model.close()
        assert [str(each.exception()) for each in waiting] == ["The model is closed."] * 2
        unloading.result()


def test_closing_ends_an_outage(tiny):
    with load_flaky(tiny, stages=1) as model:
        workers, engine = parts(model)
        workers.remove(0)
        wait_until(lambda: engine.outage)
    with pytest.raises(RayShardedError, match="The model is closed"):
        model.generate([PROMPT])


def test_a_bug_in_recovery_fails_the_requests_instead_of_stranding_them(tiny):
    with load_flaky(tiny) as model:
        workers, _ = parts(model)
        workers.hazard = lambda _, call, __: 1 / 0 if call == "load" else call == "step" and "dies"
        with pytest.raises(RayShardedError, match="cannot recover: division by zero"):
            model.generate([PROMPT])
