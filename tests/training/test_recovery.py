"""A run outlives the stages that train."""

from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import pytest

from raysharded import StageError
from raysharded.engine.executor import PipelineDownError
from raysharded.stage import train_commands
from raysharded.training.pipeline_schedule import StoppedError
from tests import flaky, support
from tests.flaky import load_flaky, parts, poison
from tests.support import greedy, oracle_greedy, random_prompt, wait_until
from tests.training.reference import assert_same_adapter, random_rows, read_log, with_adapter

pytestmark = pytest.mark.timeout(15)

ROWS = random_rows(7, longest=16)
RUN = {"steps": 4, "batch_size": 2, "lr": 1e-2, "lora_dropout": 0.2, "val_set_size": 1}
RUN |= {"save_steps": 2, "target_modules": ["v_proj"]}
PROMPT = random_prompt(20)


@pytest.fixture(autouse=True)
def _hurry(monkeypatch):
    flaky.hurry(monkeypatch)


@pytest.fixture(scope="module")
def unbroken(tiny, tmp_path_factory):
    with support.load_in_process(tiny) as model:
        return model.finetune(ROWS, tmp_path_factory.mktemp("unbroken"), **RUN)


def assert_unchanged(trained, unbroken):
    assert trained.losses == pytest.approx(unbroken.losses, abs=1e-5)
    folders = [Path(run.output) for run in (trained, unbroken)]
    for entry, expected in zip(*map(read_log, folders), strict=True):
        untimed = {"tokens_per_second": 0, "seconds_left": 0}
        assert entry | untimed == pytest.approx(expected | untimed, abs=1e-4)
    assert_same_adapter(*folders)


def at_update(step, strike, times=1):
    """A hazard for the middle stage, when the first has changed its weights and the last not."""
    left = [strike] * times

    def hazard(post, _, order):
        due = post == 1 and isinstance(order, train_commands.Optimize) and order.count == step
        return left.pop()() if due and left else None

    return hazard


@pytest.mark.parametrize(("step", "fate"), [(2, "dies"), (3, "hangs"), (2, "goes"), (4, "goes")])
def test_a_loss_changes_nothing(tiny, unbroken, tmp_path, step, fate):
    with load_flaky(tiny) as model:
        (workers, engine), seen = parts(model), []
        workers.hazard = at_update(step, lambda: workers.remove(1) if fate == "goes" else fate)
        assert_unchanged(model.finetune(ROWS, tmp_path, on_step=seen.append, **RUN), unbroken)
        assert [entry["step"] for entry in seen] == [1, 2, 3, 4]
        assert (engine.losses, len(model.stages)) == (1, 2 if fate == "goes" else 3)


def test_a_loss_at_each_kind_of_order_changes_nothing(tiny, unbroken, tmp_path):
    """Also while it saves, and while it takes up a checkpoint."""
    kinds = {
        0: [train_commands.Begin],
        1: [train_commands.Read, train_commands.Write],
        2: [train_commands.Work],
    }
    kinds |= {3: [train_commands.Measure], 4: [train_commands.Read, train_commands.End]}
    with load_flaky(tiny) as model:
        (workers, engine), seen = parts(model), []

        def hazard(post, _, order):
            due = kinds[len(seen)]
            return post == 2 and due and isinstance(order, due[0]) and due.pop(0) and "dies"

        workers.hazard = hazard
        trained = model.finetune(ROWS, tmp_path, name="a", on_step=seen.append, **RUN)
        assert_unchanged(trained, unbroken)
        support.assert_matches(model, with_adapter(tiny, tmp_path), length=10, adapter="a")
        assert engine.losses == 7


def test_a_step_that_kills_a_stage_ends_the_run_but_no_request(tiny, oracle, unbroken, tmp_path):
    with load_flaky(tiny) as model, ThreadPoolExecutor() as threads:
        (workers, engine), answers = parts(model), []
        workers.hazard = at_update(3, lambda: "dies", times=3)
        run = threads.submit(model.finetune, ROWS, tmp_path, **RUN)
        while not run.done():
            answers.append(model.generate([PROMPT], greedy(8))[0].token_ids)
        with pytest.raises(StageError, match=r"3 times before step 3 .*checkpoint-2 is intact"):
            run.result()
        assert {str(answer) for answer in answers} == {str(oracle_greedy(oracle, PROMPT, 8))}
        assert_unchanged(model.finetune(ROWS, tmp_path, resume=True), unbroken)
        assert engine.losses == 3


def test_losses_at_different_steps_do_not_add_up(tiny, unbroken, tmp_path):
    with load_flaky(tiny) as model:
        (workers, engine), hazards = parts(model), [at_update(n, lambda: "dies") for n in (3, 1, 2)]
        workers.hazard = lambda *call: engine.losses < 3 and hazards[engine.losses](*call)
        trained = model.finetune(ROWS, tmp_path, **RUN | {"save_steps": 0})
        assert trained.losses == pytest.approx(unbroken.losses, abs=1e-5) and engine.losses == 3


def test_a_run_pauses_while_a_request_is_on_trial(tiny, unbroken, tmp_path):
    """Or either would be blamed for the stages that the other kills."""
    with load_flaky(tiny, stages=2, step_tokens=16) as model:
        (workers, engine), events, trained_after = parts(model), [], set()
        # The culprit is long, so that the run has time to start while it is replayed.
        prompts = [PROMPT, [*random_prompt(120), 0]]
        requests = [model._runtime.starter(prompt, greedy(30))(events.append) for prompt in prompts]

        def hazard(post, call, argument):
            if call == "train":
                trained_after.add(engine.losses)
            return poison(0)(post, call, argument)

        def ask(entry):
            if entry["step"] == 1:
                engine.submit(*requests)
                wait_until(lambda: engine.losses)

        workers.hazard = hazard
        assert_unchanged(model.finetune(ROWS, tmp_path, on_step=ask, **RUN), unbroken)
        wait_until(lambda: not engine.busy)
        [error] = [event for event in events if isinstance(event, Exception)]
        assert "only this request" in str(error) and trained_after == {0, engine.losses}


def test_losses_that_requests_caused_do_not_count_against_a_run(tiny, unbroken, tmp_path):
    with load_flaky(tiny, stages=2) as model, ThreadPoolExecutor() as threads:
        (workers, engine), culprits = parts(model), []

        def send_culprit():
            before = engine.losses
            culprits.append(threads.submit(model.generate, [[5, 0]]))
            wait_until(lambda: engine.losses > before)
            raise PipelineDownError("Stage 1 died.", 1)

        thrice = at_update(1, send_culprit, times=3)
        workers.hazard = lambda *call: thrice(*call) or poison(0)(*call)
        assert_unchanged(model.finetune(ROWS, tmp_path, **RUN), unbroken)
        assert ["only this request" in str(each.exception()) for each in culprits] == [True] * 3


@pytest.mark.parametrize("ending", ["capacity returns", "patience ends", "closed"])
def test_a_run_waits_through_an_outage(tiny, unbroken, tmp_path, ending):
    with ThreadPoolExecutor() as threads, load_flaky(tiny) as model:
        workers, engine = parts(model)
        workers.hazard = at_update(3, lambda: workers.remove(0, 1, 2))
        run = threads.submit(model.finetune, ROWS, tmp_path, **RUN)
        wait_until(lambda: engine.outage)
        if ending == "capacity returns":
            workers.gate.clear()
            workers.gone.clear()
            wait_until(lambda: model._runtime.recovering and workers.can_grow())
            model._runtime.capacity_seconds = 0  # Loading does not count against that.
            assert not wait([run], 0.1).done
            workers.gate.set()
            assert_unchanged(run.result(), unbroken)
        elif ending == "patience ends":
            model._runtime.capacity_seconds = 0
            with pytest.raises(StageError, match=r"No device is left.*checkpoint-2 is intact"):
                run.result()
        else:
            model.close()
            assert isinstance(run.exception(), StoppedError)


def test_a_device_that_is_back_waits_for_the_run(tiny, unbroken, tmp_path):
    """Growing would cost the steps since the last checkpoint."""
    with load_flaky(tiny) as model:
        (workers, _), looks, widths = parts(model), [], []
        workers.remove(2)
        wait_until(lambda: len(model.stages) == 2)
        can_grow = workers.can_grow
        workers.can_grow = lambda: looks.append(None) or can_grow()

        def look(_):
            workers.gone.clear()
            looks.clear()
            wait_until(lambda: len(looks) > 1)
            widths.append(len(model.stages))

        assert_unchanged(model.finetune(ROWS, tmp_path, on_step=look, **RUN), unbroken)
        assert widths == [2] * 4
        wait_until(lambda: len(model.stages) == 3)
