"""GRPO's completions come from the engine, with the adapter as it is at each step."""

import shutil
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import patch

import pytest

from raysharded import InputError, Sampling
from raysharded.engine.core import Engine
from raysharded.engine.scheduler import Scheduler
from raysharded.engine.sequence import Sequence
from raysharded.protocol import POLICY
from raysharded.stage.limits import Limits, Pools
from raysharded.stage.model_runner import ModelRunner
from raysharded.training.pipeline_schedule import StoppedError
from raysharded.training.snapshots import read_state
from tests import flaky, support
from tests.flaky import load_flaky, parts
from tests.models.families import FAMILIES
from tests.models.tiny_models import save_tiny
from tests.support import greedy, load_in_process, oracle_greedy, random_prompt, wait_until
from tests.training.reference import assert_same_adapter, read_log
from tests.training.rewarded import PROMPTS, RUN, low_ids, read_samples

RUN = RUN | {"reward": low_ids}
LONG_RUN = RUN | {"steps": 4, "save_steps": 2, "val_set_size": 1, "beta": 0.1, "lora_dropout": 0.1}


@pytest.fixture
def drawn(monkeypatch):
    """The rollouts of each call to the engine."""
    batches, submit = [], Engine.submit

    def record(engine, *requests):
        batches.extend([requests] if requests[0].is_rollout else [])
        submit(engine, *requests)

    monkeypatch.setattr(Engine, "submit", record)
    return batches


@pytest.fixture(scope="module")
def unbroken(tiny, tmp_path_factory):
    with load_in_process(tiny) as model:
        model.finetune(PROMPTS, output := tmp_path_factory.mktemp("unbroken"), **LONG_RUN)
    return output


def assert_unchanged(output, unbroken):
    for name in ("loss", "reward", "kl", "val_reward"):
        ours, theirs = ([x.get(name) for x in read_log(own)] for own in (output, unbroken))
        assert ours == pytest.approx(theirs, abs=1e-4)
    assert read_samples(output) == read_samples(unbroken)
    assert_same_adapter(output, unbroken, 1e-3)


def are_as_served(model, checkpoint, rollouts):
    """Whether that adapter, loaded from its files, gives the same tokens for the same seeds."""
    model.load_adapter("saved", checkpoint)
    prompts = [each.tokens[: each.prompt_length] for each in rollouts]
    seeds = (each.sampling_params().seed for each in rollouts)
    plain = {"max_tokens": 5, "temperature": 1, "top_k": 0, "top_p": 1}
    outputs = model.generate(prompts, [Sampling(**plain, seed=x) for x in seeds], adapter="saved")
    model.unload_adapter("saved")
    answers = [each.tokens[each.prompt_length :] for each in rollouts]
    return [output.token_ids for output in outputs] == answers


@pytest.mark.parametrize("salted", [True, False])
def test_rollouts_have_the_latest_weights_and_no_older_kv(
    tiny, tmp_path, drawn, monkeypatch, salted
):
    """Every step has the same prompts. Without a new salt, the check must fail."""
    if not salted:
        monkeypatch.setattr("uuid.uuid4", lambda: uuid.UUID(int=1))
    folder = shutil.copytree(tiny, tmp_path / "model")
    support.edit_json(folder / "generation_config.json", do_sample=True, top_k=2, temperature=0.1)
    with (
        load_in_process(folder, stages=2) as model,
        patch.object(
            ModelRunner, "set_adapter", autospec=True, side_effect=ModelRunner.set_adapter
        ) as loads,
    ):
        model.finetune(PROMPTS[:2], tmp_path / "out", steps=3, save_steps=1, **RUN)
        assert sum(call.args[2] is not None for call in loads.call_args_list) == 2  # Once a stage.
        assert [len(batch) for batch in drawn] == [6, 6, 6]
        assert len({each.sampling_params().seed for batch in drawn for each in batch}) == 18
        assert are_as_served(model, tmp_path / "out/checkpoint-2", drawn[2]) == salted
        assert not are_as_served(model, tmp_path / "out/checkpoint-1", drawn[2])
        runtime = model._runtime
        assert not runtime.adapters.ranks
        assert not any(stage._slots.index(POLICY) for stage in runtime.executor.stages)


@pytest.mark.parametrize(
    ("family", "targets", "prefix_cache"),
    [
        ("qwen3_moe", ["all"], True),
        ("falcon 40b", ["all-linear"], False),
        ("qwen3_5_text", ["down_proj"], True),
        ("qwen3_5_text", ["down_proj"], False),
    ],
)
def test_a_group_computes_its_prompt_once(tmp_path, drawn, family, targets, prefix_cache):
    folder = tmp_path / "model"
    if family in FAMILIES:
        support.save_llama(folder, num_hidden_layers=2, **FAMILIES[family])
    else:
        save_tiny(family, folder)
        support.save_tokenizer(folder)
    least = 32 if family in FAMILIES else 16  # A snapshot lies a block before the end.
    options = {"prefix_cache": prefix_cache, "max_expert_lora_rank": 4, "max_context": 128}
    with load_in_process(folder, **options) as model:
        run = RUN | {"steps": 2, "save_steps": 1, "target_modules": targets, "lora_r": 4}
        model.finetune(PROMPTS[:2], tmp_path / "out", **run)
        for batch in drawn:
            for first, *others in (batch[:3], batch[3:]):
                assert first.cached_tokens == 0
                assert min(each.cached_tokens for each in others) >= least
        assert are_as_served(model, tmp_path / "out/checkpoint-1", drawn[1])


def test_sampling_settings_reach_the_rollouts_and_outlast_a_resume(tiny, tmp_path, drawn):
    given = {"temperature": 0.5, "top_k": 7, "top_p": 0.9, "min_p": 0.01, "logit_bias": {270: 2.0}}
    with load_in_process(tiny) as model:
        model.finetune(PROMPTS, tmp_path, steps=1, stop="zz", **RUN, **given)
        model.finetune(PROMPTS, tmp_path, steps=2, resume=True, reward=low_ids)
    for batch in drawn:
        own = batch[0].sampling_params()
        assert [own.temperature, own.top_k, own.top_p, own.min_p, own.bias] == [*given.values()]
    assert len(drawn) == 2


def test_a_run_resumes_after_a_kill_without_its_later_samples(tiny, unbroken, tmp_path):
    output = shutil.copytree(unbroken, tmp_path / "out")
    shutil.rmtree(output / "checkpoint-4")
    with (output / "samples.jsonl").open("a") as file:
        file.write('{"version": 1, "st')
    with load_in_process(tiny, stages=2) as model:
        with pytest.raises(InputError, match="a checkpoint names no code"):
            model.finetune(PROMPTS, output, resume=True)
        model.finetune(PROMPTS, output, resume=True, reward=low_ids)
    assert_unchanged(output, unbroken)
    assert "low_ids" not in str(read_state(output / "checkpoint-4").settings)


@pytest.mark.parametrize("fate", ["dies", "hangs", "goes"])
def test_a_stage_that_is_lost_amid_rollouts_changes_nothing(
    tiny, unbroken, tmp_path, monkeypatch, fate
):
    flaky.hurry(monkeypatch)
    with load_flaky(tiny) as model:
        (workers, engine), seen, steps = parts(model), [], []

        def hazard(post, call, _):
            if (post, call, len(seen), engine.losses) == (1, "step", 3, 0):
                steps.append(call)
                return len(steps) == 3 and (workers.remove(1) if fate == "goes" else fate)
            return None

        workers.hazard = hazard
        model.finetune(PROMPTS, tmp_path, on_step=seen.append, **LONG_RUN)
        assert engine.losses == 1 and not engine.busy
    assert_unchanged(tmp_path, unbroken)


def test_a_request_that_kills_stages_is_blamed_and_the_run_is_not(
    tiny, unbroken, tmp_path, monkeypatch, drawn
):
    flaky.hurry(monkeypatch)
    with load_flaky(tiny) as model, ThreadPoolExecutor() as threads:
        workers, engine = parts(model)
        answers = []

        def hazard(post, call, step):
            if len(drawn) == 3 and call == "step" and not answers:
                answers.append(threads.submit(model.generate, [[5] * 9], greedy(2)))
                wait_until(lambda: engine.waiting)
            is_its = call == "step" and str([5] * 9)[1:-1] in str(step.token_ids)
            return "dies" if is_its and post == 1 else None

        workers.hazard = hazard
        model.finetune(PROMPTS, tmp_path, **LONG_RUN)
        assert "only this request" in str(answers[0].exception())
    assert_unchanged(tmp_path, unbroken)


def test_rollouts_of_a_failed_step_are_drawn_again(tiny, unbroken, tmp_path, monkeypatch):
    forward, calls = ModelRunner.forward, []

    def failing(runner, batch):
        calls.append(batch)
        if len(calls) == 3:
            raise RuntimeError("of another request")
        return forward(runner, batch)

    monkeypatch.setattr(ModelRunner, "forward", failing)
    with load_in_process(tiny) as model:
        model.finetune(PROMPTS, tmp_path, **LONG_RUN)
    assert_unchanged(tmp_path, unbroken)


def test_the_model_serves_meanwhile(tiny, oracle, unbroken, tmp_path):
    prompt, answers = random_prompt(20), []
    with load_in_process(tiny, max_batch=4) as model, ThreadPoolExecutor() as threads:
        run = threads.submit(model.finetune, PROMPTS, tmp_path, name="new", **LONG_RUN)
        while not run.done():
            answers.append(model.generate([prompt], greedy(4))[0].token_ids)
        run.result()
        assert model.adapters == ["new"]
    assert {str(answer) for answer in answers} == {str(oracle_greedy(oracle, prompt, 4))}
    assert_unchanged(tmp_path, unbroken)


def test_a_stop_ends_the_rollouts(tiny, tmp_path, drawn, monkeypatch):
    forward, stopped = ModelRunner.forward, threading.Event()
    with load_in_process(tiny) as model:
        runtime = model._runtime

        def stopping(runner, batch):
            if len(drawn) == 2 and not stopped.is_set():
                runtime.tunings[0].stop()
                stopped.wait(0.3)
                stopped.set()
            return forward(runner, batch)

        monkeypatch.setattr(ModelRunner, "forward", stopping)
        monkeypatch.setattr("raysharded.training.pipeline_schedule._STOP_SECONDS", 0.01)
        with pytest.raises(StoppedError):
            model.finetune(PROMPTS, tmp_path, steps=3, ignore_eos=True, **RUN)
        wait_until(lambda: not runtime.engine.busy)
    assert all(len(each.tokens) < each.prompt_length + 5 for each in drawn[1])
    assert (tmp_path / "checkpoint-1").is_dir()


def test_a_run_needs_a_slot_and_room_for_a_rollout(tiny, tmp_path):
    with load_in_process(tiny, max_adapters=0, max_context=64) as model:
        with pytest.raises(InputError, match=r"rollouts are drawn with.*--max-adapters"):
            model.finetune(PROMPTS, tmp_path, **RUN)
        with pytest.raises(InputError, match="loaded with a context of 64"):
            model.finetune(PROMPTS, tmp_path, **RUN | {"cutoff_len": 200, "max_new_tokens": 99})


def test_requests_go_before_rollouts_but_leave_them_a_share():
    scheduler = Scheduler(Limits(64, Pools(64), 64, 8), depth=1)

    def add(count, is_rollout):
        for sequence in [Sequence([3, 4]) for _ in range(count)]:
            sequence.is_rollout = is_rollout
            scheduler.add(sequence)
        scheduler.schedule()
        scheduler.audit()
        return [each.is_rollout for each in scheduler.running]

    assert add(20, True) == [True] * 8
    assert add(1, False) == [False] + [True] * 7
    assert add(20, False) == [False] * 6 + [True] * 2
    scheduler.remove(scheduler.running[-1])
    assert add(0, False) == [False] * 6 + [True] * 2
    scheduler.remove(scheduler.running[0])
    assert add(0, False) == [False] * 6 + [True] * 2


def test_a_validation_that_a_stop_cut_short_has_its_samples_once(tiny, tmp_path):
    def stopping(completion_ids, trainer_state):
        if trainer_state.global_step == 1:
            model._runtime.tunings[0].stop()
        return low_ids(completion_ids)

    with load_in_process(tiny) as model:
        run = RUN | {"steps": 1, "val_set_size": 1, "beta": 0.1}
        with pytest.raises(StoppedError):
            model.finetune(PROMPTS, tmp_path, **run | {"reward": stopping})
        model.finetune(PROMPTS, tmp_path, resume=True, **run)
    assert [x["step"] for x in read_samples(tmp_path) if x["split"] != "train"] == [0] * 3 + [1] * 3
