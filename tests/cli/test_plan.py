"""Stating a split or the bandwidths, and the advice for a model that barely fits."""

import json
import re
from pathlib import Path

import pytest

from raysharded import ShardedModel
from raysharded.config import LoadOptions
from raysharded.launch import Launcher
from tests import flaky

SHAPES = Path(__file__).parents[2] / "configs/shapes"


def planned(run, model, flags):
    code, out, err = run("plan", model, *flags.split(), "--json")
    assert code == 0, err
    return json.loads(out)


def counts(ranges):
    return [stop - start for start, stop in ranges]


def split(run, model, flags):
    return counts(stage["layers"] for stage in planned(run, model, flags)["stages"])


@pytest.mark.parametrize("train", ["", "--train"])
def test_bandwidths_and_layers_set_the_split(run, train):
    flags = f"--quantize int4 --gpu-memory 24 24 {train}"
    equal, unequal, stated = (
        split(run, SHAPES / "llama-3-8b", f"{flags} {more}")
        for more in ("--bandwidth 936", "--bandwidth 936 360", "--layers 5 27")
    )
    assert unequal[0] > equal[0] + 4 and stated == [5, 27]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [("layers: [2, 3]\nbandwidth: 10", [2, 3]), ("stages: 2\nbandwidth: [0.001, 10]", [1, 4])],
)
def test_loading_gives_the_split_that_plan_shows(run, tiny, tmp_path, settings, expected):
    (config := tmp_path / "own.yaml").write_text(f"version: 1\n{settings}")
    with ShardedModel.load(tiny, config=config) as model:
        loaded = counts(stage.layers for stage in model.stages)
    assert loaded == split(run, tiny, f"--config {config}") == expected


def test_a_stated_split_gives_way_while_a_device_is_lost(tiny, monkeypatch):
    flaky.hurry(monkeypatch)
    options = LoadOptions(model=tiny, layers=[1, 1, 3], bandwidth=[0.001, 10, 10], step_timeout=1)
    with ShardedModel(runtime := Launcher(options).start(in_process=True)) as model:
        before = model.logits([1, 5, 9])
        runtime._workers.remove(1)
        assert model.logits([1, 5, 9]).equal(before)
        assert counts(stage.layers for stage in model.stages) == [1, 4]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--stages 2 --bandwidth 1 2 3", "one value, or one per stage: got 3 for 2"),
        ("--gpu-memory 8 8 --bandwidth 1 2 3", "one value, or one per stage: got 3 for 2"),
        ("--layers 1 1", "adds up to 2 layers, not the model's 5"),
    ],
)
def test_mistakes_get_one_line(run, tiny, flags, message):
    code, out, err = run("plan", *flags.split(), tiny)
    assert (code, out, err.count("\n")) == (2, "", 1) and message in err


@pytest.mark.parametrize(
    ("shape", "flags", "advice", "context"),
    [
        ("llama-3-70b", "--gpu-memory 24 12 8", "--quantize-rest int8 --kv-dtype", 8192),
        ("llama-3-70b", "--gpu-memory 24 12 7", "--quantize int4", 8192),
        ("llama-13b", "--gpu-memory 5 5 --quantize int4", "--kv-dtype int8", 2048),
        ("llama-3-8b", "--gpu-memory 16 --quantize none", "--quantize int8", 8192),
        ("llama-3-8b", "--gpu-memory 6 6 --quantize int4 --layers 31 1", "--layers", 8192),
        ("llama-3-8b", "--gpu-memory 24 2 --quantize int4", "--gpu-memory 24", 8192),
        ("mistral-7b", "--gpu-memory 6 --quantize int4", "--quantize-rest int8", None),
    ],
)
def test_the_options_that_plan_names_give_that_context(run, shape, flags, advice, context):
    _, out, err = run("plan", SHAPES / shape, *flags.split())
    tokens, named = re.search(
        r"These devices hold (\d+) tokens with (.*?)[.;]\s", out + err
    ).groups()
    assert named.startswith(advice) and int(tokens) == (context or int(named.split()[-1]))
    assert planned(run, SHAPES / shape, f"{flags} {named}")["max_context"] == int(tokens)


def test_advice_may_be_just_to_ask_for_more_or_for_less(run):
    model = SHAPES / "qwen3.5-27b"
    *_, remedy = planned(run, model, "--gpu-memory 20.5")["remedies"]
    assert remedy["options"] == {"max_context": remedy["max_context"]}
    _, out, _ = run(
        "plan",
        model,
        *["--gpu-memory", "24", "24", "--quantize", "int4", "--bandwidth", "1000", "50"],
    )
    assert "--max-context 32768 allows a faster split" in out


def test_the_advised_cutoff_does_not_depend_on_the_refused_one(run):
    command = ("plan", SHAPES / "gpt-oss-20b", "--gpu-memory", 24, "--train", "--cutoff-len")
    errors = (run(*command, asked)[2] for asked in (65536, 131072))
    [advised] = {re.search(r"--cutoff-len (\d+) would fit", error)[1] for error in errors}
    assert run(*command, advised)[0] == 0


def test_advice_may_be_to_leave_an_option_out(run):
    model, flags = SHAPES / "llama-3-8b", "--gpu-memory 24 --quantize int4"
    assert planned(run, model, flags)["remedies"] == []
    assert planned(run, model, f"{flags} --kv-memory 0.1")["remedies"] == [
        {"options": {"kv_memory": None}, "max_context": 8192}
    ]
    assert (
        "8192 tokens without --kv-memory."
        in run("plan", model, *flags.split(), "--kv-memory", 0.1)[1]
    )


def test_a_plan_shows_what_is_offloaded_and_what_the_context_costs(run):
    model, flags = SHAPES / "gpt-oss-20b", "--gpu-memory 6 6 --cpu-memory 16"
    made = planned(run, model, flags)
    shorter, longer = made["other_contexts"]
    assert (shorter["max_context"], made["max_context"]) == (8192, 32768)
    assert 1 > shorter["resident_share"] > made["resident_share"] > longer["resident_share"]
    speed = made["prediction"]
    assert speed["tokens_per_second"] < speed["tokens_per_second_all_hits"]

    _, out, _ = run("plan", model, *flags.split())
    assert "after quantizing" in out and "25 GB/s from the host (assumed" in out
    for stage in made["stages"]:
        assert stage["cache_bytes"] < stage["peak_bytes"] <= stage["budget_bytes"]
        assert stage["offload"]["layers"] == stage["layers"]
        host, share = stage["host_bytes"] / 2**30, stage["resident_share"]
        assert re.search(rf"{host:.2f} GiB +{share:.0%}", out)


def test_cpu_memory_says_so_where_it_limits_nothing(run):
    command = ("plan", SHAPES / "tiny", "--num-gpus", 0, "--cpu-memory", 1)
    assert "--cpu-memory does not limit" in run(*command)[2]
    assert "--cpu-memory does not limit" not in run(*command, "--gpu-memory", 1)[2]
