"""`finetune`, `plan --train` and `bench --train`, with stages in this process."""

import json
import re
import shlex
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests import support
from tests.checkpoint.packers import Packing, pack_folder
from tests.cli.older_tools import LONG, WITH_INPUT, WITHOUT_INPUT, shrink
from tests.training.reference import assert_same_adapter, read_adapter, write_rows

CONFIGS = Path(__file__).parents[2] / "configs"
ROWS = [{"instruction": f"Say {word}.", "input": "", "output": word} for word in "abcde"]


@pytest.fixture(autouse=True)
def data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write_rows(tmp_path / "data.json", ROWS)


def stored(folder, file):
    return json.loads((Path(folder) / file).read_text())


def test_defaults_and_output(run, tiny):
    line = ["finetune", "--model", tiny, "--dataset", "data.json", "--stages", 2, "--output", "out"]
    code, out, err = run(*line, "--json", "--epochs", 2, "--batch-size", 2)
    result = json.loads(out)
    assert (code, len(result["losses"]), result["examples"], result["val_losses"]) == (0, 6, 5, {})
    assert Path(result["output"]).samefile("out")
    assert "5 rows give 5 examples" in err
    assert "Step 6 of 6: loss" in err
    config = stored("out", "adapter_config.json")
    assert (config["r"], config["lora_alpha"], len(config["target_modules"])) == (16, 32, 7)
    code, out, err = run(*line)
    assert (code, out, err.count("\n")) == (2, "", 1)
    assert "--overwrite" in err


def test_a_config_file_serves_every_command_and_flags_win(run, tiny, tmp_path, monkeypatch):
    (tmp_path / "run.yaml").write_text(
        f"model: {tiny}\ndataset: data.json\nepochs: 9\nlora-r: 2\nport: 1234"
    )
    monkeypatch.chdir(tiny)
    config = ["--config", tmp_path / "run.yaml", "--json"]
    _, out, _ = run("finetune", *config, "--steps", 2, "--output", tmp_path / "out")
    assert (
        len(json.loads(out)["losses"]),
        stored(tmp_path / "out", "adapter_config.json")["r"],
    ) == (2, 2)
    assert run("plan", *config)[0] == 0


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--dataset bad.jsonl --output out", "bad.jsonl, line 2: the row has no output"),
        ("--output out", "--dataset"),
        ("--dataset data.json", "--output"),
        ("--dataset data.json --output out --steps 0", "steps: input should be greater"),
        ("--dataset data.json --output out --steps 1 --epochs 1", "exclude each other"),
        ("--dataset data.json --output out --lr nan", "lr: "),
        ("--dataset data.json --output out --target-modules q_proj qv", "'qv'.* q_proj, k_proj"),
        ("--dataset data.json --output out --cutoff-len 4", "Nothing is left"),
        ("--dataset data.json --output out --val-set-size 5", "leaves none"),
        ("--dataset data.json --output out --adapter /absent", "no folder /absent"),
        ("--dataset data.json --output out --resume_checkpoint absent", "no folder absent"),
        ("--dataset data.json --output out --gpu-memory 1MiB", "does not fit.*--gpu-memory"),
        ("--dataset data.json --output out --name a", "with --server"),
        ("--dataset data.json --output out --server ftp://a", "no address"),
        ("--dataset data.json --output out --server a --stages 2", "--stages does not go"),
    ],
)
def test_mistakes_are_found_before_the_model_loads(run, tiny, monkeypatch, flags, message):
    monkeypatch.setattr("raysharded.launch.LocalWorkerPool", None)
    write_rows(Path("bad.jsonl"), [ROWS[0], {"instruction": "a"}])
    code, out, err = run("finetune", "--model", tiny, *flags.split())
    assert (code, out, Path("out").exists()) == (2, "", False)
    assert re.search(message, err.splitlines()[-1])


def test_llmtunes_line(run, tmp_path, monkeypatch, requests):
    folder = support.save_llama(tmp_path / "model", num_hidden_layers=2, **LONG)
    pack_folder(folder, Packing("early"))
    torch.save(load_file(folder / "model.safetensors"), "llama-65b-4bit.pt")
    shrink(monkeypatch, "llama-65b-4bit", folder)
    model = ["--model", "llama-65b-4bit", "--weights", "llama-65b-4bit.pt", "--adapter", "alpaca"]
    line = ["finetune", *model, "--dataset", "data.json", "--data-type", "alpaca", "--json"]
    code, out, err = run(*line)
    assert (code, len(json.loads(out)["losses"])) == (0, 3 * 2), err
    settings = stored("alpaca/checkpoint-6", "state.json")["settings"]
    assert (
        settings.items()
        >= {
            "lora_r": 8,
            "lora_alpha": 16,
            "lora_dropout": 0.05,
            "cutoff_len": 256,
            "train_on_prompt": True,
        }.items()
    )
    assert stored("alpaca", "adapter_config.json")["target_modules"] == ["q_proj", "v_proj"]
    assert len(json.loads(run(*line, "--resume_checkpoint", "--epochs", 4)[1])["losses"]) == 8

    assert (
        run(
            "generate",
            "--model",
            folder,
            "--adapter",
            "alpaca",
            "--instruction",
            "Hi",
            "--max-new-tokens",
            1,
        )[0]
        == 0
    )
    assert requests[-1][0] == WITH_INPUT.format("Hi", "")
    assert (
        run(
            "finetune",
            *model[:4],
            "--dataset",
            "data.json",
            "--output",
            "other",
            "--template",
            "alpaca-lora",
            "--skip",
        )[0]
        == 0
    )
    assert run("generate", *model[:4], "--adapter", "other", "--instruction", "Hi")[0] == 0
    assert requests[-1][0] == WITHOUT_INPUT.format("Hi")


def test_falcontunes_line(run, tmp_path, monkeypatch):
    folder = support.save_llama(
        tmp_path / "model", model_type="falcon", num_hidden_layers=2, **LONG
    )
    shrink(monkeypatch, "falcon-7b", folder)
    line = shlex.split(
        f"finetune --model=falcon-7b --weights={folder} --dataset=./data.json --data_type=alpaca "
        "--mbatch_size=1 --batch_size=2 --epochs=3 --lr=3e-4 --cutoff_len=256 --lora_r=8 "
        "--lora_alpha=16 --lora_dropout=0.05 --warmup_steps=5 --save_steps=2 --save_total_limit=3 "
        "--logging_steps=5 --target_modules='[\"query_key_value\"]' --backend=triton "
        "--val_set_size 0.2 --gradient_checkpointing --gradient_checkpointing_ratio 1 "
        "--use_eos_token 1 --verbose --local_rank 0 --checkpoint"
    )
    code, _, err = run(*line)
    assert code == 0, err
    notes = stored("alpaca_lora", "raysharded.json")
    assert (notes["version"], notes["template"], notes["quantize"]) == (2, "llmtune", "int8")
    assert (
        run(*line, "--lora_out_dir=./b/", "--resume_checkpoint", "alpaca_lora/checkpoint-2")[0] == 0
    )
    assert_same_adapter(Path("alpaca_lora"), Path("b"), tolerance=0)

    code, _, err = run(*line, "--resume_checkpoint", "alpaca_lora/checkpoint-2")
    assert (code, "would replace the later checkpoint-6" in err) == (2, True)

    Path("b/checkpoint-9").mkdir()
    torch.save(read_adapter(Path("b")), "b/checkpoint-9/pytorch_model.bin")
    for output, start in (("c", "--lora_apply_dir=b"), ("d", "--resume_checkpoint=b/checkpoint-9")):
        assert run(*line, "--lora_out_dir", output, start, "--skip")[0] == 0
        assert_same_adapter(Path(output), Path("b"), tolerance=0)


@pytest.mark.parametrize("scenario", "ab")
def test_the_scenarios_have_room_to_train_at_their_full_context(run, scenario):
    line = ["plan", "--train", "--config", CONFIGS / f"scenario-{scenario}.yaml", "--lora-r", 16]
    plan = json.loads(run(*line, "--target-modules", "all-linear", "--json")[1])
    assert plan["max_context"] == 2048
    assert all(
        2**29 < s["training_bytes"] < s["peak_bytes"] <= s["budget_bytes"] for s in plan["stages"]
    )
    assert "training" in run(*line)[1]
    assert "--lora-r goes with --train" in run(*line[:1], *line[2:])[2]


def test_bench_trains_beside_peft(run, tiny):
    flags = ["--cutoff-len", 16, "--batch-size", 2, "--repeats", 1, "--json"]
    report = json.loads(run("bench", "--train", "--model", tiny, *flags)[1])
    assert (len(report["rows"]), report["skipped"]) == (13, {})
    assert all(row["tokens_per_second"] > 0 for row in report["rows"])
