"""What reward functions are given, what they may give, and the rows that they are given for."""

import asyncio
import json
import math
import sys
from functools import partial

import numpy as np
import pytest
import torch

from raysharded import InputError, RayShardedError
from raysharded.config import TrainOptions
from raysharded.tokenization.prompts import PromptFormat
from raysharded.training import parallel
from raysharded.training.files import numbered
from raysharded.training.prompt_rows import PromptEncoder, check_prompts
from raysharded.training.reward_files import load_rewards
from raysharded.training.rewards import Completion, Rewards, TrainerState
from tests.support import load_in_process
from tests.training.reference import read_log
from tests.training.rewarded import PROMPTS, RUN, Recorder, low_ids, read_samples

ASKED = [{"role": "user", "content": "a"}]


@pytest.fixture(scope="module")
def model(tiny):
    with load_in_process(tiny) as loaded:
        yield loaded


def score(*functions, rows=PROMPTS[:3]):
    completions = [
        Completion(row, "text", [3], False) for row in check_prompts(numbered(rows)) for _ in "ab"
    ]
    rewards = Rewards(functions, (), completions[0].row.columns)
    return rewards.score(completions, TrainerState(0, 1, 0), most=100).by_function


def test_a_function_gets_trls_keywords_and_the_samples_can_be_read(model, tmp_path):
    def noting(completions, log_metric, log_extra):
        log_metric("step", 7)
        log_extra("size", map(len, completions))
        return [None] * len(completions)

    seen, rows = Recorder(), [{"prompt": ASKED, "tags": [1]}, {"prompt": "b", "Other Name": 2}]
    held_out = [{"prompt": "c"}]
    run = RUN | {"reward": [seen, noting], "reward_weights": [2, 1], "steps": 2}
    result = model.finetune(rows, tmp_path, eval_dataset=held_out, **run)
    _, first, second, _ = seen.calls
    assert [call["trainer_state"].global_step for call in seen.calls] == [0, 0, 1, 2]
    assert second["trainer_state"] == TrainerState(1, 2, 1.0)
    columns = zip(
        *(first[x] for x in ("prompts", "completions", "tags", "Other Name")), strict=True
    )
    for prompt, completion, tags, other in columns:
        assert (prompt, tags, other) in ((ASKED, [1], None), ("b", None, 2))
        assert isinstance(completion, str) if other else completion[0]["role"] == "assistant"

    samples, entry = read_samples(tmp_path), read_log(tmp_path)[0]
    assert [(x["version"], x["step"], x["split"]) for x in samples] == [
        *[(1, 0, "validation")] * 3,
        *[(1, 1, "train")] * 6,
        *[(1, 2, "train")] * 6,
        *[(1, 2, "validation")] * 3,
    ]
    assert [x["reward"] for x in samples[3:9]] == [2 * value for value in low_ids(**first)]
    assert [x["prompt"] for x in samples[3:9]] == first["prompts"]
    assert samples[0]["rewards"]["noting"] is None and samples[0]["row"] == "eval_dataset, row 1"
    assert samples[0]["extra"] == {"size": len(samples[0]["completion"])}
    assert (entry["step"], entry["metrics/step"], entry["kl"]) == (1, 7, 0)
    assert entry["reward"] == pytest.approx(2 * entry["rewards/Recorder"])
    assert result.validations[2]["reward"] == pytest.approx(
        np.mean([x["reward"] for x in samples[-3:]])
    )

    model.finetune([{"text": "abc"}], tmp_path, overwrite=True, target_modules="v_proj")
    assert not (tmp_path / "samples.jsonl").exists()


def test_the_reward_rises_on_unseen_prompts(model, tmp_path):
    def is_first_low(completion_ids):
        return [ids[0] < 100 for ids in completion_ids]

    run = RUN | {"reward": is_first_low, "max_new_tokens": 1, "num_generations": 16, "steps": 8}
    rows = [{"prompt": f"{letter} then"} for letter in "abcdefghij"]
    run |= {"val_set_size": 3, "target_modules": ["down_proj"], "keep_best": True}
    result = model.finetune(rows, tmp_path, **run)
    assert result.validations[8]["reward"] > result.validations[0]["reward"] + 0.25
    assert result.best_step == 8


def test_a_failure_names_its_row_and_the_run_can_go_on(model, tmp_path):
    def fragile(letter, trainer_state, **keywords):
        assert "c" not in letter or trainer_state.global_step < 1, "no cherries"
        return low_ids(**keywords)

    run = RUN | {"batch_size": 5, "steps": 2}
    expected = (
        r"row 3: the reward fragile raised AssertionError: no cherries.*test_rewards.py, line"
    )
    with pytest.raises(RayShardedError, match=rf"{expected}.*checkpoint-1 is intact") as caught:
        model.finetune(PROMPTS, tmp_path, reward=fragile, **run)
    assert isinstance(caught.value.__cause__, AssertionError)
    assert len(model.finetune(PROMPTS, tmp_path, reward=low_ids, resume=True).losses) == 2


def test_steps_without_a_difference_change_nothing_and_are_reported(model, tmp_path, logged):
    run = RUN | {"steps": 10, "batch_size": 1, "num_generations": 2, "max_new_tokens": 1}
    model.finetune([{"prompt": "a"}], tmp_path, reward=lambda prompts: [None] * 2, **run)
    assert {(x["grad_norm"], x["tied"], "reward" in x) for x in read_log(tmp_path)} == {
        (0, 1, False)
    }
    assert logged.text.count("every reward gave None") == logged.text.count("equal rewards") == 1


@pytest.mark.parametrize("bad", [math.nan, math.inf, 1e300, 10**400, "1", [1.0], 1j])
def test_only_finite_numbers_are_rewards(bad):
    with pytest.raises(RayShardedError, match=r"row 2: the reward <lambda> gave .* not a finite"):
        score(lambda **_: [0, 0, 0, bad, 0, 0])


@pytest.mark.parametrize("bad", [None, 1.0, [1.0], "123456"])
def test_each_completion_needs_one(bad):
    with pytest.raises(RayShardedError, match=r"row 1: .* for each of its 6 completions"):
        score(lambda **_: bad)


def test_numbers_of_any_library_will_do():
    values = [True, np.float32(2), torch.tensor(3.0), None, 5, np.bool_(False)]
    found = score(lambda **_: values, lambda **_: torch.arange(6), lambda **_: np.ones(6))
    np.testing.assert_array_equal(found.T, [[1, 2, 3, np.nan, 5, 0], range(6), [1] * 6])


def test_asynchronous_functions_run_together_and_their_failures_have_rows():
    meeting = asyncio.Barrier(2)

    async def meet(value, prompts):
        await asyncio.wait_for(meeting.wait(), 5)
        return [value] * len(prompts)

    async def leave(letter):
        return [0] * len(letter) if "b" not in letter else sys.exit(3)

    assert score(partial(meet, 1), partial(meet, 2))[0].tolist() == [1, 2]
    with pytest.raises(RayShardedError, match="row 2: the reward leave raised SystemExit"):
        score(leave)


def test_a_failure_of_no_single_row_names_the_batch():
    with pytest.raises(RayShardedError, match=r"One of 3 rows \(.*row 1;.*ZeroDivisionError"):
        score(lambda prompts: [1 / (len(prompts) - 6)] * len(prompts))


def test_a_function_cannot_change_the_rows():
    rows = [{"prompt": ASKED, "tags": [1]}]
    found = score(
        *[lambda tags, prompts: [t.pop() + len(prompts.pop()) for t in tags]] * 2, rows=rows
    )
    assert found.tolist() == [[2, 2]] * 2


def test_files_run_once_and_find_their_neighbours(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.path", [*sys.path])
    (tmp_path / "beside_the_reward.py").write_text("runs = []")
    source = "from beside_the_reward import runs\nruns.append(1)\na = b = runs.copy\n"
    (file := tmp_path / "my rewards.py").write_text(source)
    a, b, mean = load_rewards([f"{file}:a", f"{file}:b", "statistics:fmean"])
    assert (a(), b(), mean([1, 2])) == ([1], [1], 1.5)
    (tmp_path / "bad.py").write_text("\n1 / 0")
    for spec, message in (
        (file, "takes FILE.py:FUNCTION"),
        (f"{file}:runs", "has no function runs"),
        (f"{tmp_path}/absent.py:a", "There is no file"),
        (f"{tmp_path}/bad.py:a", r"ZeroDivisionError.*bad.py, line 2"),
    ):
        with pytest.raises(InputError, match=message):
            load_rewards([str(spec)])


@pytest.mark.parametrize(
    ("row", "text"),
    [
        ({"prompt": "a", "completion": "b"}, "a"),
        ({"prompt": "<s>a"}, "a"),
        ({"text": "a"}, "a"),
        ({"prompt": json.dumps(ASKED)}, "[a]:"),
        ({"messages": [*ASKED, {"role": "assistant", "content": "b"}], "system": "c"}, "[c][a]:"),
        ({"conversations": [{"from": "human", "value": "a"}]}, "[a]:"),
        ({"question": "a", "answer": "b"}, "[a]:"),
        ({"instruction": "a", "input": "b", "history": [["c", "d"]]}, "[c][d][a\n\nb]:"),
    ],
)
def test_what_the_model_is_asked(model, row, text):
    reader = model._runtime.prompts.adapted(PromptFormat(instructions="chat"))
    encoder = PromptEncoder(reader, TrainOptions(max_new_tokens=5))
    [example] = encoder.encode(check_prompts(numbered([row]))).examples
    tokens = example.tokens.tolist()
    assert (reader.tokenizer.decode(tokens).strip(), tokens[0], tokens.count(1)) == (text, 1, 1)


def test_long_prompts_are_skipped_or_cut_from_the_left(model, tmp_path, logged):
    rows, run = [{"prompt": "a"}, PROMPTS[0]], RUN | {"reward": low_ids, "cutoff_len": 15}
    result = model.finetune(rows, tmp_path / "a", **run)
    assert (result.skipped, result.cut) == (1, 0)
    assert "no room for the --max-new-tokens of 5 within the --cutoff-len of 15" in logged.text
    result = model.finetune(rows, tmp_path / "b", truncate="left", ignore_eos=True, **run)
    assert (result.skipped, result.cut) == (0, 1)
    assert read_log(tmp_path / "b")[0]["tokens"] == 3 * (15 + 2 + 5)


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        (PROMPTS, {"reward": None}, "needs a --reward"),
        (PROMPTS, {"reward": 3}, "reward"),
        (PROMPTS, {"reward_weights": [1, 2]}, r"2 value\(s\) for 1"),
        (PROMPTS, {"reward": lambda completions, answer: []}, r"'answer'.*completion_ids, letter"),
        (PROMPTS, {"num_generations": 1}, "num_generations"),
        (PROMPTS, {"temperature": 0}, "all alike"),
        (PROMPTS, {"logit_bias": {9999: 1}}, "outside the model's vocabulary"),
        (PROMPTS, {"train_on_prompt": True}, "--train-on-prompt"),
        (PROMPTS, {"max_new_tokens": 256}, "every row has a prompt that leaves no room"),
        ([{"task": "a"}], {}, "row 1: the row has no prompt.*--columns prompt=task"),
        ([{"prompt": "a"}, {"prompt": " "}], {}, "row 2: prompt is empty"),
        ([{"prompt": "a", "image": "a.png"}], {}, "only be text"),
        ([{"text": "a"}], {"objective": "sft"}, "--num-generations goes with --objective grpo"),
    ],
)
def test_refusals(model, tmp_path, rows, options, message):
    with pytest.raises(InputError, match=message):
        model.finetune(rows, tmp_path / "out", **RUN | {"reward": low_ids} | options)
    assert not (tmp_path / "out").exists()


def test_a_reward_can_log_any_value(model, tmp_path):
    def noting(completions, log_extra):
        log_extra("right", np.ones(len(completions), bool))
        log_extra("counts", [{(1, 2): 3, "all": np.float32(0.5)}] * len(completions))
        return [0] * len(completions)

    model.finetune(PROMPTS, tmp_path, steps=1, reward=noting, **RUN)
    assert read_samples(tmp_path)[0]["extra"] == {"right": True, "counts": {"all": 0.5}}


def test_columns_are_not_sent_to_the_workers_that_tokenize(model, monkeypatch):
    monkeypatch.setattr(parallel, "_LEAST_ROWS", 1)
    monkeypatch.setattr(parallel, "_PART_ROWS", 2)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: {0, 1})
    prompts = ("a", "too long " * 99, "b", "c")
    rows = check_prompts(numbered([{"prompt": each, "check": lambda: 1} for each in prompts]))
    encoder = PromptEncoder(model._runtime.prompts, TrainOptions(max_new_tokens=5))
    encoded = parallel.encode_rows(encoder, rows)
    assert encoded == encoder.encode(rows) and encoded.kept == [rows[0], *rows[2:]]
