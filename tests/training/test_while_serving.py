"""One model that generates and trains at once."""

import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import pytest

from raysharded import InputError, RayShardedError, StageError
from raysharded.stage import train_commands
from raysharded.training import pipeline_schedule
from tests import support
from tests.support import greedy, load_in_process, oracle_greedy, random_prompt, save_llama
from tests.training.reference import random_rows, with_adapter

ROWS = random_rows(8)
RUN = {"steps": 4, "lr": 1e-2}


@pytest.fixture(scope="module")
def long(tmp_path_factory):
    return save_llama(
        tmp_path_factory.mktemp("long"), max_position_embeddings=4096, num_hidden_layers=2
    )


def load_with_room(folder, spare_bytes, **options):
    """With budgets that hold one context, and that much more."""
    with load_in_process(folder, stages=2, max_batch=2, step_tokens=64, **options) as model:
        plan = model._runtime.plan
    contexts = plan.limits.pools.blocks * 16 // plan.limits.context
    budgets = [
        f"{s.peak_bytes - s.kv_bytes + s.kv_bytes // contexts + spare_bytes}B" for s in plan.stages
    ]
    return load_in_process(
        folder,
        gpu_memory=budgets,
        max_batch=2,
        step_tokens=64,
        stages=2,
        kv_memory=1,
        max_adapters=3,
        **options,
    )


def test_generation_goes_on_within_a_pass_and_neither_is_changed(
    tiny, oracle, tmp_path, monkeypatch
):
    monkeypatch.setattr(pipeline_schedule, "_SHARED_TURN_SECONDS", 0)
    prompts, done = [random_prompt(length, length) for length in (70, 5, 30)], threading.Event()
    with load_in_process(tiny, stages=2) as model, ThreadPoolExecutor() as threads:
        alone = model.finetune(ROWS, tmp_path / "alone", **RUN).losses
        stage, events = model._runtime.executor.stages[0], []
        forward, train = stage.forward, stage.train
        stage.forward = lambda batch: events.append("step") or forward(batch)
        stage.train = lambda order, carried: events.append(order) or train(order, carried)

        def ask():
            while not done.is_set():
                yield [output.token_ids for output in model.generate(prompts, greedy(20))]

        asking = threads.submit(list, ask())
        try:
            assert model.finetune(ROWS, tmp_path / "shared", **RUN).losses == alone
        finally:
            done.set()
    expected = [oracle_greedy(oracle, prompt, 20) for prompt in prompts]
    assert {str(answers) for answers in asking.result()} == {str(expected)}
    assert ("step", train_commands.Work(None, 0)) in pairwise(events)


def test_the_pool_makes_room_under_a_stream_and_gets_it_back(long, tmp_path):
    oracle, prompt, plans = support.load_oracle(long), random_prompt(50), []
    with load_with_room(long, 3 * 2**20) as model:
        runtime, stream = model._runtime, model.stream(prompt, greedy(120))
        first, pool = next(stream).token_ids, runtime.plan.limits.pools.blocks

        def look(_):
            [stage, _] = runtime.executor.stages
            plans.append((runtime.plan, stage.model.attention_layers()[0].kv_cache.shape[2] // 16))

        model.finetune(ROWS, tmp_path, on_step=look, **RUN)
        assert first + [t for piece in stream for t in piece.token_ids] == oracle_greedy(
            oracle, prompt, 120
        )
        look(None)
    (during, held), (_, held_after) = plans[0], plans[-1]
    assert 4096 // 16 <= during.limits.pools.blocks == held < pool == held_after
    assert all(s.training_bytes > 0 and s.peak_bytes <= s.budget_bytes for s in during.stages)


def test_with_little_room_only_long_requests_fail_and_with_none_training_does(long, tmp_path):
    rows, seen = [{"input_ids": random_prompt(20)}], []
    with load_with_room(long, 0) as model:

        def ask(_):
            with pytest.raises(
                RayShardedError, match=r"fine-tuned, a request has room for \d+ tokens"
            ):
                model.generate([[5] * 4000], greedy(1))
            seen.extend(model.generate([[5] * 500], greedy(1)))

        model.finetune(rows, tmp_path / "a", steps=1, lora_r=2, on_step=ask)
        assert seen == model.generate([[5] * 500], greedy(1))
        assert model.generate([[5] * 4000], greedy(1))[0].token_ids
        with pytest.raises(
            InputError, match=r"does not fit beside .* short. --cutoff-len \d+ would"
        ):
            model.finetune([{"input_ids": random_prompt(2000)}], tmp_path / "b", lora_r=2)
    assert not (tmp_path / "b").exists()


def test_the_prefix_cache_follows_an_adapter_that_is_trained_further(tiny, tmp_path):
    """Field case 15."""
    with load_in_process(tiny, stages=2) as model:
        for steps in (1, 2):
            model.finetune(
                ROWS, tmp_path, name="a", resume=True, steps=steps, lr=0.05, warmup_steps=0
            )
            support.assert_matches(model, with_adapter(tiny, tmp_path), length=50, adapter="a")
            with pytest.raises(InputError, match="'a' is loaded already"):
                model.finetune(ROWS, tmp_path, name="a", overwrite=True)
            model.unload_adapter("a")
        with pytest.raises(InputError, match=r"new adapter \(rank 64\) needs.*--max-lora-rank"):
            model.finetune(ROWS, tmp_path, name="a", overwrite=True, lora_r=64)


def test_a_run_holds_its_name_and_its_room_from_the_start(tiny, tmp_path):
    support.save_adapter(tiny, tmp_path / "other")
    with load_in_process(tiny, max_adapters=1) as model:

        def load(_):
            for name, message in (("a", "is being trained"), ("b", "none is left")):
                with pytest.raises(InputError, match=message):
                    model.load_adapter(name, tmp_path / "other")
            raise EOFError

        with pytest.raises(EOFError):
            model.finetune(ROWS, tmp_path / "a", name="a", on_step=load)
        model.load_adapter("a", tmp_path / "other")


def test_runs_take_turns(tiny, tmp_path):
    with load_in_process(tiny, stages=2) as model, ThreadPoolExecutor() as threads:
        runs = [threads.submit(model.finetune, ROWS, tmp_path / name, **RUN) for name in "abc"]
        assert len({str(run.result().losses) for run in runs}) == 1


def test_a_failed_run_leaves_a_model_that_works_and_a_closed_model_ends_a_run(
    tiny, oracle, tmp_path
):
    with load_in_process(tiny, stages=2) as model:
        expected, [_, last] = (
            model.finetune(ROWS, tmp_path / "a", **RUN).losses,
            model._runtime.executor.stages,
        )

        def spoil(_):
            last._trainer._model = None

        with pytest.raises(StageError, match=r"Stage 1 failed.*checkpoint-1 is intact"):
            model.finetune(ROWS, tmp_path / "b", on_step=spoil, save_steps=1, **RUN)
        support.assert_matches(model, oracle)
        assert model.finetune(ROWS, tmp_path / "b", resume=True).losses == expected
        with pytest.raises(RayShardedError, match="closed"):
            model.finetune(ROWS, tmp_path / "c", steps=9, on_step=lambda _: model.close())
