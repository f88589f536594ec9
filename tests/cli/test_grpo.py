"""`finetune` and `plan --train` with `--objective grpo`."""

import json
import sys
from pathlib import Path

import pytest

from tests.training.reference import write_rows
from tests.training.rewarded import PROMPTS, read_samples

SHAPES = Path(__file__).parents[2] / "configs/shapes"
REWARDS = """
open("imports", "a").write("x")

def short(completions, **_):
    return [-len(text) for text in completions]

def mentions(completions, letter, **_):
    return [own in text for own, text in zip(letter, completions)]
"""


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.path", [*sys.path])
    write_rows(tmp_path / "prompts.jsonl", PROMPTS)
    (tmp_path / "rewards.py").write_text(REWARDS)


def test_a_run_and_its_resume(run, tiny):
    line = ["finetune", tiny, "--dataset", "prompts.jsonl", "--output", "out", "--json"]
    rewards = ["--reward", "rewards.py:short", "--reward", "rewards.py:mentions"]
    first = "--objective grpo --steps 1 --stages 2 --batch-size 2 --num-generations 3"
    first += " --max-new-tokens 4 --reward-weights 0.5 2 --top-p 0.9 --stop zz --val-set-size 1"
    code, out, err = run(*line, *rewards, *first.split())
    assert code == 0 and "5 rows give 5 prompts" in err and "KV pool" in err
    assert "Step 0 of 1: validation" in err and "reward" in err.splitlines()[-1]
    assert json.loads(out)["validations"].keys() == {"0", "1"}

    code, _, err = run(*line, "--resume", "--steps", 2)
    assert (code, Path("imports").read_text()) == (2, "x")
    assert "needs a --reward" in err
    assert run(*line, *rewards, "--resume", "--steps", 2)[0] == 0
    samples = [each for each in read_samples("out") if each["split"] == "train"]
    assert [each["step"] for each in samples] == [1] * 6 + [2] * 6
    for each in samples:
        assert each["reward"] == 0.5 * each["rewards"]["short"] + 2 * each["rewards"]["mentions"]
        assert each["row"].startswith("prompts.jsonl, line ") and each["length"] <= 4


def test_a_config_names_rewards_beside_itself(run, tiny, tmp_path, monkeypatch):
    Path("run.yaml").write_text(
        f"model: {tiny}\nobjective: grpo\ndataset: prompts.jsonl\nreward: rewards.py:absent"
    )
    monkeypatch.chdir(tiny.parent)
    (tmp_path / "rewards.py").write_text("")
    code, _, err = run("finetune", "--config", tmp_path / "run.yaml", "--output", tmp_path / "out")
    assert code == 2 and f"{tmp_path}/rewards.py has no function absent" in err


def test_a_reward_goes_with_no_other_objective(run, tiny):
    write_rows(Path("texts.jsonl"), [{"text": "abc"}])
    line = ["finetune", tiny, "--dataset", "texts.jsonl", "--output", "out"]
    code, _, err = run(*line, "--reward", "rewards.py:short")
    assert code == 2 and "--reward goes with --objective grpo" in err


def test_a_plan(run):
    line = ["plan", SHAPES / "llama-3-8b", "--train", "--objective", "grpo", "--quantize", "nf4"]
    line += ["--gpu-memory", 12, 12, "--cutoff-len", 1024, "--num-generations", 4]
    plan = json.loads(run(*line, "--json")[1])
    assert (plan["max_context"], plan["rollouts_at_once"]) == (1024, 32)
    for stage in plan["stages"]:
        assert min(stage[f"{part}_bytes"] for part in ("kv", "adapter", "training")) > 0
    assert "32 of a step's 32 rollouts" in run(*line)[1]
    assert "no room for a prompt" in run(*line, "--max-new-tokens", 1024)[2]


def test_what_a_reward_prints_stays_out_of_the_result(run, tiny):
    Path("loud.py").write_text(
        "print('Imported')\ndef f(prompts): return [print('Scored') or 0 for _ in prompts]"
    )
    line = "--objective grpo --reward loud.py:f --dataset prompts.jsonl --output out --json"
    line += " --steps 1 --batch-size 1 --num-generations 2 --max-new-tokens 1"
    _, out, err = run("finetune", tiny, *line.split())
    assert json.loads(out)["examples"] == 5 and "Imported" in err and "Scored" in err


def test_a_config_names_its_eval_dataset_beside_itself(run, tiny, tmp_path, monkeypatch):
    Path("run.yaml").write_text("objective: grpo\ndataset: prompts.jsonl\neval_dataset: bad.jsonl")
    write_rows(Path("bad.jsonl"), [{"task": "a"}])
    monkeypatch.chdir(tiny.parent)
    _, _, err = run("finetune", tiny, "--config", tmp_path / "run.yaml", "--output", "out")
    assert f"{tmp_path}/bad.jsonl, line 1: the row has no prompt" in err


def test_an_eval_split_needs_its_dataset(run, tiny):
    line = "--objective grpo --dataset prompts.jsonl --output out --eval-split test"
    code, _, err = run("finetune", tiny, *line.split())
    assert code == 2 and "--eval-split goes with --eval-dataset" in err


@pytest.mark.parametrize("objective", ["sft", "grpo"])
def test_generate_says_that_a_config_s_sampling_is_not_for_it(run, objective):
    Path("run.yaml").write_text(f"model: ./absent\nobjective: {objective}\ntemperature: 0.5")
    _, _, err = run("generate", "--config", "run.yaml", "--prompt", "a")
    assert ("has temperature, which only --objective grpo" in err) == (objective == "sft")
