"""Knowing whether a run worked: a second dataset, step 0, the best step and the time left."""

import shutil
from pathlib import Path

import pytest

from raysharded import InputError
from raysharded.cli.progress import training_progress
from raysharded.training.objectives.supervised import Supervised
from raysharded.training.timetable import Periodic, TimeLeft
from tests.support import load_in_process, save_adapter
from tests.training.reference import (
    assert_same_adapter,
    batch_loss,
    random_rows,
    read_log,
    with_adapter,
    write_rows,
)

ROWS, HELD_OUT = random_rows(6, longest=12), random_rows(3, seed=1, longest=12)
RUN = {"batch_size": 2, "lr": 1e-2, "warmup_steps": 0, "schedule": "constant"}
RUN |= {"target_modules": ["v_proj"], "eval_dataset": HELD_OUT, "eval_steps": 1}
BEST = RUN | {"keep_best": True, "save_steps": 3, "save_total_limit": 1}


@pytest.fixture(scope="module")
def model(tiny):
    with load_in_process(tiny, stages=2) as model:
        yield model


@pytest.fixture
def validations(monkeypatch):
    """Give these figures, one validation after another."""

    def install(name, *values):
        left = iter(values)
        monkeypatch.setattr(Supervised, "validate", lambda *_: {name: next(left)})

    return install


def checkpoints(folder):
    return sorted(int(path.name.partition("-")[2]) for path in Path(folder).glob("checkpoint-*"))


def test_step_0_and_the_last_step_have_pefts_loss_on_the_second_dataset(
    model, tiny, oracle, tmp_path
):
    held_out = {"eval_dataset": write_rows(tmp_path / "held-out.jsonl", HELD_OUT), "eval_steps": 2}
    seen, output = [], tmp_path / "out"
    result = model.finetune(ROWS, output, steps=3, on_step=seen.append, **RUN | held_out)
    before, after = (batch_loss(m, HELD_OUT).item() for m in (oracle, with_adapter(tiny, output)))
    assert result.validations[0] == {"loss": pytest.approx(before, abs=1e-4)}
    assert result.validations[3] == {"loss": pytest.approx(after, abs=1e-4)}
    assert (list(result.validations), list(result.val_losses)) == ([0, 2, 3], [2, 3])
    assert [{"version": 2} | entry for entry in seen] == read_log(output)
    assert seen[0]["initial_val_loss"] == result.validations[0]["loss"]
    assert [entry["seconds_left"] > 0 for entry in seen] == [True, True, False]
    assert (result.examples, result.best_step, seen[-1]["epoch"]) == (6, None, 1)


@pytest.mark.parametrize(("name", "sign"), [("loss", 1), ("reward", -1)])
def test_the_best_step_outlives_rotation_and_a_resume(model, tmp_path, validations, name, sign):
    model.finetune(ROWS, tmp_path / "two", steps=2, **RUN)
    validations(name, *(sign * value for value in (5, 4, 2, 3, 2, 6, 7, 1)))
    output = tmp_path / "best"
    assert model.finetune(ROWS, output, steps=4, **BEST).best_step == 2
    for steps, best, kept in ((4, 2, [2, 4]), (6, 2, [2, 6]), (7, 7, [7])):
        result = model.finetune(ROWS, output, resume=True, steps=steps, eval_dataset=HELD_OUT)
        assert (result.best_step, checkpoints(output), len(result.losses)) == (best, kept, steps)
        assert_same_adapter(output, tmp_path / "two" if best == 2 else output / "checkpoint-7", 0)


def test_a_run_that_only_does_harm_says_so_and_gives_its_start(
    model, tiny, tmp_path, validations, logged
):
    save_adapter(tiny, start := tmp_path / "start")
    validations("loss", 1, 2, 3)
    result = model.finetune(ROWS, tmp_path / "out", adapter=start, steps=2, **BEST)
    assert (result.best_step, checkpoints(result.output)) == (0, [0, 2])
    assert "Training did not help" in logged.text
    assert_same_adapter(tmp_path / "out", start, tolerance=0)


def test_a_best_step_whose_checkpoint_is_gone_is_passed_over_aloud(
    model, tmp_path, validations, logged
):
    validations("loss", 5, 1, 3, 4)
    model.finetune(ROWS, tmp_path, steps=2, **RUN)
    result = model.finetune(ROWS, tmp_path, steps=3, resume=True, **BEST)
    assert result.best_step == 2 and "Step 1 did best so far, but" in logged.text


def test_a_validation_that_failed_is_made_up_for(model, tmp_path, validations):
    validations("loss", 5, 4)
    with pytest.raises(StopIteration):
        model.finetune(ROWS, tmp_path, steps=2, **BEST)
    validations("loss", 3)
    result = model.finetune(ROWS, tmp_path, resume=True, eval_dataset=HELD_OUT)
    assert (result.val_losses, result.best_step) == ({1: 4, 2: 3}, 2)
    assert read_log(tmp_path)[-1]["val_loss"] == 3


def test_a_resume_neither_loses_the_second_dataset_nor_compares_across_two(
    model, tmp_path, validations, logged
):
    validations("loss", 2, 1, 9, 8)
    model.finetune(ROWS, tmp_path, steps=1, **BEST)
    with pytest.raises(InputError, match="Give --eval-dataset again"):
        model.finetune(ROWS, tmp_path, resume=True)
    other = {"resume": True, "eval_dataset": ROWS[:2]}
    with pytest.raises(InputError, match="validated on other examples, so --keep-best cannot"):
        model.finetune(ROWS, tmp_path, **other)
    model.finetune(ROWS, tmp_path, steps=2, keep_best=False, save_total_limit=5, **other)
    assert "will not compare" in logged.text and "2 of those rows are trained on" in logged.text
    assert model.finetune(ROWS, tmp_path, steps=3, keep_best=True, **other).best_step == 3


def test_grpo_keeps_its_best_reward_and_compares_only_under_the_same_rewards(model, tmp_path):
    def by_step(completions, trainer_state, **_):
        return [[1, 3, 2][trainer_state.global_step]] * len(completions)

    rows, run = [{"prompt": "a"}], {"eval_dataset": [{"prompt": "b", "answer": 1}], "resume": True}
    first = {"objective": "grpo", "max_new_tokens": 2, "num_generations": 2, "eval_steps": 1}
    result = model.finetune(rows, tmp_path, reward=by_step, steps=2, keep_best=True, **first, **run)
    assert [each["reward"] for each in result.validations.values()] == [1, 3, 2]
    assert result.best_step == 1
    for change, how in (
        ({"reward": lambda **_: [0, 0]}, r"with the reward\(s\) by_step"),
        ({"temperature": 0.5}, "with another --temperature"),
        ({"eval_dataset": [{"prompt": "b", "answer": 2}]}, "on other examples"),
    ):
        with pytest.raises(InputError, match=f"was validated {how}"):
            model.finetune(rows, tmp_path, **run | {"reward": by_step} | change)
    # A column of the training rows may be mended after a reward has failed on it.
    mended = [{"prompt": "a", "answer": 1}]
    assert model.finetune(mended, tmp_path, reward=by_step, **run).best_step == 1


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"keep_best": True}, "--keep-best needs validation"),
        ({"eval_dataset": HELD_OUT, "val_set_size": 1}, "exclude each other"),
        ({"eval_dataset": [HELD_OUT[0], {"colour": 1}]}, "eval_dataset, row 2"),
        ({"eval_dataset": [{"prompt": "a", "completion": " "}]}, "Nothing is left to validate"),
    ],
)
def test_validation_that_cannot_be_is_refused(model, tmp_path, settings, message):
    with pytest.raises(InputError, match=message):
        model.finetune(ROWS, tmp_path, **settings)


def test_what_format_version_2_stored_resumes_with_its_validations(model, tmp_path, logged):
    """`version-2` is never written again. The figures are those of the release that wrote it."""
    shutil.copytree(Path(__file__).with_name("version-2"), tmp_path, dirs_exist_ok=True)
    rows = [{"input_ids": [5, 6, 7, 8]}, {"input_ids": [9, 8, 7]}, {"input_ids": [4, 9, 5]}]
    logged.set_level("INFO", "raysharded")
    result = model.finetune(rows, tmp_path, resume=True, steps=4)
    assert result.losses == pytest.approx([7.88675, 7.69179, 7.42420, 7.28326], abs=1e-4)
    expected = {1: 6.42193, 2: 6.55656, 3: 6.68095, 4: 6.70866}
    assert result.val_losses == pytest.approx(expected, abs=1e-4)
    assert "with other settings for steps.\n" in logged.text and "compare" not in logged.text
    log = read_log(tmp_path)
    assert [(e["version"], e["seconds_left"]) for e in (log[0], log[3])] == [(2, None), (2, 0)]
    assert model.finetune(rows, tmp_path, resume=True, keep_best=True).best_step == 2


def test_periodic_work_is_counted():
    for every in range(7):
        for steps in range(1, 9):
            due = Periodic(every, steps)
            for step in range(steps + 1):
                assert due.count_after(step) == sum(n in due for n in range(step + 1, steps + 1))


def test_the_time_left_counts_validations_and_saves_but_not_compiling():
    def took(seconds):
        return {"tokens": seconds, "tokens_per_second": 1}

    resumed = TimeLeft([took(60), took(2), took(4)], Periodic(5, 12), Periodic(4, 12))
    resumed.validation_seconds, resumed.save_seconds = 100, 1000
    resumed.add(took(60))
    assert resumed.after(4) == 8 * 3 + 2 * 100 + 3 * 1000
    resumed.add(took(1))
    assert (resumed.after(5), resumed.after(12)) == (7 * 1 + 2 * 100 + 2 * 1000, 0)


def test_progress_lines_have_the_objectives_figures_and_the_time_left(logged):
    logged.set_level("INFO", "raysharded")
    usual = {"tokens": 10, "tokens_per_second": 5, "loss": 0, "kl": 0.5, "length": 8}
    with training_progress(0, 9, 2) as show:
        show(usual | {"step": 1, "reward": 0.25, "initial_val_reward": 0.1, "seconds_left": 9})
        best = {"val_reward": 0.2, "best_step": 2}
        show(usual | best | {"step": 2, "reward": 0.75, "seconds_left": 3725})
    assert logged.messages == [
        "Step 0 of 9: validation reward 0.100.",
        "Step 2 of 9: loss 0.0000, reward 0.500, kl 0.5000, length 8.0, validation reward 0.200 "
        "(the best so far), 5 tokens/s, 1:02:05 left.",
    ]
